"""A contract check, as text."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from davsim.crosscheck.logs.account import VARIABLES, LogAccount
from davsim.jobs import CheckResult, Consumer, ExitStatus, PassedOver
from davsim.model import Descriptor

from .run import heading_lines
from .text import Lines, finding_lines, plural, wrap

_MOST_LIKELY, _MOST_OF_A_KIND = 5, 5
_WHEN_NO_RULE_IS_BROKEN = {
    ExitStatus.FINE: "OK",
    ExitStatus.FINDING: "ACCEPTED BUT WRONG",
    ExitStatus.UNJUDGED: "NOT MODELLED",
}


def check_lines(result: CheckResult, brief: bool = False) -> Lines:
    """Show a check as text. With `brief`, a case that meets its expectations takes one line."""
    yield from heading_lines(_headline(result), result)
    if brief and result.exit_status is ExitStatus.FINE and result.unmet is not None:
        return
    if result.launched is False and not result.rule:
        yield "  the output is empty, so upstream returns 0 and launches nothing"
    elif result.launched is False:
        yield from wrap("upstream returns 0, but its tiling refuses: nothing writes the output", 2)
    if result.log:
        yield from _log_lines(result.log, result.id)
    yield from wrap(result.fault or result.not_modelled or "", 2)
    if result.log:
        yield from _possible_rule_lines(result.log)
    yield from _finding_lines_of(result, own=True)
    if result.log and result.log.tensors is not None and not result:
        yield from call_lines("the call, as logged", result.log.tensors, result.log.attrs or {})
    consumer = result.consumer
    if consumer:
        yield from wrap(f"then {consumer.op}: {_consumer_verdict(result, consumer)}")
        yield from _finding_lines_of(result, own=False)
        if consumer.tensors and not brief:
            yield from call_lines("the call, as derived", consumer.tensors, consumer.attrs)


def call_lines(title: str, tensors: Mapping[str, Descriptor], attrs: Mapping[str, object]) -> Lines:
    """Show the tensors and the attributes of a call under a title."""
    yield f"  {title}:"
    for name, tensor in tensors.items():
        yield from wrap(f"{name}: {tensor}", 4)
    yield from wrap(", ".join(f"{name} {str(value).lower()}" for name, value in attrs.items()), 4)


def _log_lines(log: LogAccount, id: str) -> Lines:
    """Show what the log says about a call, and any disagreement with the model."""
    if id != log.where:
        yield from wrap(f"at {log.where}", 2)
    if log.error:
        yield from wrap(f"the log says: {log.error}", 2)
    if log.disagreement:
        yield from wrap(f"DISAGREEMENT: {log.disagreement}", 2)
    if log.refused is None:
        yield "  the log does not show whether the call returned"


def _possible_rule_lines(log: LogAccount) -> Lines:
    """Show the rules that a logged refusal may mean, the likeliest with their text."""
    likely = [each for each in log.possible_rules if each.resembles][:_MOST_LIKELY]
    if likely:
        yield "  by its words, the rule may be:"
    for each in likely:
        yield from wrap(f"{each.rule}: {each.requires}", 4)
    rest = [each.rule for each in log.possible_rules if each not in likely]
    if rest:
        opening = "or else" if likely else "the rule may be"
        yield from wrap(f"{opening}: {', '.join(rest)}", 2)
    if log.possible_rules:
        yield f"  for what a rule needs, and its fix: davsim rules {log.possible_rules[0].rule}"


class LogReport:
    """Folds the results of a log into a report of bounded size, with the refused calls first."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, _CallGroup] = {}

    def add(self, result: CheckResult, log: LogAccount) -> None:
        """Add a call to the group that has its verdict and its rules."""
        findings = result.violations + result.warnings
        rules = tuple(each.rule for each in findings)
        heading = (_headline(result), result.op, result.flow, result.mode, result.status)
        group = self._groups.setdefault((heading, rules, bool(log.disagreement)), _CallGroup())
        unexplained = None if result.rule else log.error
        details = (findings, result.fault, result.not_modelled, unexplained, log.disagreement)
        group.add(details, result)

    def lines(self) -> Lines:
        """Show the first few different calls of each group, and count the others."""
        groups = sorted(self._groups.values(), key=lambda group: _urgency(group.first))
        for group in groups:
            for key, result in group.results.items():
                yield from check_lines(result, brief=True)
                repeats = group.counts[key] - 1
                if repeats:
                    yield f"  and {plural(repeats, 'more call')} like it"
            if group.others:
                yield f"  and {plural(group.others, 'more call')} with other values: see --json"
        if any(group.lacks_arguments for group in groups):
            yield "To get the arguments, run again with these, and give the output to davsim check:"
            yield from (f"  export {variable}" for variable in VARIABLES)


