"""The exception that torch_npu raises for a failed call. It alone has the status."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from .record import LoggedCall

_CALL = re.compile(r"call (aclnn\w+) failed(?:,\s*error code is\s*(-?\d{1,10}))?")
_FROM_QUEUE = re.compile(r"the current working operator name is (aclnn\w+)")
_PID = re.compile(r"PID: ?(\d{1,18})")
_REASON = re.compile(r"\b(E[A-Z]\d{4})\)?: +(?:\[PID: ?\d+\] )?(?:\d{4}-[-\d:.]+ )?(.+?)(?:\\n|$)")
_REFUSAL_CODE = re.compile(r"EZ1001|EZ00\d\d")
_OP_IN_SENTENCE = re.compile(r"\b(aclnn[A-Z]\w*?)(?:GetWorkspaceSize)?\b")
_OWNER_IN_SENTENCE = re.compile(r"Parameters? .+? of (\w+) ")
_PREFIX_CHARS = 80
_MOST_LINES = 40
"""How far the parts of one exception may lie from its first line."""


def op_in(sentence: str) -> str | None:
    """The op that an error sentence names."""
    found = _OP_IN_SENTENCE.search(sentence) or _OWNER_IN_SENTENCE.match(sentence)
    return found[1] if found else None


@dataclass
class _Open:
    call: LoggedCall
    line: str
    age: int = 0
    is_compact: bool = False


class Exceptions:
    """Puts exceptions together from their lines, which several workers may print at once."""

    def __init__(
        self, begin: Callable[[str | None], LoggedCall], end: Callable[[LoggedCall], None]
    ) -> None:
        self._begin, self._end = begin, end
        self._open: list[_Open] = []

    def read(self, line: str) -> None:
        """Take a line that is none of the operator library's."""
        if self._open:
            self._age()
        if "aclnn" in line:
            self._read_head(line)
        if "EZ" in line or self._open:
            self._read_rest(line)

    def close(self) -> None:
        """End every exception that still waits for lines."""
        while self._open:
            self._end(self._open.pop(0).call)

    def _age(self) -> None:
        for each in self._open:
            each.age += 1
        while self._open and self._open[0].age > _MOST_LINES:
            self._end(self._open.pop(0).call)

    def _start(self, op: str | None, line: str) -> _Open:
        self._open.append(_Open(self._begin(op), line[:_PREFIX_CHARS]))
        self._open[-1].call.raised = True
        return self._open[-1]

    def _nearest(self, line: str) -> _Open | None:
        """The latest exception of those whose lines begin most like this one."""

        def alike(each: _Open) -> int:
            pairs = zip(each.line, line, strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        return max(reversed(self._open), key=alike, default=None)

    def _read_head(self, line: str) -> None:
        head = _CALL.search(line)
        if head:
            self._start(head[1], line).call.status = int(head[2]) if head[2] else None
            return
        head = _FROM_QUEUE.search(line)
        if head:
            earlier = self._nearest(line)  # The queue's own thread may have told of it already.
            if earlier and earlier.call.op in (None, head[1]):
                earlier.call.op = head[1]
            else:
                self._start(head[1], line)

    def _read_rest(self, line: str) -> None:
        pid, reason = _PID.search(line), _REASON.search(line)
        if not pid and not reason:
            return
        exception = self._nearest(line)
        if pid and exception and exception.call.pid not in (None, pid[1]):
            ours = [each for each in self._open if each.call.pid in (None, pid[1])]
            exception = ours[-1] if ours else None
        is_new = exception is None or exception.is_compact
        if reason and is_new and _REFUSAL_CODE.fullmatch(reason[1]):
            exception = self._start(op_in(reason[2]), line)
            exception.is_compact = True
        if exception and pid:
            exception.call.pid = pid[1]
        if exception and reason:
            exception.call.add_error(reason[2].strip())
