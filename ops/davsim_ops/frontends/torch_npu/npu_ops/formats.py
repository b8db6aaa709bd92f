"""The ops that read or change a storage's format tag."""

from functools import cache

import numpy as np
import torch

from davsim import Array, DType, Format, QuirkWarning, pack, value_table
from davsim_ops.npu_format_cast import NPU_FORMAT_CAST, calculate_size_and_format

from ..aclnn import acl_input, acl_tensor, as_torch_errors, call
from ..dtypes import VALUES_PER_WORD, named_dtype
from ..errors import Code, PackingWarning, not_modelled, require, warn
from ..memory import BASE_TAGS, bind, block_of, empty, empty_nz, on_host
from ..releases import CAST_OF_SLICE

_FORMATS = {format.number: format for format in Format}
_TAG_ONCE_PACKED = {
    Format.ND: Format.ND,
    Format.NCL: Format.ND,
    Format.FRACTAL_NZ: Format.FRACTAL_NZ,
    Format.FRACTAL_NZ_C0_16: Format.FRACTAL_NZ_C0_2,
    Format.FRACTAL_NZ_C0_32: Format.FRACTAL_NZ_C0_4,
}
_IGNORED_FLOAT_BITS = 22
_NO_CODE = 0x10
"""Its low nibble is the code that upstream gives to a value that FP4 lacks."""


def get_npu_format(tensor: torch.Tensor) -> int:
    """Return the number of the storage's format tag."""
    return block_of(tensor).tag.number


