"""Compares expected calls with a dump, call by call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from davsim.compare import Verdict, not_compared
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
from ..tensors import each_with_note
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
    """Return the calls of a tree. Each launch of a kernel op is a call, whatever its files say."""
    calls: list[DumpedCall] = []
    for call in tree.calls:
        is_kernel_op = call.is_aclnn and isinstance(op_named(call.name), KernelOp)
        calls += call.kernels if is_kernel_op else [call]
    return calls


def holds_calls(tree: DumpTree, expected: Sequence[ExpectedCall]) -> bool:
    """Whether a tree has a partner for one of the calls, or the binary of one of their kernels."""
    return bool(
        _pair_with_tree(expected, tree).pairs or any(_check_tiling_keys(expected, tree.others))
    )


def _pair_with_tree(expected: Sequence[ExpectedCall], tree: DumpTree) -> Pairing:
    """Pair a tree's calls with those expected calls that would leave files in a dump."""
    dumpable = [call for call in expected if call.outputs or call.source]
    return pair_calls(dumpable, calls_of(tree), converted_calls(tree.others))


def against_dump(
    expected: Sequence[ExpectedCall], tree: DumpTree, options: Options, advice: str | None
) -> Iterator[CheckedCall]:
    """Pair and check the calls of a dump, and then report what is left over on either side.

    `advice` says what the user should check when a dumped call has no partner.
    """
    pairing = _pair_with_tree(expected, tree)
    yield state_of_tree(tree)
    yield CheckedCall(gaps=(*repeated_shards(pairing.pairs, pairing.missing), *pairing.gaps))
    yield from _check_pairs(pairing, expected, tree, options, advice)
    if options.whole_calls:
        yield from map(_not_in_dump, pairing.missing)
    paired = {id(kernel) for _, dumped in pairing.pairs for kernel in dumped.kernels}
    for dumped in pairing.unpaired:
        rest = tuple(kernel for kernel in dumped.kernels if id(kernel) not in paired)
        yield from _check_unpaired(replace(dumped, kernels=rest), expected, options, advice)
    yield from _check_tiling_keys(expected, tree.others)


def _check_pairs(
    pairing: Pairing,
    expected: Sequence[ExpectedCall],
    tree: DumpTree,
    options: Options,
    advice: str | None,
) -> Iterator[CheckedCall]:
    """Check each pair in the expected order, and add the causes of inputs that differ."""
    indices = {call: index for index, call in enumerate(expected)}
    causes = Causes(expected, options.pictures)
    expected_numbers = numbers_in(each.source for each in expected if each.source)
    actual_numbers = numbers_in(tree.calls)
    for call, dumped in pairing.pairs:
        checked = _check_pair(call, dumped, indices[call], options, advice)
        checked = with_causes(causes, call, dumped, checked, options)
        actual_number = actual_numbers.get(CallId.of(dumped))
        checked = _with_numbers(checked, call, expected_numbers, actual_number)
        if len(pairing.pairs) > 1 or dumped.is_converted:
            checked = _with_note(checked, f"from {dumped.label}")
        yield checked


def _not_in_dump(call: ExpectedCall) -> CheckedCall:
    """Make the result for an expected call that the dump lacks. It blocks a match."""
    reason = f"the dump has no call of {call.op} for it"
    outputs = tuple(not_compared(each.name, reason) for each in call.outputs.values())
    return left_open(f"{call.label} is not in the dump").replace(outputs=outputs)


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


def _check_pair(
    call: ExpectedCall, dumped: DumpedCall, index: int, options: Options, advice: str | None
) -> CheckedCall:
    """Check a dumped call against its partner, which has this `index` among the expected calls."""
    if call.source:
        checked = check_two_dumps(call.source, dumped, call.title, options)
    else:
        checked = check_call(call, dumped, options)
    differing = [each.name for each in checked.inputs if each.verdict == "different"]
    if call.group and not differing and _asks_for_another_layout(checked, dumped, options):
        reason = f"{dumped.label} asks for other formats than {call.label}: {advice}"
        outputs = tuple(not_compared(each.name, reason) for each in checked.outputs)
        checked = checked.replace(outputs=outputs, kernels=())
    if call.group:  # Inputs that agree only served to find the call.
        checked = checked.replace(inputs=tuple(e for e in checked.inputs if e.name in differing))
    if dumped.is_consumer:
        note = remark(f"the outputs were compared with the inputs of {dumped.name}")
        checked = checked.replace(gaps=(note, *checked.gaps))

    diverged = message = on_own_inputs = None
    if differing:
        on_own_inputs = _verdict_on_own_inputs(dumped, options)
        message = f"the device was fed other data: the input {', '.join(differing)} differs"
        message += _ON_ITS_OWN_INPUTS[on_own_inputs]
    else:
        diverged = _first_divergent_kernel(call, dumped, checked)
        message = diverged and f"{diverged} is the first kernel that diverged"
    paired = PairedCall(
        call=index,
        op=call.op,
        path=dumped.label,
        inputs_differ=tuple(differing),
        first_divergent_kernel=diverged,
        kernels=checked.kernels,
        tiling=checked.every_tiling,
        message=message,
        on_own_inputs=on_own_inputs,
    )
    return checked.replace(paired=paired)


