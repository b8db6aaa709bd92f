"""Each name on the Python reference page is exported, and has the signature that the page gives."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/python-reference.md").read_text(encoding="utf-8")
HEADING = re.compile(r"## `([\w.]+)`")
ROW = re.compile(r"\| `([\w.]+)(\(.*?\))?` \|")


def entries():
    """The module, the name and the signature of each row. The last is None if it gives none."""
    module = None
    for line in PAGE.splitlines():
        heading, row = HEADING.match(line), ROW.match(line)
        if heading:
            module = heading[1]
        elif row:
            yield module, row[1], row[2]


def spelled(function):
    """A signature without `self` and without annotations."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize(("module", "name", "signature"), list(entries()))
def test_a_name_is_exported_with_this_signature(module, name, signature):
    package, path = import_module(module), name.split(".")
    assert path[0] in package.__all__
    found = reduce(getattr, path, package)
    if signature is not None or inspect.isroutine(found):
        assert signature == spelled(found)


def test_every_row_is_checked():
    rows = [line for line in PAGE.splitlines() if line.startswith("| `")]
    assert len(list(entries())) == len(rows) > 50
