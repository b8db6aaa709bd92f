"""Finds the ranks over which a model passes. Each suggestion is judged before it is given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import msgspec

from davsim import Finding

from .calls import Verdict
from .pieces import Calls
from .plan import Planner
from .shards import Ranks

_COUNTS = (*range(1, 17), 32, 64)
_MOST_SUGGESTIONS = 3


def advised(
    every: Sequence[Calls], planner: Planner, whole: bool
) -> tuple[list[Calls], str | None]:
    """Put the advice into each violation's hint, and return it too.

    `whole` says that the model has nothing else which could not be judged.
    """
    failing = [calls for calls in every if _fails(calls.verdict)]
    if planner.ranks.tp == 1 or not failing or not all(calls.form for calls in failing):
        return list(every), None
    passing = list(islice(_passing(every, planner), _MOST_SUGGESTIONS))
    if not passing:
        return list(every), "the model passes over no other count of ranks that was tried"
    advice = f"use {', or '.join(map(_flags, passing))}"
    if not whole or any(calls.verdict.error for calls in every):
        advice += ", for the weights that can be judged"

    @cache
    def with_advice(violation: Finding) -> Finding:
        hint = f"{advice}; or {violation.hint}" if violation.hint else advice
        return msgspec.structs.replace(violation, hint=hint)

    def changed(calls: Calls) -> Calls:
        violations = tuple(map(with_advice, calls.verdict.violations))
        return replace(calls, verdict=calls.verdict._replace(violations=violations))

    return [changed(calls) if calls.verdict.violations else calls for calls in every], advice


def _fails(verdict: Verdict) -> bool:
    return bool(verdict.violations) or any(warning.hazard for warning in verdict.warnings)


def _passing(every: Sequence[Calls], planner: Planner) -> Iterator[Ranks]:
    """The nearest counts come first. `--ep` is added where a count needs it, and never dropped."""
    given = planner.ranks
    forms = list(dict.fromkeys(calls.form for calls in every if calls.form))
    has_experts = any(part.experts for form in forms for part in form.parts)
    counts = {*_COUNTS, given.tp}
    for count in sorted(counts, key=lambda count: (abs(count - given.tp), count)):
        for ep in dict.fromkeys((given.ep, given.ep or has_experts)):
            ranks = Ranks(count, ep)
            if not any(_fails(planner.sharded(form, ranks).verdict) for form in forms):
                yield ranks
                break


def _flags(ranks: Ranks) -> str:
    return f"--tp {ranks.tp} --ep" if ranks.ep and ranks.tp > 1 else f"--tp {ranks.tp}"
