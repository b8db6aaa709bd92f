"""The rule reference, in Markdown, and the answers to `davsim rules QUERY`."""

import inspect
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from davsim.crosscheck.links.meanings import LINKS
from davsim.crosscheck.names import installed_ops
from davsim.files import Case, read_cases
from davsim.jobs import check_case
from davsim.jobs.check import ASSUMED
from davsim.model import Finding, InputError, name_key, unknown
from davsim.model.finding import Hint
from davsim.runtime import MissingPlugin, Op, find_op, op_names
from davsim.runtime.op import BOTH_PRESENT

from .check import call_lines
from .text import Lines, wrap

_STATUSES = {
    161001: "a null pointer",
    161002: "an invalid argument",
    361001: "a runtime error",
    561103: "an inner step failed, such as a kernel's tiling",
    0: "tiling refuses, upstream drops the error, and nothing writes the output",
}
_OTHER_CODES = {
    507015: "a kernel faulted on a cube core",
    507035: "a kernel faulted on a vector core",
    561000: "in a log, a check that passes an earlier error on; the reason is in the line before",
    561102: "in a log, the executor of a refused call is dropped; the reason is in an earlier line",
}
_OF_THE_CORE = {
    **LINKS,
    BOTH_PRESENT.id: (f"a single kernel demands that {BOTH_PRESENT.requires}", "pass both"),
    ASSUMED: (
        "a dump or a log lacks a value, and the verdict rests on the one that is named",
        "if that value is wrong, set it with --given",
    ),
}
_NO_SINGLE_FIX = "it depends on the call; the message that comes with this id has the details"
_EXAMPLES = "examples.jsonl"
"""Beside an op's module. Each case's id lists the rules and warnings that it shows."""

_INTRODUCTION = """\
# Rules

This page is the output of `davsim rules`. Each op's rules are in upstream's order, and the first
that fails gives the status. An op with several paths lists a rule where a path first meets it.
A rule on an optional tensor passes when that tensor is null.

| Status | Meaning |
|---|---|"""


def rule_reference(ops: Iterable[Op]) -> Lines:
    """List the rules and the warnings of some ops, in Markdown."""
    yield from _INTRODUCTION.splitlines()
    yield from (_row(status, meaning) for status, meaning in _STATUSES.items())
    for op in ops:
        yield from ("", f"## {op.name}")
        rules = dict.fromkeys((rule.id, rule.requires, rule.status) for rule in op.rules())
        yield from _table(("Rule", "Passes when", "Status"), rules)
        yield from _table(("Warning", "Meaning"), op.warnings().items())


def explain(query: str) -> Lines:
    """Explain a rule, a warning, a link, a status or an op: what it needs, and the fix.

    Raises `InputError` if `query` is none of them.
    """
    text = query.strip().strip("`'\"")
    ops = installed_ops()
    if re.fullmatch(r"-?\d{1,10}", text):
        return _status_lines(int(text), ops)
    of_ops = [id for op in ops for id in _ids(op)]
    ids = {name_key(id): id for id in (*_OF_THE_CORE, *of_ops)}
    if name_key(text) in ids:
        return _id_lines(ids[name_key(text)], ops)
    try:
        return _op_lines(find_op(text))
    except MissingPlugin:
        if text.startswith("aclnn") or text[:1].isupper():
            raise
        raise unknown("rule, status or op", text, [*ids.values(), *op_names()]) from None


def _ids(op: Op) -> list[str]:
    """List the ids of an op's rules and warnings, and those that earlier releases gave."""
    return list(dict.fromkeys([*(r.id for r in op.rules()), *op.warnings(), *op.successors()]))


