"""Compares one dumped call with another. The model says which differences are no findings."""

from davsim.files import DumpedCall

from ..call import check_call
from ..expected import from_files
from ..own_inputs import OwnInputsCheck, check_by_own_inputs
from ..rebuilt import Options
from ..tensors import each_with_note
from ..verdict import CheckedCall, Gap, verdict

_BOTH_RIGHT = "the two dumps differ, but both agree with the model, whose figures these are"
_LABEL_FAULTS = {"format-label-wrong", "dtype-mislabelled"}


def check_two_dumps(
    ours: DumpedCall, theirs: DumpedCall, title: str, options: Options
) -> CheckedCall:
    """Check one dumped call against another, with `ours` as the expected side.

    Either may be damaged, so they are also checked the other way round. What only that second
    check finds blocks a match, but is no finding.
    """
    checked = _one_way(ours, theirs, title, options)
    has_more_kernels = _count_kernel_outputs(theirs) > _count_kernel_outputs(ours)
    if not options.whole_calls or (checked.findings and not has_more_kernels):
        return checked
    back = _one_way(theirs, ours, title, options.quick())
    if has_more_kernels and not back.findings:  # A kernel that differs then only lacks a partner.
        checked = checked.replace(kernels=())
    reasons = [f"in {ours.label}, {each}" for each in back.findings] + back.obstacles
    return checked.replace(gaps=(*checked.gaps, *map(Gap, reasons)))


def _count_kernel_outputs(dumped: DumpedCall) -> int:
    """Count the outputs in a call's L0 files."""
    return sum(len(kernel.sides()[1]) for kernel in dumped.kernels)


def _one_way(ours: DumpedCall, theirs: DumpedCall, title: str, options: Options) -> CheckedCall:
    """Compare two dumped calls byte for byte.

    Outputs may differ in never-written bytes, or by the order of summation. So they pass if the
    model finds both calls right, for the same arguments.
    """
    checked = check_call(from_files(ours, title, theirs), theirs, options)
    if not checked.findings or not _only_output_bytes_differ(checked):
        return checked
    one, other = _if_right(ours, options), _if_right(theirs, options)
    if one is None or other is None or _arguments(one) != _arguments(other):
        return checked
    shown = one.checked if verdict([one.checked]) == "close" else other.checked
    outputs = each_with_note(shown.outputs, _BOTH_RIGHT)
    return checked.replace(outputs=outputs, kernels=shown.kernels)


def _only_output_bytes_differ(checked: CheckedCall) -> bool:
    """Whether no input of the call differs, and no output has a wrong label."""
    if any(each.verdict == "different" for each in checked.inputs):
        return False
    outputs = checked.outputs + tuple(each for kernel in checked.kernels for each in kernel.outputs)
    return all(_LABEL_FAULTS.isdisjoint(each.faults) for each in outputs)


def _if_right(dumped: DumpedCall, options: Options) -> OwnInputsCheck | None:
    """Return the call as judged by its own inputs, if it passes."""
    for each in check_by_own_inputs(dumped, options.quick()):
        if each.dumped is dumped and verdict([each.checked]) in ("equal", "close"):
            return each
    return None


def _arguments(result: OwnInputsCheck) -> object:
    """Return the rebuilt call and the digests of its inputs.

    Two dumps may each be right, but for different readings. Then these differ.
    """
    assert result.rebuilt is not None and result.run is not None
    sources, op = result.rebuilt.sources, result.rebuilt.op
    digests = {name: each.sha256() for name, each in sources.items() if not op.writes(name)}
    return result.run.outcome.call, digests
