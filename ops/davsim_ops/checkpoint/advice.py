"""Finds the ranks over which a model passes. Each suggestion is judged before it is given."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

from msgspec.structs import replace

from davsim import Finding

from .calls import EXPERTS_NOT_MODELLED, Verdict
from .pieces import Calls
from .plan import Planner
from .shards import Ranks

_COUNTS = (*range(1, 17), 32, 64)
_MOST_SUGGESTIONS = 3
_NOT_TRIED = "no other ranks were tried: repair what is not judged, or leave it out with --skip"


def advised(
    every: Sequence[Calls], planner: Planner, whole: bool
) -> tuple[list[Calls], str | None]:
    """Put the advice into each violation's hint, and return it too.

    `whole` says that the model has nothing else which could not be judged.
    """
    failing = [calls for calls in every if _fails(calls.verdict)]
    if planner.ranks.tp == 1 or not failing or not all(calls.form for calls in failing):
        return list(every), None
    if not whole or any(_is_unreadable(calls) for calls in every):
        return list(every), _NOT_TRIED
    passing = list(islice(_passing(every, planner), _MOST_SUGGESTIONS))
    if not passing:
        return list(every), "the model passes over no other count of ranks that was tried"
    advice = f"use {', or '.join(map(_flags, passing))}"

    @cache
    def with_advice(violation: Finding) -> Finding:
        hint = f"{advice}; or {violation.hint}" if violation.hint else advice
        return replace(violation, hint=hint)

    def changed(calls: Calls) -> Calls:
        violations = tuple(map(with_advice, calls.verdict.violations))
        return replace(calls, verdict=calls.verdict._replace(violations=violations))

    return [changed(calls) if calls.verdict.violations else calls for calls in every], advice


def _fails(verdict: Verdict) -> bool:
    return bool(verdict.violations) or any(warning.hazard for warning in verdict.warnings)


def _is_unreadable(calls: Calls) -> bool:
    """Whether it has an error that no other ranks would remove."""
    return calls.verdict.error not in (None, *EXPERTS_NOT_MODELLED.values())


def _passing(every: Sequence[Calls], planner: Planner) -> Iterator[Ranks]:
    """The nearest counts come first. `--ep` is added where a count needs it, and never dropped."""
    given = planner.ranks
    forms = list(dict.fromkeys(calls.form for calls in every if calls.form))
    has_experts = any(part.experts for form in forms for part in form.parts)
    counts = {*_COUNTS, given.tp}
    for count in sorted(counts, key=lambda count: (abs(count - given.tp), count)):
        for ep in dict.fromkeys((given.ep, given.ep or has_experts)):
            ranks = Ranks(count, ep)
            verdicts = (planner.sharded(form, ranks).verdict for form in forms)
            if not any(_fails(verdict) or verdict.error for verdict in verdicts):
                yield ranks
                break


def _flags(ranks: Ranks) -> str:
    return f"--tp {ranks.tp} --ep" if ranks.ep and ranks.tp > 1 else f"--tp {ranks.tp}"
