"""How to read a file's payload as the tensor that is expected.

Tools save one tensor in many forms: its storage, the same bytes under a container dtype, its
logical values in row-major order, one 4-bit value to a byte, or values widened to a float.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from davsim.files import StoredTensor
from davsim.model import (
    Array,
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    Layout,
    Ranges,
    Shape,
    decode,
    encode,
    pack,
    row_major,
    unpack,
)

from .expected import Expected
from .pair import Pair
from .relayout import relayout
from .results import Basis

_FOUR_BIT_CONTAINERS = {DType.UINT8, DType.INT8, DType.INT32, DType.FLOAT}
_BYTES = {DType.UINT8, DType.INT8}
_WORDS = {DType.UINT16, DType.INT16, DType.UINT32, DType.INT32}
_WIDE = {DType.FLOAT, DType.DOUBLE}


class Reading(NamedTuple):
    pair: Pair
    basis: Basis
    notes: tuple[str, ...] = ()


def readings(source: Expected, expected: Bytes, stored: StoredTensor) -> Iterator[Reading]:
    """The ways to read a payload that its labels leave open: at least one."""
    assert stored.load is not None
    tensor, payload, notes = source.descriptor, stored.load(), list[str]()
    if stored.dtype and stored.shape and 0 < (need := stored.dtype.nbytes(prod(stored.shape))):
        if payload.size > need:
            notes.append(f"{payload.size - need:,} bytes past the file's shape were left out")
        payload = payload[:need]
    values = _values(tensor, stored, payload)
    if values is not None and values.dtype is not tensor.dtype:
        notes.append(
            f"some values are not {tensor.dtype}, so both sides are shown as {values.dtype}"
        )
        logical = stored.shape == tensor.shape
        pair = _dense(Pair(source, expected, payload), values.dtype, logical)
        yield Reading(pair, "logical", tuple(notes))
        return
    if values is not None:
        payload = values.packed
        notes.append(values.note)
    agrees = values is not None or labels_agree(tensor.dtype, stored)
    pair = Pair(source, expected, payload, None if agrees else stored.dtype)
    if agrees and values is None and stored.dtype not in (None, tensor.dtype, DType.UNDEFINED):
        notes.append(f"the file holds the {tensor.dtype} bytes as {stored.dtype}")
    if not (_shows_view(pair, stored) and (moved := _from_logical(pair))):
        yield Reading(pair, "bytes" if values is None else "logical", tuple(notes))
        return
    note = "the file holds logical values, so the layout and the padding were not compared"
    yield Reading(moved, "logical", (*notes, note))
    if payload.size == expected.size and not is_logical(stored):
        yield Reading(pair, "bytes" if values is None else "logical", tuple(notes))


def is_logical(stored: StoredTensor) -> bool:
    """Whether the file type holds logical values whatever the layout on the device was."""
    return bool(getattr(stored, "logical", False))


def labels_agree(dtype: DType, stored: StoredTensor) -> bool:
    """Whether the file's dtype is `dtype`, or a usual way to carry its bytes."""
    label = stored.dtype
    if label is None or label is dtype or DType.UNDEFINED in (label, dtype):
        return True
    for narrow, container in ((dtype, label), (label, dtype)):
        if narrow.bits == 4 and container in _FOUR_BIT_CONTAINERS:
            return True
        if narrow in (DType.FLOAT8_E8M0, DType.HIFLOAT8) and container in _BYTES:
            return True
    if stored.format is not None and not is_logical(stored):
        return False  # A device's own label.
    # An array library has no name for some dtypes, and flat bytes claim none.
    unnamed = dtype.native is None and label in _BYTES | _WORDS and label.bits in (8, dtype.bits)
    return unnamed or (label is DType.UINT8 and len(stored.shape or ()) == 1)


class _Values(NamedTuple):
    packed: Bytes
    dtype: DType
    note: str = ""


