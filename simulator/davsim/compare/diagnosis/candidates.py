"""The guesses that a diagnosis tries, in rounds: one fault, then two, then three."""

from collections.abc import Iterator
from typing import NamedTuple

from ..results import WEAK_BYTES
from .kinds import registry
from .kinds.registry import Guess, Kind, Repacking, Stage
from .subject import Subject

_SIGN = "sign-bit-flipped"
_LAYOUTS_OF_CHECKPOINTS = ("nd-not-converted", "nz-not-converted", "source-transposed")
"""The layout faults that come with a foreign packing, when a checkpoint is loaded as it is."""
_REORDERED_SHARE, _FLIPPED_SHARE = 1 / 8, 1 / 2
"""Reordered nibbles, and flipped signs, change at least this share of the bytes that hold data."""


class Cause(NamedTuple):
    """A fault kind, and what the bytes show if it is present."""

    kind: Kind
    observation: str


class Candidate(NamedTuple):
    """Predicted bytes, and each fault that the prediction assumes."""

    guess: Guess
    causes: tuple[Cause, ...]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(cause.kind.id for cause in self.causes)


class _Repacked(NamedTuple):
    """The subject with some packing faults put in."""

    subject: Subject
    causes: tuple[Cause, ...] = ()

    @property
    def candidate(self) -> Candidate:
        return Candidate(Guess(self.subject.storage, ""), self.causes)

    def has(self, id: str) -> bool:
        return any(cause.kind.id == id for cause in self.causes)


def one_fault(subject: Subject) -> Iterator[Candidate]:
    """Yield each packing, layout and value fault alone."""
    right = _Repacked(subject)
    yield from (each.candidate for each in _add_packing(right, is_last=True))
    yield from _add_guesses(right, registry.layout)
    yield from _add_guesses(right, registry.values)


def last_resort(subject: Subject) -> Iterator[Candidate]:
    """Yield the faults that need a search, or that a more specific kind could also explain."""
    return _add_guesses(_Repacked(subject), registry.last_resort)


def two_faults(subject: Subject) -> Iterator[Candidate]:
    """Yield each packing fault with a second one, and then with each layout fault."""
    firsts = _first_of_several(subject)
    for first in firsts:
        is_a_repeat = subject.plain and first.subject.repacked_after  # Before or after is the same.
        if _differing_share(subject) >= _REORDERED_SHARE and not is_a_repeat:
            yield from (each.candidate for each in _add_packing(first, is_last=True))
    for first in firsts:
        yield from _add_guesses(first, registry.layout)


def packing_and_last_resort(subject: Subject) -> Iterator[Candidate]:
    """Yield each packing fault with each last resort."""
    for first in _first_of_several(subject):
        yield from _add_guesses(first, registry.last_resort)


def rare_packing(subject: Subject) -> Iterator[Candidate]:
    """Yield the nibble orders that are read from the data, alone and with a flipped sign."""
    if subject.pair.differing < WEAK_BYTES or _differing_share(subject) < _REORDERED_SHARE:
        return
    flipped = [each for each in _first_of_several(subject) if each.has(_SIGN)]
    for first in (_Repacked(subject), *flipped):
        for second in _add_packing(first, is_last=True, stage=registry.rare_packing):
            yield second.candidate


def three_faults(subject: Subject) -> Iterator[Candidate]:
    """Yield a flipped sign with another packing and another layout, as in a raw AWQ weight."""
    if _differing_share(subject) < _FLIPPED_SHARE:
        return
    for first in _first_of_several(subject):
        if not first.has(_SIGN) or first.subject.repacked_after:
            continue
        for second in _add_packing(first, is_last=False):
            if not second.has("odd-nibble-lost"):
                yield from _add_guesses(second, registry.layout, _LAYOUTS_OF_CHECKPOINTS)


SEVERAL_FAULTS = (
    (2, two_faults),
    (2, packing_and_last_resort),
    (2, rare_packing),
    (3, three_faults),
)
"""The later rounds in their order. None is tried once so many faults, or fewer, explain it all."""


def _differing_share(subject: Subject) -> float:
    return subject.pair.differing / min(subject.pair.common, subject.source.size)


def _first_of_several(subject: Subject) -> list[_Repacked]:
    """List the subject with each packing fault. Too few differing bytes cannot show two faults."""
    if subject.pair.differing < WEAK_BYTES:
        return []
    return list(_add_packing(_Repacked(subject), is_last=False))


def _add_packing(
    given: _Repacked, is_last: bool, stage: Stage[Subject, Repacking] = registry.packing
) -> Iterator[_Repacked]:
    """Yield the subject with one more packing fault, after the layout step and before it.

    `is_last` says that no other fault will follow.
    """
    subject = given.subject
    if subject.dtype.bits != 4:
        return
    # A fault before the layout step keeps the length, so it cannot explain another one.
    needs_other_length = is_last and subject.plain and subject.actual.size != subject.storage.size
    for kind, (change, observation, source_only) in stage.tried_on(subject):
        if given.has(kind.id):
            continue
        causes = tuple(sorted((*given.causes, Cause(kind, observation)), key=_listing_order))
        if not source_only:
            yield _Repacked(subject.after(change), causes)
        if subject.repacked_after:
            continue  # The same two faults are tried in the other order.
        if source_only or not needs_other_length:
            yield _Repacked(subject.before(change), causes)


def _add_guesses(
    given: _Repacked, stage: Stage[Subject, Guess], only: tuple[str, ...] = ()
) -> Iterator[Candidate]:
    for kind, guess in stage.tried_on(given.subject, only):
        yield Candidate(guess, (*given.causes, Cause(kind, guess.observation)))


def _listing_order(cause: Cause) -> int:
    return list(registry.ADVICE).index(cause.kind.id)
