"""A program written against a release keeps working: nothing that was exported goes or changes."""

import json
from itertools import takewhile
from pathlib import Path

import pytest

from support import surface

ROWS = [
    json.loads(line)
    for path in sorted(Path(__file__).parent.glob("*.surface.jsonl"))
    for line in path.read_text().splitlines()
]


def released(part):
    return [(name, facts) for kind, name, facts in ROWS if kind == part]


def still_takes(old, new):
    """Whether every call that fitted the old arguments means the same with the new ones."""
    positional = list(takewhile(lambda each: each[0] != "*", old))
    names = [each.partition("=")[0] for each in old]
    in_place = all(
        was in (now, now.partition("=")[0]) for was, now in zip(positional, new, strict=False)
    )
    kept = all(each == "*" or each in new or f"{each}=" in " ".join(new) for each in old)
    added = [each for each in new if each.partition("=")[0] not in names]
    return in_place and kept and all("=" in each or each[0] == "*" for each in added)


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 * e=4 c=2", True),
        ("b=1 a * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=2 * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_what_counts_as_a_break(new, fits):
    assert still_takes(["a", "b=1", "*", "c=2"], new.split()) is fits


def test_every_export_is_there_with_its_arguments():
    now = surface.exports()
    broken = {}
    for name, old in released("exports"):
        new = now.get(name)
        if isinstance(old, list) and isinstance(new, list):
            fits = still_takes(old, new)
        else:
            fits = new is not None and old in (new, "...")
        if not fits:
            broken[name] = (old, new)
    assert broken == {}


def test_every_flag_is_there():
    now = surface.flags()
    lost = [
        (name, flag) for name, old in released("flags") for flag in old if flag not in now[name]
    ]
    assert lost == []


@pytest.mark.parametrize(("command", "keys"), released("json"), ids=dict(released("json")))
def test_every_json_key_is_there(command, keys):
    assert set(keys) - set(surface.json_keys(command)) == set()
