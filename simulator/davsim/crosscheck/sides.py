"""Whole sides, call by call: expected calls against a dump, and a trace against a trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from davsim.compare import TensorComparison, compare_traced, not_compared, overall
from davsim.compare.results import nothing_to_compare
from davsim.files import DumpedCall, DumpTree, StoredTensor, TensorFile
from davsim.files.tools.calls import converted_calls
from davsim.model import Descriptor
from davsim.runtime import KernelOp
from davsim.trace import FaultRecord, Refusal, TensorState, TracedCall

from .call import check_alone, check_call
from .causes.calls import paired_in_traces, with_causes
from .causes.inputs import Causes, Ran
from .causes.pairing import repeated_shards
from .expected import ExpectedCall, from_trace, is_dumped
from .history import History
from .names import CallId, names_kernel, numbers_in, op_named, op_of
from .pair_calls import Pairing, pair_calls
from .rebuilt import Options, lack_of
from .tiling import key_among
from .two_dumps import check_two_dumps
from .verdict import (
    INPUT_DIFFERS,
    CheckedCall,
    Gap,
    PairedCall,
    left_open,
    remark,
    state_of_tree,
    verdict,
)

_ON_ITS_OWN_INPUTS = {
    "equal": "; for its own inputs, its outputs are right",
    "close": "; for its own inputs, its outputs are right",
    "different": "; its outputs are wrong for its own inputs too",
    "not_compared": "",
}


def calls_of(tree: DumpTree) -> list[DumpedCall]:
    """The calls of a tree. Each launch of a kernel op is one, whatever its files are called."""
    calls: list[DumpedCall] = []
    for call in tree.calls:
        is_kernel_op = call.is_aclnn and isinstance(op_named(call.name), KernelOp)
        calls += call.kernels if is_kernel_op else [call]
    return calls


def holds_calls(tree: DumpTree, expected: Sequence[ExpectedCall]) -> bool:
    """Whether some files have a partner for one of the calls, or the binary of one's kernel."""
    return bool(_pairing(expected, tree).pairs or any(_by_tiling_keys(expected, tree.others)))


def _pairing(expected: Sequence[ExpectedCall], tree: DumpTree) -> Pairing:
    leave_files = [call for call in expected if call.outputs or call.source]
    return pair_calls(leave_files, calls_of(tree), converted_calls(tree.others))


def against_dump(
    expected: Sequence[ExpectedCall], tree: DumpTree, options: Options, advice: str | None
) -> Iterator[CheckedCall]:
    """Every pair, checked, and then all that is left over on either side."""
    pairing = _pairing(expected, tree)
    numbers = {call: number for number, call in enumerate(expected)}
    yield state_of_tree(tree)
    yield CheckedCall(gaps=(*repeated_shards(pairing.pairs, pairing.missing), *pairing.gaps))
    causes = Causes(expected, options.pictures)
    ours, theirs = numbers_in(e.source for e in expected if e.source), numbers_in(tree.calls)
    for call, dumped in pairing.pairs:
        checked = _checked(call, dumped, numbers[call], options, advice)
        checked = with_causes(causes, call, dumped, checked, options)
        checked = _with_numbers(checked, call, ours, theirs.get(CallId.of(dumped)))
        if len(pairing.pairs) > 1 or dumped.is_converted:
            checked = _noting(checked, f"from {dumped.label}")
        yield checked
    for call in pairing.missing if options.whole_calls else ():
        reason = f"the dump has no call of {call.op} for it"
        outputs = tuple(not_compared(each.name, reason) for each in call.outputs.values())
        yield left_open(f"{call.label} is not in the dump").replace(outputs=outputs)
    paired = {id(kernel) for _, dumped in pairing.pairs for kernel in dumped.kernels}
    for dumped in pairing.unpaired:
        rest = tuple(kernel for kernel in dumped.kernels if id(kernel) not in paired)
        yield from _unpaired(replace(dumped, kernels=rest), expected, options, advice)
    yield from _by_tiling_keys(expected, tree.others)


def _with_numbers(
    checked: CheckedCall, call: ExpectedCall, ours: Mapping[CallId, int], actual: int | None
) -> CheckedCall:
    """Add the numbers that the call has on both sides, and its label."""
    assert checked.paired is not None
    paired = checked.paired.replace(actual_call=actual)
    if call.traced:
        paired = paired.replace(expected_call=call.traced.index, label=call.traced.record.label)
    elif call.source:
        paired = paired.replace(expected_call=ours.get(CallId.of(call.source)))
    return checked.replace(paired=paired)


