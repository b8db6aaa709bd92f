"""Naming the fault behind a mismatch.

Every kind offers guesses. A guess is screened on a sample, and a survivor is built and held
against every byte. What it leaves goes to the coverage kinds. The explanations with the fewest
faults win, and kinds that predict the same bytes are listed together.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import msgspec

from davsim.model import NEVER_WRITTEN, Bytes

from ..pair import Pair
from ..results import Diagnosis
from . import leftovers
from .blind_spots import revealing_shape
from .kinds import registry
from .kinds.registry import Cover, Guess, Kind
from .remainder import Remainder
from .screen import STRAY_BYTES, Screen
from .subject import Subject

WEAK_BYTES = 16
_PROOF_BUDGET_BYTES = 1 << 29
_MOST_PROOFS = 48
_MOST_COVERS = 4

Explanation = list[list[Diagnosis]]
"""One list for each fault: the kinds that tie for it."""


class Suspect(NamedTuple):
    guess: Guess
    causes: tuple[tuple[Kind, str], ...]
    """Each kind that the guess assumes, with what it would show."""


def diagnose(pair: Pair) -> tuple[Diagnosis, ...]:
    """The findings on two storages that differ."""
    if pair.actual_dtype and not pair.differing and pair.actual.size == pair.expected.size:
        return (leftovers.mislabelled(pair),)
    if not pair.common:
        return (leftovers.size_mismatch(pair, pair.expected.size),)
    if (nothing := leftovers.output_unwritten(pair)) is not None:
        return _flattened(pair, [[nothing]])
    subject, screen = Subject.of(pair), Screen.of(pair)
    plain, complete = _covered(Remainder.after(subject, subject.storage, None), pair.expected.size)
    found = [plain] if complete else []
    nearest: list[tuple[int, str]] = []
    for faults, suspects in ((1, _single), (1, _last_resorts), (2, _combined), (2, _desperate)):
        # A shift leaves bytes open, so a last resort that accounts for them is worth naming too.
        firm = [one for one in found if suspects is not _last_resorts or one[0][0].id != "shifted"]
        if suspects is not _single and any(_cost(one) <= faults for one in firm):
            break
        found += _proven(subject, screen, suspects(subject), nearest)
    if not found:
        left = Remainder.after(subject, subject.storage, None)
        last = leftovers.unexplained(left, plain, min(nearest, default=None))
        return _flattened(pair, [*plain, [last]])
    least = min(map(_cost, found))
    best = [one for one in found if _cost(one) == least]
    best.sort(key=lambda one: one is plain)  # Among ties, a named cause comes first.
    return _flattened(pair, _merged(best))


def _cost(explanation: Explanation) -> float:
    """The faults that it assumes. To name no cause is worse than to name one."""
    return sum(1.5 if tied[0].id == "isolated-bits" else 1 for tied in explanation)


def _repacked(subject: Subject, alone: bool) -> Iterator[tuple[Subject, tuple[Kind, str]]]:
    if subject.dtype.bits == 4:
        for kind, (change, observation, source_only) in registry.packing.tried_on(subject):
            if not source_only:
                yield subject.after(change), (kind, observation)
            resized = subject.plain and subject.actual.size != subject.storage.size
            if source_only or not (alone and resized):
                yield subject.before(change), (kind, observation)


def _alone(stage: registry.Stage[Subject, Guess], subject: Subject) -> Iterator[Suspect]:
    return (Suspect(guess, ((kind, guess.observation),)) for kind, guess in stage.tried_on(subject))


def _single(subject: Subject) -> Iterator[Suspect]:
    for faulty, cause in _repacked(subject, alone=True):
        yield Suspect(Guess(faulty.storage, cause[1]), (cause,))
    yield from chain(_alone(registry.layout, subject), _alone(registry.values, subject))


def _last_resorts(subject: Subject) -> Iterator[Suspect]:
    return _alone(registry.last_resort, subject)


def _combined(
    subject: Subject, stage: registry.Stage[Subject, Guess] = registry.layout
) -> Iterator[Suspect]:
    if subject.pair.differing >= WEAK_BYTES:
        for faulty, cause in _repacked(subject, alone=False):
            for guess, causes in _alone(stage, faulty):
                yield Suspect(guess, (cause, *causes))


def _desperate(subject: Subject) -> Iterator[Suspect]:
    return _combined(subject, registry.last_resort)


def _proven(
    subject: Subject, screen: Screen, suspects: Iterable[Suspect], nearest: list[tuple[int, str]]
) -> Iterator[Explanation]:
    """The complete explanations that start from these guesses. `nearest` takes the near misses."""
    pair, size = subject.pair, subject.actual.size
    scored = ((screen.score(suspect.guess), suspect) for suspect in suspects)
    likely = sorted(((s, one) for s, one in scored if s is not None), key=lambda item: item[0])
    proofs = min(_MOST_PROOFS, max(4, _PROOF_BUDGET_BYTES // size))
    exact: set[tuple[str, ...]] = set()
    for score, (guess, causes) in likely:
        ids = tuple(kind.id for kind, _ in causes)
        if ids in exact:
            continue
        if not proofs or (exact and score.excused):
            return
        proofs -= 1
        left = Remainder.after(subject, guess.predicted, guess.claims)
        remaining = left.count
        # A faulty layout may need another length than the buffer that it was written to has.
        resized = guess.predicted.size != pair.expected.size == size
        rest, complete = _covered(left, size if resized else guess.predicted.size)
        del left
        if not complete:
            nearest.append((remaining, " with ".join(ids)))
            continue
        if not rest:
            exact.add(ids)
        first = [
            [
                Diagnosis(
                    id=kind.id,
                    observation=observation,
                    advice=kind.advice,
                    explained_bytes=max(0, pair.differing - remaining),
                    remaining_bytes=remaining,
                    details=dict(guess.details) if observation == guess.observation else {},
                )
            ]
            for kind, observation in causes
        ]
        yield first + rest


def _covered(left: Remainder, size: int) -> tuple[Explanation, bool]:
    """The coverage faults in a remainder, and whether they leave nothing unexplained."""
    found: Explanation = []
    proven: Explanation = []
    few = leftovers.isolated_bits(left) if 0 < left.count <= STRAY_BYTES else None
    while left.count and len(found) < _MOST_COVERS:
        tied, cover = _best_cover(left)
        if cover is None:
            break
        found.append(tied)
        if (
            cover.fill is not None
            and tied[0].explained_bytes >= WEAK_BYTES
            and found[:-1] == proven
        ):
            proven.append(tied)
        left = left.without(cover.bits)
    slight = any(tied[0].explained_bytes < WEAK_BYTES for tied in found)
    if left.count > STRAY_BYTES or (left.count and slight and not few):
        return proven, False
    if few and (left.count or len(found) > 1):
        found = [[few]]
    elif left.count:
        found.append([leftovers.isolated_bits(left)])
    if left.pair.actual.size != size:
        found.append([leftovers.size_mismatch(left.pair, size)])
    return found, True


def _best_cover(left: Remainder) -> tuple[list[Diagnosis], Cover | None]:
    """The part that explains the most, with every kind that explains as much."""
    tied: dict[str, Diagnosis] = {}
    best, most = None, 1
    for kind, cover in registry.coverage.tried_on(left):
        explained = left.explained_by(cover.bits, cover.fill)
        if explained < max(most, _evidence(cover.fill)):
            continue
        if best is None or explained > most:
            best, most, tied = cover, explained, {}
        elif explained < left.count:  # As many bytes, but are they the same ones?
            both = partial(_overlap, best, cover)
            if left.explained_by(both, None) < explained:
                continue
        finding = Diagnosis(
            id=kind.id,
            observation=cover.observation,
            advice=kind.advice,
            explained_bytes=explained,
            remaining_bytes=left.count - explained,
            details=dict(cover.details),
        )
        tied.setdefault(kind.id, finding)
    return list(tied.values()), best


def _overlap(one: Cover, other: Cover, window: slice) -> Bytes:
    return one.bits(window) & other.bits(window)


def _evidence(fill: Bytes | int | None) -> int:
    """The differing bytes that a part must hold: any one byte is a repeated byte."""
    if not isinstance(fill, int):
        return 1
    return 2 if fill in (0, NEVER_WRITTEN) else 4


def _merged(explanations: list[Explanation]) -> Explanation:
    merged: Explanation = [[] for _ in range(max(map(len, explanations)))]
    for explanation in explanations:
        for tied, more in zip(merged, explanation, strict=False):
            tied += more
    return merged


def _flattened(pair: Pair, explanation: Explanation) -> tuple[Diagnosis, ...]:
    if pair.actual_dtype and all(f.id != "dtype-converted" for f in chain(*explanation)):
        explanation = [*explanation, [leftovers.mislabelled(pair)]]
    findings: dict[str, Diagnosis] = {}
    by_shape = {kind.id for kind in (*registry.packing.kinds, *registry.layout.kinds)}
    by_shape.remove("scale-transposed")  # It is a transposed source at every shape.
    for tied in explanation:
        ids = list(dict.fromkeys(finding.id for finding in tied))
        shape = revealing_shape(pair) if len(by_shape.intersection(ids)) > 1 else None
        for finding in tied:
            by_length = pair.actual.size != pair.expected.size and not finding.remaining_bytes
            causeless = finding.id in leftovers.CAUSELESS
            weak = finding.explained_bytes < WEAK_BYTES and not (by_length or causeless)
            ties = tuple(id for id in ids if id != finding.id)
            final = msgspec.structs.replace(finding, ties=ties, weak=weak, better_shape=shape)
            findings.setdefault(finding.id, final)
    return tuple(findings.values())
