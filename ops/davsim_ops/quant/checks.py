"""Ordered rules, with steps between them that normalise the arguments as upstream does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from davsim import PARAM_INVALID, PARAM_NULLPTR, Call, Descriptor, Finding, Plan, Rule, Violation

VERSION_DEPENDENT = "cann-version"
"""The id of the warning that another version of CANN judges a call otherwise."""


class WorkingCall:
    """A working copy of one call. The steps change it, and the rules read it.

    The matmuls subclass it as `Arguments`, and name an instance `a`.
    """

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

    @property
    def broken(self) -> set[str]:
        """The ids of the rules that the call breaks."""
        return {each.finding.rule for each in self.violations}


_Call = TypeVar("_Call", bound=WorkingCall)


class StopChecks(Exception):
    """Raised by a step to end the checks, where upstream returns early or is not modelled.

    A message says what is not modelled, and becomes `WorkingCall.not_modelled`.
    """


@dataclass(frozen=True)
class Check(Rule[_Call]):
    """A rule that is tested only if the rules that it relies on have passed."""

    needs: frozenset[str] = frozenset()
    """What `WorkingCall.known` must hold for the rule to be judged."""
    gives: str | None = None
    """What is known once the rule has passed."""


Step = Check[_Call] | Callable[[_Call], None]
"""A rule, or a function that normalises the call. It may add violations, or raise `StopChecks`."""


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
    """Make a `Check`.

    `needs` lists, with spaces between them, the tensors that must be present and the facts that
    earlier rules must have given. `requires` is the text of the rule reference. `message` says what
    is wrong, and `hint` how to fix it.
    """
    return Check(id, requires, holds, message, status, hint, frozenset(needs.split()), gives)


def required(*names: str) -> Check[_Call]:
    """Make the rule that the named tensors are not null."""
    needed = frozenset(names)

    def missing(a: _Call) -> str:
        return ", ".join(name for name in names if name not in a.given)

    return check(
        "required-not-null", "", f"not null: {', '.join(names)}",
        lambda a: a.given.keys() >= needed,
        lambda a: f"null, but required: {missing(a)}",
        lambda a: f"pass {missing(a)}",
        PARAM_NULLPTR,
    )  # fmt: skip


def run_checks(order: Iterable[Step[_Call]], a: _Call, worded: bool = True) -> _Call:
    """Apply rules and steps to a call in order, collect its violations, and return it.

    Unlike upstream, it goes on after a rule that fails, so that a user sees every mistake. A trial
    that needs only the rules' ids is quicker without `worded`: it gets no messages and no hints.
    """
    try:
        for step in order:
            if not isinstance(step, Check):
                step(a)
            elif not step.needs <= a.known:
                continue
            elif step.holds(a):
                if step.gives:
                    a.known.add(step.gives)
            elif worded:
                a.violations.append(step.violation(a.op, a))
            else:
                a.violations.append(Violation(step.status, Finding(a.op, step.id, "")))
    except StopChecks as stop:
        a.not_modelled = str(stop) or None
    return a


def refused(plan: Plan, a: WorkingCall, findings: Sequence[Finding]) -> Plan:
    """Make a plan the refusal of a call. `findings` are its violations as they are reported."""
    refusal = Violation(a.violations[0].status, findings[0])
    return plan.replace(refusal=refusal, also_broken=tuple(findings[1:]))


@dataclass(frozen=True)
class WarningKind(Generic[_Call]):
    """One kind of warning about a call that upstream accepts.

    It is a `hazard` if the call's result is wrong.
    """

    id: str
    meaning: str
    find: Callable[[_Call], Iterator[tuple[str, str]]]
    """Yields the message and the hint of each occurrence."""
    hazard: bool = True


def find_warnings(kinds: Iterable[WarningKind[_Call]], a: _Call) -> Iterator[Finding]:
    """Yield the warnings of the given kinds, for a call that passes the host's checks."""
    for kind in kinds:
        for message, hint in kind.find(a):
            yield Finding(a.op, kind.id, message, hint, kind.hazard)


def version_warning(op: str, difference: str, hint: str | None = None) -> Finding:
    """Warn that the source of August 2026 judges otherwise. davsim follows the newest."""
    message = f"the verdict depends on the CANN version: CANN of August 2026 {difference}"
    return Finding(op, VERSION_DEPENDENT, message, hint)


def either(choices: Iterable[object]) -> str:
    """List choices for a message, each once: `a, b or c`."""
    *others, last = dict.fromkeys(map(str, choices))
    return f"{', '.join(others)} or {last}" if others else last
