"""How a job came out, numbered as `cmp` numbers its exit status."""

from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING

import msgspec


class ExitStatus(IntEnum):
    """How a job came out: 0 for fine, 1 for a finding, and 2 when it could not be judged."""

    FINE = 0
    FINDING = 1
    """Refused, different, faulted or violated."""
    UNJUDGED = 2
    """A bad file, bad usage, something not modelled, or nothing compared."""

    @classmethod
    def of_all(cls, statuses: Iterable["ExitStatus"]) -> "ExitStatus":
        """Return 1 if any status is 1, else 2 if any is 2 or there is none, else 0."""
        seen = set(statuses)
        if cls.FINDING in seen:
            return cls.FINDING
        if cls.UNJUDGED in seen or not seen:
            return cls.UNJUDGED
        return cls.FINE

    @classmethod
    def of_verdict(cls, verdict: str) -> "ExitStatus":
        """Return the status for the verdict on a tensor, or on a dumped call."""
        return _BY_VERDICT[verdict]

    @classmethod
    def of_comparison(cls, equal: bool | None) -> "ExitStatus":
        """Return 0 for True, 1 for False, and 2 for None."""
        return {True: cls.FINE, False: cls.FINDING, None: cls.UNJUDGED}[equal]


class Judged(msgspec.Struct, frozen=True):
    """A result that is true when its `exit_status` is 0, so that `assert result` tests it.

    A subclass gives `exit_status`, as a field or as a property.
    """

    if TYPE_CHECKING:

        @property
        def exit_status(self) -> ExitStatus: ...

    def __bool__(self) -> bool:
        return self.exit_status is ExitStatus.FINE


_BY_VERDICT = {
    "equal": ExitStatus.FINE,
    "match": ExitStatus.FINE,
    "close": ExitStatus.FINE,
    "different": ExitStatus.FINDING,
    "mismatch": ExitStatus.FINDING,
    "not_compared": ExitStatus.UNJUDGED,
    "skipped": ExitStatus.UNJUDGED,
}
