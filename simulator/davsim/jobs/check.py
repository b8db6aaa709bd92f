"""Holds calls against their contracts, on descriptors alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from davsim.crosscheck.history import History
from davsim.crosscheck.links.dumps import follow_steps, step_of
from davsim.crosscheck.links.follow import LinkFollower
from davsim.crosscheck.links.traces import linked_calls_of
from davsim.crosscheck.logs.account import ADVICE, LogAccount, is_refusal
from davsim.crosscheck.logs.passed_over import PassedOver
from davsim.crosscheck.logs.rebuild import (
    LoggedArguments,
    check_given,
    ops_called,
    read_arguments,
    steps_of,
)
from davsim.crosscheck.names import op_named, op_of
from davsim.crosscheck.rebuilt import Options, RebuiltCall, from_dump
from davsim.crosscheck.sides.dump import calls_of
from davsim.files import (
    Case,
    DumpedCall,
    TensorSpec,
    read_cases,
    read_tree,
)
from davsim.files.cann.names import is_dump_name
from davsim.files.logs.reader import LogReader
from davsim.files.logs.record import LoggedCall
from davsim.files.logs.sources import in_reading_order, is_log, name_of, survey
from davsim.model import DavsimError, Descriptor, Finding, InputError, Soc, listed
from davsim.runtime import CannotRebuild, Chain, Link, MissingPlugin, Op, Plan, find_op
from davsim.runtime.plugins import OpNotModelled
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

ASSUMED = "assumed"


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
    log: LogAccount | None = None
    """For a logged call: what the log says. Without arguments, `status` is the exception's."""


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
    path: Path | str | Sequence[Path | str],
    *,
    soc: Soc | str | None = None,
    strict: bool = False,
    choices: Mapping[str, Any] | None = None,
    given: Mapping[str, object] | None = None,
    passed_over: PassedOver | None = None,
) -> Iterator[CheckResult]:
    """Check each case of a case file, each call of a trace, or each modelled call of a dump or log.

    A traced call's id is its number, and a dumped call's is its label. Their operands are also
    followed to the calls that wrote them. Among several paths, the logs come last and are read as
    one; `-` is a log on standard input. `given` has attributes that a log lacks. The ops that are
    not modelled are counted in `passed_over`.
    """
    paths = [Path(path)] if isinstance(path, str | PathLike) else [Path(each) for each in path]
    passed_over = passed_over or PassedOver()
    check = partial(_check, soc=soc, strict=strict, choices=choices)
    logs: list[Path] = []
    others: list[Iterator[CheckResult]] = []
    needs_logged_calls = False  # A log that merely lies beside a dump may have none.
    for each in paths:
        if is_trace(each) or (each.is_dir() and (each / RECORDS_FILE).exists()):
            others.append(_traced_calls(each, check))
        elif each.is_dir():
            has_dump, found = survey(each)
            logs += found
            needs_logged_calls |= bool(found) and not has_dump
            if has_dump or not found:
                others.append(_dumped_calls(each, check, Options(soc=Soc.named(soc)), passed_over))
        elif is_dump_name(each.name):
            raise InputError(f"{each} is one file of a dump: give its folder")
        elif is_log(each):
            logs.append(each)
            needs_logged_calls = True
        else:
            others.append(_cases(each, check))
    if given and not logs:
        raise InputError("--given supplies what a log lacks, and no file here is a log")
    check_given(given or {})
    for results in others:
        yield from results
    if logs:
        judge = _LogJudge(Soc.named(soc), strict, choices, given or {})
        yield from _logged_calls(logs, judge, passed_over, needs_logged_calls)


def _cases(path: Path, check: Callable[..., CheckResult]) -> Iterator[CheckResult]:
    try:
        cases = read_cases(path)
    except InputError as error:
        if path.is_fifo():
            raise InputError(f"{error}; to read a log from a pipe, give - as the file") from None
        raise
    yield from map(check, cases)


def _traced_calls(path: Path, check: Callable[..., CheckResult]) -> Iterator[CheckResult]:
    history, writers = History(path), LinkFollower()
    trace = history.trace
    if not trace.calls:
        raise InputError(f"{path} holds no calls")
    for traced, linked in zip(trace.calls, linked_calls_of(history), strict=True):
        record, links = traced.record, writers.follow(linked)
        case = _case_of(str(traced.index), record.op, record.arguments, record.attrs, trace.soc)
        case = replace(case, where=f"{path}: call {traced.index}")
        try:
            find_op(case.op)
        except MissingPlugin as error:
            yield _not_modelled(case, str(error))
        else:
            addresses = _addresses(traced, history.addresses)
            yield _with_links(check(case, addresses=addresses, fault=_fault(traced)), links)


def _dumped_calls(
    folder: Path, check: Callable[..., CheckResult], options: Options, passed_over: PassedOver
) -> Iterator[CheckResult]:
    results, steps = [], []
    for dumped in sorted(calls_of(read_tree(folder)), key=lambda each: (each.device, each.time)):
        op, rebuilt = op_named(dumped.name), None
        if op is not None or dumped.name is None:
            result, rebuilt = _dumped_call(dumped, op, check, options)
            results.append((result, dumped))
        else:
            passed_over.calls[op_of(dumped)] += 1
        steps.append(step_of(dumped, rebuilt))
    if not results:
        reason = f"{folder} is not a trace or a log, and holds no dumped call of a modelled op"
        raise InputError("; ".join([reason, *passed_over.remarks()]))
    links = follow_steps(steps)
    for result, dumped in results:
        yield _with_links(result, links[dumped.label, dumped.time])