def _first_divergent_kernel(
    call: ExpectedCall, dumped: DumpedCall, checked: CheckedCall
) -> str | None:
    """Return the name of the first kernel that differs. The call may itself be that kernel."""
    if dumped.is_kernel and checked.findings:
        return call.op
    return next((each.kernel for each in checked.kernels if each.verdict == "different"), None)


def _verdict_on_own_inputs(dumped: DumpedCall, options: Options) -> Verdict:
    """Judge a dumped call by its own inputs. One that another tool dumped cannot be judged so."""
    if dumped.is_converted:
        return "not_compared"
    parts = [dumped] if dumped.name else dumped.kernels
    results = [each for part in parts for each in check_by_own_inputs(part, options.quick())]
    return verdict(each.checked for each in results)


def _asks_for_another_layout(checked: CheckedCall, dumped: DumpedCall, options: Options) -> bool:
    """Whether the outputs have other formats than expected, and are right in those."""
    mislabelled = any("format-label-wrong" in each.faults for each in checked.outputs)
    return mislabelled and _verdict_on_own_inputs(dumped, options) == "equal"


def _with_note(checked: CheckedCall, note: str) -> CheckedCall:
    """Add a note to each input and output."""
    return checked.replace(
        inputs=each_with_note(checked.inputs, note), outputs=each_with_note(checked.outputs, note)
    )


def _check_unpaired(
    dumped: DumpedCall, expected: Sequence[ExpectedCall], options: Options, advice: str | None
) -> Iterator[CheckedCall]:
    """Report a dumped call that has no partner, and judge it by its own inputs.

    Only findings and obstacles are kept from that check, so it cannot make a match.
    """
    if _needs_partner(dumped, expected):
        reason = f"{dumped.label} has no partner"
        if not dumped.input_digests:
            reason += f", and {lack_of('inputs', dumped)}"
        elif advice:
            reason += f": {advice}"
        yield left_open(reason)
    elif dumped.name and op_named(dumped.name) is None:
        yield CheckedCall(not_modelled=op_of(dumped))
    for result in check_by_own_inputs(dumped, options.quick()):
        checked, label = result.checked, result.dumped.label
        wrong = [each for each in checked.tensors if each.verdict == "different"]
        note = f"from {label}, which has no partner and is judged by its own inputs"
        yield CheckedCall(
            outputs=each_with_note(wrong, note),
            tiling=tuple(each for each in checked.every_tiling if each.equal is False),
            gaps=tuple(Gap(f"{label}: {reason}") for reason in checked.obstacles),
            synthetic=checked.synthetic,
        )


def _needs_partner(dumped: DumpedCall, expected: Sequence[ExpectedCall]) -> bool:
    """Whether a dumped call is in scope, so that the lack of a partner blocks a match."""
    if expected and expected[0].group:  # Groups cover one op, and say nothing of any other.
        return op_of(dumped) == expected[0].op
    if expected and expected[0].source:  # Two dumps must have the same calls, modelled or not.
        return True
    return op_named(dumped.name) is not None


def _check_tiling_keys(
    expected: Sequence[ExpectedCall], files: Sequence[TensorFile]
) -> Iterator[CheckedCall]:
    """Check each launch's tiling key against the kernel binaries, or their .json, among `files`."""
    binaries = [(file, file.origin) for file in files if file.origin and file.origin.tiling_keys]
    if not binaries:
        return
    for index, call in enumerate(expected):
        for launch in call.launches or ():
            paths, keys = [], set[int]()
            for file, origin in binaries:
                if names_kernel(origin.kernel, launch.name):
                    paths.append(file.path)
                    keys.update(origin.tiling_keys)
            tiling = key_among(launch.tiling, keys)
            if tiling:
                paired = PairedCall(call=index, op=call.op, path=str(paths[0]), tiling=tiling)
                yield CheckedCall(tiling=tiling, paired=paired)
