"""Ordered rules, with steps between them that normalise the arguments as upstream does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from davsim import PARAM_INVALID, PARAM_NULLPTR, Call, Descriptor, Finding, Rule, Violation

VERSION_DEPENDENT = "cann-version"
"""The id of the warning that another version of CANN judges a call otherwise."""


class WorkingCall:
    """A working copy of one call. The steps change it, and the rules read it."""

    def __init__(self, call: Call) -> None:
        self.op, self.given = call.op, call.tensors
        self.tensors = dict(call.tensors)
        self.known = set(call.tensors)
        """What rules can rely on: the tensors present, and what each passed rule `gives`."""
        self.violations: list[Violation] = []
        """Each rule that fails and can be judged, in upstream's order."""
        self.not_modelled: str | None = None

    def __getitem__(self, name: str) -> Descriptor:
        return self.tensors[name]


_Call = TypeVar("_Call", bound=WorkingCall)


class Unmodelled(Exception):
    """A step raises it to end the walk: nothing is known of the checks from there on."""


@dataclass(frozen=True)
class Check(Rule[_Call]):
    """A rule that is judged only where those that it relies on have passed."""

    needs: frozenset[str] = frozenset()
    """What `WorkingCall.known` must hold for the rule to be judged."""
    gives: str | None = None
    """What is known once the rule has passed."""


def check(
    id: str,
    needs: str,
    requires: str,
    holds: Callable[[_Call], object],
    message: Callable[[_Call], str],
    hint: Callable[[_Call], str],
    status: int = PARAM_INVALID,
    gives: str | None = None,
) -> Check[_Call]:
    """Make a `Check`. `needs` is a list of words."""
    return Check(id, requires, holds, message, status, hint, frozenset(needs.split()), gives)


def required(*names: str) -> Check[_Call]:
    """The rule that some tensors are not null."""

    def missing(a: _Call) -> str:
        return ", ".join(name for name in names if name not in a.given)

    return check(
        "required-not-null", "", f"not null: {', '.join(names)}",
        lambda a: not missing(a),
        lambda a: f"null, but required: {missing(a)}",
        lambda a: f"pass {missing(a)}",
        PARAM_NULLPTR,
    )  # fmt: skip


def walk(
    order: Iterable[Check[_Call] | Callable[[_Call], Iterable[Violation] | None]], a: _Call
) -> _Call:
    """Take a call through its rules and steps, and go on after a rule that fails."""
    try:
        for step in order:
            if not isinstance(step, Check):
                a.violations += step(a) or ()
            elif step.needs <= a.known:
                if not step.holds(a):
                    a.violations.append(step.violation(a.op, a))
                elif step.gives:
                    a.known.add(step.gives)
    except Unmodelled as stop:
        a.not_modelled = str(stop) or None
    return a


@dataclass(frozen=True)
class Caution(Generic[_Call]):
    """A warning about a call that upstream accepts. A hazard is one whose result is wrong."""

    id: str
    meaning: str
    find: Callable[[_Call], Iterator[tuple[str, str]]]
    """The message and the hint of each occurrence."""
    hazard: bool = True


def cautions(kinds: Iterable[Caution[_Call]], a: _Call) -> Iterator[Finding]:
    """The warnings of some kinds, for a call that passes the host's checks."""
    for kind in kinds:
        for message, hint in kind.find(a):
            yield Finding(a.op, kind.id, message, hint, kind.hazard)


def version_note(op: str, difference: str, hint: str | None = None) -> Finding:
    """Warn that the source of August 2026 judges otherwise. davsim follows the newest."""
    message = f"the verdict depends on the CANN version: CANN of August 2026 {difference}"
    return Finding(op, VERSION_DEPENDENT, message, hint)
