"""How to read a file's payload as the tensor that is expected.

Tools save one tensor in many forms: its storage, the same bytes under a container dtype, its
logical values in row-major order, one 4-bit value to a byte, or values widened to a float.
"""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from davsim.files import StoredTensor, holds_view, storage_for
from davsim.model import (
    Array,
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    Layout,
    Ranges,
    decode,
    encode,
    pack,
    row_major,
    unpack,
)
from davsim.model.arrays import carries

from .expected import Expected
from .pair import Pair
from .results import Basis

_FLOATS = {DType.FLOAT16, DType.BF16, DType.FLOAT, DType.DOUBLE}

LAYOUT_UNSEEN = "the file holds logical values, so layout and padding were not compared"


class Reading(NamedTuple):
    """A payload brought into the expected tensor's form, and what was done to it on the way."""

    pair: Pair
    basis: Basis
    notes: tuple[str, ...] = ()


def best_reading(source: Expected, expected: Bytes, stored: StoredTensor) -> Reading:
    """Read a payload in the way that agrees best, among those that its labels leave open."""
    return min(_readings(source, expected, stored), key=lambda one: one.pair.differing)


def _readings(source: Expected, expected: Bytes, stored: StoredTensor) -> list[Reading]:
    tensor, as_storage = source.descriptor, _as_storage(source, expected, stored)
    converted = _one_item_each(tensor, stored)
    if not converted and (as_storage.pair.actual_dtype or _from_device(stored)):
        return [as_storage]

    # An array in the view's shape may be the values, or the storage under that shape.
    as_view = stored if tensor.dense else replace(stored, strided=True)
    is_view = holds_view(as_view, tensor)
    may_be_storage = not (stored.logical or stored.strided)
    if is_view and as_storage.pair.layout is None and tensor.format.is_nz:
        Layout.of(tensor)  # Raises an error that says what it needs to know.
    tried = []
    if converted or is_view:
        tried.append(_as_values(as_storage.pair, as_view, is_view))
    if converted and is_view and may_be_storage and tensor.numel == tensor.storage_numel:
        tried.append(_as_values(as_storage.pair, replace(stored, shape=(tensor.numel,)), False))
    readings = [reading for reading in tried if reading is not None]
    if not readings or (may_be_storage and not converted and stored.size == expected.size):
        readings.append(as_storage)
    return readings


def holds_values(tensor: Descriptor, stored: StoredTensor) -> bool:
    """Whether the payload seems to be the tensor's values, in another form than its storage."""
    as_array = not _from_device(stored) and labels_agree(tensor.dtype, stored)
    return _one_item_each(tensor, stored) or (as_array and holds_view(stored, tensor))


def labels_agree(dtype: DType, stored: StoredTensor) -> bool:
    """Whether the file's dtype is `dtype`, or a usual way to carry its bytes."""
    label = stored.dtype
    if label is None or label is dtype or DType.UNDEFINED in (label, dtype):
        return True
    if stored.misshapen:
        return False  # A container's shape counts its own items.
    if carries(label, dtype, "dump") or carries(dtype, label, "dump"):
        return True
    if _from_device(stored):
        return False
    flat_bytes = label is DType.UINT8 and len(stored.shape or ()) == 1  # They claim no dtype.
    return flat_bytes or carries(label, dtype, "result")


def _from_device(stored: StoredTensor) -> bool:
    """Whether a payload is a device's storage as it lay in memory, as in a dump."""
    return not stored.logical and (stored.format is not None or stored.address is not None)


def _as_storage(source: Expected, expected: Bytes, stored: StoredTensor) -> Reading:
    """Take the payload as the storage's bytes, and note each label that is not the tensor's."""
    tensor, payload, label = source.descriptor, stored.payload(), stored.dtype
    notes = []
    if _from_device(stored) and label and stored.shape:
        need = label.nbytes(prod(stored.element_shape or ()))
        if need == expected.size and payload.size > need:
            notes.append(f"{payload.size - need:,} bytes past the file's own shape were left out")
            payload = payload[:need]
    # UINT8 in the very shape of an INT8 tensor is a label, and not just flat bytes.
    unsigned = (tensor.dtype, label, stored.shape) == (DType.INT8, DType.UINT8, tensor.shape)
    agrees = labels_agree(tensor.dtype, stored) and not unsigned
    if agrees and label not in (None, tensor.dtype, DType.UNDEFINED):
        notes.append(f"the file holds the {tensor.dtype} bytes as {label}")
    shapes = (tensor.shape, tensor.storage_shape)
    if label is tensor.dtype and len(stored.shape or ()) > 1 and stored.element_shape not in shapes:
        notes.append(f"the file gives the shape {list(stored.element_shape or ())}")
    found = stored.format
    if _from_device(stored) and found and found.private != tensor.format.private:
        notes.append(f"the file labels its bytes {found}, not {tensor.format}")
    wrong_label = None if agrees else label
    return Reading(Pair(source, expected, payload, wrong_label), "bytes", tuple(notes))


