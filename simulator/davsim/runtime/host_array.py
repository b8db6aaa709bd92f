"""What an array from the host means as a tensor."""

from collections.abc import Iterable
from math import prod
from warnings import warn

import numpy as np
from numpy.typing import ArrayLike

from davsim.model import (
    Array,
    Bytes,
    Descriptor,
    DType,
    Format,
    InputError,
    nz_storage_shape,
    pack,
    parse_shape,
    row_major,
    swap_last,
)
from davsim.model.arrays import carries, narrow_exactly


def as_storage(
    values: ArrayLike | bytes,
    dtype: DType | str | None,
    shape: Iterable[int] | None,
    strides: Iterable[int] | None,
    offset: int,
    format: Format | str,
    storage_shape: Iterable[int] | None,
    c0_axis: int | None,
) -> tuple[Descriptor, Bytes]:
    """Return the descriptor and the storage bytes for the arguments of `Device.tensor`.

    The array, in row-major order, is the storage. Its values are never rounded.
    """
    is_bytes = isinstance(values, bytes | bytearray | memoryview)
    array = np.frombuffer(values, np.uint8) if is_bytes else np.asarray(values)  # type: ignore[arg-type]
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    own = DType.of_array(array.dtype)
    wanted = own if dtype is None else DType.parse(dtype)
    holds_bits = wanted is own or carries(own, wanted, "array")
    holds_bytes = holds_bits and own is DType.UINT8 and wanted is not own
    if shape is None and holds_bytes and wanted.bits != 8:
        raise InputError(f"give the shape of the {wanted} tensor that these bytes hold")
    sizes = array.shape if shape is None else parse_shape(shape)
    tag = Format.parse(format)
    if storage_shape is None and tag.is_nz:
        stored = swap_last(sizes) if c0_axis == -2 else sizes
        storage_shape, c0_axis = nz_storage_shape(stored, tag.c0(wanted)), c0_axis or -1
    elif storage_shape is None and (strides is not None or offset):
        count = array.size * 8 // wanted.bits if holds_bytes else array.size
        storage_shape = sizes if count == prod(sizes) else (count,)
    tensor = Descriptor.of(wanted, sizes, strides, offset, tag, storage_shape, c0_axis)
    _refuse_reordered(array, tensor, holds_bytes)
    if holds_bytes and array.size == tensor.nbytes:
        return tensor, pack(array, DType.UINT8)
    if array.size != tensor.storage_numel or (holds_bytes and wanted.bits != 4):
        raise InputError(
            f"{tensor} has {tensor.storage_numel} elements in {tensor.nbytes} bytes, but the "
            f"array is {array.dtype} {list(array.shape)}"
        )
    if holds_bytes and array.max(initial=0) > 15:
        raise InputError(
            f"the array has one byte for each element of {tensor}, but holds values above 15; "
            f"packed data would be {tensor.nbytes} bytes"
        )
    codes = array.view(own.code_type)
    if holds_bits:
        return tensor, pack(codes, wanted)
    storage = pack(narrow_exactly(codes, own, wanted), wanted)
    _warn_if_a_file_differs(pack(codes, own), own, storage, wanted)
    return tensor, storage


def _warn_if_a_file_differs(given: Bytes, own: DType, storage: Bytes, wanted: DType) -> None:
    """The array was read as values. Warn if the same array in a file would be read as bits."""
    bits_in_a_file = carries(own, wanted, "file") and given.size == storage.size
    if bits_in_a_file and not np.array_equal(given, storage):
        warn(
            f"the {own} array is read as {wanted} values, but in a file it would be read as their "
            "bits; pass array.view(np.uint8) for bits, or array.astype(np.float32) for values",
            stacklevel=4,
        )


def _refuse_reordered(array: Array, tensor: Descriptor, holds_bytes: bool) -> None:
    """Catch the ways in which a transposed array would be misread in silence."""
    packed = holds_bytes and tensor.dtype.bits == 4 and array.size == tensor.nbytes
    is_matrix = array.ndim >= 2 and min(array.shape[-2:]) > 1
    if packed and is_matrix and abs(array.strides[-2]) == 1:
        raise InputError(
            "the array is a transposed view of packed bytes, and copying it in row-major order "
            "would scramble the pairs; pass it untransposed, and take .T of the tensor"
        )
    if tensor.dense and not tensor.format.private and array.ndim == tensor.rank == 2:
        flipped = (tensor.shape[1], tensor.shape[0] // (2 if packed else 1))
        if array.shape == flipped and array.shape[0] != tensor.shape[0] and 1 not in array.shape:
            raise InputError(
                f"the array has shape {list(array.shape)}, the transpose of {tensor}; describe it "
                "as it is stored, and take .T of the tensor"
            )
    logical = array.shape == tensor.shape and tensor.storage_shape == tensor.shape
    if logical and tensor.strides != row_major(tensor.shape) and not array.flags.c_contiguous:
        raise InputError(
            "the array is the storage, and strides apply on top of it; pass it untransposed"
        )
