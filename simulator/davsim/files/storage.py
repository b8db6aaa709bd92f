"""From a payload as people save it to the storage bytes of a descriptor. Nothing is rounded."""

from math import prod

import numpy as np

from davsim.model import (
    Array,
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    InputError,
    Layout,
    Shape,
    align,
    pack,
    swap_last,
    unpack,
)
from davsim.model.arrays import carries, narrow_exactly

from .record import StoredTensor

_MSACCUCMP_NAN = 480.0
"""msaccucmp writes the two NaN codes of FLOAT8_E4M3FN as the numbers that their fields spell."""


def storage_for(stored: StoredTensor, descriptor: Descriptor) -> Bytes:
    """The storage of `descriptor` from a payload, which holds that storage or the view's values."""
    payload = stored.payload()
    try:
        if not holds_view(stored, descriptor):
            _check_same_layout(stored, descriptor)
            return _packed(stored, payload, descriptor.dtype, descriptor.storage_shape)
        return _laid_out(_view_codes(stored, payload, descriptor), descriptor)
    except DavsimError as error:
        raise type(error)(f"{stored.label}: {error}") from None


def holds_view(stored: StoredTensor, tensor: Descriptor) -> bool:
    """Whether the payload is the view's values in row-major order, and differs from the storage.

    A payload is the storage unless it has the view's shape and the storage cannot have that shape.
    """
    if stored.address is not None or (stored.format and stored.format.private):
        return False
    axis = _packing_axis(stored, tensor)
    if axis is None:
        return False
    if tensor.format.private:
        return tensor.shape != tensor.storage_shape
    if tensor.numel != tensor.storage_numel:
        return True
    if tensor.dense:
        return axis == -2 and stored.strided
    return stored.strided or _packing_axis(stored, tensor.as_dense(_memory_shape(tensor))) != -1


def _packing_axis(stored: StoredTensor, tensor: Descriptor) -> int | None:
    """If the payload has the view's shape, the axis along which its items pack several values."""
    if stored.element_shape == tensor.shape:
        return stored.packed_axis or -1
    if stored.shape is None or stored.packed_axis or tensor.dtype.bits != 4 or not tensor.numel:
        return None
    per_item = stored.size * 2 // max(1, prod(stored.shape))
    for axis in (-1, -2)[: len(stored.shape)]:
        sizes = list(stored.shape)
        sizes[axis] *= per_item
        if tuple(sizes) == tensor.shape and (axis == -1 or per_item == 2):
            return axis
    return None


def _memory_shape(tensor: Descriptor) -> Shape:
    dims = sorted(zip(tensor.strides, tensor.shape, strict=True), key=lambda dim: -dim[0])
    return tuple(size for _, size in dims)


def _check_same_layout(stored: StoredTensor, tensor: Descriptor) -> None:
    """Refuses a payload of the right size whose elements are plainly in another order."""
    found, wanted = stored.format, tensor.format
    if stored.logical and wanted.private and len(stored.shape or ()) < 4:
        raise InputError(f"it holds ND values of shape {list(stored.shape or ())}, not {tensor}")
    if found and not stored.logical and (found.private or wanted.private) and found is not wanted:
        dtype = stored.widened_from or stored.dtype or tensor.dtype
        both_nz = found.is_nz and wanted.is_nz
        if not both_nz or found.strip_bits(dtype) != wanted.strip_bits(tensor.dtype):
            raise InputError(f"it is in format {found}, but the tensor is {tensor}")
    if wanted.private or not tensor.dense or tensor.rank < 2 or 1 in tensor.shape[-2:]:
        return
    flipped = tensor.as_dense(swap_last(tensor.shape))
    fits = _packing_axis(stored, tensor) == -1 or stored.element_shape == tensor.storage_shape
    if not fits and _packing_axis(stored, flipped) == -1:
        raise InputError(
            f"it has shape {list(stored.shape or ())}, the transpose of {tensor}: "
            f"transpose the array, or give the view strides {list(flipped.T.strides)}"
        )
    if not fits and _packing_axis(stored, tensor) == -2:
        raise InputError(
            f"it has shape {list(stored.shape or ())}, so its codes are packed down the columns, "
            f"but those of {tensor} are packed along the rows"
        )


def _view_codes(stored: StoredTensor, payload: Bytes, tensor: Descriptor) -> Array:
    if _packing_axis(stored, tensor) == -2 and stored.shape:
        pairs = payload.reshape(stored.shape).swapaxes(-1, -2)
        return unpack(pairs, tensor.dtype).reshape(swap_last(tensor.shape)).swapaxes(-1, -2)
    codes = unpack(_packed(stored, payload, tensor.dtype, tensor.shape), tensor.dtype)
    return codes[: tensor.numel].reshape(tensor.shape)


