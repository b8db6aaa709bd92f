"""Compares the format tag and the storage shape in a dump's header with the model's."""

from math import prod
from typing import cast

from davsim.compare import Diagnosis
from davsim.files import StoredTensor
from davsim.model import Descriptor, DType, Format, Shape

_PLAIN_TAG_OF_RANK = {3: Format.NCL, 4: Format.NCHW, 5: Format.NCDHW}
"""What torch_npu calls a row-major tensor of each rank. Any other is ND."""
_ADVICE = "The next op reads the label, so it must describe the bytes."


def stated_shape(stored: StoredTensor) -> Shape | None:
    """Return the storage shape in an operator dump's header, even if the payload is cut."""
    stated = stored.stated or {}
    if stored.format is None or "format_code" not in stated:
        return None
    return cast(Shape, stated["shape"])


def contradiction(tensor: Descriptor, stored: StoredTensor) -> Diagnosis | None:
    """Return how a dumped tensor's header contradicts a descriptor, or None if it does not."""
    shape = stated_shape(stored)
    if shape is None or stored.format is None:
        return None
    stated = stored.stated or {}
    is_plain_bytes = tensor.dtype is DType.UINT8 and tensor.rank <= 1
    if stored.dtype is None and stated["dtype_code"] and not is_plain_bytes:
        text = f"The dump gives the dtype number {stated['dtype']}, and the model {tensor.dtype}."
        return Diagnosis(id="dtype-mislabelled", observation=text, advice=_ADVICE)
    dtype = stored.dtype or tensor.dtype
    if not _same_tag(tensor, stored.format, dtype):
        text = f"The dump tags it {stated['format']}, and the model {tensor.format}."
    elif not _same_storage(tensor, shape, stored.dtype):
        needed = list(tensor.storage_shape)
        text = f"The dump gives the storage shape {list(shape)}, and the model {needed}."
    else:
        return None
    return Diagnosis(id="format-label-wrong", observation=text, advice=_ADVICE)


def _same_tag(tensor: Descriptor, tag: Format, dtype: DType) -> bool:
    """Whether a dump's format tag means the same layout as the descriptor's.

    Two NZ tags do if their strips are equally wide. ND is the same as torch_npu's tag for that
    rank.
    """
    if tag is tensor.format:
        return True
    if tag.is_nz and tensor.format.is_nz and dtype.bits:
        return tag.strip_bits(dtype) == tensor.format.strip_bits(tensor.dtype)
    return {tag, tensor.format} == {Format.ND, _PLAIN_TAG_OF_RANK.get(tensor.rank)}


def _same_storage(tensor: Descriptor, shape: Shape, label: DType | None) -> bool:
    """Whether a dump's shape, in elements of the dtype `label`, describes the tensor's storage.

    A shape that the dump does not know contradicts nothing.
    """
    is_unknown = min(shape, default=0) < 0 or (not shape and label is None)
    if is_unknown or shape == tensor.storage_shape:
        return True
    dtype = label or tensor.dtype
    if tensor.format.private:
        return _fractals(shape, dtype) == _fractals(tensor.storage_shape, tensor.dtype)
    if shape and dtype.nbytes(prod(shape)) != tensor.nbytes:
        return False
    # A caller may state a plain storage as its view, in the order of memory, or flat.
    by_stride = sorted(zip(tensor.strides, tensor.shape, strict=True), reverse=True)
    ours = (tensor.storage_shape, tensor.shape, tuple(size for _, size in by_stride))
    if _is_flat(shape) or all(map(_is_flat, ours)):
        return True
    return _in_bits(shape, dtype) in [_in_bits(each, tensor.dtype) for each in ours]


def _is_flat(shape: Shape) -> bool:
    """Whether at most one axis is longer than 1."""
    return sum(size > 1 for size in shape) <= 1


def _fractals(shape: Shape, dtype: DType) -> Shape:
    """Normalise a fractal shape: drop the 1s of its batch, and count the last axis in bits.

    A 1 among the last four axes stays, because it shows which axis is which.
    """
    *blocks, row = (1, 1, 1, 1, *shape)[-4:]
    return (*(size for size in shape[:-4] if size != 1), *blocks, row * dtype.bits)


def _in_bits(shape: Shape, dtype: DType) -> Shape:
    """Normalise a plain shape: drop its 1s, and count the last axis in bits.

    Packed values then have the same shape in any container dtype.
    """
    *outer, row = [size for size in shape if size != 1] or [1]
    return (*outer, row * dtype.bits)
