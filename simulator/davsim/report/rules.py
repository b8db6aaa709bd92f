"""The rule reference, in Markdown, from what the ops declare."""

from collections.abc import Iterable

from davsim.runtime import Op

from .text import Lines

_INTRODUCTION = """\
# Rules

This page is the output of `davsim rules`. Each op's rules are in upstream's order, and the first
that fails gives the status. An op with several paths lists a rule where a path first meets it.
A rule on an optional tensor passes when that tensor is null.

| Status | Meaning |
|---|---|
| 161001 | a null pointer |
| 161002 | an invalid argument |
| 361001 | a runtime error |
| 561103 | an inner step failed, such as a kernel's tiling |
| 0 | tiling refuses, upstream drops the error, and nothing writes the output |"""


def rule_reference(ops: Iterable[Op]) -> Lines:
    """List the rules and the warnings of some ops, in Markdown."""
    yield from _INTRODUCTION.splitlines()
    for op in ops:
        yield from ("", f"## {op.name}")
        rules = dict.fromkeys((rule.id, rule.requires, rule.status) for rule in op.rules())
        yield from _table(("Rule", "Passes when", "Status"), rules)
        yield from _table(("Warning", "Meaning"), op.warnings().items())


def _table(headers: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> Lines:
    if lines := [_row(f"`{id}`", *cells) for id, *cells in rows]:
        yield from ("", _row(*headers), "|---" * len(headers) + "|", *lines)


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"
