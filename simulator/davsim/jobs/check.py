"""Holds calls against their contracts, on descriptors alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from davsim.crosscheck.history import History
from davsim.files import Case, TensorSpec, read_cases
from davsim.model import Descriptor, Finding, InputError, Soc
from davsim.runtime import Chain, MissingPlugin, Plan, find_op
from davsim.trace import FaultRecord, TracedCall, is_trace, read_trace

from .cases import (
    CaseResult,
    case_status,
    expects_of_plan,
    naming_the_case,
    unmet_by_plan,
    verdict_fields,
)
from .exit_status import ExitStatus


class Consumer(msgspec.Struct, frozen=True):
    """The call that a case's outputs were held against, as far as it could be derived."""

    op: str
    tensors: Mapping[str, Descriptor]
    attrs: Mapping[str, object]
    not_modelled: str | None = None
    """Why it could not be judged."""


class CheckResult(CaseResult, frozen=True, kw_only=True):
    """The verdict of `check` on one call, and on the call that would consume its outputs."""

    violations: tuple[Finding, ...]
    """The call's own, its refusal first, and then its consumer's."""
    warnings: tuple[Finding, ...]
    consumer: Consumer | None


def check_case(
    case: Case,
    *,
    soc: Soc | str | None = None,
    strict: bool = False,
    choices: Mapping[str, Any] | None = None,
) -> CheckResult:
    """Hold a case against its op's contract, and its outputs against the op that reads them.

    `choices` describes the call that consumes the outputs, in the op's own terms.
    """
    return _check(case, soc, strict, choices)


def check_file(
    path: Path | str,
    *,
    soc: Soc | str | None = None,
    strict: bool = False,
    choices: Mapping[str, Any] | None = None,
) -> Iterator[CheckResult]:
    """Check each case of a case file, or each call of a trace, whose id is then its number."""
    if not (Path(path).is_dir() or is_trace(Path(path))):
        for case in read_cases(path):
            yield check_case(case, soc=soc, strict=strict, choices=choices)
        return
    trace = read_trace(path)
    if not trace.calls:
        raise InputError(f"{path} holds no calls")
    memory = History(trace).addresses
    for traced in trace.calls:
        case = _case_of(traced, trace.soc, path)
        try:
            find_op(case.op)
        except MissingPlugin as error:
            yield _result(case, case.op, Plan(not_modelled=str(error)), (), None)
        else:
            yield _check(case, soc, strict, choices, _addresses(traced, memory), _fault(traced))


def _check(
    case: Case,
    soc: Soc | str | None,
    strict: bool,
    choices: Mapping[str, Any] | None,
    addresses: Mapping[str, int] | None = None,
    fault: str | None = None,
) -> CheckResult:
    """A trace also knows where the tensors lay, and whether the call faulted there."""
    part = Soc.named(soc or case.soc)
    with naming_the_case(case):
        op = find_op(case.op)
        call = op.bind(case.descriptors, case.attrs)
        plan = op.prepare(call, part, strict, addresses)
        if fault and plan.runs:
            plan = plan.replace(fault=fault)
        chain = op.chain(call, plan, part, choices or {})
    if chain and strict:
        chain = chain.strictly()
    return _result(case, op.name, plan, op.violations(call, plan, part), chain)


def _addresses(traced: TracedCall, memory: Mapping[int, int]) -> dict[str, int]:
    """Where each tensor lay. A copy onto itself is left out, and its quirks with it."""
    return {
        name: memory[state.allocation] + state.offset
        for name, state in traced.record.states.items()
        if state.allocation is not None and state.allocation in memory
    }


def _fault(traced: TracedCall) -> str | None:
    """The recorded fault. Descriptors alone do not show an overlap, or a use after a free."""
    ending = traced.ending
    if isinstance(ending, FaultRecord) and ending.kind == "fault":
        return ending.message
    return None


def _case_of(traced: TracedCall, soc: Soc, path: Path | str) -> Case:
    record = traced.record
    return Case(
        id=str(traced.index),
        op=record.op,
        tensors={name: TensorSpec(tensor) for name, tensor in record.descriptors.items()},
        attrs=record.attrs,
        soc=soc,
        where=f"{path}: call {traced.index}",
    )


def _result(
    case: Case, op: str, plan: Plan, own: tuple[Finding, ...], chain: Chain | None
) -> CheckResult:
    if not expects_of_plan(case):  # Expected bytes are for `run`, and excuse nothing here.
        case = replace(case, expect=None)
    unmet = unmet_by_plan(case, plan)
    violations, warnings, consumer = own, plan.quirks + plan.warnings, None
    if chain:
        violations += chain.violations
        warnings += chain.warnings + chain.notes
        call = chain.call
        tensors, attrs = (call.tensors, call.attrs) if call else ({}, {})
        consumer = Consumer(chain.consumer, tensors, attrs, chain.not_modelled)
    return CheckResult(
        **verdict_fields(case, plan, unmet),
        op=op,
        exit_status=_exit_status(case, plan, unmet, violations, chain),
        violations=violations,
        warnings=warnings,
        consumer=consumer,
    )


def _exit_status(
    case: Case, plan: Plan, unmet: Sequence[str], violations: Sequence[Finding], chain: Chain | None
) -> ExitStatus:
    """A case with `expect` passes when it meets it. With `quirks`, it must break no rule too."""
    if case.expect:
        return case_status(case, plan.replace(fault=None), unmet)
    statuses = [case_status(case, plan, unmet)]
    if violations:
        statuses.append(ExitStatus.FINDING)
    if case.quirks is None:
        if plan.defects or (chain and chain.hazards):
            statuses.append(ExitStatus.FINDING)
        if chain and chain.not_modelled:
            statuses.append(ExitStatus.UNJUDGED)
    return ExitStatus.of_all(statuses)