def _checked(
    call: ExpectedCall, dumped: DumpedCall, number: int, options: Options, advice: str | None
) -> CheckedCall:
    if call.source:
        checked = check_two_dumps(call.source, dumped, call.title, options)
    else:
        checked = check_call(call, dumped, options)
    other_data = [each.name for each in checked.inputs if each.verdict == "different"]
    if call.group and not other_data and _asks_for_another_layout(checked, dumped, options):
        reason = f"{dumped.label} asks for other formats than {call.label}: {advice}"
        outputs = tuple(not_compared(each.name, reason) for each in checked.outputs)
        checked = checked.replace(outputs=outputs, kernels=())
    if call.group:  # Inputs that agree only served to find the call.
        checked = checked.replace(inputs=tuple(e for e in checked.inputs if e.name in other_data))
    if dumped.is_consumer:
        note = remark(f"the outputs were compared with the inputs of {dumped.name}")
        checked = checked.replace(gaps=(note, *checked.gaps))
    diverged = next((each.kernel for each in checked.kernels if each.verdict == "different"), None)
    if not (dumped.is_aclnn or dumped.is_converted or dumped.kernels) and checked.findings:
        diverged = call.op  # The call is itself a kernel.
    message = diverged and f"{diverged} is the first kernel that diverged"
    alone = verdict(_alone(dumped, options)) if other_data else None
    if alone:
        message = f"the device was fed other data: the input {', '.join(other_data)} differs"
        message += _ON_ITS_OWN_INPUTS[alone]
    paired = PairedCall(
        call=number,
        op=call.op,
        path=dumped.label,
        inputs_differ=tuple(other_data),
        first_divergent_kernel=None if other_data else diverged,
        kernels=checked.kernels,
        tiling=checked.every_tiling,
        message=message,
        on_own_inputs=alone,
    )
    return checked.replace(paired=paired)


def _alone(dumped: DumpedCall, options: Options) -> list[CheckedCall]:
    if dumped.is_converted:
        return []
    parts = [dumped] if dumped.name else dumped.kernels
    return [each.checked for part in parts for each in check_alone(part, options.quick())]


def _asks_for_another_layout(checked: CheckedCall, dumped: DumpedCall, options: Options) -> bool:
    """Whether the outputs have other formats than expected, and are right in those."""
    mislabelled = any("format-label-wrong" in each.faults for each in checked.outputs)
    return mislabelled and verdict(_alone(dumped, options)) == "equal"


def _noting(checked: CheckedCall, note: str) -> CheckedCall:
    inputs, outputs = (
        tuple(each.replace(notes=(*each.notes, note)) for each in side)
        for side in (checked.inputs, checked.outputs)
    )
    return checked.replace(inputs=inputs, outputs=outputs)


def _unpaired(
    dumped: DumpedCall, expected: Sequence[ExpectedCall], options: Options, advice: str | None
) -> Iterator[CheckedCall]:
    """A dumped call with no partner. What is modelled of it is judged by its own inputs."""
    op, is_modelled = op_of(dumped), op_named(dumped.name) is not None
    first = next(iter(expected), None)
    if first and first.group:  # Groups cover one op, and say nothing of the rest of a program.
        needs_partner = op == first.op
    else:
        needs_partner = is_modelled or bool(first and first.source)
    if needs_partner and not dumped.input_digests:
        yield left_open(f"{dumped.label} has no partner, and {lack_of('inputs', dumped)}")
    elif needs_partner:
        yield left_open(f"{dumped.label} has no partner" + (f": {advice}" if advice else ""))
    elif dumped.name and not is_modelled:
        yield CheckedCall(not_modelled=op)
    for alone in check_alone(dumped, options.quick()):
        checked, label = alone.checked, alone.dumped.label
        wrong = [each for each in checked.tensors if each.verdict == "different"]
        note = f"from {label}, which has no partner and is judged by its own inputs"
        yield CheckedCall(
            outputs=tuple(each.replace(notes=(*each.notes, note)) for each in wrong),
            tiling=tuple(each for each in checked.every_tiling if each.equal is False),
            gaps=tuple(Gap(f"{label}: {reason}") for reason in checked.obstacles),
            synthetic=checked.synthetic,
        )


def _by_tiling_keys(
    expected: Sequence[ExpectedCall], files: Sequence[TensorFile]
) -> Iterator[CheckedCall]:
    """Whether some kernel object, or its .json, has the variant that each launch asks for."""
    binaries = [(file, file.origin) for file in files if file.origin and file.origin.tiling_keys]
    if not binaries:
        return
    for number, call in enumerate(expected):
        for launch in call.launches or ():
            own = [
                (f, origin) for f, origin in binaries if names_kernel(origin.kernel, launch.name)
            ]
            keys = {key for _, origin in own for key in origin.tiling_keys}
            if tiling := key_among(launch.tiling, keys):
                paired = PairedCall(
                    call=number, op=call.op, path=str(own[0][0].path), tiling=tiling
                )
                yield CheckedCall(tiling=tiling, paired=paired)