def _dumped_call(
    dumped: DumpedCall,
    op: Op | MissingPlugin | None,
    check: Callable[..., CheckResult],
    options: Options,
) -> tuple[CheckResult, RebuiltCall | None]:
    """Check a dumped call. Return the result, and the rebuilt call if the model runs it."""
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
    result = _with_assumptions(result, rebuilt.assumptions)
    return result, rebuilt if result.launched and not result.fault else None


def _logged_calls(
    paths: Sequence[Path], judge: "_LogJudge", passed_over: PassedOver, needs_calls: bool
) -> Iterator[CheckResult]:
    reader, is_empty = LogReader(steps_of), True
    for logged in reader.calls(in_reading_order(paths)):
        ops = ops_called(logged.op) if logged.op else ()
        if ops or (logged.op is None and is_refusal(logged)):
            is_empty = False
            yield judge.result(logged, ops)
        else:
            passed_over.add(logged)
    if is_empty and needs_calls:
        reasons = [f"{listed(map(name_of, paths), 3)}: no call of a modelled op is logged"]
        reasons += passed_over.remarks()
        if reader.has_torch_npu_log:
            reasons.append("torch_npu's own log lacks dtypes and lists, so it cannot be judged")
        if not passed_over.calls:
            reasons.append(ADVICE)
        raise InputError("; ".join(reasons))


class _LogJudge:
    """Judges logged calls. A model repeats its calls at every step, so verdicts are remembered."""

    def __init__(
        self, soc: Soc, strict: bool, choices: Mapping[str, Any] | None, given: Mapping[str, object]
    ) -> None:
        self._soc, self._strict, self._choices, self._given = soc, strict, choices, given
        self._remembered = lru_cache(maxsize=1024)(self._check)

    def result(self, logged: LoggedCall, ops: Sequence[Op | MissingPlugin]) -> CheckResult:
        """Check a logged call. It is a finding if the model or the log refuses it."""
        working = [op for op in ops if isinstance(op, Op)]
        account = LogAccount.of(logged)
        try:
            if not working:
                raise InputError(str(ops[0]) if ops else "the log does not name the op")
            result = self._judged(read_arguments(logged, working, self._given), account)
        except InputError as error:
            name = working[0].name if working else logged.op or "an unnamed op"
            case = _case_of("", name, {}, {}, None)
            result = msgspec.structs.replace(
                _not_modelled(case, f"the call is not judged: {error}"),
                status=account.status,
                log=account.without_arguments(working, error),
            )
        statuses = [result.exit_status]
        if account.refused:
            statuses.append(ExitStatus.FINDING)
        if account.refused is None:
            statuses.append(ExitStatus.UNJUDGED)
        id = ":".join(filter(None, (logged.pid, logged.tag))) if logged.tag else logged.where
        return msgspec.structs.replace(result, id=id, exit_status=ExitStatus.of_all(statuses))

    def _judged(self, reading: LoggedArguments, account: LogAccount) -> CheckResult:
        judge = partial(self._verdict, strict=False)
        result = judge(reading)
        told = account.with_arguments(reading, result, judge)
        if self._strict:  # What only strict mode refuses is no disagreement with the log.
            result = self._verdict(reading, strict=True)
        result = _with_assumptions(result, reading.assumptions)
        return msgspec.structs.replace(result, log=told)

    def _verdict(self, reading: LoggedArguments, strict: bool) -> CheckResult:
        mappings = (reading.call.arguments, reading.values, reading.addresses())
        return self._remembered(reading.op.name, strict, *(tuple(m.items()) for m in mappings))

    def _check(self, op: str, strict: bool, *items: tuple[tuple[str, Any], ...]) -> CheckResult:
        tensors, attrs, addresses = map(dict, items)
        case = _case_of("", op, tensors, attrs, self._soc)
        return _check(case, self._soc, strict, self._choices, addresses)


def _with_assumptions(result: CheckResult, assumptions: Sequence[str]) -> CheckResult:
    assumed = tuple(Finding(result.op, ASSUMED, text) for text in assumptions)
    return msgspec.structs.replace(result, warnings=result.warnings + assumed)


def _with_links(result: CheckResult, links: Sequence[Link]) -> CheckResult:
    """Add links as warnings. A proven one is a finding: the call's result is wrong."""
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
    """Check one call, and the call that would consume its outputs.

    A trace adds the `addresses` of the tensors, and any `fault` that the call met there. A dump
    may lack the true views, and then the consumer is not judged.
    """
    part = Soc.named(soc or case.soc)
    with naming_the_case(case):
        try:
            op = find_op(case.op)
        except OpNotModelled as error:
            return _not_modelled(case, str(error))
        call = op.bind(case.descriptors, case.attrs)
        plan = op.prepare(call, part, strict, addresses)
        if fault and plan.runs:
            plan = plan.replace(fault=fault)
        chain = op.chain(call, plan, part, choices or {}) if has_true_views else None
    if chain and strict:
        chain = chain.strictly()
    return _result(case, op.name, plan, op.violations(call, plan, part), chain)


def _not_modelled(case: Case, reason: str) -> CheckResult:
    """Give the result for a call that cannot be judged. Its expectations are ignored."""
    bare = replace(case, expect=None, quirks=None)
    return _result(bare, case.op, Plan(not_modelled=reason), (), None)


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
    """Judge a checked case.

    With `expect`, only that decides. Otherwise any violation is a finding. So is any defect, and a
    consumer that is not modelled leaves the case unjudged, unless the case lists its `quirks`.
    """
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