def format_cast(
    tensor: torch.Tensor,
    acl_format: int,
    *,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> torch.Tensor:
    """Return the tensor in another format. Between base formats, only the tag changes."""
    cast = _cast(tensor, acl_format, customize_dtype, input_dtype)
    # A slice that is not contiguous is copied first, and the copy has no offset.
    if cast is not tensor and tensor.is_contiguous() and tensor.storage_offset():
        warn(CAST_OF_SLICE, QuirkWarning)
    return cast


def _cast(
    tensor: torch.Tensor,
    acl_format: int,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> torch.Tensor:
    require(acl_format in _FORMATS, f"acl_format is {acl_format}, which names no format")
    block, wanted = block_of(tensor), _FORMATS[acl_format]
    if block.tag is wanted or (block.tag in BASE_TAGS and wanted in BASE_TAGS):
        block.tag = wanted
        return tensor
    require(
        block.tiles is None or tensor.is_contiguous(),
        f"npu_format_cast does not support a non-contiguous tensor in {block.tag}; "
        "undo its transposition first",
        Code.UNSUPPORTED,
    )
    named = named_dtype("input_dtype", input_dtype)
    tensor = tensor.contiguous()
    source = acl_input("the input", tensor, named)
    if customize_dtype is not None:
        additional = named_dtype("customize_dtype", customize_dtype)
    elif input_dtype is None and tensor.itemsize >= 4:
        additional = DType.FLOAT16
    else:
        additional = source.dtype

    sizing = f"{NPU_FORMAT_CAST.name}CalculateSizeAndFormat"
    with as_torch_errors(sizing):
        request = Format.FRACTAL_NZ if wanted.is_nz else wanted
        storage, tag = calculate_size_and_format(source.descriptor, request, additional)
    if tag is None:
        raise not_modelled(f"{sizing} names no format for {source.dtype} with {additional}")
    if source.dtype.bits == 4 and tag.is_nz:
        require(
            tag is Format.FRACTAL_NZ_C0_32,
            f"a 4-bit tensor can be cast to FRACTAL_NZ_C0_32 or ND only, and this cast gives "
            f"{tag}; pass customize_dtype=torch.float8_e4m3fn",
            Code.VALUE,
        )
        storage, tag = (*storage[:-1], storage[-1] // 2), Format.FRACTAL_NZ_C0_16

    shape = tuple(tensor.shape)
    out = empty_nz(shape, tensor.dtype, tag, storage) if tag.is_nz else empty(shape, tensor.dtype)
    block_of(out).tag = tag
    if source.dtype.bits != 4:  # Nothing has warned yet: the bytes may be read as 4-bit later.
        block_of(out).transposed_as_bytes = block_of(tensor).transposed_as_bytes
    call(NPU_FORMAT_CAST, {"srcTensor": source, "dstTensor": acl_tensor("the output", out, named)})
    return out


def format_cast_like(tensor: torch.Tensor, dst: torch.Tensor, **dtypes: int | None) -> torch.Tensor:
    """Return the tensor in the format of `dst`."""
    return format_cast(tensor, get_npu_format(dst), **dtypes)


def format_cast_in_place(
    tensor: torch.Tensor, acl_format: int, **dtypes: int | None
) -> torch.Tensor:
    """Point the tensor at its cast. Other views keep the old storage."""
    cast = _cast(tensor, acl_format, **dtypes)
    offset = int(cast.storage_offset())
    return bind(tensor, cast.untyped_storage(), offset, tuple(cast.shape), cast.stride())


def format_cast_like_in_place(
    tensor: torch.Tensor, src: torch.Tensor, **dtypes: int | None
) -> torch.Tensor:
    """Point the tensor at its cast to the format of `src`."""
    return format_cast_in_place(tensor, get_npu_format(src), **dtypes)


@cache
def _fp4_code_of_top_bits() -> Array:
    values = value_table(DType.FLOAT4_E2M1).astype(np.float32)
    codes = np.full(1 << (32 - _IGNORED_FLOAT_BITS), _NO_CODE, np.uint8)
    codes[values.view(np.uint32) >> _IGNORED_FLOAT_BITS] = np.arange(values.size)
    return codes


def _fp4_codes(words: Array) -> Array:
    codes: Array = _fp4_code_of_top_bits()[words >> _IGNORED_FLOAT_BITS]
    lost = np.count_nonzero(codes == _NO_CODE)
    if lost:
        warn(
            f"{lost} of weight's values are not FP4 values, and become 0: "
            "npu_convert_weight_to_int4pack never rounds",
            PackingWarning,
        )
    return codes


def convert_weight_to_int4pack(weight: torch.Tensor, inner_k_tiles: int = 0) -> torch.Tensor:
    """Pack eight 4-bit values into each 32-bit word.

    Upstream packs on the host too, so the trace shows a host write and no call.
    """
    block, shape = block_of(weight), tuple(weight.shape)
    require(
        weight.dtype in (torch.int32, torch.float32),
        f"weight is {weight.dtype}; it must be int32 or float32",
    )
    require(weight.is_contiguous(), "weight must be contiguous")
    require(
        len(shape) in (2, 3) and weight.numel() and shape[-1] % VALUES_PER_WORD == 0,
        f"weight is {list(shape)}; it must have rank 2 or 3, not be empty, and have a last dim "
        f"that is a multiple of {VALUES_PER_WORD}",
    )
    require(
        block.tag in _TAG_ONCE_PACKED,
        f"weight is in {block.tag}; it must be in one of {', '.join(_TAG_ONCE_PACKED)}",
    )
    packed_shape = (*shape[:-1], shape[-1] // VALUES_PER_WORD)
    if block.tiles is None:
        words = on_host(weight).numpy().view(np.uint32)
        out = empty(packed_shape, weight.dtype)
    elif (shape, weight.itemsize) == (block.tiles.shape, block.tiles.dtype.nbytes(1)):
        words = block.allocation.read(0, block.allocation.size).view(np.uint32)
        *tiles, c0 = block.tiles.storage_shape
        storage = (*tiles, c0 // VALUES_PER_WORD)
        out = empty_nz(packed_shape, weight.dtype, _TAG_ONCE_PACKED[block.tag], storage)
    else:
        raise not_modelled("npu_convert_weight_to_int4pack of a slice or reshape of an NZ tensor")
    codes = _fp4_codes(words) if weight.is_floating_point() else words.astype(np.uint8)
    block_of(out).allocation.host_write(0, pack(codes, DType.INT4))
    return out
