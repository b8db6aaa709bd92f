"""Gathers a log's lines into calls. Threads interleave between any two lines."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from .exceptions import Exceptions, op_in
from .record import LoggedCall
from .sources import lines_of, name_of

HELD_CHARS = 32 << 20
"""The calls that wait for later lines may hold so much text."""
MAX_CALL_CHARS = 4 << 20
_CHARS_OF_A_RECORD = 1000
_MOST_FAILURES = 1000
_ERRORS_APART_SECONDS = 1.0

_LINE = re.compile(
    r"\[(?P<level>[A-Z]+)\] OP\((?P<pid>\d{1,18}),.{0,80}?\):(?P<time>\S*) +"
    r"\[[^]]*\] ?\[[^]]*\] ?\[(?P<function>[^]]*\]?)\] ?\[(?P<tid>\d{1,20})\] *"
    r"(?:errno\[(?P<errno>-?\d{1,10})\] *)?(?:OpName:\[(?P<name>[^]]*)\] ?)?(?P<text>.*)"
)
_ANY_ERROR = re.compile(r"\[ERROR\] OP\((?P<pid>\d{1,18})?(?:.*?\] )?(?P<text>.*)")
_TAG = re.compile(r"(?P<tag>(?P<op>[A-Za-z][A-Za-z\d]*)_\d+)(?:_(?P<step>.+))?")
_FUNCTION_LINE = re.compile(
    r"OpName:\[([A-Za-z\d]+)_\d+(?:_([^]]+))?\] (?:Enter|Leav)ing function ((?:in |out )?params)?"
)
_PHASE_ONE = re.compile(r"(Entering|Leaving) function (\w+)GetWorkspaceSize\.?")
_ADDED = re.compile(r"\[DFX\] Add(Input|Output|Attr)\[(\d{1,6})\] (.*)")
_TIME_OF_DAY = re.compile(r"(\d\d):(\d\d):(\d\d\.\d{3})")
_PIECE = "Entering function params: "
_LIST_ENDS = ("Entering function in params end", "Entering function out params end")
_STEP_END = "Entering function end"

_Line = re.Match[str]
_Thread = tuple[str | None, str | None]
StepsOf = Callable[[str], Collection[str] | None]
"""For an op's name: the inner steps to keep, or None if its arguments are not wanted at all."""


