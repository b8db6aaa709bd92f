"""Questions to a trace: what a tensor held, and who wrote each of its bytes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.compare import Content, Expected, Writers
from davsim.model import (
    NEVER_WRITTEN,
    Array,
    Bytes,
    Descriptor,
    InputError,
    Ranges,
    Run,
    listed,
    tensor_named,
)
from davsim.runtime import (
    Device,
    ErrorBound,
    Kernel,
    MissingPlugin,
    Plan,
    Provenance,
    Tensor,
    find_op,
)
from davsim.trace import (
    Access,
    Allocate,
    CallRecord,
    HostWrite,
    TensorState,
    Trace,
    TracedCall,
    read_trace,
)

from .launches import LaunchLog, ModelRun

HOST = "host"
"""In place of a kernel's name, for bytes that the host wrote."""

Place = int | tuple[int, str]
"""An allocation, or the (call, name) of a workspace tensor."""
_MOST_DIGITS = 18


def split_number(name: str) -> tuple[int | None, str]:
    """`N:name` as the call's number and the bare name. The number is None if there is none."""
    number, colon, bare = name.partition(":")
    if colon and number.isdecimal() and len(number) <= _MOST_DIGITS:
        return int(number), bare
    return None, name


def overlap(one: TensorState, other: TensorState) -> bool:
    """Whether two tensors share a byte of GM."""
    if one.allocation is None or one.allocation != other.allocation:
        return False
    return max(one.offset, other.offset) < min(one.offset + one.size, other.offset + other.size)


@dataclass(frozen=True)
class TracedTensor:
    """An input as its call found it, or an output as its call left it."""

    call: TracedCall
    name: str
    label: str
    """The name, with `N:` before it when the trace has several calls."""
    state: TensorState
    is_output: bool

    @property
    def descriptor(self) -> Descriptor:
        """With the C0 axis that a kernel read it by, if the caller gave none."""
        tensor = self.state.descriptor
        if tensor.c0_axis:
            return tensor
        for launch in self.call.launches:
            for read in launch.reads:
                if read.tensor == self.name and read.descriptor.shape == tensor.shape:
                    return tensor.replace(c0_axis=read.descriptor.c0_axis)
        return tensor

    @property
    def step(self) -> int:
        """The step at which the tensor had this state."""
        return (self.call.ending if self.is_output else self.call.record).step


class Write(NamedTuple):
    """One write to the bytes `[start, stop)` of a place, by the host or by a launch."""

    step: int
    start: int
    stop: int
    call: TracedCall | None = None
    """None for a host write."""
    launch: int = 0
    unwritten: tuple[Run, ...] = ()
    """The bytes of a host write that only stand in for arbitrary ones."""

    @property
    def kernel(self) -> str:
        """The name of the kernel, or `HOST`."""
        return self.call.launches[self.launch].kernel if self.call else HOST


