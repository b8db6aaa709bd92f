"""Two storages of one tensor, side by side: where they differ and what lies there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from davsim.model import (
    Array,
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    Layout,
    codes_at,
    decode,
    map_blocks,
)

from .expected import Expected
from .relayout import relayout
from .results import Counts, Difference, Region

WINDOW_BYTES = 1 << 19

_Columns = dict[str, Sequence[Any]]
"""Some fields of `Difference`, each with its value for several elements."""


def windows(size: int) -> list[slice]:
    """Cut a length into slices that fit the cache."""
    return [slice(start, min(start + WINDOW_BYTES, size)) for start in range(0, size, WINDOW_BYTES)]


def same(left: Bytes, right: Bytes) -> bool:
    """Whether two arrays of one length are equal. Words are several times faster than bytes."""
    words = left.size - left.size % 8
    if (left[:words].view(np.uint64) != right[:words].view(np.uint64)).any():
        return False
    return not (left[words:] != right[words:]).any()


@dataclass(frozen=True)
class Pair:
    """The expected and the actual bytes of one tensor. `source` says what else is known."""

    source: Expected
    expected: Bytes
    actual: Bytes
    actual_dtype: DType | None = None
    """The label on the actual bytes, when it contradicts the expected one."""

    @property
    def tensor(self) -> Descriptor:
        return self.source.descriptor

    @property
    def dtype(self) -> DType:
        """The dtype that elements are cut by: bytes, where the packing is not modelled."""
        bits = self.tensor.dtype.bits
        return self.tensor.dtype if bits in (4, 8, 16, 32, 64) else DType.UINT8

    @property
    def common(self) -> int:
        """The length that both sides have, in bytes."""
        return min(self.expected.size, self.actual.size)

    @property
    def ends_in_half_a_byte(self) -> bool:
        return self.dtype.bits == 4 and self.tensor.storage_numel % 2 == 1

    @cached_property
    def prior(self) -> Bytes | None:
        """What the storage held before it was written, if that is known."""
        prior = self.source.prior() if self.source.prior else None
        if prior is None or prior.size != self.expected.size:
            return None
        return prior

    @cached_property
    def first_offsets(self) -> list[int]:
        """The offset of the first differing byte, in a list that is empty if none differs."""
        return [difference.byte for difference in self.differences(1)]

    @cached_property
    def layout(self) -> Layout | None:
        """Where the elements lie, or None if the descriptor does not say."""
        if self.tensor.format.is_nz and self.tensor.shape == self.tensor.storage_shape:
            return None  # A dump gives the storage shape alone.
        try:
            layout = Layout.of(self.tensor)
        except DavsimError:
            return None
        if self.dtype is not self.tensor.dtype or self.tensor.empty:
            return None
        if self.tensor.format.private:
            if self.tensor.numel > self.tensor.storage_numel:  # `last` could pass 64 bits.
                return None
            last = layout.elements(np.subtract(layout.shape, 1))
            return layout if layout.offset >= 0 and last < self.tensor.storage_numel else None
        return layout if self.tensor.in_bounds else None

    @property
    def gaps(self) -> Region:
        """What the storage is called where no element lies."""
        return "padding" if self.tensor.format.private else "outside"

    def data_mask(self) -> Bytes | None:
        """Return the bits that belong to logical elements, or None if all do. It is not cached."""
        layout, tensor = self.layout, self.tensor
        if layout is None or (tensor.numel == tensor.storage_numel and layout.nested):
            return None
        return self.mask_of(layout)

    def mask_of(self, *layouts: Layout, size: int = 0) -> Bytes:
        """Return a storage in which the elements of some layouts have all their bits set."""
        mask = np.zeros(size or self.expected.size, np.uint8)
        for layout in layouts:
            shape = layout.shape
            # One row of ones is read again and again, along the axis that is fastest to write.
            unit_axes = [d for d, a in enumerate(layout.axes) if 1 in (a.stride, a.inner)]
            along = max(unit_axes, default=0)
            ones = np.full(self.dtype.nbytes(max(shape, default=1)), 0xFF, np.uint8)
            repeated = Layout.strided(shape, tuple(int(d == along) for d in range(len(shape))))
            relayout(ones, repeated, mask, layout, self.dtype)
        return mask

    def flips(self, window: slice, predicted: Bytes | None = None) -> Bytes:
        """Return the bits of a window that differ from the expected, or the `predicted`, bytes.

        Bytes that were never written count as equal.
        """
        wanted = self.expected if predicted is None else predicted
        flips = wanted[window] ^ self.actual[window]
        holes = self.source.unwritten.within(window.start, window.stop)
        if holes:
            flips[holes.mask(flips.size)] = 0
        if window.stop == self.expected.size and self.ends_in_half_a_byte:
            flips[-1:] &= 0x0F  # The last half byte is no part of the tensor.
        return flips

    @cached_property
    def differing_windows(self) -> list[slice]:
        """The windows in which some byte differs, written or not."""
        every = windows(self.common)
        equal = map_blocks(lambda w: same(self.expected[w], self.actual[w]), every, self.common)
        return [window for window, agrees in zip(every, equal, strict=True) if not agrees]

    @cached_property
    def counts(self) -> Counts:
        """The differing bytes, counted by where they lie."""
        if not self.differing_windows:
            return Counts()
        mask, unwritten = self.data_mask(), self.source.unwritten

        def count(window: slice) -> tuple[int, int, int]:
            flips = self.flips(window)
            written = np.count_nonzero(flips)
            data = written if mask is None else np.count_nonzero(flips & mask[window])
            never = 0
            holes = unwritten.within(window.start, window.stop)
            if holes:
                differs = self.expected[window] != self.actual[window]
                never = int(np.count_nonzero(differs & holes.mask(flips.size)))
            return int(data), int(written - data), never

        counted = map_blocks(count, self.differing_windows, self.common)
        data, gaps, never = map(sum, zip(*counted, strict=True))
        return Counts(data, never_written=never, **{self.gaps: gaps})

    @property
    def differing(self) -> int:
        """How many written bytes differ."""
        return self.counts.data + self.counts.padding + self.counts.outside

    @property
    def written_bytes(self) -> int:
        """How many bytes are compared: those that both sides have, and that were written."""
        return self.common - self.source.unwritten.within(0, self.common).size

    def differences(self, most: int) -> list[Difference]:
        """Locate the first differing bytes, at most `most` of them."""
        found: list[Difference] = []
        for window in self.differing_windows:
            offsets = np.flatnonzero(self.flips(window))[: most - len(found)] + window.start
            found += [self._difference(byte) for byte in offsets.tolist()]
            if len(found) == most:
                break
        return found

    def _difference(self, byte: int) -> Difference:
        element = byte * 8 // self.dtype.bits
        low_nibble_agrees = not (self.expected[byte] ^ self.actual[byte]) & 0x0F
        if self.dtype.bits == 4 and low_nibble_agrees:
            element += 1
        return self.describe(np.array([element]), [byte])[0]

    def describe(self, elements: Array, offsets: list[int] | None = None) -> list[Difference]:
        """Say where some storage elements lie, what each side holds there and who wrote them.

        `offsets` are the bytes to report for them; by default, the first of each element.
        """
        offsets = offsets or (elements * self.dtype.bits // 8).tolist()
        columns = {
            "byte": offsets,
            **self._places(elements),
            **self._contents(elements, "expected", self.expected),
            **self._contents(elements, "actual", self.actual),
            **self._writers(offsets),
        }
        rows = zip(*columns.values(), strict=True)
        return [Difference(**dict(zip(columns, row, strict=True))) for row in rows]

    def _places(self, elements: Array) -> _Columns:
        tensor = self.tensor
        columns: _Columns = {}
        if self.dtype.bits == 4:
            columns["nibble"] = ["high" if element % 2 else "low" for element in elements.tolist()]
        if self.layout is not None:
            index, real = (part.tolist() for part in self.layout.indices(elements))
            columns["index"] = [tuple(i) if ok else None for i, ok in zip(index, real, strict=True)]
            columns["region"] = ["data" if ok else self.gaps for ok in real]
        in_storage = tensor.storage_shape and elements.max() < tensor.storage_numel
        if self.dtype is tensor.dtype and in_storage:
            stored = np.transpose(np.unravel_index(elements, tensor.storage_shape))
            columns["storage_index"] = list(map(tuple, stored.tolist()))
        return columns

    def _contents(self, elements: Array, side: str, storage: Bytes) -> _Columns:
        """Return the codes and the values on one side. They are None past its end."""
        held = np.flatnonzero(elements < storage.size * 8 // self.dtype.bits)
        found = codes_at(storage, elements[held], self.dtype)
        codes, values = np.full((2, elements.size), None, object)
        codes[held] = found.tolist()
        if self.dtype is self.tensor.dtype:
            values[held] = spelled(found, self.dtype)
        return {f"{side}_code": codes.tolist(), f"{side}_value": values.tolist()}

    def _writers(self, offsets: list[int]) -> _Columns:
        if self.source.writers is None or max(offsets) >= self.expected.size:
            return {}
        step, core, thread, kernels = self.source.writers(np.array(offsets))
        columns: _Columns = {"kernel": [kernels.get(each) for each in np.asarray(step).tolist()]}
        for key, numbers in (("step", step), ("core", core), ("thread", thread)):
            columns[key] = [None if n < 0 else n for n in np.asarray(numbers).tolist()]
        return columns


def spelled(codes: Array, dtype: DType) -> list[str] | list[None]:
    """Return the values of codes as text, or None for a dtype that cannot be decoded."""
    try:
        return [str(value).removesuffix(".0") for value in decode(codes, dtype)]
    except DavsimError:
        return [None] * codes.size
