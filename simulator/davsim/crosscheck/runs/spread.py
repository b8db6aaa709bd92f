"""Follows a replaced input through the calls of a trace, and says where the change stops."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec

from davsim.trace import CallRecord, HostWrite, TensorState, TracedCall

from ..history import History

Reason = Literal["host-write", "overwritten", "same-outputs", "not-read"]


class Stop(msgspec.Struct, frozen=True, kw_only=True):
    """A place at which a change in a replay spreads no further."""

    tensor: str
    """The changed tensor."""
    reason: Reason
    step: int | None
    """The step of the host write or the call. For `not-read`, of the next host write, if any."""
    message: str


@dataclass(eq=False)
class _Changed:
    """A tensor whose bytes are not the recorded ones."""

    label: str
    start: int
    stop: int
    is_read: bool
    next_host_write: int | None = None


def stops(history: History, changed: Mapping[int, Collection[str]]) -> list[Stop]:
    """Return the places at which a change ends, in the order of their steps.

    `changed` names the tensors that differ, by call number.
    """
    tracker = _ChangeTracker(history)
    calls = {call.record.step: call for call in history.trace.calls}
    for record in history.trace.records:
        if isinstance(record, HostWrite):
            tracker.host_write(record)
        elif isinstance(record, CallRecord) and record.step in calls:
            call = calls[record.step]
            tracker.call(call, changed.get(call.index, ()))
    return tracker.finish()


class _ChangeTracker:
    """Keeps the changed tensors that are still in GM, as the records of a trace go by."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.stops: list[Stop] = []
        self.live: dict[int | None, list[_Changed]] = defaultdict(list)
        """By allocation."""
        self.since_host_write: list[_Changed] = []

    def host_write(self, record: HostWrite) -> None:
        """End the change in each tensor that a host write covers."""
        for tensor in self.since_host_write:
            tensor.next_host_write = record.step
        self.since_host_write.clear()
        for tensor in self._take_covered(record.allocation, record.offset, record.size):
            message = f"the host write at step {record.step} puts the recorded bytes there"
            self._stop(tensor.label, "host-write", record.step, message)

    def call(self, call: TracedCall, changed: Collection[str]) -> None:
        """Follow the change through a call, of which the `changed` tensors differ."""
        record, label = call.record, self.history.label
        inputs = [name for name in record.inputs if name in changed]
        for name in inputs:
            self._read(label(call, name), record.inputs[name])
        if inputs and not any(name in changed for name in record.outputs):
            message = f"call {call.index} reads it, and writes the same bytes as before"
            self._stop(label(call, inputs[0]), "same-outputs", record.step, message)
        for name, state in record.outputs.items():
            replaced = self._take_covered(state.allocation, state.offset, state.size)
            if name in changed:
                self._add(label(call, name), state, is_read=False)
                continue
            for tensor in replaced:
                message = f"call {call.index} writes the recorded bytes over it"
                self._stop(tensor.label, "overwritten", record.step, message)

    def finish(self) -> list[Stop]:
        """Add a stop for each changed tensor that nothing read, and return all stops."""
        unread = [each for tensors in self.live.values() for each in tensors if not each.is_read]
        for tensor in unread:
            message = "no later call reads it"
            if tensor.next_host_write is not None:
                message += (
                    f"; if the host did, the host write at step {tensor.next_host_write} "
                    "and those after it still have their recorded bytes"
                )
            self._stop(tensor.label, "not-read", tensor.next_host_write, message)
        end = len(self.history.trace.records)
        return sorted(self.stops, key=lambda stop: end if stop.step is None else stop.step)

    def _read(self, label: str, state: TensorState) -> None:
        """Mark as read the changed tensors that overlap an input."""
        start, stop = state.offset, state.offset + state.size
        known = [t for t in self.live[state.allocation] if t.start < stop and start < t.stop]
        for tensor in known:
            tensor.is_read = True
        if not known:  # The replaced input itself.
            self._add(label, state, is_read=True)

    def _add(self, label: str, state: TensorState, is_read: bool) -> None:
        tensor = _Changed(label, state.offset, state.offset + state.size, is_read)
        self.live[state.allocation].append(tensor)
        self.since_host_write.append(tensor)

    def _take_covered(self, allocation: int | None, start: int, size: int) -> list[_Changed]:
        """Remove and return the changed tensors that lie wholly in a range."""
        covered, kept = [], []
        for tensor in self.live[allocation]:
            if start <= tensor.start and tensor.stop <= start + size:
                covered.append(tensor)
            else:
                kept.append(tensor)
        self.live[allocation] = kept
        return covered

    def _stop(self, tensor: str, reason: Reason, step: int | None, message: str) -> None:
        self.stops.append(Stop(tensor=tensor, reason=reason, step=step, message=message))