def _one_item_each(tensor: Descriptor, stored: StoredTensor) -> bool:
    """Whether the payload is an array with a widened or unpacked item for each element."""
    dtype, label = tensor.dtype, stored.dtype
    if stored.widened_from is not None:
        return stored.widened_from is dtype
    if stored.shape is None or dtype.native is not None or _from_device(stored):
        return False
    count = prod(stored.shape)
    if count not in (tensor.numel, tensor.storage_numel):
        return False
    if dtype.bits == 4 and stored.size == count > 1:
        return stored.size != tensor.nbytes or stored.shape == tensor.shape
    return label in _FLOATS and label.bits > dtype.bits


def _as_values(raw: Pair, stored: StoredTensor, is_view: bool) -> Reading | None:
    """Put the file's values in the expected layout, so that offsets and writers hold.

    Returns None if the payload cannot be read as values.
    """
    tensor, label = raw.tensor, stored.dtype
    notes = [LAYOUT_UNSEEN] if is_view else []
    converted = _one_item_each(tensor, stored)
    widened = converted and label in _FLOATS
    try:
        storage = storage_for(stored, tensor)
    except DavsimError:
        if not widened or label is None:
            return None
        notes.append(f"some values are not {tensor.dtype}, so both sides are shown as {label}")
        with suppress(DavsimError):
            return Reading(_widened(raw, label, is_view), "logical", tuple(notes))
        return None
    if converted:
        form = f"widened to {label}" if widened else "one to a byte"
        notes.append(f"the file holds the values {form}")
    mask = raw.data_mask() if is_view else None
    if mask is not None:  # The file has no padding or gaps, so the expected ones stand in.
        storage = (storage & mask) | (raw.expected & ~mask)
    if widened and tensor.dtype.bits >= 8:  # Widening need not keep which NaN it was.
        own, found = unpack(raw.expected, tensor.dtype), unpack(storage, tensor.dtype)
        nan = np.isnan(decode(own, tensor.dtype)) & np.isnan(decode(found, tensor.dtype))
        storage = pack(np.where(nan, own, found), tensor.dtype)
    return Reading(Pair(raw.source, raw.expected, storage), "logical", tuple(notes))


def _widened(pair: Pair, dtype: DType, is_view: bool) -> Pair:
    """Widen the expected view or storage to a row-major tensor of `dtype`, like the actual one."""
    source, tensor = pair.source, pair.tensor
    stored = Layout.strided(tensor.storage_shape, row_major(tensor.storage_shape))
    layout = pair.layout if is_view and pair.layout else stored
    codes = encode(decode(layout.read(pair.expected, tensor.dtype), tensor.dtype), dtype)

    def origin(offsets: Array) -> Array:
        """Map bytes of the widened tensor to bytes of the real storage."""
        index = np.unravel_index(offsets * 8 // dtype.bits, codes.shape)
        return np.asarray(layout.elements(np.stack(index, -1)) * tensor.dtype.bits // 8)

    expected, writers, holes = pack(codes, dtype), source.writers, source.unwritten
    wide = replace(
        source,
        prior=None,
        others=(),
        descriptor=Descriptor.of(dtype, layout.shape),
        load=lambda: expected,
    )
    if holes:
        wide_holes = Ranges.from_mask(holes.contains(origin(np.arange(expected.size))))
        wide = replace(wide, unwritten=wide_holes)
    if writers is not None:
        wide = replace(wide, writers=lambda offsets: writers(origin(offsets)))
    return Pair(wide, expected, pair.actual)
