"""From torch tensors to aclTensors, and the call into an aclnn op."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from davsim import (
    Descriptor,
    DType,
    Fault,
    Format,
    NotModelled,
    Op,
    QuirkWarning,
    Refused,
    Shape,
    Tensor,
)
from davsim_ops.frontends.callers import with_nd_mx_scale

from . import session
from .dtypes import element_dtype
from .errors import AclnnError, Code, FaultError, PackingWarning, not_modelled, require, warn
from .memory import StorageBlock, block_of

FORMAT_OF_NIBBLES = {
    Format.FRACTAL_NZ: Format.FRACTAL_NZ,
    Format.FRACTAL_NZ_C0_16: Format.FRACTAL_NZ_C0_32,
    Format.FRACTAL_NZ_C0_8: Format.FRACTAL_NZ_C0_16,
}
"""A tag counts C0 in bytes, and aclnn counts it in 4-bit values."""

_FORMAT_OF_RANK = {3: Format.NCL, 4: Format.NCHW, 5: Format.NCDHW}
_ONLY_TRACED = ("x2-descriptor-rewritten", "yscale-truncated", "weights-flushed")
"""A script has no descriptors of its own, and any real model loses these low bits."""


@dataclass(frozen=True, eq=False)
class _AclTensor(Tensor):
    block: StorageBlock
    """Keeps the GM of a temporary torch tensor from being freed before the call."""


def transposed(tensor: torch.Tensor, dim: int) -> bool:
    """`torch_npu`'s test on `dim` and the next, which is looser than aclnn's."""
    if not 0 <= dim < tensor.dim() - 1:
        return False
    return tensor.stride(dim + 1) == tensor.stride(dim) * tensor.size(dim)


def acl_tensor(name: str, tensor: torch.Tensor, named: DType = DType.UNDEFINED) -> Tensor:
    """What aclnn sees of a tensor. `named` is its dtype argument, if it has one."""
    dtype, block = element_dtype(name, tensor, named), block_of(tensor)
    if block.device is not session.device():
        raise RuntimeError(f"{name} was made on a davsim device that has since been closed")
    view = Descriptor.of(dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    if block.tiles:
        turned = view.rank >= 2 and view.strides[-2] == 1 != view.strides[-1]
        view = view.replace(
            format=block.tag, storage_shape=block.tiles.storage_shape, c0_axis=-2 if turned else -1
        )
    else:
        view = view.replace(
            format=_FORMAT_OF_RANK.get(view.rank, Format.ND),
            storage_shape=(block.allocation.size // tensor.itemsize,),
        )
    if dtype.bits == 4:
        view = _as_nibbles(name, view)
    return _AclTensor(block.device, block.allocation, 0, view, block)


def _doubled(sizes: Shape, axis: int = -1) -> Shape:
    return tuple(size * 2 if at == axis % len(sizes) else size for at, size in enumerate(sizes))


def _packed_axis(view: Descriptor) -> int | None:
    if view.rank == 1:
        return -1
    (rows, columns), (row_stride, column_stride) = view.shape[-2:], view.strides[-2:]
    if row_stride == column_stride == 1:
        return -1 if columns == 1 else -2 if rows == 1 else None
    return -1 if column_stride == 1 else -2 if row_stride == 1 else None


def _as_nibbles(name: str, view: Descriptor) -> Descriptor:
    """A view counted in bytes, recounted in 4-bit values."""
    require(view.rank, f"{name} is {view.dtype} with rank 0; it needs an axis to pack", Code.VALUE)
    require(
        not view.format.is_nz or view.format in FORMAT_OF_NIBBLES,
        f"{name} is {view.dtype} in {view.format}; a 4-bit NZ tensor must be in one of "
        + ", ".join(FORMAT_OF_NIBBLES),
        Code.VALUE,
    )
    axis = _packed_axis(view)
    kept = (-1, -2) if axis is None else (axis,)
    strides = (s if at in kept else 2 * s for at, s in enumerate(view.strides, -view.rank))
    return view.replace(
        shape=view.shape if axis is None else _doubled(view.shape, axis),
        strides=tuple(strides),
        offset=2 * view.offset,
        format=FORMAT_OF_NIBBLES.get(view.format, view.format),
        storage_shape=_doubled(view.storage_shape),
        c0_axis=view.c0_axis and (axis or view.c0_axis),
    )


def acl_input(name: str, tensor: torch.Tensor, named: DType = DType.UNDEFINED) -> Tensor:
    """`acl_tensor`, with a warning for each way in which packed values go wrong in silence."""
    converted = acl_tensor(name, tensor, named)
    if converted.dtype.bits != 4:
        return converted
    if offset := tensor.storage_offset():
        warn(
            f"{name} is a 4-bit slice with a storage offset of {offset} bytes. davsim reads it "
            "from there, but some torch_npu versions read the wrong bytes, from half that offset; "
            "take a .clone() of the slice while it is ND",
            PackingWarning,
        )
    # Transposed back, the bytes have their old shape, and may well have been packed along K.
    if block_of(tensor).transposed_as_bytes and tensor.stride(-1) == 1:
        warn_scrambled(f"{name} is 4-bit, and its bytes were transposed")
    return converted


def warn_scrambled(sign: str) -> None:
    warn(
        f"{sign}: it may have been scrambled by .t().contiguous(), which moves whole bytes, each "
        "with two neighbours along the old axis. Pass the .t() view as it is, or unpack, "
        "transpose and pack again",
        PackingWarning,
    )


@contextmanager
def as_torch_errors(api: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        failed = f"call {api} failed, error code is {error.status}"
        if not error.status:
            failed = f"call {api} failed in tiling: its status is 0, and nothing is scheduled"
        message = f"{failed}\n{error.message} (rule {error.rule})"
        raise AclnnError(error.status, error.rule, message) from None
    except Fault as error:
        raise FaultError(Code.ACLNN.ending(f"call {api} has no defined result: {error}")) from None
    except NotModelled as error:
        raise not_modelled(f"{api}: {str(error).removeprefix('not modelled: ')}") from None


def call(
    op: Op, arguments: Mapping[str, Tensor | Sequence[Tensor] | None], **attrs: object
) -> None:
    tensors: dict[str, Tensor | None] = op.arguments(arguments)
    views = {name: tensor.descriptor for name, tensor in tensors.items() if tensor}
    meant = with_nd_mx_scale(op.bind(views, attrs))
    outcome = session.device().attempt(op, tensors, meant.attrs)
    with as_torch_errors(op.name):
        outcome.raise_unless_run()
    for found in outcome.plan.quirks + outcome.plan.warnings:
        if found.rule not in _ONLY_TRACED:
            hint = f"; {found.hint}" if found.hint else ""
            warn(f"{found.rule}: {found.message}{hint}", QuirkWarning)
    for link in session.take_links():
        warn(f"{link.rule}: {link.message}; {link.hint}", QuirkWarning)
