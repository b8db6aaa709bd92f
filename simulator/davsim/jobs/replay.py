"""Executes a trace again from its recorded inputs, and checks every step against it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from davsim.compare import within_one_ulp
from davsim.crosscheck.history import History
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

from .exit_status import ExitStatus, Judged

Cause = Literal["corrupt", "model-changed", "plugin-missing", "replaced", "diverged"]


class Change(msgspec.Struct, frozen=True):
    """One difference between a trace and its replay."""

    step: int
    what: str
    of_bytes: bool
    """False for tiling, which another SoC changes without changing any byte."""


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
    replaced = {
        (tensor.call.index, tensor.name): storage_for(stored, tensor.descriptor)
        for name, stored in (inputs or {}).items()
        for tensor in [history.find(name)]
    }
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
        self.calls = {call.record.step: call for call in self.trace.calls}
        self.what_if = bool(replaced) or device.soc != self.trace.soc
        self.memory: dict[int, Allocation] = {}
        self.changes: list[Change] = []
        self.sink = MemorySink()
        self.launches_left: int | None = None
        # Without `until` nobody looks back, so memory is set by the largest call.
        self.last_use = {
            allocation: record.step
            for record in (self.trace.records if until is None else ())
            for allocation in _allocations_of(record)
        }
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
        if first := next((c for c in self.changes if c.of_bytes or not self.what_if), None):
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
        for state in _states_of(record):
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
        if outcome and call.result and not record.exact and not self.replaced:
            self._adopt_references(call.result, outcome)
        self.changes += _differences(recorded, self.sink.records, whole=not paused)

    def live(self) -> dict[str, Tensor]:
        """The tensors, of earlier or later calls, whose memory exists now."""
        return {
            each.label: tensor
            for each in (self.history.tensors if self.until is not None else ())
            if each.state.allocation in self.memory
            and isinstance(tensor := self._tensor(each.state), Tensor)
            and not tensor.allocation.freed
        }

    def _adopt_references(self, result: Result, outcome: Outcome) -> None:
        """Summation order differs between machines; go on from the recorded bytes if close."""
        close = {}
        for name, tensor in outcome.outputs.items():
            if (state := result.outputs.get(name)) and state.sha256:
                with suppress(DamagedTrace):  # It is reported at its own step.
                    recorded = self.trace.chunk(state.sha256)
                    if within_one_ulp(recorded, tensor.raw(), tensor.dtype):
                        tensor.allocation.host_write(tensor.start, recorded, tensor.unwritten)
                        close[name] = state.sha256
        if isinstance(ours := self.sink.records[-1], Result):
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
        if (revision := find_op(record.op).revision) != record.revision:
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
        )


def _states_of(record: Record) -> Sequence[TensorState]:
    if isinstance(record, CallRecord):
        return [*record.inputs.values(), *record.outputs.values()]
    return list(record.outputs.values()) if isinstance(record, Result) else []


def _allocations_of(record: Record) -> list[int]:
    if isinstance(record, Allocate | Free | HostWrite):
        return [record.allocation]
    return [state.allocation for state in _states_of(record) if state.allocation is not None]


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
            if not (whole and isinstance(recorded[-1], Result) and isinstance(ours[-1], Result)):
                return
            yield from _changed(recorded[-1], ours[-1], exact)
            return
        yield from _changed(old, new, exact)


def _changed(old: Record, new: Record, exact: bool) -> Iterator[Change]:
    before, after = _facts(old, exact), _facts(new, exact)
    for key in before | after:
        if (was := before.get(key)) != (now := after.get(key)):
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
