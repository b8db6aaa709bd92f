"""Sets of bytes, kept as ranges so that their cost does not grow with the memory they cover."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter, lt
from threading import Lock

import numpy as np

from .arith import Array, ceil_div
from .errors import InputError

MAX_RANGES = 1 << 24
_PAGE_RANGES = 32
_FIRST, _LAST = itemgetter(0), itemgetter(-1)

Run = tuple[int, int, int, int]
"""(start, length, count, pitch): `count` ranges of one length, `pitch` bytes apart."""


@dataclass(frozen=True)
class Ranges:
    """An immutable set of byte offsets."""

    edges: tuple[int, ...] = ()
    """Rising and distinct: start, stop, start, stop, ..."""

    @classmethod
    def span(cls, start: int, stop: int) -> "Ranges":
        """The bytes `[start, stop)`."""
        return cls((start, stop) if start < stop else ())

    @classmethod
    def from_mask(cls, mask: Array) -> "Ranges":
        """The bytes whose entry in `mask` is true."""
        flips = np.diff(mask.astype(bool, copy=False), prepend=False, append=False)
        return cls(tuple(np.flatnonzero(flips).tolist()))

    @classmethod
    def from_runs(cls, runs: Sequence[Run]) -> "Ranges":
        """The opposite of `runs`. Raises `InputError` unless the ranges rise and lie apart."""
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
        """How many bytes the set has."""
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def within(self, start: int, stop: int) -> "Ranges":
        """The part in `[start, stop)`, counted from `start`."""
        if not self.edges or start >= stop:
            return Ranges()
        low, high = bisect_right(self.edges, start), bisect_left(self.edges, stop)
        edges = self.edges[low:high]
        if low % 2:  # An odd place lies inside a range, which is cut here.
            edges = (start, *edges)
        if high % 2:
            edges = (*edges, stop)
        return Ranges(_shifted(edges, -start))

    def spliced(self, start: int, stop: int, part: "Ranges") -> "Ranges":
        """The set with `[start, stop)` replaced by `part`, which counts from `start`."""
        if start >= stop:
            return self
        low, high = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        before, after = self.edges[:low], self.edges[high:]
        if low % 2:
            before = (*before, start)
        if high % 2:
            after = (stop, *after)
        return Ranges(_joined(_joined(before, _shifted(part.edges, start)), after))

    def adding(self, start: int, stop: int) -> "Ranges":
        """The set with the bytes `[start, stop)`."""
        return self.spliced(start, stop, Ranges.span(0, stop - start))

    def removing(self, start: int, stop: int) -> "Ranges":
        """The set without the bytes `[start, stop)`."""
        return self.spliced(start, stop, Ranges()) if self.edges else self

    def contains(self, offsets: Array) -> Array:
        """For each offset, whether it is in the set."""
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


_NONE = Ranges()


class ChangingRanges:
    """A set of byte offsets that changes in place. Threads may share it.

    `Ranges` copies all its edges for each change. Here they lie in short pages, so a change
    costs only as much as the pages that it touches.
    """

    __slots__ = ("_lock", "_pages")

    def __init__(self, start: int = 0, stop: int = 0) -> None:
        self._pages: list[tuple[int, ...]] = [(start, stop)] if start < stop else []
        """Each holds the edges of one or more whole ranges."""
        self._lock = Lock()

    def within(self, start: int, stop: int) -> Ranges:
        """The part in `[start, stop)`, counted from `start`."""
        with self._lock:
            if not self._pages:
                return _NONE
            return self._near(start, stop)[1].within(start, stop)

    def splice(self, start: int, stop: int, part: Ranges) -> None:
        """Replace `[start, stop)` by `part`, which counts from `start`."""
        # A long part stays one page, until a short change to it pays for cutting it up.
        most = _PAGE_RANGES + len(part.edges) // 2
        with self._lock:
            if not self._pages or (start <= self._pages[0][0] and self._pages[-1][-1] <= stop):
                self._pages = _paged(_shifted(part.edges, start), most)  # Nothing is kept.
            else:
                pages, near = self._near(start, stop)
                self._pages[pages] = _paged(near.spliced(start, stop, part).edges, most)

    def add(self, start: int, stop: int) -> None:
        """Put the bytes `[start, stop)` in."""
        self.splice(start, stop, Ranges.span(0, stop - start))

    def remove(self, start: int, stop: int) -> None:
        """Take the bytes `[start, stop)` out."""
        self.splice(start, stop, _NONE)

    def _near(self, start: int, stop: int) -> tuple[slice, Ranges]:
        """The pages that touch `[start, stop]`, or else a page beside it, and their ranges."""
        pages = self._pages
        if len(pages) < 2:
            return slice(None), Ranges(*pages)
        low = min(bisect_left(pages, start, key=_LAST), len(pages) - 1)
        high = max(bisect_right(pages, stop, key=_FIRST), low + 1)
        if high == low + 1:
            return slice(low, high), Ranges(pages[low])
        return slice(low, high), Ranges(tuple(chain.from_iterable(pages[low:high])))


def _paged(edges: tuple[int, ...], most: int) -> list[tuple[int, ...]]:
    """Cut edges into pages of up to `most` ranges: equal ones, so that none is nearly empty."""
    ranges = len(edges) // 2
    if ranges <= most:
        return [edges] if edges else []
    step = 2 * ceil_div(ranges, ceil_div(ranges, most))
    return [edges[at : at + step] for at in range(0, len(edges), step)]


def _shifted(edges: tuple[int, ...], by: int) -> tuple[int, ...]:
    return tuple(edge + by for edge in edges) if by else edges


def _joined(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    """Ranges that touch share an edge, and its two copies cancel."""
    if left and right and left[-1] == right[0]:
        return left[:-1] + right[1:]
    return left + right
