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
"""A reading is much nearer to a dump than another if so many times fewer bytes differ."""
_UNNAMED = "the dump names no kernel; add --op NAME, or put the kernel's .json beside it"


class OwnInputsCheck(NamedTuple):
    """A dumped call, judged by its own inputs."""

    op: str | None
    dumped: DumpedCall
    checked: CheckedCall
    rebuilt: RebuiltCall | None = None
    run: ModelRun | None = None
    """None, like `rebuilt`, if the call could not be run again."""


def check_by_own_inputs(dumped: DumpedCall, options: Options) -> list[OwnInputsCheck]:
    """A modelled call gives one result. Of any other call, each modelled kernel gives one."""
    op, guessed = _op_of(dumped, options)
    holds_only_kernels = dumped.is_aclnn and (op is None or isinstance(op, KernelOp))
    if holds_only_kernels:
        return [each for kernel in dumped.kernels for each in check_by_own_inputs(kernel, options)]
    if op is None:
        return [] if dumped.name else [_skipped(None, dumped, next(iter(dumped.damage), _UNNAMED))]
    if isinstance(op, MissingPlugin):
        return [_skipped(dumped.name, dumped, str(op))]
    try:
        return [_likeliest_reading(op, dumped, options, guessed)]
    except DavsimError as error:
        # A kernel that differs is a finding all the same; one that agrees proves no call.
        kernels = [
            each for kernel in dumped.kernels for each in check_by_own_inputs(kernel, options)
        ]
        wrong = [each for each in kernels if each.checked.findings]
        return [_skipped(op.name, dumped, str(error)), *wrong]


def _op_of(dumped: DumpedCall, options: Options) -> tuple[Op | MissingPlugin | None, bool]:
    """The op, and whether the dump's name only resembles it."""
    op = op_named(dumped.name)
    if op is None and options.op and (dumped.name is None or dumped.origin.after_fault):
        return find_op(options.op), False
    if op is None and dumped.name and (dumped.origin.after_fault or dumped.label.endswith(".core")):
        return kernel_op_like(dumped.name), True
    return op, False


def _skipped(op: str | None, dumped: DumpedCall, reason: str) -> OwnInputsCheck:
    return OwnInputsCheck(
        op, dumped, left_open(reason).replace(synthetic=state_of_call(dumped).synthetic)
    )


def _likeliest_reading(
    op: Op, dumped: DumpedCall, options: Options, guessed: bool
) -> OwnInputsCheck:
    """The first reading that the dump does not contradict.

    Failing that, the first that runs, unless another comes much nearer. Only that is diagnosed.
    """
    first: OwnInputsCheck | None = None
    nearest: OwnInputsCheck | None = None
    errors = []
    for rebuilt in from_dump(op, dumped, options):
        try:
            run = rebuilt.run()
        except CannotRebuild as error:
            errors.append(error)
            continue
        if first and first.run and not rebuilt.may_replace(first.run):
            continue
        if guessed and not first:
            rebuilt.evidence.assumptions.insert(0, f"kernel {dumped.name} is {op.name}")
        trial = replace(options, diagnose=False) if first else options
        checked = _check_reading(rebuilt, run, trial, guessed)
        if first and first.run and (reason := rebuilt.open_question(run, first.run)):
            checked = checked.replace(gaps=(Gap(reason), *checked.gaps))
        alone = OwnInputsCheck(op.name, dumped, checked, rebuilt, run)
        if verdict([checked]) != "different":
            return alone
        first = first or alone
        if nearest is None or _MUCH_NEARER * _wrong_bytes(alone) < _wrong_bytes(nearest):
            nearest = alone
    if nearest is None or nearest.rebuilt is None or nearest.run is None:
        raise errors[0]
    if nearest is first:
        return nearest
    return nearest._replace(checked=_check_reading(nearest.rebuilt, nearest.run, options, guessed))


def _wrong_bytes(alone: OwnInputsCheck) -> int:
    return sum(each.differing_bytes or 0 for each in alone.checked.outputs)


def _check_reading(
    rebuilt: RebuiltCall, run: ModelRun, options: Options, guessed: bool
) -> CheckedCall:
    checked = check_call(rebuilt.expected(run), rebuilt.dumped, options)
    checked = _allowing_for_lost_files(checked, rebuilt.dumped, run.launches)
    checked = checked.replace(gaps=(*map(Gap, rebuilt.unchecked(run)), *checked.gaps))
    if guessed:
        tiling = [each.unjudged("the kernel may have another tiling") for each in checked.tiling]
        return checked.replace(tiling=tuple(tiling))
    if checked.tiling and options.soc is None:
        return checked.replace(tiling=on_any_soc(checked.tiling, run.outcome))
    return checked


def _allowing_for_lost_files(
    checked: CheckedCall, dumped: DumpedCall, launches: Sequence[Launch]
) -> CheckedCall:
    """A kernel that the model lacks may have written any output that the model only copies.

    If it has lost one of its files, nothing shows which output that was, or from what.
    """
    lost = [
        kernel
        for kernel in dumped.kernels
        if not all(kernel.sides()) and not any(names_kernel(kernel.name, e.name) for e in launches)
    ]
    if not lost:
        return checked
    reason = f"it may differ because of {lost[0].name}, which has lost a file"
    launched = {output.name for each in launches for output in each.outputs}
    outputs = list(checked.outputs)
    for place, each in enumerate(outputs):
        if each.verdict == "different" and each.name not in launched:
            outputs[place] = not_compared(each.name, reason)
    return checked.replace(outputs=tuple(outputs))
