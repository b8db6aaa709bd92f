"""Turns what a device does into trace records."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from davsim.model import Allocation, Descriptor, DType, Finding, InputError, Soc
from davsim.model.ranges import MAX_RANGES
from davsim.trace import (
    FORMAT,
    VERSION,
    Access,
    Allocate,
    BlockDigests,
    CallRecord,
    FaultRecord,
    Free,
    Header,
    HostWrite,
    LaunchRecord,
    Refusal,
    Result,
    Sink,
    TensorState,
    digest,
)

from .kernel import Kernel, Operand
from .launch import operand_bytes, span
from .outcome import Observer, Outcome
from .tensor import Tensor


class Recorder(Observer):
    """An observer that turns what a device does into trace records.

    Records only the ranges that calls use, so a large pool costs nothing.
    """

    def __init__(self, sink: Sink, soc: Soc, digest_only: bool = False) -> None:
        self._sink, self._digest_only = sink, digest_only
        self._reads: tuple[Access, ...] = ()
        # One range is often a host write, an argument and a launch's operand: hash it once.
        self._digests: dict[tuple[Allocation, int, int], str] = {}
        sink.add(
            Header(
                format=FORMAT,
                version=VERSION,
                soc=soc.name,
                vector_cores=soc.vector_cores,
                digest_only=digest_only,
            )
        )

    def allocated(self, allocation: Allocation) -> None:
        self._sink.add(
            Allocate(allocation=allocation.id, address=allocation.address, size=allocation.size)
        )

    def freed(self, allocation: Allocation) -> None:
        self._sink.add(Free(allocation=allocation.id))

    def call_started(self, outcome: Outcome) -> None:
        op, call, plan = outcome.op, outcome.call, outcome.plan
        for name, tensor in outcome.tensors.items():
            if plan.runs or (plan.fault and name in op.steering):  # Its values may be the fault.
                self._record_host_writes(tensor)
        states = self._states(outcome)
        self._sink.add(
            CallRecord(
                op=op.name,
                revision=op.revision,
                exact=op.exact,
                attrs={k: v.name if isinstance(v, DType) else v for k, v in call.attrs.items()},
                inputs={name: state for name, state in states.items() if not op.writes(name)},
                outputs={name: state for name, state in states.items() if op.writes(name)},
                null_items=call.null_items,
                strict=outcome.strict,
                flow=plan.flow,
                mode=plan.mode,
                quirks=plan.quirks,
                warnings=plan.warnings,
                label=outcome.label,
            )
        )

    def launching(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        _refuse_too_many_gaps(kernel, tensors[kernel.output.tensor])
        self._reads = tuple(self._access(operand, tensors) for operand in kernel.inputs)

    def launched(
        self, kernel: Kernel, tensors: Mapping[str, Tensor], warnings: Sequence[Finding]
    ) -> None:
        target = tensors[kernel.output.tensor]
        start, stop = span(kernel.output, tensors)
        self._digests = {
            key: sha256
            for key, sha256 in self._digests.items()
            if key[0] is not target.allocation or key[2] <= start or stop <= key[1]
        }
        if target.allocation.id >= 0 and (start, stop) == (target.start, target.stop):
            self._store(target.allocation, start, stop)  # The result will need this chunk.
        self._sink.add(
            LaunchRecord(
                kernel=kernel.name,
                via=kernel.via,
                tiling=kernel.tiling,
                reads=self._reads,
                writes=(self._access(kernel.output, tensors),),
                warnings=tuple(warnings),
            )
        )

    def call_ended(self, outcome: Outcome) -> None:
        plan = outcome.plan
        if plan.refusal:
            status, finding = plan.refusal
            self._sink.add(Refusal(status=status, rule=finding.rule, message=finding.message))
        elif plan.fault:
            self._sink.add(FaultRecord(kind="fault", message=plan.fault))
        elif plan.not_modelled:
            self._sink.add(FaultRecord(kind="not-modelled", message=plan.not_modelled))
        else:
            outputs = {name: self._result(tensor) for name, tensor in outcome.outputs.items()}
            self._sink.add(Result(outputs=outputs))
        self._digests.clear()

    def closed(self, ending: str) -> None:
        self._sink.finish(ending)

    def abandoned(self) -> None:
        self._sink.discard()

    def _record_host_writes(self, tensor: Tensor) -> None:
        allocation = tensor.allocation
        if allocation.freed:
            return
        for low, high in allocation.take_host_writes(tensor.start, tensor.stop):
            start, stop = tensor.start + low, tensor.start + high
            self._sink.add(
                HostWrite(
                    allocation=allocation.id,
                    offset=start,
                    size=stop - start,
                    sha256=self._store(allocation, start, stop),
                    unwritten=tuple(allocation.unwritten_in(start, stop).runs()),
                )
            )

    def _states(self, outcome: Outcome) -> dict[str, TensorState]:
        states = {}
        for name in outcome.call.tensors:
            tensor = outcome.tensors.get(name)
            if tensor is None:
                states[name] = TensorState(descriptor=outcome.call.tensors[name])
            else:
                blank = tensor.allocation.is_blank(tensor.start, tensor.stop)
                fresh = outcome.op.writes(name) and blank
                states[name] = self._state(tensor, with_bytes=outcome.plan.runs and not fresh)
        return states

    def _result(self, tensor: Tensor) -> TensorState:
        state = self._state(tensor)
        if not self._digest_only or state.sha256 is None:
            return state
        storage = tensor.allocation.read(tensor.start, tensor.stop)
        return replace(state, blocks=BlockDigests.of(tensor.descriptor, storage, tensor.unwritten))

    def _state(self, tensor: Tensor, with_bytes: bool = True) -> TensorState:
        allocation, start, stop = tensor.allocation, tensor.start, tensor.stop
        with_bytes = with_bytes and not allocation.freed and stop <= allocation.size
        return TensorState(
            descriptor=tensor.descriptor,
            allocation=allocation.id,
            offset=start,
            size=stop - start,
            sha256=self._store(allocation, start, stop) if with_bytes else None,
            unwritten=tuple(tensor.unwritten.runs()) if with_bytes else (),
        )

    def _store(self, allocation: Allocation, start: int, stop: int) -> str:
        key = (allocation, start, stop)
        self._digests[key] = self._sink.store(allocation.read(start, stop), self._digests.get(key))
        return self._digests[key]

    def _access(self, operand: Operand, tensors: Mapping[str, Tensor]) -> Access:
        key = (tensors[operand.tensor].allocation, *span(operand, tensors))
        if key not in self._digests:
            self._digests[key] = digest(operand_bytes(operand, tensors))
        return Access(
            tensor=operand.tensor,
            descriptor=operand.descriptor,
            offset=operand.start,
            size=operand.size,
            sha256=self._digests[key],
        )


def _refuse_too_many_gaps(kernel: Kernel, output: Tensor) -> None:
    """Raise before a launch whose result the trace would refuse, as listing its gaps takes long."""
    if kernel.fills_output or _least_gaps(kernel.output.descriptor) <= MAX_RANGES:
        return
    if output.unwritten.size == output.descriptor.nbytes:
        raise InputError(
            f"a trace cannot hold this call: {kernel.output.tensor} would have over "
            f"{MAX_RANGES:,} never-written ranges; give it bytes before the call"
        )


def _least_gaps(view: Descriptor) -> int:
    """Count the gaps between the elements of a view. Return 0 where that is not plain to see."""
    if view.dtype.bits < 8 or view.format.private:
        return 0
    pieces, reach = 1, 1
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size == 1:
            continue
        if stride < reach:
            return 0
        if stride == reach:  # The last piece of one row touches the first of the next.
            pieces = (pieces - 1) * size + 1
        else:
            pieces *= size
        reach += stride * (size - 1)
    return pieces - 1