def against_trace(ours: History, theirs: History, options: Options) -> Iterator[CheckedCall]:
    """Two traces agree in each call's attributes, descriptors, ending, inputs and outputs."""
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
    for history, alone in ((theirs, unpaired), (ours, missing)):
        if alone:
            yield left_open(_without_partner(history, alone))


def _without_partner(history: History, calls: Sequence[TracedCall]) -> str:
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
        tensors = tuple(
            StoredTensor(name=name, path=Path(), role="output", size=state.size, load=None)
            for name, state in _dumped_outputs(call).items()
        )
        file = TensorFile(path=Path(), kind="trace", tensors=tensors)
        label = f"call {call.index}"
        return cls(name=call.record.op, label=label, files=(file,), is_aclnn=True, call=call)

    @cached_property
    def output_digests(self) -> list[str]:
        return [state.sha256 or "" for state in _dumped_outputs(self.call).values()]


def _dumped_outputs(call: TracedCall) -> dict[str, TensorState]:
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
    partners = {(each.name, each.is_output): each for each in theirs.tensors_of(other)}
    inputs: list[TensorComparison] = []
    outputs, fed = [], {}
    for tensor in ours.tensors_of(call):
        partner = partners.get((tensor.name, tensor.is_output))
        if call.result and other.result and partner:
            expected = replace(ours.expected(tensor), rtol=options.rtol, atol=options.atol)
            if tensor.is_output:
                actual = theirs.expected(partner)
                # Bytes that were only moved still show the fault that they came in with.
                explain = expected.exact or overall(inputs) != "different"
                picture = options.pictures and explain
                outputs.append(compare_traced(expected, actual, picture=picture, diagnose=explain))
            elif expected.load or tensor.state.sha256 != partner.state.sha256:
                fed[expected.name] = theirs.expected(partner)
                inputs.append(compare_traced(expected, fed[expected.name], diagnose=False))
        elif tensor.is_output and bool(call.result) != bool(other.result):
            note = f"its call ran only in the {'actual' if other.result else 'expected'} trace"
            outputs.append(TensorComparison(name=tensor.label, verdict="different", notes=(note,)))
        elif tensor.is_output and not call.result:
            outputs.append(nothing_to_compare(tensor.label, "its call ran in neither trace"))
    unsure = [each for each in inputs if each.verdict == "not_compared" and not each.arbitrary]
    ran = Ran(call.index, theirs.trace.path, other.index)
    paired = paired_in_traces(causes, ran, call.record.op, inputs, fed).replace(
        expected_call=call.index,
        actual_call=other.index,
        label=other.record.label or call.record.label,
    )
    written = [each.state.sha256 or "" for each in partners.values() if each.is_output]
    causes.note_outputs(ran, outputs, written.copy)
    differing = paired.inputs
    gaps = [remark(INPUT_DIFFERS.format(each.name)) for each in differing]
    gaps += [Gap(f"the input {each.name}: {each.notes[0]}") for each in unsure]
    return CheckedCall(
        inputs=() if overall(outputs) == "different" else tuple(differing),
        outputs=tuple(outputs),
        differences=tuple(f"call {other.index}: {each}" for each in _differences(call, other)),
        gaps=tuple(gaps),
        paired=paired,
    )


def _differences(call: TracedCall, other: TracedCall) -> Iterator[str]:
    ours, theirs = _facts(call), _facts(other)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            expected, found = (facts.get(key, "null") for facts in (ours, theirs))
            yield f"{key} is {found}, and {expected} was expected"


def _facts(call: TracedCall) -> dict[str, object]:
    """What two calls must share. Where a tensor lies, and on which cores it ran, may differ."""
    facts: dict[str, object] = {"the ending": "a result", **call.record.attrs}
    if isinstance(call.ending, Refusal):
        facts["the ending"] = f"a refusal ({call.ending.status}, {call.ending.rule})"
    elif isinstance(call.ending, FaultRecord):
        facts["the ending"] = call.ending.kind
    facts |= {name: str(_view(each)) for name, each in call.record.descriptors.items()}
    if call.result:
        after = {name: str(_view(each.descriptor)) for name, each in call.result.outputs.items()}
        for name in call.record.outputs:
            if after.get(name) != facts[name]:
                facts[f"{name} after the call"] = after.get(name, "missing")
    return facts


def _view(tensor: Descriptor) -> Descriptor:
    """The descriptor without what changes no byte: a plain storage's shape, and idle strides."""
    dense = tensor.as_dense()
    axes = zip(tensor.shape, tensor.strides, dense.strides, strict=True)
    strides = tuple(usual if size == 1 else stride for size, stride, usual in axes)
    plain = tensor.replace(strides=strides)
    return plain if tensor.format.private else plain.replace(storage_shape=tensor.shape)
