"""Holds what a kit's program saved against the model: statuses, outputs and the CANN version."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from davsim.files import Case, KitFolder, SavedCall
from davsim.model import DavsimError, Soc
from davsim.runtime import Op, Plan, find_op

from .call import check_call
from .expected import from_run
from .launches import ModelRun
from .rebuilt import Options
from .verdict import CheckedCall, left_open, remark, verdict

_EXACT = "the case says that its sums are exact in any order, so every bit must agree"


def version_with_status(
    op: Op, case: Case, soc: Soc, status: int | None
) -> tuple[Case, Plan, tuple[str, ...]]:
    """Return the case for the CANN that gives this status, its plan, and what is assumed.

    A flag that aclnn lacks picks the version. No program can set it, so only the status tells.
    """
    call = op.bind(case.descriptors, case.attrs)
    plan = op.prepare(call, soc)
    if status in (None, plan.status):
        return case, plan, ()
    for flag in op.version_flags:
        attrs = {**call.attrs, flag: not call.attrs[flag]}
        other = op.prepare(replace(call, attrs=attrs), soc)
        if other.status == status:
            assumption = f"the card's CANN is one for which {flag} is {str(attrs[flag]).lower()}"
            return replace(case, attrs=attrs), other, (assumption,)
    return case, plan, ()


def check_status(case: Case, plan: Plan, saved: SavedCall) -> CheckedCall | None:
    """Judge a case by its statuses alone. Return None if that takes its outputs."""
    flow = (case.expect or {}).get("flow")
    if flow not in (None, plan.flow):
        return left_open(f"the kit was made with the flow {flow}: install its plugin here too")
    if saved.status is None or saved.error:
        return left_open(f"the program could not run it: {saved.error}")
    if plan.status is None:
        return left_open(f"not modelled: {plan.not_modelled}")
    if plan.status != saved.status:
        rule = f" ({plan.rule}: {plan.why_not})" if plan.rule else ""
        text = f"the status is {saved.status}, and the model gives {plan.status}{rule}"
        return CheckedCall(differences=(text,))
    if plan.status:
        return CheckedCall(refused_alike=True)
    if not plan.runs:
        return left_open(f"both give status 0, but no result: {plan.why_not}")
    if saved.run_status is None:
        return left_open("the program did not launch it")
    if saved.run_status:
        text = f"the launch fails with status {saved.run_status}, and the model runs it"
        return CheckedCall(differences=(text,))
    return None


def check_outputs(
    kit: KitFolder, index: int, case: Case, run: ModelRun, options: Options
) -> CheckedCall:
    """Compare the outputs that were saved for one case with those of the model's run."""
    outputs = run.outcome.outputs.items()
    sizes = {name: each.descriptor.nbytes for name, each in outputs if each.descriptor.nbytes}
    saved, expected = kit.saved_outputs(index, sizes), from_run(run, sizes)
    with_prior = {
        name: replace(each, prior=partial(kit.content_before, index, name))
        for name, each in expected.outputs.items()
    }
    checked = check_call(replace(expected, outputs=with_prior), saved, options)
    # The error bound is tried first even for an exact case, as it names the cause of a large error.
    is_exact = (case.expect or {}).get("exact") is True
    if not is_exact or verdict([checked]) in ("equal", "different"):
        return checked
    exactly = {name: replace(each, exact=True) for name, each in with_prior.items()}
    checked = check_call(replace(expected, outputs=exactly), saved, options)
    return checked.replace(gaps=(*checked.gaps, remark(_EXACT)))


class _Version(NamedTuple):
    """One of the two versions of CANN that an op's flag picks between."""

    op: str
    flag: str
    value: bool


def doubtful_refusals(kit: KitFolder, cases: Sequence[Case]) -> dict[int, CheckedCall]:
    """Judge the refusals that some version of CANN explains, if the other cases do not bear it out.

    The result is by the position of the case.
    """
    ran: dict[_Version, str] = {}
    refused: list[tuple[int, _Version]] = []
    for index, case in enumerate(cases):
        with suppress(DavsimError):  # Such a case is reported by itself.
            for version in _only_versions(case):
                status = kit.record(index).status
                if status == 0:
                    ran.setdefault(version, case.id)
                elif status is not None:
                    refused.append((index, version))
    never_ran = {version: cases[index].id for index, version in refused if version not in ran}
    judged = {}
    for index, version in refused:
        other = version._replace(value=not version.value)
        if version in ran:
            text = f"the card refuses it, but runs {ran[version]}, for the same CANN"
            judged[index] = CheckedCall(differences=(text,))
        elif other in never_ran:
            text = (
                f"the card refuses both it and {never_ran[other]}, and each CANN runs one of them"
            )
            judged[index] = CheckedCall(differences=(text,))
        elif other not in ran and _is_written_for(cases[index], version):
            judged[index] = left_open(
                f"the card refuses it, as a CANN does for which {other.flag} is "
                f"{str(other.value).lower()}, but no case that ran shows that version; "
                "`davsim suite` writes cases for both"
            )
    return judged


def _is_written_for(case: Case, version: _Version) -> bool:
    attrs = find_op(case.op).bind(case.descriptors, case.attrs).attrs
    return bool(attrs[version.flag] == version.value)


def _only_versions(case: Case) -> Iterator[_Version]:
    """Yield the version that accepts a case, for each flag whose other version refuses it."""
    op, soc = find_op(case.op), Soc.named(case.soc)
    for flag in op.version_flags:
        call = op.bind(case.descriptors, case.attrs)
        calls = {value: replace(call, attrs={**call.attrs, flag: value}) for value in (False, True)}
        accepting = [value for value in calls if not op.prepare(calls[value], soc).refusal]
        if len(accepting) == 1:
            yield _Version(op.name, flag, accepting[0])