class LogReader:
    """Reads logs as one stream, in bounded memory."""

    def __init__(self, steps_of: StepsOf) -> None:
        self.has_torch_npu_log = False
        self._steps_of = steps_of
        self._exceptions = Exceptions(self._begin, self._find_owner)
        self._waiting: deque[LoggedCall] = deque()
        self._failed: deque[LoggedCall] = deque(maxlen=_MOST_FAILURES)
        self._by_tag: dict[tuple[str | None, str | None], LoggedCall] = {}
        self._open: dict[_Thread, LoggedCall] = {}
        self._untagged: dict[_Thread, tuple[LoggedCall, float]] = {}
        self._step_pieces: dict[int, list[str]] = {}
        self._sizes: dict[int, int] = {}
        self._held = self._count = self._line_number = 0
        self._file = ""

    def calls(self, paths: Iterable[Path]) -> Iterator[LoggedCall]:
        """Yield every call, in the order of their first lines.

        A call waits before it is given out, as its launch or an exception may yet add to it.
        """
        for path in paths:
            self._file = name_of(path)
            for self._line_number, line in enumerate(lines_of(path), 1):
                if "] OP(" not in line:
                    self.has_torch_npu_log |= " EXEC_NPU_CMD" in line
                    self._exceptions.read(line)
                elif self._matters(line):
                    self._read(line)
                if self._held > HELD_CHARS:
                    yield from self._release(HELD_CHARS)
            self._exceptions.close()
        yield from self._release(0)

    def _matters(self, line: str) -> bool:
        """Whether a line is worth parsing. Most are of steps and lists that nobody wants."""
        found = _FUNCTION_LINE.search(line)
        if found is None:
            return "[ERROR]" in line or "[DFX]" in line or "ing function " in line
        op, step, is_of_list = found.groups()
        if step:
            return step in (self._steps_of(op) or ())
        return not is_of_list or self._steps_of(op) is not None

    def _release(self, chars_to_keep: int) -> Iterator[LoggedCall]:
        while self._held > chars_to_keep:
            call = self._waiting.popleft()
            self._held -= self._sizes.pop(call.number)
            self._step_pieces.pop(call.number, None)
            thread = (call.pid, call.tid)
            if self._by_tag.get((call.pid, call.tag)) is call:
                del self._by_tag[call.pid, call.tag]
            if self._open.get(thread) is call:
                del self._open[thread]
            if thread in self._untagged and self._untagged[thread][0] is call:
                del self._untagged[thread]
            if not call.is_part_of_another:
                yield call
            call.pieces, call.steps, call.added = [], {}, {}  # `_failed` may still hold it.

    def _begin(self, op: str | None, line: _Line | None = None) -> LoggedCall:
        call = LoggedCall(op, f"{self._file}:{self._line_number}", self._count)
        self._count += 1
        self._waiting.append(call)
        self._sizes[call.number] = 0
        self._hold(call, _CHARS_OF_A_RECORD)
        if line:
            call.pid, call.tid = line["pid"], line["tid"]
        return call

    def _hold(self, call: LoggedCall, chars: int) -> bool:
        """Count some text towards the limits, and return whether the call may keep it."""
        if self._sizes[call.number] + chars > MAX_CALL_CHARS:
            call.damage = f"its arguments have more than {MAX_CALL_CHARS:,} characters"
            return False
        self._sizes[call.number] += chars
        self._held += chars
        return True

    def _tag(self, call: LoggedCall, tag: _Line | None) -> None:
        if tag:
            call.tag = tag["tag"]
            self._by_tag[call.pid, call.tag] = call

    def _read(self, text: str) -> None:
        line = _LINE.search(text)
        if line is None:
            self._read_garbled(text)
            return
        tag = _TAG.fullmatch(line["name"] or "")
        message = line["text"].rstrip()
        if line["level"] == "ERROR":
            self._read_error(line, tag, message)
        elif message.startswith(_PIECE):
            self._read_piece(line, tag, message)
        elif message.startswith(_LIST_ENDS):
            self._read_list_end(line, tag, message)
        elif message.startswith(_STEP_END):
            self._read_step_end(line, tag)
        else:
            self._read_event(line, tag, message)

    def _read_event(self, line: _Line, tag: _Line | None, message: str) -> None:
        """Read a line that begins or ends a phase, or that adds an argument."""
        phase, added = _PHASE_ONE.fullmatch(message), _ADDED.match(message)
        if phase:
            self._read_phase(line, tag, phase)
        elif tag and added:
            self._read_added(line, tag, added)
        elif tag and not tag["step"]:
            self._read_launch(line, tag, message)

    def _read_garbled(self, text: str) -> None:
        """An error whose thread cannot be read still counts, for the process's latest call."""
        line = _ANY_ERROR.search(text)
        if line is None:
            return
        ours = [call for call in self._open.values() if call.pid == line["pid"]]
        call = ours[-1] if ours else self._begin(op_in(text))
        call.pid = line["pid"]
        self._add_error(call, line["text"].strip(), None)

    def _known(self, line: _Line, tag: _Line | None) -> LoggedCall | None:
        """The call that this thread is in, unless the line's tag is another call's."""
        call = self._open.get((line["pid"], line["tid"]))
        if tag is None or (call and call.tag == tag["tag"]):
            return call
        return self._by_tag.get((line["pid"], tag["tag"]))

    def _in_phase_one(self, line: _Line, tag: _Line | None) -> LoggedCall | None:
        """The call that a line of phase one belongs to. It is begun here if its start is lost."""
        call = self._known(line, tag)
        if tag and (call is None or (call.returned and not tag["step"])):
            call = self._open[line["pid"], line["tid"]] = self._begin(tag["op"], line)
            self._tag(call, tag)
        return call

    def _read_phase(self, line: _Line, tag: _Line | None, phase: _Line) -> None:
        thread = (line["pid"], line["tid"])
        self._untagged.pop(thread, None)
        if phase[1] == "Entering":
            entered = self._open[thread] = self._begin(phase[2], line)
            entered.entered = True
            self._tag(entered, tag)
            return
        call = self._in_phase_one(line, tag)
        if call:
            call.returned = True
            self._open.pop(thread, None)

    def _read_launch(self, line: _Line, tag: _Line, message: str) -> None:
        """Under torch_npu's task queue, another thread launches the call."""
        call, thread = self._by_tag.get((line["pid"], tag["tag"])), (line["pid"], line["tid"])
        if call and message == f"Entering function {call.op}":
            self._open[thread] = call
        elif call and message == f"Leaving function {call.op}":
            self._open.pop(thread, None)

    def _read_piece(self, line: _Line, tag: _Line | None, message: str) -> None:
        call = self._in_phase_one(line, tag)
        if call is None:
            return
        steps = self._steps_of(call.op or "")
        if steps is None:
            return
        step = tag["step"] if tag else None
        if (step or call.lists_ended == len(_LIST_ENDS)) and step not in steps:
            return
        if not self._hold(call, len(message)):
            return
        pieces = self._step_pieces.setdefault(call.number, []) if step else call.pieces
        pieces.append(message[len(_PIECE) : -1])
        if not message.endswith("."):
            call.damage = "a line of its arguments is cut"

    def _read_list_end(self, line: _Line, tag: _Line | None, message: str) -> None:
        call = self._in_phase_one(line, tag)
        if call is None:
            return
        all_ended = call.lists_ended == len(_LIST_ENDS)
        if all_ended or not message.startswith(_LIST_ENDS[call.lists_ended]):
            call.damage = "lines of its arguments are lost or repeated"
            return
        call.lists_ended += 1
        if call.pieces and self._hold(call, 2):
            call.pieces.append(", ")

    def _read_step_end(self, line: _Line, tag: _Line | None) -> None:
        call = self._known(line, tag) if self._step_pieces else None
        if call and tag and call.number in self._step_pieces:
            call.steps[tag["step"]] = self._step_pieces.pop(call.number)

    def _read_added(self, line: _Line, tag: _Line, added: _Line) -> None:
        call, key = self._by_tag.get((line["pid"], tag["tag"])), (added[1], int(added[2]))
        if call is None or key in call.added:
            call = self._begin(tag["op"], line)
            self._tag(call, tag)
        if self._hold(call, len(added[3])):
            call.added[key] = added[3]

    def _read_error(self, line: _Line, tag: _Line | None, sentence: str) -> None:
        """The line with the reason often has no tag, and only its thread ties it to its call."""
        thread, now = (line["pid"], line["tid"]), _seconds(line["time"])
        call = self._known(line, tag)
        if call is None and not (tag and tag["op"].startswith("aclnn")):
            call = self._open.get(thread)  # Free text may look like a tag.
        untagged, then = self._untagged.pop(thread, (None, now))
        if abs(now - then) > _ERRORS_APART_SECONDS:
            untagged = None
        if call is None:
            call = untagged or self._begin(None, line)
            if tag:
                call.op = tag["op"]
                self._tag(call, tag)
            else:
                call.op = call.op or op_in(f"{line['name']} {line['function']}") or op_in(sentence)
                self._untagged[thread] = (call, now)
        elif untagged:
            self._note_failure(call)
            call.take_in(untagged)
        self._add_error(call, sentence, int(line["errno"]) if line["errno"] else None)

    def _add_error(self, call: LoggedCall, sentence: str, errno: int | None) -> None:
        self._note_failure(call)
        call.add_error(sentence, errno)

    def _note_failure(self, call: LoggedCall) -> None:
        if call.error is None:
            self._failed.append(call)

    def _find_owner(self, raised: LoggedCall) -> None:
        """An exception belongs to its process's latest call of that op with error lines."""
        for call in reversed(self._failed):
            is_earlier = call.number < raised.number and not call.is_part_of_another
            if is_earlier and raised.pid in (None, call.pid) and _may_be(call, raised.op):
                if not (call.op or "").startswith("aclnn") and not call.added:
                    call.op = raised.op or call.op
                call.take_in(raised)
                return


def _may_be(call: LoggedCall, op: str | None) -> bool:
    """Whether a call can be of this op. Tags and sentences may leave out `aclnn` and a version."""
    if call.op is None or op is None:
        return True
    if call.op.startswith("aclnn") and op.startswith("aclnn"):
        return call.op == op
    ours, theirs = (re.sub(r"^aclnn|_|v\d+$", "", name.lower()) for name in (call.op, op))
    return ours == theirs


def _seconds(time: str) -> float:
    found = _TIME_OF_DAY.search(time)
    return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3]) if found else 0.0
