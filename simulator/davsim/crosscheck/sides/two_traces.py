"""Compares a trace with a trace, call by call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from davsim.compare import Expected, TensorComparison, compare_traced, overall
from davsim.compare.results import nothing_to_compare
from davsim.files import DumpedCall, StoredTensor, TensorFile
from davsim.model import Descriptor
from davsim.trace import FaultRecord, Refusal, TensorState, TracedCall

from ..causes.calls import paired_in_traces
from ..causes.inputs import CallPlace, Causes
from ..expected import from_trace, is_dumped
from ..history import History
from ..pairing.calls import pair_calls
from ..rebuilt import Options
from ..verdict import (
    INPUT_DIFFERS,
    CheckedCall,
    Gap,
    left_open,
    remark,
)


def against_trace(ours: History, theirs: History, options: Options) -> Iterator[CheckedCall]:
    """Pair and compare the calls of two traces: attributes, descriptors, endings and tensors."""
    expected = from_trace(ours)
    found = list(map(_TracedAsDumped.of, theirs.trace.calls))
    pairing = pair_calls(expected, found)
    our_calls = dict(zip(expected, ours.trace.calls, strict=True))
    their_calls = dict(zip(map(id, found), theirs.trace.calls, strict=True))
    causes = Causes(expected, options.pictures)
    for call, other in pairing.pairs:
        yield _check_traced(ours, our_calls[call], theirs, their_calls[id(other)], causes, options)
    unpaired = [their_calls[id(each)] for each in pairing.unpaired]
    missing = [our_calls[each] for each in pairing.missing]
    for history, left_over in ((theirs, unpaired), (ours, missing)):
        if left_over:
            yield left_open(_without_partner(history, left_over))


def _without_partner(history: History, calls: Sequence[TracedCall]) -> str:
    """Word the gap for the calls of one trace that have no partner in the other."""
    first = min(calls, key=lambda call: call.index)
    which = ", ".join(filter(None, (first.record.op, first.record.label)))
    text = f"call {first.index} of {history.trace.path} ({which}) has no partner"
    if len(calls) > 1:
        text += f", like {len(calls) - 1:,} more after it"
    return text


@dataclass(frozen=True, kw_only=True)
class _TracedAsDumped(DumpedCall):
    """A traced call as a dump of only its outputs would show it, so that it pairs by order."""

    call: TracedCall

    @classmethod
    def of(cls, call: TracedCall) -> "_TracedAsDumped":
        """Wrap a traced call, so that `pair_calls` can take it."""
        tensors = tuple(
            StoredTensor(name=name, path=Path(), role="output", size=state.size, load=None)
            for name, state in _dumped_outputs(call).items()
        )
        file = TensorFile(path=Path(), kind="trace", tensors=tensors)
        label = f"call {call.index}"
        return cls(name=call.record.op, label=label, files=(file,), is_aclnn=True, call=call)

    @cached_property
    def output_digests(self) -> list[str]:
        """The SHA-256 of each output, from the trace's records."""
        return [state.sha256 or "" for state in _dumped_outputs(self.call).values()]


def _dumped_outputs(call: TracedCall) -> dict[str, TensorState]:
    """Return those outputs of a traced call that a dump would list."""
    outputs = call.result.outputs if call.result else {}
    return {name: state for name, state in outputs.items() if is_dumped(state.descriptor)}


def _check_traced(
    ours: History,
    call: TracedCall,
    theirs: History,
    other: TracedCall,
    causes: Causes,
    options: Options,
) -> CheckedCall:
    """Compare one call of the expected trace with its partner `other` in the actual trace."""
    inputs: list[TensorComparison] = []
    actual_inputs: dict[str, Expected] = {}
    if call.result and other.result:
        inputs, outputs, actual_inputs = _compare_tensors(ours, call, theirs, other, options)
    else:
        outputs = _outputs_without_result(ours, call, other)

    place = CallPlace(call.index, theirs.trace.path, other.index)
    paired = paired_in_traces(causes, place, call.record.op, inputs, actual_inputs).replace(
        expected_call=call.index,
        actual_call=other.index,
        label=other.record.label or call.record.label,
    )
    written = [each.state.sha256 or "" for each in theirs.tensors_of(other) if each.is_output]
    causes.note_outputs(place, outputs, lambda: written)

    gaps = [remark(INPUT_DIFFERS.format(each.name)) for each in paired.inputs]
    for each in inputs:
        if each.verdict == "not_compared" and not each.arbitrary:
            gaps.append(Gap(f"the input {each.name}: {each.notes[0]}"))
    return CheckedCall(
        inputs=() if overall(outputs) == "different" else paired.inputs,
        outputs=tuple(outputs),
        differences=tuple(f"call {other.index}: {each}" for each in _differences(call, other)),
        gaps=tuple(gaps),
        paired=paired,
    )


