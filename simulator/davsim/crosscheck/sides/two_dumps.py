"""One dumped call against another. The model says which differences are no findings."""

from davsim.files import DumpedCall

from ..call import check_call
from ..expected import from_files
from ..own_inputs import OwnInputsCheck, check_by_own_inputs
from ..rebuilt import Options
from ..verdict import CheckedCall, Gap, verdict

_BOTH_RIGHT = "the two dumps differ, but both agree with the model, whose figures these are"
_LABEL_FAULTS = {"format-label-wrong", "dtype-mislabelled"}


def check_two_dumps(
    ours: DumpedCall, theirs: DumpedCall, title: str, options: Options
) -> CheckedCall:
    """Check one dumped call against another. Either may be damaged, so both ways round."""
    checked = _one_way(ours, theirs, title, options)
    has_more_kernels = _kernel_outputs(theirs) > _kernel_outputs(ours)
    if (checked.findings and not has_more_kernels) or not options.whole_calls:
        return checked
    back = _one_way(theirs, ours, title, options.quick())
    if has_more_kernels and not back.findings:  # A kernel that differs then only lacks a partner.
        checked = checked.replace(kernels=())
    reasons = [f"in {ours.label}, {each}" for each in back.findings] + back.obstacles
    return checked.replace(gaps=(*checked.gaps, *map(Gap, reasons)))


def _kernel_outputs(dumped: DumpedCall) -> int:
    return sum(len(kernel.sides()[1]) for kernel in dumped.kernels)


def _one_way(ours: DumpedCall, theirs: DumpedCall, title: str, options: Options) -> CheckedCall:
    """Compare byte for byte, and then excuse never-written bytes and another order of summation."""
    checked = check_call(from_files(ours, title, theirs), theirs, options)
    if not checked.findings or not _only_output_bytes_differ(checked):
        return checked
    one, other = (_if_right(each, options) for each in (ours, theirs))
    if one is None or other is None or _arguments(one) != _arguments(other):
        return checked
    shown = one.checked if verdict([one.checked]) == "close" else other.checked
    outputs = tuple(each.replace(notes=(*each.notes, _BOTH_RIGHT)) for each in shown.outputs)
    return checked.replace(outputs=outputs, kernels=shown.kernels)


def _only_output_bytes_differ(checked: CheckedCall) -> bool:
    written = checked.outputs + tuple(each for kernel in checked.kernels for each in kernel.outputs)
    has_other_inputs = any(each.verdict == "different" for each in checked.inputs)
    return not has_other_inputs and not any(_LABEL_FAULTS & {*each.faults} for each in written)


def _if_right(dumped: DumpedCall, options: Options) -> OwnInputsCheck | None:
    """Return the call as judged by its own inputs, if it passes."""
    for each in check_by_own_inputs(dumped, options.quick()):
        if each.dumped is dumped and verdict([each.checked]) in ("equal", "close"):
            return each
    return None


def _arguments(alone: OwnInputsCheck) -> object:
    """Return the call as it was read. Two dumps may each be right only for another reading."""
    assert alone.rebuilt is not None and alone.run is not None
    sources, op = alone.rebuilt.sources, alone.rebuilt.op
    digests = {name: each.sha256() for name, each in sources.items() if not op.writes(name)}
    return alone.run.outcome.call, digests