def _values(tensor: Descriptor, stored: StoredTensor, payload: Bytes) -> _Values | None:
    """The codes of an array with one widened or unpacked item for each element."""
    dtype, label = tensor.dtype, stored.dtype
    if label is None or stored.shape is None or dtype.native is not None or not label.bits:
        return None
    if stored.format is not None and not is_logical(stored):
        return None
    count = prod(stored.shape)
    if count not in (tensor.numel, tensor.storage_numel) or payload.size * 8 < count * 8:
        return None
    if payload.size == tensor.nbytes and count != tensor.storage_numel and count != tensor.numel:
        return None
    if dtype.bits == 4 and (label is dtype or label in _BYTES) and payload.size == count > 1:
        if payload.size == tensor.nbytes and stored.shape not in (
            tensor.shape,
            tensor.storage_shape,
        ):
            return None  # Packed storage that happens to be as long as the unpacked view.
        codes = payload + np.uint8(8) if dtype is DType.INT4 and label is DType.INT8 else payload
        if codes.max() < 16:
            return _Values(pack(payload, dtype), dtype, "the file holds one value to a byte")
        return None
    if label not in _WIDE and not (dtype.bits == 4 and label in (DType.FLOAT16, DType.BF16)):
        return None
    if payload.size != label.nbytes(count):
        return None
    numbers = decode(unpack(payload, label), label)
    try:
        codes = encode(numbers, dtype)
    except DavsimError:
        return _Values(payload, label)
    if not np.array_equal(decode(codes, dtype), numbers, equal_nan=True):
        return _Values(payload, label)
    return _Values(pack(codes, dtype), dtype, f"the file holds the values widened to {label}")


def _shows_view(pair: Pair, stored: StoredTensor) -> bool:
    """Whether the payload may be the view in row-major order, and the storage is not that."""
    tensor = pair.tensor
    if pair.layout is None or stored.shape is None or pair.actual_dtype is not None:
        return False
    if stored.format is not None and not is_logical(stored):
        return False
    if tensor.dense and not tensor.format.private and tensor.numel == tensor.storage_numel:
        return False
    bits = (stored.dtype or tensor.dtype).bits
    shapes = {stored.shape, _unpacked(stored.shape, bits // tensor.dtype.bits)}
    wanted = _squeezed(tensor.shape)
    return pair.actual.size == tensor.dtype.nbytes(tensor.numel) and wanted in map(
        _squeezed, shapes
    )


def _unpacked(shape: Shape, per_item: int) -> Shape:
    return (*shape[:-1], shape[-1] * per_item) if shape else shape


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _from_logical(pair: Pair) -> Pair:
    """The actual values put in the expected layout, so that offsets and writers hold."""
    assert pair.layout is not None
    if not pair.layout.nested:  # Elements share storage, so one would hide another.
        return _dense(pair, pair.dtype, logical=True)
    storage, shape = pair.expected.copy(), pair.tensor.shape
    relayout(pair.actual, Layout.strided(shape, row_major(shape)), storage, pair.layout, pair.dtype)
    return replace(pair, actual=storage)


def _dense(pair: Pair, dtype: DType, logical: bool) -> Pair:
    """The expected view or storage as a row-major tensor of `dtype`, to meet the actual one."""
    source, tensor = pair.source, pair.tensor
    stored = Layout.strided(tensor.storage_shape, row_major(tensor.storage_shape))
    layout = pair.layout if logical and pair.layout else stored
    codes = layout.read(pair.expected, tensor.dtype)
    if dtype is not tensor.dtype:
        codes = encode(decode(codes, tensor.dtype), dtype)

    def origin(offsets: Array) -> Array:
        index = np.unravel_index(np.minimum(offsets * 8 // dtype.bits, codes.size - 1), codes.shape)
        return layout.elements(np.stack(index, -1)) * tensor.dtype.bits // 8

    expected, writers, holes = pack(codes, dtype), source.writers, source.unwritten
    moved = Expected(
        name=source.name,
        descriptor=Descriptor.of(dtype, layout.shape),
        load=lambda: expected,
        unwritten=holes and Ranges.from_mask(holes.contains(origin(np.arange(expected.size)))),
        exact=source.exact,
        writers=writers and (lambda offsets: writers(origin(offsets))),
    )
    return Pair(moved, expected, pair.actual)
