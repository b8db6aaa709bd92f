"""Contracts as data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from davsim.model import Finding, Refused

SUCCESS = 0
"""The aclnn status of a call that is accepted."""
PARAM_NULLPTR = 161001
"""The aclnn status for a null pointer where a tensor is required."""
PARAM_INVALID = 161002
"""The aclnn status for an invalid argument."""
RUNTIME_ERROR = 361001
"""The aclnn status for an error of the runtime."""
INNER_NULLPTR = 561103
"""The aclnn status for a null pointer inside an op, a failed tiling or any failed inner step."""

_Subject = TypeVar("_Subject")


class Violation(NamedTuple):
    """A broken rule, and the status that upstream returns for it. That can be 0."""

    status: int
    finding: Finding

    def error(self) -> Refused:
        """Return the exception that reports this refusal."""
        found = self.finding
        hint = f"; {found.hint}" if found.hint else ""
        return Refused(self.status, found.rule, f"{found.op}: {found.message}{hint}")


@dataclass(frozen=True)
class Rule(Generic[_Subject]):
    """One check of an op's contract: its test, its status, and what to say when it fails."""

    id: str
    requires: str
    """What must hold, for the rule reference."""
    holds: Callable[[_Subject], object]
    message: Callable[[_Subject], str]
    """The value found and the value needed."""
    status: int = PARAM_INVALID
    hint: Callable[[_Subject], str | None] = lambda _: None

    def violation(self, op: str, subject: _Subject) -> Violation:
        """Return the violation of this rule by a `subject` that breaks it."""
        return Violation(
            self.status, Finding(op, self.id, self.message(subject), self.hint(subject))
        )


def first_violation(
    op: str, rules: Iterable[Rule[_Subject]], subject: _Subject
) -> Violation | None:
    """Return the violation of the first rule that fails. A rule may rely on those before it."""
    for rule in rules:
        if not rule.holds(subject):
            return rule.violation(op, subject)
    return None
