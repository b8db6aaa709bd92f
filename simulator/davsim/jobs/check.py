"""Holds calls against their contracts, on descriptors alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from davsim.crosscheck.history import History
from davsim.crosscheck.links.dumps import follow_steps, step_of
from davsim.crosscheck.links.follow import Writers
from davsim.crosscheck.links.sources import of_trace
from davsim.crosscheck.names import op_named, op_of
from davsim.crosscheck.rebuilt import Options, RebuiltCall, from_dump
from davsim.crosscheck.sides import calls_of
from davsim.files import Case, DumpedCall, TensorSpec, read_cases, read_tree
from davsim.files.cann.names import is_dump_name
from davsim.model import DavsimError, Descriptor, Finding, InputError, Soc
from davsim.runtime import CannotRebuild, Chain, Link, MissingPlugin, Op, Plan, find_op
from davsim.trace import FaultRecord, TracedCall, is_trace
from davsim.trace.records import RECORDS_FILE

from .cases import (
    CaseResult,
    case_status,
    expects_of_plan,
    naming_the_case,
    unmet_by_plan,
    verdict_fields,
)
from .exit_status import ExitStatus

_ASSUMED = "assumed"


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
    links: tuple[Link, ...] = ()
    """For a call of a trace or a dump: what is wrong with where its operands came from."""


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
    """Check each case of a case file, each call of a trace, or each modelled call of a dump.

    A traced call's id is its number, and a dumped call's is its label. Their operands are also
    followed to the calls that wrote them.
    """
    path = Path(path)
    check = partial(_check, soc=soc, strict=strict, choices=choices)
    if is_trace(path) or (path.is_dir() and (path / RECORDS_FILE).exists()):
        yield from _traced_calls(path, check)
    elif path.is_dir():
        yield from _dumped_calls(path, check, Options(soc=Soc.named(soc)))
    elif is_dump_name(path.name):
        raise InputError(f"{path} is one file of a dump: give its folder")
    else:
        yield from map(check, read_cases(path))


def _traced_calls(path: Path, check: Callable[..., CheckResult]) -> Iterator[CheckResult]:
    history, writers = History(path), Writers()
    trace = history.trace
    if not trace.calls:
        raise InputError(f"{path} holds no calls")
    for traced, linked in zip(trace.calls, of_trace(history), strict=True):
        record, links = traced.record, writers.follow(linked)
        case = _case_of(str(traced.index), record.op, record.arguments, record.attrs, trace.soc)
        case = replace(case, where=f"{path}: call {traced.index}")
        try:
            find_op(case.op)
        except MissingPlugin as error:
            yield _result(case, case.op, Plan(not_modelled=str(error)), (), None)
        else:
            addresses = _addresses(traced, history.addresses)
            yield _with_links(check(case, addresses=addresses, fault=_fault(traced)), links)


def _dumped_calls(
    folder: Path, check: Callable[..., CheckResult], options: Options
) -> Iterator[CheckResult]:
    results, steps = [], []
    for dumped in sorted(calls_of(read_tree(folder)), key=lambda each: (each.device, each.time)):
        op, rebuilt = op_named(dumped.name), None
        if op is not None or dumped.name is None:
            result, rebuilt = _dumped_call(dumped, op, check, options)
            results.append((result, dumped))
        steps.append(step_of(dumped, rebuilt))
    if not results:
        raise InputError(f"{folder} is not a trace, and holds no dumped call of a modelled op")
    links = follow_steps(steps)
    for result, dumped in results:
        yield _with_links(result, links[dumped.label, dumped.time])


def _dumped_call(
    dumped: DumpedCall,
    op: Op | MissingPlugin | None,
    check: Callable[..., CheckResult],
    options: Options,
) -> tuple[CheckResult, RebuiltCall | None]:
    """The result, and the call if the model runs it."""
    name = op_of(dumped) or "a kernel"
    try:
        if not isinstance(op, Op):
            raise CannotRebuild(str(op or next(iter(dumped.damage), "the dump names no kernel")))
        rebuilt = next(from_dump(op, dumped, options))
    except DavsimError as error:
        case = _case_of(dumped.label, name, {}, {}, options.soc)
        plan = Plan(not_modelled=f"the call cannot be rebuilt: {error}")
        return _result(case, name, plan, (), None), None
    reading = rebuilt.rebuilt
    case = _case_of(dumped.label, name, reading.tensors, reading.attrs, options.soc)
    result = check(case, has_true_views=reading.has_true_views)
    assumed = tuple(Finding(name, _ASSUMED, text) for text in rebuilt.assumptions)
    result = msgspec.structs.replace(result, warnings=result.warnings + assumed)
    return result, rebuilt if result.launched and not result.fault else None


def _with_links(result: CheckResult, links: Sequence[Link]) -> CheckResult:
    """A proven link is a hazard: upstream accepts the call, and its result is wrong."""
    found = tuple(Finding(result.op, e.rule, e.message, e.hint, hazard=e.proven) for e in links)
    statuses = [result.exit_status, *(ExitStatus.FINDING for link in links if link.proven)]
    return msgspec.structs.replace(
        result,
        links=tuple(links),
        warnings=result.warnings + found,
        exit_status=ExitStatus.of_all(statuses),
    )


def _check(
    case: Case,
    soc: Soc | str | None,
    strict: bool,
    choices: Mapping[str, Any] | None,
    addresses: Mapping[str, int] | None = None,
    fault: str | None = None,
    has_true_views: bool = True,
) -> CheckResult:
    """A trace also knows where the tensors lay, and whether the call faulted there."""
    part = Soc.named(soc or case.soc)
    with naming_the_case(case):
        op = find_op(case.op)
        call = op.bind(case.descriptors, case.attrs)
        plan = op.prepare(call, part, strict, addresses)
        if fault and plan.runs:
            plan = plan.replace(fault=fault)
        chain = op.chain(call, plan, part, choices or {}) if has_true_views else None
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


def _case_of(
    id: str,
    op: str,
    tensors: Mapping[str, Descriptor | None],
    attrs: Mapping[str, Any],
    soc: Soc | None,
) -> Case:
    specs = {name: TensorSpec(tensor) if tensor else None for name, tensor in tensors.items()}
    return Case(id=id, op=op, tensors=specs, attrs=attrs, soc=soc, where=id)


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