def _status_lines(status: int, ops: list[Op]) -> Lines:
    """Explain a status, and list the rules that give it."""
    meaning = (_STATUSES | _OTHER_CODES).get(status)
    giving = {op.name: [rule for rule in op.rules() if rule.status == status] for op in ops}
    if meaning is None and not any(giving.values()):
        raise InputError(f"no modelled op gives the status {status}")
    yield from wrap(f"{status}: {meaning or 'a refusal'}")
    for name, rules in giving.items():
        if rules:
            yield from wrap(f"{name}: {', '.join(dict.fromkeys(rule.id for rule in rules))}", 2)
    yield "fix: davsim check LOG finds the rule in CANN's log, or narrows it from a pasted error."
    yield "  davsim rules ID then says what that rule needs."


def _id_lines(id: str, ops: list[Op]) -> Lines:
    """Explain one id for each op that has it, and follow an old id to its new one."""
    if id in _OF_THE_CORE:
        meaning, fix = _OF_THE_CORE[id]
        yield from (id, *wrap(f"means: {meaning}", 2), *wrap(f"fix: {fix}", 2))
    # Entries that share their rules are told together.
    sharing: dict[tuple[str, ...], list[str]] = {}
    for op in ops:
        lines = tuple(_meaning_lines(id, op))
        if lines:
            sharing.setdefault((*lines, *_fix_lines(id, op)), []).append(op.name)
    for lines, names in sharing.items():
        yield from wrap(f"{id}, of {', '.join(names)}")
        yield from lines
    for name, successor in (op.successors()[id] for op in ops if id in op.successors()):
        yield f"{id} is now {successor}"
        yield from _id_lines(successor, [find_op(name)])


def _meaning_lines(id: str, op: Op) -> Lines:
    """Say what an op's rule needs, or what its warning means."""
    for requires, status in dict.fromkeys((r.requires, r.status) for r in op.rules() if r.id == id):
        yield from wrap(f"needs: {requires} (else status {status})", 2)
    if id in op.warnings():
        yield from wrap(f"means: {op.warnings()[id]}", 2)


def _fix_lines(id: str, op: Op) -> Lines:
    """Give the fix for an id: the one that the op states, or else the one of an example."""
    if id in op.fixes():
        yield from wrap(f"fix: {op.fixes()[id]}", 2)
        return
    example = _example(id, op)
    if example is None:
        yield f"  fix: {_NO_SINGLE_FIX}"
        return
    case, finding = example
    yield from wrap(f"example: {finding.message}", 2)
    yield from wrap(f"fix: {Hint.parse(finding.hint).fix or _NO_SINGLE_FIX}", 2)
    call = find_op(case.op).bind(case.descriptors, case.attrs)
    yield from call_lines(f"in that call of {case.op}", call.tensors, call.attrs)


def _op_lines(op: Op) -> Lines:
    """Show an op's rule reference, and a table of the fixes that are known."""
    yield from rule_reference([op])
    rows = []
    for id in _ids(op):
        if id in op.fixes():
            rows.append((id, "", op.fixes()[id]))
            continue
        example = _example(id, op)
        if example is None:
            continue
        _, finding = example
        fix = Hint.parse(finding.hint).fix
        if fix:
            rows.append((id, finding.message, fix))
    yield from _table(("Id", "Example", "Fix"), rows)


def _example(id: str, op: Op) -> tuple[Case, Finding] | None:
    """Find an example that shows an id. It is checked now, so its words are the op's own."""
    folder = Path(inspect.getfile(type(op))).parent
    for case in _examples(folder):
        if id not in case.id.split():
            continue
        result = check_case(case)
        for finding in result.violations + result.warnings:
            if finding.rule == id:
                return case, finding
    return None


@cache
def _examples(folder: Path) -> list[Case]:
    """Read the example cases in an op's folder, if it has any."""
    return read_cases(folder / _EXAMPLES) if (folder / _EXAMPLES).is_file() else []


def _table(headers: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> Lines:
    """Give a Markdown table whose first column is code, or nothing if there are no rows."""
    lines = [_row(f"`{id}`", *cells) for id, *cells in rows]
    if lines:
        yield from ("", _row(*headers), "|---" * len(headers) + "|", *lines)


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"