def _compare_tensors(
    ours: History, call: TracedCall, theirs: History, other: TracedCall, options: Options
) -> tuple[list[TensorComparison], list[TensorComparison], dict[str, Expected]]:
    """Compare the tensors of two calls that both ran.

    Returns the results for the inputs, those for the outputs, and the actual inputs by name.
    A tensor that only one call has is left to `_differences`.
    """
    partners = {(each.name, each.is_output): each for each in theirs.tensors_of(other)}
    inputs: list[TensorComparison] = []
    outputs = []
    actual_inputs = {}
    for tensor in ours.tensors_of(call):
        partner = partners.get((tensor.name, tensor.is_output))
        if partner is None:
            continue
        expected = replace(ours.expected(tensor), rtol=options.rtol, atol=options.atol)
        if tensor.is_output:
            actual = theirs.expected(partner)
            # Bytes that were only moved still show the fault that they came in with.
            explain = expected.exact or overall(inputs) != "different"
            picture = options.pictures and explain
            outputs.append(compare_traced(expected, actual, picture=picture, diagnose=explain))
        elif expected.load or tensor.state.sha256 != partner.state.sha256:
            actual = theirs.expected(partner)
            actual_inputs[expected.name] = actual
            inputs.append(compare_traced(expected, actual, diagnose=False))
    return inputs, outputs, actual_inputs


def _outputs_without_result(
    ours: History, call: TracedCall, other: TracedCall
) -> list[TensorComparison]:
    """Give the results for the outputs of a call that did not run in both traces."""
    labels = [each.label for each in ours.tensors_of(call) if each.is_output]
    if not call.result and not other.result:
        return [nothing_to_compare(label, "its call ran in neither trace") for label in labels]
    note = f"its call ran only in the {'actual' if other.result else 'expected'} trace"
    return [TensorComparison(name=label, verdict="different", notes=(note,)) for label in labels]


def _differences(call: TracedCall, other: TracedCall) -> Iterator[str]:
    """Word each difference between two calls that lies in no tensor's bytes."""
    ours, theirs = _facts(call), _facts(other)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            expected, found = ours.get(key, "null"), theirs.get(key, "null")
            yield f"{key} is {found}, and {expected} was expected"


def _facts(call: TracedCall) -> dict[str, object]:
    """Return what two calls must share: the ending, the attributes and the descriptors.

    Where a tensor lies, and on which cores the call ran, may differ.
    """
    facts: dict[str, object] = {"the ending": "a result", **call.record.attrs}
    if isinstance(call.ending, Refusal):
        facts["the ending"] = f"a refusal ({call.ending.status}, {call.ending.rule})"
    elif isinstance(call.ending, FaultRecord):
        facts["the ending"] = call.ending.kind
    facts |= {name: str(_normalised(each)) for name, each in call.record.descriptors.items()}
    if call.result:
        after = {
            name: str(_normalised(each.descriptor)) for name, each in call.result.outputs.items()
        }
        for name in call.record.outputs:
            if after.get(name) != facts[name]:
                facts[f"{name} after the call"] = after.get(name, "missing")
    return facts


def _normalised(tensor: Descriptor) -> Descriptor:
    """Return a descriptor without the details that change no byte.

    They are the stride of an axis of length 1, and the storage shape of a plain format.
    """
    dense = tensor.as_dense()
    axes = zip(tensor.shape, tensor.strides, dense.strides, strict=True)
    strides = tuple(usual if size == 1 else stride for size, stride, usual in axes)
    plain = tensor.replace(strides=strides)
    return plain if tensor.format.private else plain.replace(storage_shape=tensor.shape)
