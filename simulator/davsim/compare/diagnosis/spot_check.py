"""Tries a guess on a few hundred bytes, so that only likely ones are built in full."""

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
_QUICK_BYTES = 10
_EVIDENCE_BYTES = 4
"""The differences that a guess must put right before it may leave others open."""


def _holds_prior(pair: Pair, offsets: Array) -> Array:
    """For each offset, whether the actual byte is the one that was there before the write."""
    if pair.prior is None:
        return np.zeros(offsets.size, bool)
    return np.asarray(pair.prior[np.minimum(offsets, pair.prior.size - 1)] == pair.actual[offsets])


def _commonest(data: Array) -> int:
    return int(np.bincount(data, minlength=1).argmax())


class Score(NamedTuple):
    """How well a guess fits the sample. The lowest is the best."""

    wrong: int
    """Sampled bytes that the guess gets wrong, and that look neither unwritten nor like padding."""
    missed: int
    """All sampled bytes that it gets wrong."""


@dataclass(frozen=True)
class SpotCheck:
    """A fixed sample of the actual bytes, against which each guess is scored."""

    pair: Pair
    offsets: Array
    differs: Array
    """For each offset, whether the actual byte differs from the expected one."""
    quick_offsets: Array
    """A few that differ and do not look unwritten: a true guess gets most of them right."""

    @classmethod
    def of(cls, pair: Pair) -> "SpotCheck":
        """Sample some bytes from anywhere, and some that differ."""
        size, random = pair.actual.size, np.random.default_rng(1)
        anywhere = random.choice(size, min(size, SAMPLE_BYTES), replace=False)
        offsets = np.union1d(anywhere, sample_of(pair.flips, pair.differing_windows))
        offsets = offsets[~pair.source.unwritten.contains(offsets)]
        differs = offsets >= pair.common
        in_both = offsets[~differs]
        differs[~differs] = pair.expected[in_both] != pair.actual[in_both]
        found = pair.actual[offsets]
        looks_unwritten = _holds_prior(pair, offsets)
        looks_unwritten |= np.isin(found, (0, pair.actual[-1], _commonest(found)))
        clearly_wrong = offsets[differs & ~looks_unwritten]
        quick_offsets = offsets[:0]
        if clearly_wrong.size > 8 * _QUICK_BYTES:
            quick_offsets = random.choice(clearly_wrong, _QUICK_BYTES, replace=False)
        return cls(pair, offsets, differs, quick_offsets)

    def score(self, guess: Guess) -> Score | None:
        """Score a guess. None if it is ruled out, or the sample gives no reason to believe it."""
        pair, predicted = self.pair, guess.predicted
        claims = guess.claims or slice(0, predicted.size)
        if self._fails_quick_check(predicted, claims):
            return None
        claimed = (self.offsets >= claims.start) & (self.offsets < claims.stop)
        offsets, differs = self.offsets[claimed], self.differs[claimed]
        if not offsets.size:
            return None
        found = pair.actual[offsets]
        misses = predicted.at(offsets) != found
        if pair.ends_in_half_a_byte:
            misses &= offsets != pair.expected.size - 1  # Half of that byte is arbitrary.
        if self._explains_length(guess) and not misses.any():
            return Score(0, 0)
        fixes = ~misses & differs
        if not fixes.any():
            return None

        # A miss does not count against the guess where the byte may be unwritten, or padding.
        errors = misses & ~_holds_prior(pair, offsets)
        errors &= found != _commonest(found[errors])
        leaves_bytes_open = bool(self.differs[~claimed].any())
        placed = predicted.placed
        if placed is not None:
            data = placed.holds_data(offsets)
            leaves_bytes_open |= placed.background is pair.actual
            errors &= data.all(axis=0)
            fixes &= data.any(axis=0)

        fixed, wrong = int(fixes.sum()), int(errors.sum())
        if wrong > min(STRAY_BYTES, fixed // 4):
            return None
        if misses.any() and fixed < 2 * _EVIDENCE_BYTES:
            return None
        if leaves_bytes_open and fixed < _EVIDENCE_BYTES:
            return None
        return Score(wrong, int(misses.sum()))

    def _fails_quick_check(self, predicted: LazyBytes, claims: slice) -> bool:
        offsets = self.quick_offsets
        offsets = offsets[(offsets >= claims.start) & (offsets < claims.stop)]
        if not offsets.size:
            return False
        misses = predicted.at(offsets) != self.pair.actual[offsets]
        if predicted.placed is not None:
            misses &= predicted.placed.holds_data(offsets).all(axis=0)
        return bool(np.count_nonzero(misses) > _QUICK_BYTES // 2)

    def _explains_length(self, guess: Guess) -> bool:
        """Whether the actual length is wrong, and is the one that the guess predicts."""
        size = self.pair.actual.size
        return guess.claims is None and guess.predicted.size == size != self.pair.expected.size
