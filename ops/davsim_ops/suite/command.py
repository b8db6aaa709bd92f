"""`davsim suite`."""

import shlex
from collections import defaultdict
from pathlib import Path

import click

from davsim import ExitStatus, natural_key
from davsim.cli import NUMBER, emit, finish, json_option
from davsim.report import Lines, plural, table, wrap

from .job import MAX_BYTES, FlowCoverage, Suite, write_suite
from .planning import topic_order


@click.command("suite")
@click.option(
    "--flow",
    "flows",
    metavar="NAME",
    multiple=True,
    help="A data flow, such as T-CG or A16S4_PERGROUP (default: all).",
)
@click.option("-o", "--output", metavar="DIR", type=Path, required=True, help="The suite's folder.")
@click.option(
    "--max-bytes",
    type=NUMBER,
    default=MAX_BYTES,
    help=f"The most that the tensors of one case may take (default {MAX_BYTES:,}).",
)
@json_option
def command(flows: tuple[str, ...], output: Path, max_bytes: int, as_json: bool) -> None:
    """Write the few cases that would expose a wrong kernel.

    They have each layout, route and edge of a data flow, a refusal for each rule, and matmuls whose
    sums are exact in any order. It prints what they cover, and what they cannot.

    \b
    Example:
      davsim suite --flow T-CG -o tcg
      davsim kit tcg/cases.jsonl -o card
      sh card/build.sh && card/kit    # on the machine with the card
      davsim verify card
    """
    suite = write_suite(output, flows, max_bytes=max_bytes)
    emit(suite, as_json, _suite_lines)
    finish(ExitStatus.UNJUDGED if suite.flows_without_calls else ExitStatus.FINE)


def _suite_lines(suite: Suite) -> Lines:
    headline = f"WROTE {suite.path}: {plural(suite.cases, 'case')}"
    if suite.flows_without_calls:
        headline += f", and none that runs for {', '.join(suite.flows_without_calls)}"
    yield from wrap(headline)
    rows = [(each.flow, each.calls, each.matmuls, len(each.refusals)) for each in suite.flows]
    yield from table(rows, ("flow", "calls", "exact matmuls", "refusals"))
    if len(suite.flows) == 1:
        yield from _covered_lines(suite.flows[0])
    else:
        yield from _summed_up_lines(suite)
    yield "not covered:"
    flows_by_gap = defaultdict(list)
    for each in suite.flows:
        for gap in each.not_covered:
            flows_by_gap[gap].append(each.flow)
    for gap, flows in flows_by_gap.items():
        yield from wrap(gap if len(suite.flows) == 1 else f"{', '.join(flows)}: {gap}", 2)
    for gap in suite.not_covered:
        yield from wrap(gap, 2)
    yield f"next: davsim kit {shlex.quote(suite.path)} -o card"


def _covered_lines(flow: FlowCoverage) -> Lines:
    yield "covered:"
    for topic, names in flow.covers.items():
        yield from wrap(f"{topic}: {', '.join(names)}", 2)
    yield from wrap(f"refusals: {', '.join(flow.refusals)}", 2)


def _summed_up_lines(suite: Suite) -> Lines:
    yield "covered, in one flow or more (coverage.json has each flow's own):"
    topics: dict[str, set[str]] = defaultdict(set)
    for flow in suite.flows:
        for topic, names in flow.covers.items():
            topics[topic].update(names)
    for topic in sorted(topics, key=topic_order):
        yield from wrap(f"{topic}: {', '.join(sorted(topics[topic], key=natural_key))}", 2)
    rules = plural(sum(len(flow.refusals) for flow in suite.flows), "rule")
    yield f"  refusals: {rules}, each in one flow; --flow alone gives a flow all of its own"
