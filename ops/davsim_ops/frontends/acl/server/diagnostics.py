"""How a call fails, and what is said about a call that a card would let pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from davsim import Finding
from davsim.report import wrap

INVALID_PARAM = 100000
REPEAT_INITIALIZE = 100002
REPEAT_FINALIZE = 100037
RT_PARAM_INVALID = 107000
RT_INVALID_DEVICEID = 107001
RT_CONTEXT_NULL = 107002
RT_STREAM_CONTEXT = 107003
RT_MEMORY_ALLOCATION = 207001
INTERNAL_ERROR = 500000
RT_AICORE_EXCEPTION = 507015
RT_VECTOR_CORE_EXCEPTION = 507035
ACLNN_INNER = 561000

Handlers = Mapping[str, Callable[..., int | Sequence[int] | None]]
"""By the name of the request. A handler returns the values that the shim hands to the program."""

_REMEMBERED = 10_000


class Failure(Exception):
    """Ends a call with a status other than 0."""

    def __init__(self, status: int, rule: str, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.status, self.rule, self.message, self.hint = status, rule, message, hint


def null_argument(name: str, status: int = INVALID_PARAM) -> Failure:
    return Failure(status, "null-argument", f"{name} is null")


class Log:
    """What the current call has to say on the program's standard error."""

    def __init__(self) -> None:
        self.function = ""
        self._lines: list[str] = []
        self._said: set[Finding] = set()

    def warn(self, rule: str, message: str, hint: str | None = None) -> None:
        self.say("warning", Finding(self.function, rule, message, hint))

    def say(self, level: str, finding: Finding) -> None:
        """Report a finding once, so that a loop does not repeat its message."""
        if finding not in self._said:
            if len(self._said) >= _REMEMBERED:
                self._said.clear()
            self._said.add(finding)
            self._lines += _lines(level, finding)

    def take(self) -> str:
        lines, self._lines = self._lines, []
        return "".join(f"{line}\n" for line in lines)


def error_text(finding: Finding) -> str:
    """What `aclGetRecentErrMsg` gives."""
    fix = f"; fix: {finding.hint}" if finding.hint else ""
    return f"{finding.op}: {finding.rule}: {finding.message}{fix}\n"


def _lines(level: str, finding: Finding) -> Iterator[str]:
    yield f"davsim: {level}: {finding.op}: {finding.rule}"
    yield from wrap(finding.message, 2)
    if finding.hint:
        yield from wrap(f"fix: {finding.hint}", 2)
