"""A contract check, as text."""

from davsim.jobs import CheckResult, Consumer, ExitStatus

from .run import heading_lines
from .text import Lines, finding_lines, plural, wrap

_WHEN_NO_RULE_IS_BROKEN = {
    ExitStatus.FINE: "OK",
    ExitStatus.FINDING: "ACCEPTED BUT WRONG",
    ExitStatus.UNJUDGED: "NOT MODELLED",
}


def check_lines(result: CheckResult, brief: bool = False) -> Lines:
    """Show a check as text. With `brief`, a case that meets its expectations takes one line."""
    yield from heading_lines(_verdict(result), result)
    if brief and result.exit_status is ExitStatus.FINE and result.unmet is not None:
        return
    if result.launched is False:
        yield from wrap("upstream returns 0, but its tiling refuses: nothing writes the output", 2)
    yield from wrap(result.fault or result.not_modelled or "", 2)
    yield from _findings(result, own=True)
    if consumer := result.consumer:
        yield from wrap(f"then {consumer.op}: {_consumer_verdict(result, consumer)}")
        yield from _findings(result, own=False)
        if brief or not consumer.tensors:
            return
        yield "  the call, as derived:"
        for name, tensor in consumer.tensors.items():
            yield from wrap(f"{name}: {tensor}", 4)
        attrs = (f"{name} {str(value).lower()}" for name, value in consumer.attrs.items())
        yield from wrap(", ".join(attrs), 4)


def _findings(result: CheckResult, own: bool) -> Lines:
    """Those of the call itself, or those of its consumer."""
    consumer = result.consumer.op if result.consumer else None
    for label, findings in (("violation", result.violations), ("warning", result.warnings)):
        for each in findings:
            if (each.op != consumer) == own:
                yield from finding_lines(label, each)


def _consumer_verdict(result: CheckResult, consumer: Consumer) -> str:
    broken = [each for each in result.violations if each.op == consumer.op]
    if broken:
        return plural(len(broken), "violation")
    if any(each.hazard and each.op == consumer.op for each in result.warnings):
        return "accepted but wrong"
    return "not modelled" if consumer.not_modelled else "passes"


def _verdict(result: CheckResult) -> str:
    if result.unmet:
        return "FAILED"
    if result.unmet is not None and result.exit_status is ExitStatus.FINE:
        return "PASSED"
    if result.rule:
        return "REFUSED"
    if result.fault:
        return "FAULT"
    if result.violations:
        return "REFUSED LATER"
    return _WHEN_NO_RULE_IS_BROKEN[result.exit_status]
