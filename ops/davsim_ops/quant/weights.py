"""Reads a packed or fractal weight where it lies, and turns tiles of it into floats by table."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from davsim import FRACTAL_ROWS, Array, Bytes, DType, align, ceil_div, decode, unpack

from .operands import GROUP

Columns = slice | Array
"""Some of a weight's N columns: a run that starts at a multiple of C0, or their indices."""

TILE_K = 256
"""With 256 columns, a tile stays in the cache. It also decides which of two NaNs a sum keeps."""
_COUNTED_AT_ONCE = 1 << 18  # NumPy widens each code to 8 bytes to count it.
_BYTE = np.arange(256)
_CODES_OF_BYTE = np.stack([_BYTE & 15, _BYTE >> 4], axis=1)


def values_of(codes: Array, dtype: DType) -> Array:
    """The values of some codes, as float64."""
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN raises the flag.
        return decode(codes, dtype).astype(np.float64, copy=False)


def cuts(size: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` items that cover `size` items."""
    return (slice(at, min(at + step, size)) for at in range(0, size, step))


@dataclass(frozen=True)
class PackedWeight:
    """A matrix [K, N] of 4-bit or 8-bit codes, left as it is stored. Its rows are whole bytes."""

    data: Bytes
    k: int
    n: int
    k_major: bool
    """Whether it is stored as [K, N], and not as [N, K]."""
    c0: int | None = None
    """The width of its fractals. None for a row-major storage."""
    bits: int = 4

    @property
    def per_byte(self) -> int:
        """How many codes one byte holds."""
        return 8 // self.bits

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The rows and columns in the order of the storage."""
        return (self.k, self.n) if self.k_major else (self.n, self.k)

    @property
    def _strips_shape(self) -> tuple[int, int, int]:
        """The storage as [strip, row, byte]. A row-major one is a single strip."""
        rows, columns = self.stored_shape
        if self.c0 is None:
            return 1, rows, columns // self.per_byte
        return ceil_div(columns, self.c0), align(rows, FRACTAL_ROWS), self.c0 // self.per_byte

    @property
    def nbytes(self) -> int:
        """The size of the storage, padding included."""
        count, rows, width = self._strips_shape
        return count * rows * width

    @property
    def _strips(self) -> Bytes:
        return self.data[: self.nbytes].reshape(self._strips_shape)

    def pairs(self, columns: Columns) -> Array:
        """Some columns as [column, K / 2], for 4-bit codes and an even K.

        Each item is the byte of two neighbours along K.
        """
        strips = self._strips
        width = strips.shape[2]
        if not self.k_major:
            return self._rows(columns)[:, : self.k // 2]
        if isinstance(columns, slice) and self.c0:
            wanted = strips[columns.start // self.c0 : ceil_div(columns.stop, self.c0), : self.k]
            return _regrouped(wanted.swapaxes(1, 2))[: columns.stop - columns.start]
        indices = np.arange(self.n)[columns]
        strip, byte = np.divmod(indices // 2, width)
        both = _regrouped(strips[strip, : self.k, byte])
        return np.asarray(both[2 * np.arange(indices.size) + indices % 2])

    def codes(self, columns: Columns) -> Array:
        """Some columns as [K, column], with one code in each byte."""
        if not self.k_major:
            return self._unpacked(self._rows(columns))[:, : self.k].T
        if not isinstance(columns, slice):
            byte, place = np.divmod(columns, self.per_byte)
            strip, byte = np.divmod(byte, self._strips.shape[2])
            shifts = (self.bits * place).astype(np.uint8)
            mask = 2**self.bits - 1
            return np.asarray((self._strips[strip, : self.k, byte].T >> shifts) & mask)
        step = self.c0 or self.per_byte
        wanted = slice(columns.start // step, ceil_div(columns.stop, step))
        lines = self._rows(slice(None), wanted) if self.c0 else self._strips[0, :, wanted]
        return self._unpacked(lines)[:, : columns.stop - columns.start]

    def _rows(self, rows: Columns, strips: slice = slice(None)) -> Bytes:
        """Some rows of the stored matrix, each joined from its pieces in some strips."""
        every = self._strips[strips]
        pieces = every.view(f"V{every.shape[2]}")[:, : self.stored_shape[0], 0][:, rows]
        return np.ascontiguousarray(pieces.T).view(np.uint8)

    def _unpacked(self, lines: Bytes) -> Array:
        return unpack(lines, DType.INT4).reshape(len(lines), -1) if self.bits == 4 else lines

    def dirty_padding(self) -> int:
        """Count the padding bytes that are not 0."""
        if self.c0 is None:
            return 0
        rows, columns = self.stored_shape
        tail = self._strips[-1, :rows, (columns % self.c0 or self.c0) // self.per_byte :]
        return int(np.count_nonzero(self._strips[:, rows:]) + np.count_nonzero(tail))


def _regrouped(lines: Bytes) -> Array:
    """Turn lines along K, whose bytes hold two columns, into one line of pairs for each column."""
    words = np.array(lines, order="C").view("<u2").reshape(-1, 1, lines.shape[-1] // 2)
    # A word holds two rows of two columns. The mask keeps one column, and the product then has
    # its two nibbles side by side in the high byte.
    both: Array = words & np.array([[0x0F0F], [0xF0F0]], np.uint16)
    both *= np.array([[0x0110], [0x0011]], np.uint16)
    both >>= 8
    return both.reshape(-1, words.shape[-1])


@dataclass(frozen=True)
class Scales:
    """The codes of the scales of a matrix's lines: a weight's columns, or the rows of x."""

    stored: Array
    """[line, group] or, as MX has it, [line, pair of groups, 2]. With `k_major`, [group, line]."""
    k_major: bool = False

    @property
    def by_line(self) -> Array:
        """The codes as [line, group]."""
        lines = self.stored.swapaxes(0, 1) if self.k_major else self.stored
        return lines.reshape(len(lines), -1)

    def distinct(self) -> Array:
        """The codes that occur, in rising order."""
        codes = self.stored.ravel(order="K")
        counts = np.zeros(1 << 8 * codes.itemsize, np.intp)
        for part in cuts(codes.size, _COUNTED_AT_ONCE):
            counts += np.bincount(codes[part], minlength=counts.size)
        return np.flatnonzero(counts)


@dataclass(frozen=True)
class ScaleTable:
    """The two weights in each byte, for each scale."""

    starts: Array
    """For each scale code, where its row of `entries` starts: once for each byte of a group."""
    entries: Array
    """[row, byte]. Two float64 are one complex number here, so that one look-up moves both."""
    marks: Mapping[str, Array]
    """For each warning, how many of each entry's two weights it is about."""

    @classmethod
    def of(cls, codes: Array, values: Array, marks: Mapping[str, Array]) -> "ScaleTable":
        """Make the table for some rising scale codes. The other arrays are [scale, 4-bit code]."""
        # Neighbouring scales often give the same weights. They share a row, to spare the cache.
        rows = np.hstack([values.view(np.int64), *marks.values()])
        is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))
        entries = values[is_new].take(_CODES_OF_BYTE, axis=1).view(np.complex128)[..., 0]
        index_type = np.uint16 if entries.size <= 1 << 16 else np.uint32
        starts = np.zeros((codes[-1] + 1, GROUP // 2), index_type)
        starts[codes] = (np.cumsum(is_new)[:, None] - 1) * _BYTE.size
        counts = {
            rule: marked[is_new].take(_CODES_OF_BYTE, axis=1).sum(axis=2, dtype=np.uint8)
            for rule, marked in marks.items()
            if marked.any()
        }
        return cls(starts, entries, counts)

    @cached_property
    def _may_mark(self) -> Mapping[str, Array]:
        """For each warning and each scale code, whether any weight with that scale is marked."""
        rows = self.starts[:, 0] // _BYTE.size
        return {rule: marked.max(axis=1)[rows] > 0 for rule, marked in self.marks.items()}

    def count_marks(self, scales: Array, groups: Array) -> Counter[str]:
        """Count the marked weights in groups of entries. Most groups' scales mark none at all."""
        counts: Counter[str] = Counter()
        every = groups.reshape(-1, GROUP // 2)
        for rule, marked in self.marks.items():
            at_risk = np.flatnonzero(self._may_mark[rule].take(scales, mode="wrap"))
            counts[rule] = int(marked.take(every.take(at_risk, axis=0)).sum())
        return counts


@dataclass(frozen=True)
class Weight(ABC):
    """A packed weight, its scales, and a way to dequantise it."""

    packed: PackedWeight
    scales: Scales

    @abstractmethod
    def tiles(
        self, columns: Columns, depth: int, counts: Counter[str] | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield runs of the first `depth` rows, each with its float64 weights as [row, column].

        The weights that deserve a warning are added to `counts`, under its id.
        """


@dataclass(frozen=True)
class ScaledWeight(Weight):
    """A 4-bit weight with an even K, and one scale for each `GROUP` rows of a column.

    One table holds every result, so any formula costs the same. `AffineWeight` takes the rest.
    """

    table: ScaleTable

    def tiles(
        self, columns: Columns, depth: int, counts: Counter[str] | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Look the weights up, and count those that the table marks.

        The rest of a group in which K ends counts as code 0.
        """
        pairs = self.packed.pairs(columns)
        # A compact copy stays in the cache while it is read across its rows.
        scales = self.scales.by_line[columns].copy(order="K").astype(np.intp, order="C")
        # The mode "wrap" is quicker than checking bounds.
        groups = self.table.starts.take(scales, axis=0, mode="wrap")
        index = groups.reshape(len(groups), -1)[:, : pairs.shape[1]]
        index += pairs
        if counts is not None:
            counts += self.table.count_marks(scales, groups)
        for k in cuts(depth, TILE_K):
            tile = index[:, k.start // 2 : ceil_div(k.stop, 2)]
            entries = self.table.entries.take(tile, mode="wrap")
            yield k, entries.view(np.float64)[:, : k.stop - k.start].T
