"""Sets of bytes, kept as ranges so that their cost does not grow with the memory they cover."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import lt

import numpy as np

from .arith import Array
from .errors import InputError

MAX_RANGES = 1 << 24

Run = tuple[int, int, int, int]
"""(start, length, count, pitch): `count` ranges of one length, `pitch` bytes apart."""


@dataclass(frozen=True)
class Ranges:
    """An immutable set of byte offsets."""

    edges: tuple[int, ...] = ()
    """Rising and distinct: start, stop, start, stop, ..."""

    @classmethod
    def span(cls, start: int, stop: int) -> "Ranges":
        return cls((start, stop) if start < stop else ())

    @classmethod
    def from_mask(cls, mask: Array) -> "Ranges":
        flips = np.diff(mask.astype(bool, copy=False), prepend=False, append=False)
        return cls(tuple(np.flatnonzero(flips).tolist()))

    @classmethod
    def from_runs(cls, runs: Sequence[Run]) -> "Ranges":
        if sum(max(0, count) for _, _, count, _ in runs) > MAX_RANGES:
            raise InputError(f"a tensor can have at most {MAX_RANGES} never-written ranges")
        edges = tuple(
            start + step * pitch + edge
            for start, length, count, pitch in runs
            for step in range(count)
            for edge in (0, length)
        )
        if edges and not (0 <= edges[0] < edges[-1] < 2**63 and all(map(lt, edges, edges[1:]))):
            raise InputError("never-written ranges must rise, and must not touch")
        return cls(edges)

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2], strict=True)

    @property
    def size(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def within(self, start: int, stop: int) -> "Ranges":
        """The part in `[start, stop)`, counted from `start`."""
        if not self.edges or start >= stop:
            return Ranges()
        low, high = bisect_right(self.edges, start), bisect_left(self.edges, stop)
        edges = (start,) * (low % 2) + self.edges[low:high] + (stop,) * (high % 2)
        return Ranges(_shifted(edges, -start))

    def spliced(self, start: int, stop: int, part: "Ranges") -> "Ranges":
        """The set with `[start, stop)` replaced by `part`, which counts from `start`."""
        if start >= stop:
            return self
        low, high = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        before = self.edges[:low] + (start,) * (low % 2)
        after = (stop,) * (high % 2) + self.edges[high:]
        return Ranges(_joined(_joined(before, _shifted(part.edges, start)), after))

    def adding(self, start: int, stop: int) -> "Ranges":
        return self.spliced(start, stop, Ranges.span(0, stop - start))

    def removing(self, start: int, stop: int) -> "Ranges":
        return self.spliced(start, stop, Ranges()) if self.edges else self

    def contains(self, offsets: Array) -> Array:
        return np.asarray(np.searchsorted(self.edges, offsets, side="right") % 2 == 1)

    def mask(self, size: int) -> Array:
        """One boolean for each of the first `size` bytes."""
        edges = (0, *self.within(0, size).edges, size)
        return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))

    def runs(self) -> list[Run]:
        """A short form for the evenly spaced gaps that strided writes leave."""
        runs: list[Run] = []
        for start, stop in self:
            first, length, count, pitch = runs[-1] if runs else (0, 0, 0, 0)
            if length == stop - start and (count == 1 or start == first + count * pitch):
                runs[-1] = (first, length, count + 1, (start - first) // count)
            else:
                runs.append((start, stop - start, 1, 0))
        return runs


def _shifted(edges: tuple[int, ...], by: int) -> tuple[int, ...]:
    return tuple(edge + by for edge in edges) if by else edges


def _joined(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    """Ranges that touch share an edge, and its two copies cancel."""
    return left[:-1] + right[1:] if left and right and left[-1] == right[0] else left + right
