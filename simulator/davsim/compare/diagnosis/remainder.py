"""The differences that are still to be explained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from davsim.model import Array, Bytes, Layout, map_blocks

from ..pair import WINDOW_BYTES, Pair, windows
from .lazy_bytes import LazyBytes
from .subject import Subject

SAMPLE_BYTES = 256
_SAMPLED_WINDOWS = 16
_PROBES = 1 << 18


def sample_of(flips: Callable[[slice], Bytes], among: list[slice]) -> Array:
    """Sample differing bytes, spread over the windows that hold some. The seed is fixed."""
    random = np.random.default_rng(0)
    chosen = np.unique(np.linspace(0, len(among) - 1, min(len(among), _SAMPLED_WINDOWS)).round())
    parts = [np.empty(0, np.int64)]
    for window in (among[int(number)] for number in chosen):
        offsets = np.flatnonzero(flips(window) != 0)
        count = min(offsets.size, SAMPLE_BYTES // chosen.size)
        parts.append(offsets[random.choice(offsets.size, count, replace=False)] + window.start)
    return np.concatenate(parts)


@dataclass(frozen=True)
class Remainder:
    """The bits that still differ after some faults are assumed. The coverage kinds read it."""

    subject: Subject
    flips: Bytes
    """The bits that still differ, over the length that both sides have."""
    layouts: tuple[Layout, ...]
    """Where the elements lie, in the layout that the diagnosis has arrived at, if known."""
    room: int
    """The length of the storage in that layout."""

    @classmethod
    def of(cls, subject: Subject) -> "Remainder":
        """Return all the differences, before any fault is assumed."""
        return cls.after(subject, subject.storage, None)

    @classmethod
    def after(cls, subject: Subject, predicted: LazyBytes, claims: slice | None) -> "Remainder":
        """Return the differences from predicted bytes, among those that the guess claims."""
        pair, built = subject.pair, predicted.build()
        flips = np.empty(min(built.size, pair.actual.size), np.uint8)

        def fill(window: slice) -> None:
            flips[window] = pair.flips(window, built)

        map_blocks(fill, windows(flips.size), flips.size)
        if claims is not None:
            flips[: claims.start] = flips[claims.stop :] = 0
        placed = predicted.placed
        layouts: tuple[Layout, ...] = ()
        if claims is None and placed is not None:
            layouts = tuple(write for _, write in placed.moves)
        elif claims is None and built.size == pair.expected.size:
            layouts = (subject.layout,)
        return cls(subject, flips, layouts, built.size)

    @property
    def pair(self) -> Pair:
        return self.subject.pair

    @property
    def in_place(self) -> bool:
        """Whether the elements lie where they should."""
        return self.layouts == (self.subject.layout,)

    @cached_property
    def _counts(self) -> list[tuple[slice, int]]:
        every = windows(self.flips.size)
        counts = map_blocks(lambda w: int(np.count_nonzero(self.flips[w])), every, self.flips.size)
        return [(window, count) for window, count in zip(every, counts, strict=True) if count]

    @property
    def count(self) -> int:
        """How many bytes still differ."""
        return sum(count for _, count in self._counts)

    @cached_property
    def sample(self) -> Array:
        """The offsets of some bytes that still differ."""
        return sample_of(self.flips.__getitem__, [window for window, _ in self._counts])

    @cached_property
    def probes(self) -> Array:
        """Every offset, or of a large tensor enough to see each core's share."""
        size = self.flips.size
        if size <= _PROBES:
            return np.arange(size)
        return np.random.default_rng(0).integers(size, size=_PROBES)

    def offsets(self, most: int) -> list[int]:
        """Return the offsets of the first bytes that still differ."""
        found: list[int] = []
        for window, _ in self._counts[:most]:
            found += (np.flatnonzero(self.flips[window])[:most] + window.start).tolist()
        return found[:most]

    @cached_property
    def fills(self) -> list[Bytes | int]:
        """What an unwritten byte may hold: the prior contents, or one repeated byte."""
        actual, prior = self.pair.actual, self.pair.prior
        commonest = int(np.bincount(actual[self.sample], minlength=1).argmax())
        last = int(actual[self.flips.size - 1])
        fills: list[Bytes | int] = list(dict.fromkeys((commonest, last)))
        if prior is not None and prior.size >= self.flips.size:
            fills.insert(0, prior)
        return fills

    def not_fill(self, fill: Bytes | int, where: Array | slice) -> Bytes:
        """Return the bits in which the actual bytes are not the fill."""
        under = np.uint8(fill) if isinstance(fill, int) else fill[where]
        return np.asarray(self.pair.actual[where] ^ under)

    def explained_by(self, bits: Callable[[slice], Bytes], fill: Bytes | int | None) -> int:
        """Count the differing bytes within a part, or return 0 if it does not hold the fill."""
        explained = 0
        for window in windows(self.flips.size):
            part, flips = bits(window), self.flips[window]
            if not part.any():
                continue
            if fill is not None and (self.not_fill(fill, window) & part).any():
                return 0
            explained += int(np.count_nonzero(flips) - np.count_nonzero(flips & ~part))
        return explained

    def without(self, bits: Callable[[slice], Bytes]) -> "Remainder":
        """Return what is left once a part is explained. It reuses the memory of this one."""
        for window, _ in self._counts:
            self.flips[window] &= ~bits(window)
        return replace(self)

    def mask_of(self, *layouts: Layout) -> Callable[[slice], Bytes]:
        """Return a function that gives the bits of a window which lie in some layouts."""
        return _as_runs(self.pair.mask_of(*layouts, size=self.room))


def _as_runs(mask: Bytes) -> Callable[[slice], Bytes]:
    """Keep a mask as its runs of equal bytes, to save memory. Returns a reader of windows."""
    if mask.size <= WINDOW_BYTES:
        return mask.__getitem__
    found = [np.zeros(1, np.int64)]
    for window in windows(mask.size - 1):
        changes = np.flatnonzero(mask[1:][window] != mask[window])
        if changes.size > WINDOW_BYTES // 16:  # Runs this short would save nothing.
            return mask.__getitem__
        found.append(changes + window.start + 1)
    starts, size = np.concatenate(found), mask.size
    values = mask[starts]

    def bits(window: slice) -> Bytes:
        start, stop, _ = window.indices(size)
        first, last = np.searchsorted(starts, (start + 1, max(start + 1, stop)))
        lengths = np.diff(starts[first:last], prepend=start, append=stop)
        return np.repeat(values[first - 1 : last], lengths)

    return bits
