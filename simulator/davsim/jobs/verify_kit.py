"""Judges what a kit's program saved: each case's status, and then its outputs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from davsim.crosscheck.kernels import compare_quickly, expected_output
from davsim.files import Case, KitFolder, SavedCall, read_cases
from davsim.model import SOCS, DavsimError, Soc
from davsim.runtime import Device, Op, Plan, find_op
from davsim.trace import safe_name

from .cases import attempt_case
from .run import run_case
from .verify_call import Settings, VerifiedCall, verdict_of


def verify_kit(kit: KitFolder, settings: Settings) -> Iterator[VerifiedCall]:
    for index, case in enumerate(read_cases(kit.path / kit.CASES)):
        label = f"{kit.path / kit.record_name(index)} ({case.id})"
        result = VerifiedCall(op=case.op, id=case.id, path=label, verdict="skipped")
        try:
            yield _judged(kit, index, case, result, settings)
        except DavsimError as error:
            yield result.replace(reason=str(error))


def _judged(
    kit: KitFolder, index: int, case: Case, result: VerifiedCall, settings: Settings
) -> VerifiedCall:
    saved, op = kit.record(index), find_op(case.op)
    named = settings.soc or SOCS.get(saved.soc or "")
    soc = Soc.named(named or case.soc)
    result = result.replace(soc=soc.name, soc_assumed=not named, synthetic=saved.synthetic)
    if saved.status is None or saved.error:
        return result.replace(reason=f"the program could not run it: {saved.error}")
    case, plan, assumptions = _version_with_status(op, case, soc, saved.status)
    result = result.replace(assumptions=assumptions)
    if by_status := _by_status(plan, saved, result):
        return by_status
    with Device(soc) as device:
        outcome = attempt_case(device, case)
    tensors = [
        compare_quickly(
            expected_output(outcome, name), kit.output(index, name, tensor.descriptor.nbytes)
        )
        for name, tensor in outcome.outputs.items()
        if tensor.descriptor.nbytes
    ]
    verdict, reason = verdict_of(tensors, (), ())
    trace: Path | None = None
    if verdict == "mismatch" and settings.traces:
        run_case(case, trace := settings.traces / safe_name(f"{index:04}-{case.id}"), soc=soc)
    return result.replace(
        verdict=verdict,
        reason=reason,
        tensors=tuple(tensors),
        not_compared=tuple(each.name for each in tensors if each.verdict == "not_compared"),
        notes=tuple(f"{defect.rule}: {defect.message}" for defect in outcome.plan.defects),
        trace=trace and str(trace),
    )


def _version_with_status(
    op: Op, case: Case, soc: Soc, status: int
) -> tuple[Case, Plan, tuple[str, ...]]:
    """A flag that aclnn lacks picks a version of CANN. No program can set it; the status tells."""
    call = op.bind(case.descriptors, case.attrs)
    plan = op.prepare(call, soc)
    for flag in op.version_flags if plan.status != status else ():
        attrs = {**call.attrs, flag: not call.attrs[flag]}
        if (other := op.prepare(replace(call, attrs=attrs), soc)).status == status:
            assumption = f"the card's CANN is one for which {flag} is {str(attrs[flag]).lower()}"
            return replace(case, attrs=attrs), other, (assumption,)
    return case, plan, ()


def _by_status(plan: Plan, saved: SavedCall, result: VerifiedCall) -> VerifiedCall | None:
    """The verdict, unless it takes the outputs to find it."""
    if plan.status is None:
        return result.replace(reason=f"not modelled: {plan.not_modelled}")
    if plan.status != saved.status:
        rule = f" ({plan.rule}: {plan.why_not})" if plan.rule else ""
        reason = f"the status is {saved.status}, and the model gives {plan.status}{rule}"
        return result.replace(verdict="mismatch", reason=reason)
    if plan.status:
        return result.replace(verdict="match", reason=f"both refuse it with status {plan.status}")
    if not plan.runs:
        return result.replace(reason=f"both give status 0, but no result: {plan.why_not}")
    if saved.run_status is None:
        return result.replace(reason="the program did not launch it")
    if saved.run_status:
        reason = f"the launch fails with status {saved.run_status}, and the model runs it"
        return result.replace(verdict="mismatch", reason=reason)
    return None
