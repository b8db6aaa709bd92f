"""Every exported name says what it is: in its docstring, or for a constant in the one below it."""

import ast
import importlib
import inspect
from functools import cache
from itertools import pairwise

import pytest

from support.surface import packages


@cache
def statements(module):
    """Each top-level statement with the next one. Imports for type checkers count too."""
    body = []
    for node in ast.parse(inspect.getsource(module)).body:
        body += node.body if isinstance(node, ast.If) else [node]
    return list(pairwise([*body, None]))


def docstring(module, name):
    """Read the source, since a value has no docstring of its own and a class may inherit one."""
    for node, following in statements(module):
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return ast.get_docstring(node)
            case ast.ImportFrom():
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        origin = "." * node.level + (node.module or "")
                        defining = importlib.import_module(origin, module.__package__)
                        return docstring(defining, alias.name)
            case ast.Assign(targets=[ast.Name(id=id)]) | ast.AnnAssign(target=ast.Name(id=id)):
                if id != name:
                    continue
                match following:
                    case ast.Expr(value=ast.Constant(value=str(text))):
                        return text
    return None


@pytest.mark.parametrize("package", list(packages()), ids=lambda package: package.__name__)
def test_every_export_has_a_docstring(package):
    assert [name for name in package.__all__ if not docstring(package, name)] == []
