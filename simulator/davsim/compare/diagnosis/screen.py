"""Trying a guess on a few hundred bytes, so that only likely ones are built in full."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from davsim.model import Array

from ..pair import Pair
from .kinds.registry import Guess
from .lazy_bytes import LazyBytes
from .remainder import SAMPLE_BYTES, sample_of

STRAY_BYTES = 8
"""This many differing bytes may be put down to stray writes."""
_TELLING_BYTES = 10
_EVIDENCE_BYTES = 4
"""The differences that a guess must put right before it may leave others open."""


def _as_before(pair: Pair, offsets: Array) -> Array:
    if pair.prior is None:
        return np.zeros(offsets.size, bool)
    return np.asarray(pair.prior[np.minimum(offsets, pair.prior.size - 1)] == pair.actual[offsets])


class Score(NamedTuple):
    """Sorts the best first."""

    wrong: int
    """Sampled bytes that the guess gets wrong, and that look neither unwritten nor like padding."""
    excused: int


@dataclass(frozen=True)
class Screen:
    pair: Pair
    offsets: Array
    differs: Array
    telling: Array
    """A few that differ and do not look unwritten: a true guess gets most of them right."""

    @classmethod
    def of(cls, pair: Pair) -> "Screen":
        size, random = pair.actual.size, np.random.default_rng(1)
        anywhere = random.choice(size, min(size, SAMPLE_BYTES), replace=False)
        differing = sample_of(pair.flips, pair.differing_windows)
        offsets = np.union1d(anywhere, differing)
        offsets = offsets[~pair.source.unwritten.contains(offsets)]
        differs = offsets >= pair.common
        differs[~differs] = pair.expected[offsets[~differs]] != pair.actual[offsets[~differs]]
        found = pair.actual[offsets]
        telling = differs & ~_as_before(pair, offsets) & (found != 0) & (found != pair.actual[-1])
        telling &= found != np.bincount(found, minlength=1).argmax()
        enough = np.count_nonzero(telling) > 8 * _TELLING_BYTES
        few = random.choice(offsets[telling], _TELLING_BYTES * enough, replace=False)
        return cls(pair, offsets, differs, few)

    def score(self, guess: Guess) -> Score | None:
        """None for a guess that is ruled out, or that the sample gives no reason to believe."""
        pair, predicted = self.pair, guess.predicted
        claims = guess.claims or slice(0, predicted.size)
        if self._plainly_wrong(predicted, claims):
            return None
        claimed = (self.offsets >= claims.start) & (self.offsets < claims.stop)
        offsets, differs = self.offsets[claimed], self.differs[claimed]
        if not offsets.size:
            return None
        found = pair.actual[offsets]
        misses = predicted.at(offsets) != found
        if pair.ends_in_half_a_byte:
            misses &= offsets != pair.expected.size - 1  # Half of that byte is arbitrary.
        suspect = misses & ~_as_before(pair, offsets)
        suspect &= found != np.bincount(found[suspect], minlength=1).argmax()
        fixes, left_open = ~misses & differs, bool(self.differs[~claimed].any())
        if self._explains_length(guess) and not misses.any():
            return Score(0, 0)
        if not fixes.any():
            return None
        if placed := predicted.placed:
            data = placed.holds_data(offsets)
            left_open |= placed.background is pair.actual
            suspect, fixes = suspect & data.all(axis=0), fixes & data.any(axis=0)
        fixed, wrong = int(fixes.sum()), int(suspect.sum())
        needed = 2 * _EVIDENCE_BYTES if misses.any() else _EVIDENCE_BYTES
        exact = not (misses.any() or left_open)
        if (fixed < needed and not exact) or wrong > min(STRAY_BYTES, fixed // 4):
            return None
        return Score(wrong, int(misses.sum()))

    def _plainly_wrong(self, predicted: LazyBytes, claims: slice) -> bool:
        offsets = self.telling[(self.telling >= claims.start) & (self.telling < claims.stop)]
        if not offsets.size:
            return False
        misses = predicted.at(offsets) != self.pair.actual[offsets]
        if placed := predicted.placed:
            misses &= placed.holds_data(offsets).all(axis=0)
        return bool(np.count_nonzero(misses) > _TELLING_BYTES // 2)

    def _explains_length(self, guess: Guess) -> bool:
        sizes = guess.predicted.size, self.pair.actual.size
        return guess.claims is None and sizes[0] == sizes[1] != self.pair.expected.size
