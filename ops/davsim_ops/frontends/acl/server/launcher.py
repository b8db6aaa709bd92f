"""Phase two of an op: pointers become tensors, and the call runs on the device."""

from collections.abc import Iterator, Mapping

from davsim import Call, Descriptor, Device, Finding, Observer, Op, Operand, Outcome, Plan, Tensor
from davsim_ops.frontends.acl.signatures import Signature

from .blocks import MallocBlock
from .diagnostics import RT_AICORE_EXCEPTION, RT_VECTOR_CORE_EXCEPTION, Failure, Log
from .memory import Memory
from .streams import BlockAccess, Streams

_FAULT_STATUS = {"vector": RT_VECTOR_CORE_EXCEPTION, "cube": RT_AICORE_EXCEPTION}


class Launcher:
    """Runs planned calls on the device, and reports their faults in the program's terms."""

    def __init__(self, device: Device, memory: Memory, streams: Streams, log: Log) -> None:
        self._device, self._memory, self._streams, self._log = device, memory, streams, log

    def launch(
        self, op: Op, call: Call, pointers: Mapping[str, int], handle: int, dump: Observer | None
    ) -> None:
        """Run a call. A fault is named now, and is the status of the next synchronise."""
        stream = self._streams.stream(handle)
        blocks: dict[str, MallocBlock] = {}
        tensors: dict[str, Tensor] = {}
        for name, descriptor in call.tensors.items():
            found = self._memory.on_device(pointers[name])
            if found:
                blocks[name], allocation = found
                start = pointers[name] - blocks[name].address
            else:  # No bytes: a kernel that needs one faults, and a replay does the same.
                allocation, start = self._device.allocate(0), 0
            if not op.writes(name) and name in blocks:
                descriptor = _with_c0_axis(descriptor, blocks[name].tiled.get(start))
            tensors[name] = Tensor(self._device, allocation, start, descriptor)
        outcome = self._attempt(op, call, tensors, dump)
        plan = outcome.plan
        if plan.fault:
            status = _FAULT_STATUS[Signature.of(op).api.fault_core]
            unexplained = Failure(status, "fault", plan.fault)
            cause = next(_bad_pointers(outcome, blocks, pointers), unexplained)
            rule, message, hint = cause.rule, cause.message, cause.hint
            self._log.say("error", Finding(op.name, rule, message, hint))
            stream.fault = stream.fault or Failure(status, rule, f"{op.name}: {message}", hint)
            return
        if plan.refusal:
            refusal = op.violations(call, plan, self._device.soc)[0]
            message = f"the status is 0, but nothing is launched: {refusal.message}"
            self._log.warn(refusal.rule, message, refusal.hint)
            return
        for finding in plan.quirks + plan.warnings:
            self._log.warn(finding.rule, finding.message, finding.hint)
        accesses = []
        for who, operand, writes in _operands(plan):
            block = blocks.get(operand.tensor)
            if block:
                start, stop = _span(operand, tensors)
                self._memory.warn_of_padding(block, start, stop, who)
                accesses.append(BlockAccess(block, start, stop, writes))
        self._streams.perform(stream, *accesses)
        for name, tensor in outcome.outputs.items():
            if name in blocks:
                blocks[name].tiled[tensor.start] = tensor.descriptor

    def _attempt(
        self, op: Op, call: Call, tensors: Mapping[str, Tensor], dump: Observer | None
    ) -> Outcome:
        standing = self._device.observers
        self._device.observers = [*standing, dump] if dump else standing
        try:
            return self._device.attempt(op, {**call.arguments, **tensors}, call.attrs)
        finally:
            self._device.observers = standing


def _with_c0_axis(seen: Descriptor, written: Descriptor | None) -> Descriptor:
    """Add the axis of C0 to a descriptor that is the `written` one, or its transpose."""
    if written is None or written.c0_axis is None:
        return seen
    if written.c0_axis == -2 and written.dense:
        return seen  # Its strides did not say that it is transposed, so the reader's need not.
    fitting = (each for each in (written, written.T) if each.replace(c0_axis=None) == seen)
    return next(fitting, seen)


def _operands(plan: Plan) -> Iterator[tuple[str, Operand, bool]]:
    """Each operand that has bytes: what to call it, and whether it is written."""
    for kernel in plan.launches:
        for operand in (*kernel.inputs, kernel.output):
            if operand.size:
                yield f"{operand.tensor} in {kernel.name}", operand, operand is kernel.output


def _span(operand: Operand, tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    start = tensors[operand.tensor].start
    return start + operand.start, start + operand.stop


def _bad_pointers(
    outcome: Outcome, blocks: Mapping[str, MallocBlock], pointers: Mapping[str, int]
) -> Iterator[Failure]:
    """Yield the possible causes of a fault, in the program's own terms."""
    for who, operand, _ in _operands(outcome.plan):
        block = blocks.get(operand.tensor)
        if block:
            violation = block.violation(*_span(operand, outcome.tensors), who)
            if violation:
                yield violation
        elif operand.tensor in pointers:
            message = f"{who} is at {pointers[operand.tensor]:#x}, which is not device memory"
            hint = "give aclCreateTensor a pointer from aclrtMalloc"
            yield Failure(RT_VECTOR_CORE_EXCEPTION, "not-device-memory", message, hint)
    for who, operand, _ in _operands(outcome.plan):
        stated = outcome.call.tensors.get(operand.tensor)
        if stated and not 0 <= operand.start <= operand.stop <= stated.nbytes:
            message = (
                f"overrun: {who} covers bytes [{operand.start}, {operand.stop}) of a storage of "
                f"{stated.nbytes} ({stated})"
            )
            hint = "make storageDims hold the offset and the view; a 4-bit value is one element"
            yield Failure(RT_VECTOR_CORE_EXCEPTION, "overrun", message, hint)
