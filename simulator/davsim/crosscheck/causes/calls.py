"""Puts the causes into a checked call, from a dump or from another trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from davsim.compare import Expected, TensorComparison, compare_traced
from davsim.files import DumpedCall, StoredTensor
from davsim.trace import digest

from ..expected import ExpectedCall
from ..rebuilt import Options
from ..tensors import compare_bytes, pair_by_size, pair_tensors, unlabelled
from ..verdict import CheckedCall, PairedCall
from .inputs import Causes, Fed, Ran


def with_causes(
    causes: Causes, call: ExpectedCall, dumped: DumpedCall, checked: CheckedCall, options: Options
) -> CheckedCall:
    """Name the faults in a dumped call's inputs, or the earlier calls that they follow from."""
    paired = checked.paired
    assert paired is not None
    ran = Ran(paired.call, dumped.device, dumped.time)
    fed = {}
    for tensor, stored, start in _stored_inputs(call, dumped) if paired.inputs_differ else ():
        if tensor.name in paired.inputs_differ:
            fed[tensor.name] = _dumped_input(tensor, stored, start, options)
    inputs, follows = causes.explain(ran, checked.inputs, fed)
    causes.note_outputs(ran, checked.outputs, partial(_output_digests, dumped))
    return checked.replace(inputs=inputs, paired=paired.replace(time=dumped.time, follows=follows))


def _stored_inputs(
    call: ExpectedCall, dumped: DumpedCall
) -> Iterator[tuple[Expected, StoredTensor, int]]:
    """Each input with its payload, and the byte of its storage at which that begins."""
    stored = dumped.sides(len(call.outputs))[0] if dumped.is_aclnn else dumped.sources
    if not stored:  # Only L0 files, which have the operands in an order of their own.
        read = [unlabelled(each) for kernel in dumped.kernels for each in kernel.sources]
        known = {digest(each.payload()): each for each in read if each.load}
        agreeing = {name: known[e.sha256] for name, e in call.inputs.items() if e.sha256 in known}
        for name, each in pair_by_size(call.inputs, read, agreeing).items():
            yield call.inputs[name], each, 0
        return
    pair = pair_by_size if dumped.is_converted else pair_tensors
    for name, each in pair(call.inputs, stored).items():
        yield call.inputs[name], each, dumped.start_of(call.inputs[name].descriptor)


def _dumped_input(tensor: Expected, stored: StoredTensor, start: int, options: Options) -> Fed:
    def diagnose(expected: Expected, picture: bool) -> TensorComparison:
        return compare_bytes(expected, stored, replace(options, pictures=picture), start)

    if start or stored.load is None or stored.used_size != tensor.descriptor.nbytes:
        return Fed(None, None, diagnose)
    data = stored.payload()[: stored.used_size]
    return Fed(data, digest(data), diagnose)


def _output_digests(dumped: DumpedCall) -> list[str]:
    return dumped.output_digests or [d for each in dumped.kernels for d in each.output_digests]


def paired_in_traces(
    causes: Causes,
    ran: Ran,
    op: str,
    inputs: Sequence[TensorComparison],
    found: Mapping[str, Expected],
) -> PairedCall:
    """The same for a call of another trace. `found` has its inputs, by the results' names."""
    differing = tuple(each.name for each in inputs if each.verdict == "different")
    fed = {name: _traced_input(found[name]) for name in differing}
    explained, follows = causes.explain(ran, inputs, fed)
    return PairedCall(
        call=ran.number,
        op=op,
        path=f"call {ran.time}",
        time=ran.time,
        inputs_differ=differing,
        inputs=tuple(each for each in explained if each.name in differing),
        follows=follows,
    )


def _traced_input(found: Expected) -> Fed:
    def diagnose(expected: Expected, picture: bool) -> TensorComparison:
        return compare_traced(expected, found, picture=picture)

    return Fed(found.load() if found.load else None, found.sha256, diagnose)
