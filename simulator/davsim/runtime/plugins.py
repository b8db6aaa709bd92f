"""Finds ops through the entry-point group `davsim.ops`, each on its first use."""

import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from davsim.model import InputError, name_key
from davsim.model.errors import spelling_hint

from .op import Op


class MissingPlugin(InputError):
    """No working plugin provides an op."""


class OpNotModelled(MissingPlugin):
    """A name has the form of an aclnn op, and no plugin provides it."""


@cache
def _entries() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="davsim.ops")}


def op_names() -> list[str]:
    """List the names of the installed ops, sorted."""
    return sorted(_entries())


def _key(name: str) -> str:
    return name_key(name.strip()).removeprefix("aclnn").removesuffix("getworkspacesize")


@cache
def find_op(name: str) -> Op:
    """The op of this name, in any letter case and with or without `aclnn`."""
    entry = _entries().get(name) or {_key(e.name): e for e in _entries().values()}.get(_key(name))
    if entry is None:
        raise _missing(name.strip()[:200])
    try:
        op = entry.load()
    except Exception as error:  # Whatever one plugin does wrong, the others keep working.
        raise MissingPlugin(f"the plugin for {entry.name} fails to load: {error!r}") from error
    if not isinstance(op, Op):
        raise MissingPlugin(f"the plugin for {entry.name} names {entry.value}, which is not an Op")
    return op


def _missing(name: str) -> MissingPlugin:
    """CANN has thousands of ops, and another version of one of ours is no typo."""
    bare = name.removesuffix("GetWorkspaceSize")
    others = [each for each in op_names() if _unversioned(each) != _unversioned(bare)]
    hint = spelling_hint(bare, others)
    if name.casefold().startswith("aclnn"):
        return OpNotModelled(f"the op {name} is not modelled{hint}")
    hint = hint or spelling_hint(f"aclnn{bare}", others)
    if hint:
        return MissingPlugin(f"unknown op {name!r}{hint}")
    return MissingPlugin(f"the op {name!r} is not modelled; these are: {', '.join(op_names())}")


def _unversioned(name: str) -> str:
    return re.sub(r"v\d+$", "", _key(name))
