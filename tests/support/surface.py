"""Describes what programs can rely on: exports with their arguments, flags, and JSON keys.

`python -m support.surface FILE`, in tests/, records that of a new release.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import click

from davsim.cli.group import davsim as program
from support.cli import davsim

STORED = Path(__file__).parents[1] / "released/36da27d"
JSON_COMMANDS = [
    "run cases.jsonl -o traces",
    "preprocess weight.npy --quantize --axes kn -o quantized",
    "extract program.trace 0:outWeight -o outWeight.bin",
    "compare program.trace dump",
    "compare program.trace 0:outWeight=wrong.bin",
    "compare digests.trace 0:outWeight=wrong.bin",
    "compare program.trace 2:out=near.bin",
    "compare program.trace program.trace",
    "compare dump dump",
    "compare prepared model.dump",
    "verify dump",
    "verify wrong.dump",
    "verify kit",
    "inspect program.trace",
    "inspect dump",
    "replay program.trace --until 12",
    "locate program.trace 0:outWeight --byte 3",
    "export program.trace -o exported",
    "check cases.jsonl",
    "check --k 7168 --n 36",
    "checkpoint model.safetensors --tp 2 --flow tcg --layout nz -o again",
    "kit cases.jsonl -o another.kit",
]


def packages():
    """Every package with exports. The stand-in torch_npu is not importable from here."""
    for root in map(importlib.import_module, ("davsim", "davsim_ops")):
        found = pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
        for name in [root.__name__, *(each.name for each in found if each.ispkg)]:
            if hasattr(package := importlib.import_module(name), "__all__"):
                yield package


def _literal(value):
    """A value's text, where that does not depend on the run."""
    plain = (type(None), bool, int, float, str, enum.Enum)
    if isinstance(value, plain) or (type(value) is tuple and all(type(v) in plain for v in value)):
        return repr(value)
    return "..."


def arguments(function):
    """Each is `name` or `name=default`. Those after a `*` go by keyword only."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    listed = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not any(name[0] == "*" for name in listed):
            listed.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={_literal(each.default)}"
        listed.append(stars + each.name + default)
    return listed


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("davsim")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def exports():
    """By dotted name, a callable's arguments or else the text of a value."""
    found = {}
    for package in packages():
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_class = inspect.isclass(value) and value.__module__.startswith("davsim")
            is_enum = is_class and issubclass(value, enum.Enum)
            takes_arguments = inspect.isfunction(value) or (is_class and not is_enum)
            found[path] = arguments(value) if takes_arguments else _literal(value)
            for member in _members(value) if is_class else ():
                held = inspect.getattr_static(value, member, None)
                is_data = isinstance(held, property | cached_property | enum.Enum)
                is_method = not is_data and inspect.isroutine(getattr(value, member, None))
                found[f"{path}.{member}"] = (
                    arguments(getattr(value, member)) if is_method else "..."
                )
    return found


def flags():
    context = click.Context(program)
    commands = {name: program.get_command(context, name) for name in program.list_commands(context)}
    return {
        name: sorted(flag for each in command.params for flag in each.opts if flag[0] == "-")
        for name, command in commands.items()
    }


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key != "reasons":  # Its keys are tensors' names.
                yield from _keys(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from _keys(item, f"{path}[]")


def json_keys(command):
    """The path of every key that a command prints, run in a copy of the stored files."""
    start = Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(STORED, Path(scratch, "stored")))
        try:
            ran = davsim(*command.split(), "--json")
        finally:
            os.chdir(start)
    assert ran.objects, ran.err
    return sorted({key for each in ran.objects for key in _keys(each)})


if __name__ == "__main__":
    parts = {
        "exports": exports(),
        "flags": flags(),
        "json": {command: json_keys(command) for command in JSON_COMMANDS},
    }
    rows = [[part, name, facts] for part in parts for name, facts in parts[part].items()]
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows))
