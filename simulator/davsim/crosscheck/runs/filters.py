"""Picks calls of a trace or a dump by their op, their number and their verdict."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from davsim.model import InputError, listed, name_key, unknown, whole_number

TRACED_VERDICTS = ("ok", "refused", "fault", "not-modelled", "error")
DUMPED_VERDICTS = ("match", "close", "mismatch", "skipped")

Choices = str | int | Iterable[str | int] | None
"""One value of a flag, several, or none."""
Row = dict[str, Any]
"""One call in a listing. It has at least `call`, `op` and `verdict`."""


@dataclass(frozen=True)
class CallFilter:
    """Which calls to list. A field that is empty takes every call."""

    ops: tuple[str, ...] = ()
    numbers: tuple[range, ...] = ()
    verdicts: tuple[str, ...] = ()

    @classmethod
    def of(cls, op: Choices, call: Choices, verdict: Choices) -> "CallFilter":
        """Make a filter from one value or several for each flag. A call is `N`, `N-M` or `N-`."""
        verdicts = tuple(each.lower().replace("_", "-") for each in _texts(verdict))
        for each in verdicts:
            if each not in TRACED_VERDICTS + DUMPED_VERDICTS:
                raise unknown("verdict", each, TRACED_VERDICTS + DUMPED_VERDICTS)
        return cls(tuple(map(name_key, _texts(op))), tuple(map(_numbers, _texts(call))), verdicts)

    def __bool__(self) -> bool:
        return bool(self.ops or self.numbers or self.verdicts)

    def keeps(self, row: Row) -> bool:
        """Whether a call passes the filter. A part of an op's name is enough."""
        if self.ops and not any(part in name_key(row["op"]) for part in self.ops):
            return False
        if self.numbers and not any(row["call"] in numbers for numbers in self.numbers):
            return False
        return not self.verdicts or row["verdict"] in self.verdicts

    def require_verdicts(self, kind: str, known: Sequence[str]) -> None:
        """Raise for a verdict that no call of this kind can have: an empty list would mislead."""
        if self.verdicts and not set(self.verdicts) & set(known):
            raise InputError(
                f"no call in a {kind} is {self.verdicts[0]!r}: its verdicts are {listed(known)}"
            )


def _texts(choices: Choices) -> list[str]:
    """Return the values of a flag as a list of strings."""
    if choices is None:
        return []
    if isinstance(choices, str | int):
        return [str(choices)]
    return [str(each) for each in choices]


def _numbers(text: str) -> range:
    """Parse `N`, `N-M` or `N-` into a range of call numbers. `M` is included."""
    first, dash, last = text.partition("-")
    try:
        start = whole_number(first)
        if dash and not last.strip():
            return range(start, sys.maxsize)
        stop = whole_number(last or first) + 1
    except InputError as error:
        raise InputError(f"--call takes N, N-M or N-, not {text!r:.80}: {error}") from None
    if stop <= start:
        raise InputError(f"--call {text} runs backwards")
    return range(start, stop)
