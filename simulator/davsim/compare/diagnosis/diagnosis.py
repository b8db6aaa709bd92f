"""Names the fault behind a mismatch.

Every kind offers guesses. A guess is tried on a sample, and one that passes is built and compared
with every byte. What it leaves wrong goes to the coverage kinds. The explanations with the fewest
faults win, and kinds that predict the same bytes are listed together.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..pair import Pair
from ..results import Diagnosis
from . import batches, candidates, leftovers
from .candidates import Candidate
from .covering import cover
from .leftovers import NearMiss
from .remainder import Remainder
from .spot_check import SpotCheck
from .subject import Subject
from .ties import Explanation, as_findings, merge, order_by_role

_PROOF_BUDGET_BYTES = 1 << 29
_FEWEST_PROOFS, _MOST_PROOFS = 4, 48
_MOST_CUT_OFF = 4
"""How many times longer than its buffer a layout may be, unless it predicts every byte."""
_TIE_WITH_BATCHES = ("tail-unwritten", "core-share-missing", "stale-data")


def diagnose(pair: Pair) -> tuple[Diagnosis, ...]:
    """Return the findings on two storages that differ. There is always at least one."""
    if pair.actual_dtype and not pair.differing and pair.actual.size == pair.expected.size:
        return (leftovers.mislabelled(pair),)
    if not pair.common:
        return (leftovers.size_mismatch(pair, pair.expected.size),)
    unwritten = leftovers.output_unwritten(pair)
    if unwritten is not None:
        return as_findings(pair, [[unwritten]])

    subject = Subject.of(pair)
    coverage = cover(Remainder.of(subject), pair.expected.size)
    search = _Search(subject, SpotCheck.of(pair), coverage.faults if coverage.complete else None)
    search.add(candidates.one_fault(subject))
    # A shift leaves bytes open, so a last resort that accounts for them is named too.
    if not any(_cost(one) == 1 and one[0][0].id != "shifted" for one in search.explanations):
        search.add(candidates.last_resort(subject))

    # A copy of another batch can look like a shift or a pitch, if the rest may hold anything.
    kinds = _kinds(search.best())
    if not kinds or kinds[0] == "shifted" or kinds == ["wrong-pitch", "padding-garbage"]:
        wrong_batches = batches.diagnose_batches(subject, diagnose)
        if wrong_batches:
            return as_findings(pair, wrong_batches)

    for faults, several in candidates.SEVERAL_FAULTS:
        if any(_cost(one) <= faults for one in search.explanations):
            break
        search.add(several(subject))
    best = search.best()
    if len(best) == 1 and best[0][0].id in _TIE_WITH_BATCHES:
        best = [best[0] + batches.known_batches(subject)]
    if not best:
        nearest = min(search.near_misses, default=None)
        rest = leftovers.unexplained(Remainder.of(subject), coverage.faults, nearest)
        best = [*coverage.faults, [rest]]
    return as_findings(pair, best)


@dataclass
class _Search:
    """The complete explanations that have been proved so far."""

    subject: Subject
    spot_check: SpotCheck
    by_coverage: Explanation | None
    """The explanation by coverage kinds alone, if there is one."""
    proved: list[Explanation] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)

    @property
    def explanations(self) -> list[Explanation]:
        """All of them. Among ties, a named cause comes before the coverage kinds."""
        if self.by_coverage is None:
            return self.proved
        return [*self.proved, self.by_coverage]

    def best(self) -> Explanation:
        """Merge the explanations with the fewest faults. The result is empty if there is none."""
        if not self.explanations:
            return []
        least = min(map(_cost, self.explanations))
        merged = merge([one for one in self.explanations if _cost(one) == least])
        return [order_by_role(self.subject, tied) for tied in merged]

    def add(self, offered: Iterable[Candidate]) -> None:
        """Score some candidates on the sample, and try to prove those with the best scores."""
        scored = []
        for candidate in offered:
            score = self.spot_check.score(candidate.guess)
            if score is not None:
                scored.append((score, candidate))
        scored.sort(key=lambda item: item[0])
        affordable = _PROOF_BUDGET_BYTES // self.subject.actual.size
        proofs_left = min(_MOST_PROOFS, max(_FEWEST_PROOFS, affordable))
        exact: set[tuple[str, ...]] = set()
        for score, candidate in scored:
            if candidate.ids in exact:
                continue
            if not proofs_left or (exact and score.missed):
                break
            proofs_left -= 1
            explanation = self._prove(candidate)
            if explanation is None:
                continue
            self.proved.append(explanation)
            if len(explanation) == len(candidate.causes):
                exact.add(candidate.ids)

    def _prove(self, candidate: Candidate) -> Explanation | None:
        """Compare a candidate with every byte. None if some differences stay unexplained."""
        pair, predicted = self.subject.pair, candidate.guess.predicted
        left = Remainder.after(self.subject, predicted, candidate.guess.claims)
        remaining = left.count
        # A faulty layout may need another length than the buffer that it was written to has.
        fills_the_buffer = pair.actual.size == pair.expected.size
        if fills_the_buffer and remaining and predicted.size > _MOST_CUT_OFF * pair.actual.size:
            return None  # Little of the data is in sight, and the rest would count as padding.
        rest = cover(left, pair.actual.size if fills_the_buffer else predicted.size)
        if not rest.complete:
            self.near_misses.append(NearMiss(remaining, " with ".join(candidate.ids)))
            return None
        return _explanation_of(candidate, pair, remaining) + rest.faults


def _kinds(explanation: Explanation) -> list[str]:
    """Return the first kind of each fault."""
    return [tied[0].id for tied in explanation]


def _cost(explanation: Explanation) -> float:
    """Count the faults that it assumes. To name no cause is worse than to name one."""
    return sum(1.5 if id == "isolated-bits" else 1 for id in _kinds(explanation))


def _explanation_of(candidate: Candidate, pair: Pair, remaining: int) -> Explanation:
    guess, faults = candidate.guess, []
    for kind, observation in candidate.causes:
        finding = Diagnosis(
            id=kind.id,
            observation=observation,
            advice=kind.advice,
            explained_bytes=max(0, pair.differing - remaining),
            remaining_bytes=remaining,
            details=dict(guess.details) if observation == guess.observation else {},
        )
        faults.append([finding])
    return faults
