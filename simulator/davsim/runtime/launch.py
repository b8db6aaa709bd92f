"""The second phase of a call: each launch, checked against GM and carried out."""

from collections.abc import Iterable, Mapping, Sequence

from davsim.model import NEVER_WRITTEN, Bytes, Fault, Finding, Ranges

from .kernel import Kernel, Operand
from .tensor import Tensor

Tensors = Mapping[str, Tensor]


def span(operand: Operand, tensors: Tensors) -> tuple[int, int]:
    """An operand's range in its allocation."""
    base = tensors[operand.tensor].start
    return (base + operand.start, base + operand.stop) if operand.size else (0, 0)


def operand_bytes(operand: Operand, tensors: Tensors) -> Bytes:
    """A read-only view of an operand's bytes."""
    return tensors[operand.tensor].allocation.read(*span(operand, tensors))


def admit(kernel: Kernel, tensors: Tensors) -> None:
    """Raise the fault that the launch would run into, before any byte is written."""
    output = _checked(kernel, kernel.output, tensors)
    start, stop = span(kernel.output, tensors)
    for operand in kernel.inputs:
        source = _checked(kernel, operand, tensors)
        low, high = span(operand, tensors)
        if tensors[operand.tensor].allocation is not tensors[kernel.output.tensor].allocation:
            continue
        if max(low, start) < min(high, stop) and kernel.races(source, output):
            raise Fault(
                f"{kernel.name} reads {operand.tensor} and writes {kernel.output.tensor}, which "
                f"overlap in bytes [{max(low, start)}, {min(high, stop)}) of their allocation: "
                "the result depends on timing"
            )


def launch(op: str, kernel: Kernel, tensors: Tensors) -> Sequence[Finding]:
    """Run an admitted kernel, and return its warnings."""
    inputs = [operand_bytes(operand, tensors) for operand in kernel.inputs]
    undefined = [_unwritten(operand, tensors) for operand in kernel.inputs]
    unwritten = kernel.carry(undefined, _unwritten(kernel.output, tensors))
    target = tensors[kernel.output.tensor].allocation
    claim = target.overwrite if kernel.fills_output else target.update
    warnings = kernel.run(inputs, claim(*span(kernel.output, tensors), unwritten)) or ()
    spreads_undefined = any(undefined) and unwritten and kernel.carry(undefined, Ranges())
    if not spreads_undefined:
        return warnings
    names = [each.tensor for each, ranges in zip(kernel.inputs, undefined, strict=True) if ranges]
    message = (
        f"{kernel.name} reads bytes of {', '.join(names)} that were never written, so "
        f"{unwritten.size} bytes of {kernel.output.tensor} are arbitrary on a device"
    )
    return (*warnings, Finding(op, "reads-never-written", message))


def spoil(kernel: Kernel, tensors: Tensors, outputs: Iterable[Tensor]) -> None:
    """Leave GM in a known state after a kernel raised an error halfway.

    A replay leaves that call out, so a trace takes what its outputs now hold for host writes.
    """
    if kernel.fills_output:
        target, whole = tensors[kernel.output.tensor].allocation, Ranges.span(0, kernel.output.size)
        target.overwrite(*span(kernel.output, tensors), whole).fill(NEVER_WRITTEN)
    for output in outputs:
        if not output.allocation.freed:
            unwritten = output.unwritten
            output.allocation.host_write(output.start, output.raw(), unwritten)


def _checked(kernel: Kernel, operand: Operand, tensors: Tensors) -> Bytes:
    who = f"{kernel.name}, through {operand.tensor},"
    return tensors[operand.tensor].allocation.check(*span(operand, tensors), who)


def _unwritten(operand: Operand, tensors: Tensors) -> Ranges:
    return tensors[operand.tensor].allocation.unwritten_in(*span(operand, tensors))
