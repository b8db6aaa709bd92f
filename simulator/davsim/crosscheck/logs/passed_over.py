"""Counts the calls that a check does not judge, because their ops are not modelled."""

from collections import Counter
from dataclasses import dataclass, field

from davsim.files.logs.record import LoggedCall
from davsim.model import listed

_MOST_NAMES = 10_000
_MOST_NAMES_SHOWN, _MOST_ERRORS_SHOWN = 20, 10


@dataclass
class PassedOver:
    """The calls in dumps and logs whose ops are not modelled. They decide no exit status."""

    calls: Counter[str] = field(default_factory=Counter)
    """How many there are of each op."""
    errors: dict[str, str] = field(default_factory=dict)
    """For each op that fails in a log: where it first does, and what the log says."""

    def add(self, call: LoggedCall) -> None:
        """Count a logged call, and keep the first error of its op."""
        name = call.op or "the operator library"
        if name not in self.calls and len(self.calls) >= _MOST_NAMES:
            name = "other ops"
        if call.op:
            self.calls[name] += 1
        if call.failed:
            status = "" if call.status is None else f" with status {call.status}"
            said = f": {call.error.rstrip('.')}" if call.error else ""
            self.errors.setdefault(name, f"{name} fails{status} at {call.where}{said}")

    def remarks(self) -> list[str]:
        """Name the ops with their counts, the commonest first, and then quote their errors."""
        counts = (f"{op} ({count:,})" for op, count in self.calls.most_common())
        named = [f"not modelled: {listed(counts, _MOST_NAMES_SHOWN)}"] if self.calls else []
        return named + list(self.errors.values())[:_MOST_ERRORS_SHOWN]
