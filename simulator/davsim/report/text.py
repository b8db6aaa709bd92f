"""The parts that every text view is made of. A view is a function from a result to lines."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

import msgspec

from davsim.compare import Picture
from davsim.model import Finding
from davsim.model.finding import Hint

WIDTH = 100
Lines = Iterator[str]
"""Lines of text without their line ends, as every text view gives them."""

# Control characters, lone surrogates, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that cannot drive a terminal, whatever a file put in it."""
    return _UNPRINTABLE.sub(lambda char: ascii(char[0])[1:-1], text)


def wrap(text: str, indent: int = 0) -> Lines:
    """A paragraph with a hanging indent. Paths and ids are never broken."""
    if len(text) + indent <= WIDTH and text.isprintable() and text == text.strip():
        if text:  # The usual case, at a tenth of the time.
            yield " " * indent + text
        return
    yield from textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), indent: int = 2) -> Lines:
    """Lay rows out in aligned columns. None is an empty cell."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    for line in tabulate(cells, headers, "plain", disable_numparse=True).splitlines():
        yield " " * indent + line.rstrip()


def finding_lines(label: str, finding: Finding, indent: int = 2) -> Lines:
    """Show a finding after `label`, with its fix and its likely causes below it."""
    yield from wrap(f"{label} {finding.rule}: {finding.message}", indent)
    if finding.hint:
        yield from hint_lines(finding.hint, indent + 2)


def hint_lines(hint: str, indent: int) -> Lines:
    """The fix, and each likely cause on a line of its own."""
    fix, causes = Hint.parse(hint)
    if fix:
        yield from wrap(f"fix: {fix}", indent)
    for cause in causes:
        yield from wrap(cause, indent)


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, such as `1 byte` or `4,608 bytes`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def to_json(result: object) -> str:
    """Write a result as one line of JSON."""
    plain = msgspec.to_builtins(result, enc_hook=_plain)
    return json.dumps(plain, separators=(",", ":"))


def _plain(value: object) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Picture):
        return None
    raise NotImplementedError(f"{type(value).__name__} has no JSON form")
