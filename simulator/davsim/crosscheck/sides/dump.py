"""Compares expected calls with a dump, call by call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from davsim.compare import not_compared
from davsim.files import DumpedCall, DumpTree, TensorFile
from davsim.files.tools.calls import converted_calls
from davsim.runtime import KernelOp

from ..call import check_call
from ..causes.calls import with_causes
from ..causes.inputs import Causes
from ..expected import ExpectedCall
from ..names import CallId, names_kernel, numbers_in, op_named, op_of
from ..own_inputs import check_by_own_inputs
from ..pairing.calls import Pairing, pair_calls
from ..pairing.manifest import repeated_shards
from ..rebuilt import Options, lack_of
from ..tiling import key_among
from ..verdict import (
    CheckedCall,
    Gap,
    PairedCall,
    left_open,
    remark,
    state_of_tree,
    verdict,
)
from .two_dumps import check_two_dumps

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
    return [each.checked for part in parts for each in check_by_own_inputs(part, options.quick())]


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
    for alone in check_by_own_inputs(dumped, options.quick()):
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
