"""Adds the causes of differing inputs to a checked call, from a dump or from another trace."""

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
from .inputs import ActualInput, CallPlace, Causes


def with_causes(
    causes: Causes, call: ExpectedCall, dumped: DumpedCall, checked: CheckedCall, options: Options
) -> CheckedCall:
    """Name the faults in a dumped call's inputs, or the earlier calls that they follow from."""
    paired = checked.paired
    assert paired is not None
    place = CallPlace(paired.call, dumped.device, dumped.time)
    actual_inputs = {}
    if paired.inputs_differ:
        for tensor, stored, start in _stored_inputs(call, dumped):
            if tensor.name in paired.inputs_differ:
                actual_inputs[tensor.name] = _dumped_input(tensor, stored, start, options)
    inputs, follows = causes.explain(place, checked.inputs, actual_inputs)
    causes.note_outputs(place, checked.outputs, partial(_output_digests, dumped))
    return checked.replace(inputs=inputs, paired=paired.replace(time=dumped.time, follows=follows))


def _stored_inputs(
    call: ExpectedCall, dumped: DumpedCall
) -> Iterator[tuple[Expected, StoredTensor, int]]:
    """Yield each expected input with its payload, and the storage byte at which that begins."""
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


def _dumped_input(
    tensor: Expected, stored: StoredTensor, start: int, options: Options
) -> ActualInput:
    """Wrap a dumped input for `Causes`. Its bytes are given only if they are the whole storage."""

    def diagnose(expected: Expected, picture: bool) -> TensorComparison:
        return compare_bytes(expected, stored, replace(options, pictures=picture), start)

    if start or stored.load is None or stored.used_size != tensor.descriptor.nbytes:
        return ActualInput(None, None, diagnose)
    data = stored.payload()[: stored.used_size]
    return ActualInput(data, digest(data), diagnose)


def _output_digests(dumped: DumpedCall) -> list[str]:
    """Return the digests of a call's outputs, or of its kernels' if it has no L2 outputs."""
    return dumped.output_digests or [d for each in dumped.kernels for d in each.output_digests]


def paired_in_traces(
    causes: Causes,
    place: CallPlace,
    op: str,
    inputs: Sequence[TensorComparison],
    found: Mapping[str, Expected],
) -> PairedCall:
    """Make the report on a call of another trace, with the causes of its differing inputs.

    `found` has that call's inputs, by the names of their results.
    """
    differing = tuple(each.name for each in inputs if each.verdict == "different")
    actual_inputs = {name: _traced_input(found[name]) for name in differing}
    explained, follows = causes.explain(place, inputs, actual_inputs)
    return PairedCall(
        call=place.number,
        op=op,
        path=f"call {place.time}",
        time=place.time,
        inputs_differ=differing,
        inputs=tuple(each for each in explained if each.name in differing),
        follows=follows,
    )


def _traced_input(found: Expected) -> ActualInput:
    """Wrap an input of another trace for `Causes`."""

    def diagnose(expected: Expected, picture: bool) -> TensorComparison:
        return compare_traced(expected, found, picture=picture)

    return ActualInput(found.load() if found.load else None, found.sha256, diagnose)
