"""Sets of bytes, kept as ranges so that their cost does not grow with the memory they cover."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .arith import Array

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
    def from_runs(cls, runs: Iterable[Run]) -> "Ranges":
        return cls(
            tuple(
                start + step * pitch + edge
                for start, length, count, pitch in runs
                for step in range(count)
                for edge in (0, length)
            )
        )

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
        return Ranges(tuple(edge - start for edge in edges))

    def spliced(self, start: int, stop: int, part: "Ranges") -> "Ranges":
        """The set with `[start, stop)` replaced by `part`, which counts from `start`."""
        if start >= stop:
            return self
        low, high = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        # Ranges that touch share an edge, and the two copies of it cancel.
        flips = {edge + start for edge in part.edges}
        flips ^= {edge for edge, inside in ((start, low % 2), (stop, high % 2)) if inside}
        return Ranges(self.edges[:low] + tuple(sorted(flips)) + self.edges[high:])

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