def _laid_out(codes: Array, tensor: Descriptor) -> Bytes:
    layout = Layout.of(tensor)
    storage = layout.write(codes, tensor.dtype, tensor.storage_numel)
    may_overlap = not tensor.format.private and not tensor.permuted_dense
    if may_overlap and not np.array_equal(layout.read(storage, tensor.dtype), codes):
        raise InputError(
            f"elements of {tensor} share memory, but the file's values for them differ"
        )
    return storage


def _packed(stored: StoredTensor, payload: Bytes, dtype: DType, shape: Shape) -> Bytes:
    """The elements of `shape` in `dtype`, in the payload's order."""
    count, found = prod(shape), stored.dtype
    need = dtype.nbytes(count)
    if found is None:
        return _untyped(stored, payload, dtype, shape)
    held = payload.size * 8 // max(1, found.bits)
    if stored.element_shape is not None and prod(stored.element_shape) <= held:
        held = prod(stored.element_shape)
        payload = payload[: found.nbytes(held)]
    as_container = found.bits == 4 and carries(dtype, found, "file")
    same_bits = found is dtype or carries(found, dtype, "file") or as_container
    if same_bits and payload.size == need and (found.bits != dtype.bits or held == count):
        return payload
    if held != count:
        raise _wrong_size(
            f"{held:,} {found} values ({payload.size:,} bytes)", held, count, dtype, shape
        )
    if found is DType.UINT8 and dtype.bits == 4:
        return _one_to_a_byte(payload, dtype)
    widened_fp8 = (found, dtype) == (DType.DOUBLE, DType.FLOAT8_E4M3FN) and stored.role != "tensor"
    nan = _MSACCUCMP_NAN if widened_fp8 else None
    return pack(narrow_exactly(unpack(payload, found)[:count], found, dtype, nan), dtype)


def _untyped(stored: StoredTensor, payload: Bytes, dtype: DType, shape: Shape) -> Bytes:
    count = prod(shape)
    need, size = dtype.nbytes(count), payload.size
    if size == need:
        return payload
    if dtype.bits == 4 and size == count:
        signed = payload.view(np.int8)
        if dtype is DType.INT4 and -8 <= signed.min() <= signed.max() <= 7:
            return pack(payload & 15, dtype)
        if payload.max() < 16 or size not in _padded_sizes(need):
            return _one_to_a_byte(payload, dtype)
    # Twice the size may be padding or a wider dtype. Only a blank tail tells.
    maybe_wider = size in (2 * need, 4 * need, 8 * need) and np.ptp(payload[need:]) > 0
    if stored.shape is None and size in _padded_sizes(need) and not maybe_wider:
        return payload[:need]
    raise _wrong_size(f"{size:,} bytes", size, need, dtype, shape)


def _padded_sizes(need: int) -> set[int]:
    """What `aclrtMalloc` and PyTorch's allocator round a request up to."""
    steps = (32, 64, 512, 2 << 20) if need > 1 << 20 else (32, 64, 512)
    return {align(need + guard, step) for guard in (0, 32) for step in steps} | {need + 32}


def _one_to_a_byte(payload: Bytes, dtype: DType) -> Bytes:
    if payload.max(initial=0) > 15:
        at = int(np.argmax(payload > 15))
        raise InputError(
            f"its {payload.size:,} bytes would be one {dtype} code each, but byte {at:,} is "
            f"{payload[at]:#04x}; if the codes are packed, the shape needs twice the elements "
            f"(it takes {dtype.nbytes(payload.size):,} bytes)"
        )
    return pack(payload, dtype)


def _wrong_size(holds: str, found: int, need: int, dtype: DType, shape: Shape) -> InputError:
    if found and need and max(found, need) / min(found, need) in (2, 4, 8, 16):
        ratio = f"{found // need} times" if found > need else f"1/{need // found} of"
        reason = f"that is {ratio} the size, so the dtype or the packing is probably another"
    elif shape and shape[0] and found and found % max(1, need // shape[0]) == 0:
        reason = f"it would fit shape {[found // max(1, need // shape[0]), *shape[1:]]}"
    elif found < need:
        reason = "the file is cut short, or the shape is too large"
    else:
        reason = "the shape is too small, or the file has a header or NZ padding"
    count = prod(shape)
    return InputError(
        f"it holds {holds}, but {dtype} {list(shape)} needs {count:,} values "
        f"({dtype.nbytes(count):,} bytes): {reason}"
    )