@dataclass
class _CallGroup:
    """The calls with one verdict and the same rules. Their values may differ."""

    results: dict[Hashable, CheckResult] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)
    others: int = 0
    lacks_arguments: bool = False

    @property
    def first(self) -> CheckResult:
        return next(iter(self.results.values()))

    def add(self, values: Hashable, result: CheckResult) -> None:
        """Keep a result if its values are new and there is room. Otherwise only count it."""
        self.lacks_arguments |= bool(result.log and result.log.advice)
        if values in self.results or len(self.results) < _MOST_OF_A_KIND:
            self.results.setdefault(values, result)
            self.counts[values] += 1
        else:
            self.others += 1


def _urgency(result: CheckResult) -> tuple[bool, ...]:
    """Return a key that sorts what the log refuses first, and what is fine last."""
    is_refused = bool(result.log and result.log.refused)
    return not is_refused, result.exit_status is not ExitStatus.FINDING, bool(result)


def check_summary(counts: Counter[ExitStatus], noun: str, passed_over: PassedOver) -> Lines:
    """Count the verdicts, and name the ops that were left aside."""
    fine, findings, unjudged = (counts[status] for status in ExitStatus)
    left_open = "not modelled" if noun == "case" else "not judged"
    summary = f"{fine:,} fine, {plural(findings, 'finding')}, {unjudged:,} {left_open}"
    remarks = passed_over.remarks()
    yield from wrap("; ".join([f"{plural(counts.total(), noun)}: {summary}", *remarks[:1]]))
    for remark in remarks[1:]:
        yield from wrap(remark, 2)


def _finding_lines_of(result: CheckResult, own: bool) -> Lines:
    """Show the violations and warnings of the call itself if `own`, or else of its consumer."""
    consumer = result.consumer.op if result.consumer else None
    for label, findings in (("violation", result.violations), ("warning", result.warnings)):
        for each in findings:
            if (each.op != consumer) == own:
                yield from finding_lines(label, each)


def _consumer_verdict(result: CheckResult, consumer: Consumer) -> str:
    """Say in a few words what the consumer makes of the call's outputs."""
    broken = [each for each in result.violations if each.op == consumer.op]
    if broken:
        return plural(len(broken), "violation")
    if any(each.hazard and each.op == consumer.op for each in result.warnings):
        return "accepted but wrong"
    return "not modelled" if consumer.not_modelled else "passes"


def _headline(result: CheckResult) -> str:
    """Return the words that open a result, such as OK or REFUSED. The first that applies wins."""
    if result.unmet:
        return "FAILED"
    if result.unmet is not None and result.exit_status is ExitStatus.FINE:
        return "PASSED"
    if result.rule:
        return "REFUSED"
    if result.fault:
        return "FAULT"
    if result.log and result.log.refused:
        return "FAILED IN THE LOG" if result.log.failed_at_launch else "REFUSED IN THE LOG"
    if result.violations:
        return "REFUSED LATER"
    is_cut = result.log and (result.log.refused is None or result.log.tensors is None)
    if is_cut and result.exit_status is ExitStatus.UNJUDGED:
        return "INCOMPLETE"
    return _WHEN_NO_RULE_IS_BROKEN[result.exit_status]