class History:
    """A trace that answers questions: which tensors it has, what they held and who wrote them.

    Bytes and kernel names need no plugin. Cores, threads and sources need the op's own.
    """

    def __init__(self, trace: Trace | Path | str) -> None:
        self.trace = trace if isinstance(trace, Trace) else read_trace(trace)
        self._kernels: dict[int, Sequence[Kernel | None]] = {}
        self._plans: dict[int, Plan] = {}
        self._last_run: tuple[int, ModelRun] | None = None

    @cached_property
    def tensors(self) -> tuple[TracedTensor, ...]:
        """Every tensor of every call."""
        return tuple(tensor for call in self.trace.calls for tensor in self.tensors_of(call))

    def tensors_of(self, call: TracedCall) -> list[TracedTensor]:
        """The inputs of one call, and then its outputs."""
        sides = ((False, call.record.inputs), (True, (call.result or call.record).outputs))
        return [
            TracedTensor(call, name, self.label(call, name), state, is_output)
            for is_output, states in sides
            for name, state in states.items()
        ]

    @cached_property
    def addresses(self) -> dict[int, int]:
        """The address of each allocation, by its number."""
        return {r.allocation: r.address for r in self.trace.records if isinstance(r, Allocate)}

    def label(self, call: TracedCall, name: str) -> str:
        """A tensor's name, with `N:` before it when the trace has several calls."""
        return f"{call.index}:{name}" if len(self.trace.calls) > 1 else name

    def address(self, tensor: TracedTensor) -> int | None:
        """Where the tensor lay in GM. None if it had no memory."""
        allocation = tensor.state.allocation
        if allocation is None or allocation not in self.addresses:
            return None
        return self.addresses[allocation] + tensor.state.offset

    def find(self, name: str) -> TracedTensor:
        """The tensor `name`, or `N:name` for that of call N."""
        number, bare = split_number(name)
        among = self.tensors if number is None else self.tensors_of(self.trace.call(number))
        proper = tensor_named(bare, (tensor.name for tensor in among), self.trace.path)
        found = [tensor for tensor in among if tensor.name == proper]
        if len(found) > 1:
            labels = listed(tensor.label for tensor in found)
            raise InputError(
                f"{len(found)} calls in {self.trace.path} have {proper}: pick {labels}"
            )
        return found[0]

    def storage(self, tensor: TracedTensor) -> Bytes:
        """The recorded bytes of a tensor. Raises if its call did not run."""
        if tensor.state.sha256 is None:
            raise InputError(
                f"{self.trace.path} has no bytes for {tensor.label}: its call did not run"
            )
        return self.trace.chunk(tensor.state.sha256)

    def whole_storage(self, state: TensorState) -> Bytes:
        """A storage at its full size. Fresh memory, and what lies past the allocation, is 0xCD."""
        data = self.trace.chunk(state.sha256) if state.sha256 else np.empty(0, np.uint8)
        self._require_room(state.descriptor)
        lacking = state.descriptor.nbytes - data.size
        return np.pad(data, (0, lacking), constant_values=NEVER_WRITTEN) if lacking > 0 else data

    def written_by(self, call: TracedCall, name: str) -> Array:
        """For each byte of an output's storage, whether a launch wrote it under that name."""
        written = np.zeros(call.record.outputs[name].descriptor.nbytes, bool)
        for launch, kernel in zip(call.launches, self.kernels(call), strict=True):
            access = launch.writes[0]
            if access.tensor == name:
                part = written[access.offset : access.offset + access.size]
                if kernel is None or kernel.fills_output:
                    part[:] = True
                else:
                    part |= kernel.provenance(np.arange(part.size)).written
        return written

    def _require_room(self, tensor: Descriptor) -> None:
        if tensor.nbytes > self.trace.soc.gm_bytes:
            raise InputError(f"{self.trace.path} has a tensor that is larger than GM: {tensor}")

    def expected(self, tensor: TracedTensor) -> Expected:
        """The tensor as one side of a comparison."""
        self._require_room(tensor.descriptor)
        state, before = tensor.state, tensor.call.record.outputs.get(tensor.name)
        has_bytes = not self.trace.header.digest_only and state.sha256 is not None
        prior = before.sha256 if has_bytes and before else None
        others: Sequence[Content] = ()
        if has_bytes:
            others = self._contents[state.size]
            views = list(self._views(tensor))
            if views:  # Otherwise the list is shared: a long trace has too many to copy.
                others = [*others, *views]
        return Expected(
            name=tensor.label,
            descriptor=tensor.descriptor,
            load=partial(self.storage, tensor) if has_bytes else None,
            unwritten=Ranges.from_runs(state.unwritten),
            sha256=state.sha256,
            exact=tensor.call.record.exact or not tensor.is_output,
            prior=partial(self.trace.chunk, prior) if prior else None,
            others=others,
            bound=partial(self._bound, tensor),
            blocks=state.blocks,
            writers=partial(self.writers, tensor),
        )

    def rerun(self, call: TracedCall) -> ModelRun | None:
        """The call, run again from its recorded bytes. None without those or its plugin."""
        if self.trace.header.digest_only or not all(self.kernels(call)):
            return None
        if self._last_run is None or self._last_run[0] != call.index:
            self._last_run = (call.index, self._run(call))
        return self._last_run[1]

    def _run(self, call: TracedCall) -> ModelRun:
        record, log = call.record, LaunchLog()
        sizes: dict[int | None, int] = defaultdict(int)
        for state in record.states.values():
            sizes[state.allocation] = max(sizes[state.allocation], state.offset + state.size)
        with Device(self.trace.soc, observers=[log]) as device:
            # Tensors share memory as they did, since the host leaves out a copy onto itself.
            memory = {allocation: device.allocate(size) for allocation, size in sizes.items()}
            tensors = {}
            for name, state in record.states.items():
                allocation = memory[state.allocation]
                tensors[name] = Tensor(device, allocation, state.offset, state.descriptor)
                if state.sha256:
                    holes = Ranges.from_runs(state.unwritten)
                    allocation.host_write(state.offset, self.trace.chunk(state.sha256), holes)
            nulls = dict.fromkeys(record.null_items)
            return log.run(device.attempt(record.op, tensors | nulls, record.attrs))

    def _bound(self, output: TracedTensor) -> ErrorBound | None:
        run = self.rerun(output.call)
        bound = run.bounds.get(output.name) if run else None
        return bound() if bound else None

    def _views(self, output: TracedTensor) -> Iterator[Content]:
        """The inputs that its call read through strides or an offset."""
        if not output.is_output:
            return
        for name, state in output.call.record.inputs.items():
            view, sha256 = state.descriptor, state.sha256
            if sha256 and (view.offset or not view.dense):
                load = partial(self.trace.chunk, sha256)
                yield Content(name, output.call.record.step, state.size, load, sha256, view)

    def writers(self, tensor: TracedTensor, at: Array) -> Writers:
        """Who last wrote these bytes of the tensor's storage."""
        step, core, thread = np.full((3, at.size), -1, np.int64)
        kernels = {}
        place, offsets = tensor.state.allocation, at + tensor.state.offset
        for write, which, origin in self.last_writes(place, offsets, tensor.step):
            kernels[write.step] = write.kernel
            for column, values in (
                (step, write.step),
                (core, origin.core),
                (thread, origin.thread),
            ):
                column[which] = -1 if values is None else values
        return Writers(step, core, thread, kernels)

    def last_writes(
        self, place: Place | None, offsets: Array, before: int
    ) -> Iterator[tuple[Write, Array, Provenance]]:
        """Each write that was the last one to some offsets: which of them, and how."""
        pending = np.arange(offsets.size)
        for write in reversed(self._writes.get(-1 if place is None else place, [])):
            if write.step >= before or not pending.size:
                continue
            inside = np.flatnonzero(
                (offsets[pending] >= write.start) & (offsets[pending] < write.stop)
            )
            if not inside.size:
                continue
            kernel = self.kernels(write.call)[write.launch] if write.call else None
            at = offsets[pending[inside]] - write.start
            origin = kernel.provenance(at) if kernel else Provenance(np.ones(at.size, bool))
            hit = origin.written
            if hit.any():
                fields = (None if field is None else field[hit] for field in origin[1:])
                yield write, pending[inside[hit]], Provenance(hit[hit], *fields)
                pending = np.delete(pending, inside[hit])

    def kernels(self, call: TracedCall) -> Sequence[Kernel | None]:
        """The call's launches, planned again; None where today's plugin would not make them."""
        if call.index not in self._kernels:
            planned = {
                (kernel.name, kernel.output.tensor, kernel.output.start, kernel.output.size): kernel
                for kernel in self.plan(call).launches
            }
            self._kernels[call.index] = [
                planned.get((launch.kernel, write.tensor, write.offset, write.size))
                for launch in call.launches
                for write in launch.writes[:1]
            ]
        return self._kernels[call.index]

    @staticmethod
    def place_of(call: TracedCall, access: Access) -> tuple[Place, int]:
        """Where an access begins."""
        state = call.record.inputs.get(access.tensor) or call.record.outputs.get(access.tensor)
        if state is None or state.allocation is None:
            return (call.index, access.tensor), access.offset
        return state.allocation, state.offset + access.offset

    def plan(self, call: TracedCall) -> Plan:
        """The call, planned again. It is empty unless the plugin has the recorded revision."""
        if call.index not in self._plans:
            self._plans[call.index] = self._planned(call.record)
        return self._plans[call.index]

    def _planned(self, record: CallRecord) -> Plan:
        try:
            op = find_op(record.op)
        except MissingPlugin:
            return Plan()
        if op.revision != record.revision:
            return Plan()
        call = op.bind(record.arguments, record.attrs)
        plan = op.prepare(call, self.trace.soc)
        if not plan.runs or self.trace.header.digest_only:
            return plan
        steering = {
            name: record.inputs[name].sha256 for name in op.steering if name in call.tensors
        }
        storages = {name: self.trace.chunk(sha256) for name, sha256 in steering.items() if sha256}
        return op.steer(call, plan, storages) if len(storages) == len(steering) else plan

    @cached_property
    def _writes(self) -> dict[Place, list[Write]]:
        writes: dict[Place, list[Write]] = defaultdict(list)
        for record in self.trace.records:
            if isinstance(record, HostWrite):
                start, stop = record.offset, record.offset + record.size
                write = Write(record.step, start, stop, unwritten=record.unwritten)
                writes[record.allocation].append(write)
        for call in self.trace.calls:
            for index, launch in enumerate(call.launches):
                for access in launch.writes[:1]:
                    place, start = self.place_of(call, access)
                    writes[place].append(
                        Write(launch.step, start, start + access.size, call, index)
                    )
        return {place: sorted(each, key=lambda w: w.step) for place, each in writes.items()}

    @cached_property
    def _contents(self) -> dict[int, list[Content]]:
        """By size, each distinct content that a tensor had."""
        by_size: dict[int, list[Content]] = defaultdict(list)
        seen = set()
        for tensor in self.tensors:
            sha256 = tensor.state.sha256
            if sha256 and sha256 not in seen:
                seen.add(sha256)
                load = partial(self.trace.chunk, sha256)
                size = tensor.state.size
                by_size[size].append(Content(tensor.label, tensor.step, size, load, sha256))
        return by_size
