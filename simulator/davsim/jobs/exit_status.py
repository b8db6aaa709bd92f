"""How a job came out, numbered as `cmp` numbers its exit status."""

from collections.abc import Iterable
from enum import IntEnum


class ExitStatus(IntEnum):
    FINE = 0
    FINDING = 1
    """Refused, different, faulted or violated."""
    UNJUDGED = 2
    """A bad file, bad usage, something not modelled, or nothing compared."""

    @classmethod
    def of_all(cls, statuses: Iterable["ExitStatus"]) -> "ExitStatus":
        """Any finding outweighs what could not be judged. So does nothing at all to judge."""
        seen = set(statuses)
        return cls.FINDING if cls.FINDING in seen else max(seen, default=cls.UNJUDGED)

    @classmethod
    def of_verdict(cls, verdict: str) -> "ExitStatus":
        """For the verdict on a tensor, or on a dumped call."""
        return _BY_VERDICT[verdict]

    @classmethod
    def of_comparison(cls, equal: bool | None) -> "ExitStatus":
        return {True: cls.FINE, False: cls.FINDING, None: cls.UNJUDGED}[equal]


_BY_VERDICT = {
    "equal": ExitStatus.FINE,
    "match": ExitStatus.FINE,
    "close": ExitStatus.FINE,
    "different": ExitStatus.FINDING,
    "mismatch": ExitStatus.FINDING,
    "not_compared": ExitStatus.UNJUDGED,
    "skipped": ExitStatus.UNJUDGED,
}
