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
    Ranges,
    codes_at,
    decode,
    map_blocks,
)

from .expected import Expected
from .relayout import relayout
from .results import Counts, Difference, Region

WINDOW_BYTES = 1 << 19


def windows(size: int) -> list[slice]:
    return [slice(start, min(start + WINDOW_BYTES, size)) for start in range(0, size, WINDOW_BYTES)]


def same(left: Bytes, right: Bytes) -> bool:
    """Whether two arrays of one length are equal. Words are several times faster than bytes."""
    words = left.size - left.size % 8
    return not (
        (left[:words].view(np.uint64) != right[:words].view(np.uint64)).any()
        or (left[words:] != right[words:]).any()
    )


@dataclass(frozen=True)
class Pair:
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
        return min(self.expected.size, self.actual.size)

    @property
    def ends_in_half_a_byte(self) -> bool:
        return self.dtype.bits == 4 and self.tensor.storage_numel % 2 == 1

    @cached_property
    def prior(self) -> Bytes | None:
        prior = self.source.prior and self.source.prior()
        return prior if prior is not None and prior.size == self.expected.size else None

    @cached_property
    def first_offsets(self) -> list[int]:
        return [difference.byte for difference in self.differences(1)]

    @cached_property
    def layout(self) -> Layout | None:
        """None where the descriptor does not say where the elements lie."""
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
        """The bits that belong to logical elements; None when all do. It is too large to keep."""
        layout, tensor = self.layout, self.tensor
        if layout is None or (tensor.numel == tensor.storage_numel and layout.nested):
            return None
        return self.mask_of(layout)

    def mask_of(self, *layouts: Layout, size: int = 0) -> Bytes:
        """A storage in which the elements of some layouts have all their bits set."""
        mask = np.zeros(size or self.expected.size, np.uint8)
        for layout in layouts:
            shape = layout.shape
            along = max(
                (d for d, a in enumerate(layout.axes) if 1 in (a.stride, a.inner)), default=0
            )
            ones = np.full(self.dtype.nbytes(max(shape, default=1)), 0xFF, np.uint8)
            repeated = Layout.strided(shape, tuple(int(d == along) for d in range(len(shape))))
            relayout(ones, repeated, mask, layout, self.dtype)
        return mask

    def flips(self, window: slice, predicted: Bytes | None = None) -> Bytes:
        """The bits in which the actual bytes differ, but for those that were never written."""
        flips = (self.expected if predicted is None else predicted)[window] ^ self.actual[window]
        if holes := self.source.unwritten.within(window.start, window.stop):
            flips[holes.mask(flips.size)] = 0
        if window.stop == self.expected.size and self.ends_in_half_a_byte:
            flips[-1:] &= 0x0F  # The last half byte is no part of the tensor.
        return flips

    @cached_property
    def differing_windows(self) -> list[slice]:
        every = windows(self.common)
        equal = map_blocks(lambda w: same(self.expected[w], self.actual[w]), every, self.common)
        return [window for window, agrees in zip(every, equal, strict=True) if not agrees]

    @cached_property
    def counts(self) -> Counts:
        if not self.differing_windows:
            return Counts()
        mask, unwritten = self.data_mask(), self.source.unwritten

        def count(window: slice) -> tuple[int, int, int]:
            flips = self.flips(window)
            written = np.count_nonzero(flips)
            data = written if mask is None else np.count_nonzero(flips & mask[window])
            never = 0
            if holes := unwritten.within(window.start, window.stop):
                differs = self.expected[window] != self.actual[window]
                never = int(np.count_nonzero(differs & holes.mask(flips.size)))
            return int(data), int(written - data), never

        counted = map_blocks(count, self.differing_windows, self.common)
        data, gaps, never = map(sum, zip(*counted, strict=True))
        return Counts(data, never_written=never, **{self.gaps: gaps})

    @property
    def differing(self) -> int:
        return self.counts.data + self.counts.padding + self.counts.outside

    @property
    def written(self) -> Ranges:
        """The bytes that count, over the common length."""
        edges = set(self.source.unwritten.within(0, self.common).edges)
        return Ranges(tuple(sorted(edges ^ {0} ^ {self.common})))

    def differences(self, most: int, predicted: Bytes | None = None) -> list[Difference]:
        """The first differing bytes, located."""
        base = self.expected if predicted is None else predicted
        every = windows(min(base.size, self.actual.size))
        found: list[Difference] = []
        for window in self.differing_windows if predicted is None else every:
            offsets = np.flatnonzero(self.flips(window, base))[: most - len(found)] + window.start
            found += [self._difference(byte, base) for byte in offsets.tolist()]
            if len(found) == most:
                break
        return found

    def _difference(self, byte: int, base: Bytes) -> Difference:
        high = self.dtype.bits == 4 and not (base[byte] ^ self.actual[byte]) & 0x0F
        return self.describe(np.array([byte * 8 // self.dtype.bits + high]), base, [byte])[0]

    def describe(
        self, elements: Array, base: Bytes | None = None, offsets: list[int] | None = None
    ) -> list[Difference]:
        """Where some storage elements lie, what each side holds there and who wrote them."""
        dtype, tensor, count = self.dtype, self.tensor, elements.size
        offsets = offsets or (elements * dtype.bits // 8).tolist()
        unknown = [None] * count
        columns: dict[str, Sequence[Any]] = {"byte": list(offsets)}
        if dtype.bits == 4:
            columns["nibble"] = [("low", "high")[half] for half in (elements & 1).tolist()]
        if self.layout is not None:
            index, real = (part.tolist() for part in self.layout.indices(elements))
            columns["index"] = [tuple(i) if ok else None for i, ok in zip(index, real, strict=True)]
            columns["region"] = ["data" if ok else self.gaps for ok in real]
        if dtype is tensor.dtype and tensor.storage_shape and elements.max() < tensor.storage_numel:
            stored = np.transpose(np.unravel_index(elements, tensor.storage_shape))
            columns["storage_index"] = list(map(tuple, stored.tolist()))
        sides = {"expected": self.expected if base is None else base, "actual": self.actual}
        for side, storage in sides.items():
            held = elements < storage.size * 8 // dtype.bits
            codes = iter(present := codes_at(storage, elements[held], dtype))
            values = iter(spelled(present, dtype) if dtype is tensor.dtype else unknown)
            columns[f"{side}_code"] = [int(next(codes)) if ok else None for ok in held]
            columns[f"{side}_value"] = [next(values) if ok else None for ok in held]
        if self.source.writers is not None and max(offsets) < self.expected.size:
            *numbers, kernels = self.source.writers(np.array(offsets))
            for key, column in zip(("step", "core", "thread"), numbers, strict=True):
                columns[key] = [None if n < 0 else n for n in np.asarray(column).tolist()]
            columns["kernel"] = [kernels.get(step) for step in np.asarray(numbers[0]).tolist()]
        rows = zip(*columns.values(), strict=True)
        return [Difference(**dict(zip(columns, row, strict=True))) for row in rows]


def spelled(codes: Array, dtype: DType) -> list[str] | list[None]:
    """The values of codes as text."""
    try:
        return [str(value).removesuffix(".0") for value in decode(codes, dtype)]
    except DavsimError:
        return [None] * codes.size
