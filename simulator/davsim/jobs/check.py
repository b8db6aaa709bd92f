"""Holds calls against their contracts, on descriptors alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from davsim.files import Case, TensorSpec, read_cases
from davsim.model import Descriptor, Finding, InputError, Soc
from davsim.runtime import Chain, MissingPlugin, Plan, find_op
from davsim.trace import TracedCall, is_trace, read_trace

from .cases import CaseResult, case_status, naming_the_case, unmet_by_plan, verdict_fields
from .exit_status import ExitStatus


class Consumer(msgspec.Struct, frozen=True):
    """The call that a case's outputs were held against, as far as it could be derived."""

    op: str
    tensors: Mapping[str, Descriptor]
    attrs: Mapping[str, object]
    not_modelled: str | None = None
    """Why it could not be judged."""


class CheckResult(CaseResult, frozen=True, kw_only=True):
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
    """`choices` describes the call that consumes the outputs, in the op's own terms."""
    part = Soc.named(soc or case.soc)
    with naming_the_case(case):
        op = find_op(case.op)
        call = op.bind(case.descriptors, case.attrs)
        plan = op.prepare(call, part, strict)
        chain = op.chain(call, plan, part, choices or {})
    if chain and strict:
        chain = chain.strictly()
    return _result(case, op.name, plan, op.violations(call, plan, part), chain)


def check_file(
    path: Path | str,
    *,
    soc: Soc | str | None = None,
    strict: bool = False,
    choices: Mapping[str, Any] | None = None,
) -> Iterator[CheckResult]:
    """Each case of a case file, or each call of a trace, whose id is then its number."""
    if not (Path(path).is_dir() or is_trace(Path(path))):
        for case in read_cases(path):
            yield check_case(case, soc=soc, strict=strict, choices=choices)
        return
    trace = read_trace(path)
    if not trace.calls:
        raise InputError(f"{path} holds no calls")
    for traced in trace.calls:
        case = _case_of(traced, trace.soc, path)
        try:
            find_op(case.op)
        except MissingPlugin as error:
            yield _result(case, case.op, Plan(not_modelled=str(error)), (), None)
        else:
            yield check_case(case, soc=soc, strict=strict, choices=choices)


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
    unmet = unmet_by_plan(case, plan)
    violations, warnings, consumer = own, plan.quirks + plan.warnings, None
    if chain:
        violations += chain.violations
        warnings += chain.warnings + chain.notes
        call = chain.call
        tensors, attrs = (call.tensors, call.attrs) if call else ({}, {})
        consumer = Consumer(chain.consumer, tensors, attrs, chain.not_modelled)
    if case.expect:  # Such a case passes when it meets what it expects.
        exit_status = case_status(case, plan.replace(fault=None), unmet)
    else:
        exit_status = ExitStatus.FINDING if violations else case_status(case, plan, unmet)
        if chain and chain.not_modelled and case.quirks is None:
            exit_status = ExitStatus.of_all([exit_status, ExitStatus.UNJUDGED])
    return CheckResult(
        **verdict_fields(case, plan, unmet),
        op=op,
        exit_status=exit_status,
        violations=violations,
        warnings=warnings,
        consumer=consumer,
    )
