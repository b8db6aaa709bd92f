"""Judges a dumped call by its own inputs: the model runs it again from those inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from davsim.compare import not_compared
from davsim.files import DumpedCall
from davsim.model import DavsimError
from davsim.runtime import CannotRebuild, KernelOp, MissingPlugin, Op, find_op

from .call import check_call, state_of_call
from .launches import Launch, ModelRun
from .names import kernel_op_like, names_kernel, op_named
from .rebuilt import Options, RebuiltCall, from_dump
from .tiling import on_any_soc
from .verdict import CheckedCall, Gap, left_open, verdict

_MUCH_NEARER = 8
"""A reading is one guess at the call that a dump shows. It is much nearer to the dump than another
reading if this many times fewer bytes differ."""
_UNNAMED = "the dump names no kernel; add --op NAME, or put the kernel's .json beside it"


class OwnInputsCheck(NamedTuple):
    """The result of judging a dumped call by its own inputs, with the model's run of it."""

    op: str | None
    dumped: DumpedCall
    checked: CheckedCall
    rebuilt: RebuiltCall | None = None
    run: ModelRun | None = None
    """None, like `rebuilt`, if the call could not be run again."""


def check_by_own_inputs(dumped: DumpedCall, options: Options) -> list[OwnInputsCheck]:
    """Run a dumped call on the model from its dumped inputs, and compare its outputs.

    A modelled call gives one result. Any other aclnn call gives one for each modelled kernel.
    A call that cannot be run again gives a result that is left open, with the reason.
    """
    op, op_is_guessed = _find_op_of(dumped, options)
    if dumped.is_aclnn and (op is None or isinstance(op, KernelOp)):
        return _check_each_kernel(dumped, options)
    if op is None and dumped.name:
        return []
    if op is None:
        reason = dumped.damage[0] if dumped.damage else _UNNAMED
        return [_skipped(None, dumped, reason)]
    if isinstance(op, MissingPlugin):
        return [_skipped(dumped.name, dumped, str(op))]
    try:
        return [_likeliest_reading(op, dumped, options, op_is_guessed)]
    except DavsimError as error:
        # A kernel that differs is still a finding. One that agrees does not prove the call right.
        wrong = [each for each in _check_each_kernel(dumped, options) if each.checked.findings]
        return [_skipped(op.name, dumped, str(error)), *wrong]


def _check_each_kernel(dumped: DumpedCall, options: Options) -> list[OwnInputsCheck]:
    """Judge each modelled kernel of a call by its own inputs."""
    return [each for kernel in dumped.kernels for each in check_by_own_inputs(kernel, options)]


def _find_op_of(dumped: DumpedCall, options: Options) -> tuple[Op | MissingPlugin | None, bool]:
    """Return the op of a dumped call, and whether that is only a guess from a similar name.

    `--op` names the op of a dump that has no name, or of an exception dump.
    """
    op = op_named(dumped.name)
    if op is None and options.op and (dumped.name is None or dumped.origin.after_fault):
        return find_op(options.op), False
    if op is None and dumped.name and (dumped.origin.after_fault or dumped.label.endswith(".core")):
        return kernel_op_like(dumped.name), True
    return op, False


def _skipped(op: str | None, dumped: DumpedCall, reason: str) -> OwnInputsCheck:
    """Make the result for a call that cannot be judged."""
    return OwnInputsCheck(
        op, dumped, left_open(reason).replace(synthetic=state_of_call(dumped).synthetic)
    )


def _likeliest_reading(
    op: Op, dumped: DumpedCall, options: Options, op_is_guessed: bool
) -> OwnInputsCheck:
    """Try each reading of a dumped call, and return the first that the dump does not contradict.

    If the dump contradicts all, return the first that runs, unless another comes much nearer.
    Raises `CannotRebuild` if none runs.
    """
    first_run: ModelRun | None = None
    nearest: OwnInputsCheck | None = None
    errors = []
    for rebuilt in from_dump(op, dumped, options):
        try:
            run = rebuilt.run()
        except CannotRebuild as error:
            errors.append(error)
            continue
        if first_run is None:
            first_run = run
            if op_is_guessed:
                rebuilt.evidence.assumptions.insert(0, f"kernel {dumped.name} is {op.name}")
            checked = _check_reading(rebuilt, run, options, op_is_guessed)
        elif rebuilt.may_replace(first_run):
            checked = _check_reading(rebuilt, run, replace(options, diagnose=False), op_is_guessed)
            reason = rebuilt.open_question(run, first_run)
            if reason:
                checked = checked.replace(gaps=(Gap(reason), *checked.gaps))
        else:
            continue
        result = OwnInputsCheck(op.name, dumped, checked, rebuilt, run)
        if verdict([checked]) != "different":
            return result
        if nearest is None or _MUCH_NEARER * _wrong_bytes(result) < _wrong_bytes(nearest):
            nearest = result

    if nearest is None or nearest.rebuilt is None or nearest.run is None:
        raise errors[0]
    if nearest.run is first_run:
        return nearest
    # The later readings were checked without a diagnosis, and the one that is reported needs it.
    diagnosed = _check_reading(nearest.rebuilt, nearest.run, options, op_is_guessed)
    return nearest._replace(checked=diagnosed)


def _wrong_bytes(result: OwnInputsCheck) -> int:
    """Count the output bytes that differ."""
    return sum(each.differing_bytes or 0 for each in result.checked.outputs)


def _check_reading(
    rebuilt: RebuiltCall, run: ModelRun, options: Options, op_is_guessed: bool
) -> CheckedCall:
    """Compare the dump with the model's run of one reading.

    The tiling is not judged if the op is guessed. Without `--soc`, the fields that depend on the
    core count are not judged.
    """
    checked = check_call(rebuilt.expected(run), rebuilt.dumped, options)
    checked = _allow_for_lost_files(checked, rebuilt.dumped, run.launches)
    checked = checked.replace(gaps=(*map(Gap, rebuilt.unchecked(run)), *checked.gaps))
    if op_is_guessed:
        tiling = [each.unjudged("the kernel may have another tiling") for each in checked.tiling]
        return checked.replace(tiling=tuple(tiling))
    if checked.tiling and options.soc is None:
        return checked.replace(tiling=on_any_soc(checked.tiling, run.outcome))
    return checked


def _allow_for_lost_files(
    checked: CheckedCall, dumped: DumpedCall, launches: Sequence[Launch]
) -> CheckedCall:
    """Leave a differing output open if a kernel that the model lacks may have written it.

    This applies where such a kernel has lost a file, so that nothing shows what it read or wrote.
    An output that one of the model's launches writes is still judged.
    """
    lost = []
    for kernel in dumped.kernels:
        inputs, outputs = kernel.sides()
        is_in_the_model = any(names_kernel(kernel.name, each.name) for each in launches)
        if not (inputs and outputs) and not is_in_the_model:
            lost.append(kernel)
    if not lost:
        return checked
    reason = f"it may differ because of {lost[0].name}, which has lost a file"
    launched = {output.name for each in launches for output in each.outputs}
    results = list(checked.outputs)
    for index, each in enumerate(results):
        if each.verdict == "different" and each.name not in launched:
            results[index] = not_compared(each.name, reason)
    return checked.replace(outputs=tuple(results))
