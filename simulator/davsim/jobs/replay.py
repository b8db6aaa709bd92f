"""Executes a trace again from its recorded inputs, and checks every step against it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from davsim.compare import within_one_ulp
from davsim.crosscheck.history import History
from davsim.crosscheck.runs.spread import Stop, stops
from davsim.files import StoredTensor, storage_for
from davsim.model import Allocation, Bytes, Descriptor, InputError, Ranges, Soc
from davsim.runtime import (
    Device,
    Kernel,
    MissingPlugin,
    Observer,
    Outcome,
    Recorder,
    Tensor,
    find_op,
)
from davsim.trace import (
    Allocate,
    CallRecord,
    DamagedTrace,
    Ending,
    FaultRecord,
    Free,
    HostWrite,
    LaunchRecord,
    MemorySink,
    Record,
    Refusal,
    Result,
    TensorState,
    Trace,
    TracedCall,
    read_trace,
)
from davsim.trace.records import states_of

from .exit_status import ExitStatus, Judged

Cause = Literal["corrupt", "model-changed", "plugin-missing", "replaced", "diverged"]


class Change(msgspec.Struct, frozen=True):
    """One difference between a trace and its replay."""

    step: int
    what: str
    of_bytes: bool
    """False for tiling, which another SoC changes without changing any byte."""
    call: int | None = None
    """The number of the call that the step belongs to."""


class LiveTensor(msgspec.Struct, frozen=True):
    """A tensor whose memory exists at the step where a replay stopped."""

    name: str
    address: int
    size: int
    descriptor: Descriptor
    never_written_bytes: int


class ReplayResult(Judged, frozen=True, kw_only=True):
    """The verdict of a replay, with the first step that diverged and the cause."""

    equal: bool | None
    """None when a missing plugin kept the trace from being judged."""
    exit_status: ExitStatus
    steps: int
    """How many records were checked."""
    outcome: str | None
    """How the recorded run ended."""
    first_divergent_step: int | None
    cause: Cause | None
    message: str | None
    changes: tuple[Change, ...]
    live: tuple[LiveTensor, ...] | None
    calls: int = 0
    """How many the trace has."""
    reached: tuple[int, ...] = ()
    """The calls that read or wrote other bytes than the recorded ones."""
    stops: tuple[Stop, ...] = ()
    """With replaced inputs: each place at which the change spreads no further."""
    left_out: tuple[int, ...] = ()
    """The calls that are not replayed, as a kernel of theirs raised an error."""


@dataclass(frozen=True)
class Replay:
    """What `replay` returns: the verdict and the live tensors. It is true when its result is."""

    result: ReplayResult
    tensors: Mapping[str, Tensor] = field(repr=False)
    """With `until`, the tensors that are live at that step, by name or `N:name`."""

    def __bool__(self) -> bool:
        return bool(self.result)


def replay(
    trace: Trace | Path | str,
    *,
    until: int | None = None,
    soc: Soc | str | None = None,
    vector_cores: int | None = None,
    inputs: Mapping[str, StoredTensor] | None = None,
    output: Path | str | None = None,
    observers: Iterable[Observer] = (),
) -> Replay:
    """Execute a trace again and check every digest, up to and including step `until`.

    With another `soc`, or with `inputs` in place of recorded ones, the run goes on to its end and
    lists every change. `output` records it as a new trace.
    """
    trace = trace if isinstance(trace, Trace) else read_trace(trace, salvage=True)
    if trace.header.digest_only:
        raise InputError(f"{trace.path} is a digest-only trace: it has no inputs to replay from")
    last = len(trace.records) - 1
    if until is not None and (until < 0 or (until > last and not trace.damage)):
        raise InputError(f"{trace.path} has steps 0 to {last}, not {until}")
    history = History(trace)
    replaced = {}
    for name, stored in (inputs or {}).items():
        tensor = history.find(name)
        replaced[tensor.call.index, tensor.name] = storage_for(stored, tensor.descriptor)
    with Device(soc or trace.soc, output, vector_cores=vector_cores, observers=observers) as device:
        player = _Player(history, device, until, replaced)
        result = player.play()
        if result.cause in ("corrupt", "plugin-missing"):
            device.abandon()
    return Replay(result, player.live())


class _Paused(Exception):
    """`until` is a step inside a call."""


class _Player(Observer):
    def __init__(
        self,
        history: History,
        device: Device,
        until: int | None,
        replaced: Mapping[tuple[int, str], Bytes],
    ) -> None:
        self.trace, self.device, self.until, self.replaced = history.trace, device, until, replaced
        self.history = history
        self.calls = {c.record.step: c for c in self.trace.calls if c.verdict != "error"}
        self.what_if = bool(replaced) or device.soc != self.trace.soc
        self.memory: dict[int, Allocation] = {}
        self.changes: list[Change] = []
        self.changed_tensors: dict[int, set[str]] = {}
        self.sink = MemorySink()
        self.launches_left: int | None = None
        # Without `until` nobody looks back, so memory is set by the largest call.
        self.last_use: dict[int, int] = {}
        if until is None:
            for record in self.trace.records:
                self.last_use |= dict.fromkeys(_allocations_of(record), record.step)
        device.observers += [self, Recorder(self.sink, device.soc)]

    def play(self) -> ReplayResult:
        records = self.trace.records[: None if self.until is None else self.until + 1]
        for record in records:
            try:
                self._step(record)
            except DamagedTrace as error:
                return self._result(record.step + 1, record.step, "corrupt", str(error))
            except MissingPlugin as error:
                return self._result(record.step, None, "plugin-missing", str(error))
            if self.changes and not self.what_if:
                break
        findings = [change for change in self.changes if change.of_bytes or not self.what_if]
        if findings:
            first = findings[0]
            steps = len(records) if self.what_if else first.step + 1
            return self._result(steps, first.step, *self._explain(first))
        if self.trace.damage and (self.until is None or self.until >= len(records)):
            return self._result(len(records), len(records), "corrupt", self.trace.damage)
        return self._result(len(records))

    def launching(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        if self.launches_left == 0:
            raise _Paused
        if self.launches_left is not None:
            self.launches_left -= 1

    def _step(self, record: Record) -> None:
        for state in states_of(record):
            if state.sha256:
                self.trace.chunk(state.sha256)  # Raises if it is damaged.
        match record:
            case Allocate():
                self.memory[record.allocation] = self.device.allocate(record.size)
            case Free():
                self.device.free(self._allocation(record.allocation))
            case HostWrite():
                data = self.trace.chunk(record.sha256)
                unwritten = Ranges.from_runs(record.unwritten)
                self._allocation(record.allocation).host_write(record.offset, data, unwritten)
            case CallRecord() if record.step in self.calls:
                self._call(self.calls[record.step])
        for allocation in _allocations_of(record):
            if self.last_use.get(allocation) == record.step:
                self.memory.pop(allocation, None)

    def _call(self, call: TracedCall) -> None:
        record, op = call.record, find_op(call.record.op)
        arguments = {n: self._tensor(s) for n, s in record.states.items()}
        for name, tensor in arguments.items():
            if isinstance(tensor, Tensor) and (call.index, name) in self.replaced:
                tensor.allocation.host_write(tensor.start, self.replaced[call.index, name])
        paused = self.until is not None and self.until < call.ending.step
        self.launches_left = self.until - record.step if paused and self.until else None
        self.device.strict, self.device.label = record.strict, record.label
        self.sink.records.clear()
        outcome = None
        with suppress(_Paused):
            nulls = dict.fromkeys(record.null_items)
            outcome = self.device.attempt(op, arguments | nulls, record.attrs)
        recorded = [record, *call.launches, call.ending]
        if paused:
            recorded = recorded[: (self.until or 0) - record.step + 1]
        ours = [r for r in self.sink.records if isinstance(r, CallRecord)]
        changed = _changed_tensors(record.inputs, ours[0].inputs)
        if outcome and call.result and not record.exact and not changed:
            self._adopt_references(call.result, outcome)
        if call.result and not paused:
            ending = self.sink.records[-1]
            outputs = ending.outputs if isinstance(ending, Result) else {}
            changed |= _changed_tensors(call.result.outputs, outputs)
        self.changed_tensors[call.index] = changed
        for change in _differences(recorded, self.sink.records, whole=not paused):
            self.changes.append(msgspec.structs.replace(change, call=call.index))

    def live(self) -> dict[str, Tensor]:
        """The tensors, of earlier or later calls, whose memory exists now."""
        if self.until is None:
            return {}
        live = {}
        for each in self.history.tensors:
            if each.state.allocation in self.memory:
                tensor = self._tensor(each.state)
                if isinstance(tensor, Tensor) and not tensor.allocation.freed:
                    live[each.label] = tensor
        return live

    def _adopt_references(self, result: Result, outcome: Outcome) -> None:
        """Summation order differs between machines; go on from the recorded bytes if close."""
        close = {}
        for name, tensor in outcome.outputs.items():
            state = result.outputs.get(name)
            if state and state.sha256:
                with suppress(DamagedTrace):  # It is reported at its own step.
                    recorded = self.trace.chunk(state.sha256)
                    if within_one_ulp(recorded, tensor.raw(), tensor.dtype):
                        tensor.allocation.host_write(tensor.start, recorded, tensor.unwritten)
                        close[name] = state.sha256
        ours = self.sink.records[-1]
        if isinstance(ours, Result):
            outputs = {
                name: msgspec.structs.replace(state, sha256=close.get(name, state.sha256))
                for name, state in ours.outputs.items()
            }
            self.sink.records[-1] = msgspec.structs.replace(ours, outputs=outputs)

    def _tensor(self, state: TensorState) -> Tensor | Descriptor:
        if state.allocation is None:
            return state.descriptor
        allocation = self._allocation(state.allocation)
        return Tensor(self.device, allocation, state.offset, state.descriptor)

    def _allocation(self, id: int) -> Allocation:
        if id not in self.memory:
            raise DamagedTrace(f"{self.trace.path}: allocation {id} is used and was never made")
        return self.memory[id]

    def _explain(self, change: Change) -> tuple[Cause, str]:
        record = self.calls[max(step for step in self.calls if step <= change.step)].record
        revision = find_op(record.op).revision
        if revision != record.revision:
            return "model-changed", (
                f"the model changed: the trace has revision {record.revision} of {record.op}, "
                f"and this davsim has {revision}; {change.what}"
            )
        return "replaced" if self.what_if else "diverged", change.what

    def _result(
        self,
        steps: int,
        divergent: int | None = None,
        cause: Cause | None = None,
        message: str | None = None,
    ) -> ReplayResult:
        equal = None if cause == "plugin-missing" else cause is None
        live = tuple(
            LiveTensor(name, t.address, t.stop - t.start, t.descriptor, t.unwritten.size)
            for name, t in self.live().items()
        )
        is_followed = cause == "replaced" and self.replaced and self.until is None
        return ReplayResult(
            equal=equal,
            exit_status=ExitStatus.of_comparison(equal),
            steps=steps,
            outcome=self.trace.outcome,
            first_divergent_step=divergent,
            cause=cause,
            message=message,
            changes=tuple(self.changes),
            live=None if self.until is None else live,
            calls=len(self.trace.calls),
            reached=tuple(call for call, names in self.changed_tensors.items() if names),
            stops=tuple(stops(self.history, self.changed_tensors)) if is_followed else (),
            left_out=tuple(call.index for call in self.trace.calls if call.verdict == "error"),
        )


def _changed_tensors(old: Mapping[str, TensorState], new: Mapping[str, TensorState]) -> set[str]:
    return {name for name in old if name not in new or new[name].sha256 != old[name].sha256}


def _allocations_of(record: Record) -> list[int]:
    if isinstance(record, Allocate | Free | HostWrite):
        return [record.allocation]
    return [state.allocation for state in states_of(record) if state.allocation is not None]


def _differences(
    recorded: Sequence[Record], replayed: Sequence[Record], whole: bool
) -> Iterator[Change]:
    """What differs between the records of a call and of its replay.

    Messages are left out: their wording is free to improve.
    """
    exact = not isinstance(recorded[0], CallRecord) or recorded[0].exact
    ours = [each for each in replayed if isinstance(each, CallRecord | LaunchRecord | Ending)]
    for old, new in zip(recorded, ours, strict=False):
        if _title(old) != _title(new):
            yield Change(
                old.step, f"the trace has {_title(old)}, and the replay {_title(new)}", True
            )
            if whole and isinstance(recorded[-1], Result) and isinstance(ours[-1], Result):
                yield from _changed(recorded[-1], ours[-1], exact)
            return
        yield from _changed(old, new, exact)


def _changed(old: Record, new: Record, exact: bool) -> Iterator[Change]:
    before, after = _facts(old, exact), _facts(new, exact)
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if was != now:
            what = f"{_title(old)}: {key} was {was!s:.16}, and is now {now!s:.16}"
            yield Change(old.step, what, not key.startswith("tiling"))


def _title(record: Record) -> str:
    match record:
        case CallRecord():
            return record.op
        case LaunchRecord():
            return record.kernel
        case Refusal():
            return f"a refusal ({record.status}, {record.rule})"
        case FaultRecord():
            return "a fault" if record.kind == "fault" else "a call that is not modelled"
    return "the result"


def _facts(record: Record, exact: bool) -> dict[str, object]:
    facts: dict[str, object] = {}
    if isinstance(record, LaunchRecord):
        facts |= {f"tiling {name}": value for name, value in (record.tiling or {}).items()}
        for verb, accesses in (("read from", record.reads), ("written to", record.writes)):
            for access in accesses:
                facts[f"the range {verb} {access.tensor}"] = (access.offset, access.size)
                if exact or accesses is record.reads:
                    facts[f"the SHA-256 of the bytes {verb} {access.tensor}"] = access.sha256
    if isinstance(record, CallRecord):
        facts |= {"the flow": record.flow, "the mode": record.mode}
    if isinstance(record, CallRecord | Result):
        inputs = record.inputs if isinstance(record, CallRecord) else {}
        for name, state in (inputs | record.outputs).items():
            facts[f"the SHA-256 of {name}"] = state.sha256
            facts[f"the never-written part of {name}"] = state.unwritten
    return facts
