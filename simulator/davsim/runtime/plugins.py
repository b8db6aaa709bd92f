"""Finds ops through the entry-point group `davsim.ops`, each on its first use."""

import re
from functools import cache
from importlib.metadata import EntryPoint

from davsim._entry_points import installed
from davsim.model import InputError, name_key
from davsim.model.errors import spelling_hint

from .op import Op


class MissingPlugin(InputError):
    """No working plugin provides an op."""


class OpNotModelled(MissingPlugin):
    """A name has the form of an aclnn op, and no plugin provides it."""


@cache
def _entries() -> dict[str, EntryPoint]:
    return installed("davsim.ops", key=_key)


def op_names() -> list[str]:
    """List the names of the installed ops, sorted."""
    return sorted(_entries())


def _key(name: str) -> str:
    return name_key(name.strip()).removeprefix("aclnn").removesuffix("getworkspacesize")


@cache
def find_op(name: str) -> Op:
    """Find the op of this name, in any letter case and with or without `aclnn`.

    Raises `InputError` if no working plugin provides it.
    """
    entry = _entry_named(name)
    if entry is None:
        raise _missing(name.strip()[:200])
    try:
        op = entry.load()
    except Exception as error:  # Whatever one plugin does wrong, the others keep working.
        raise MissingPlugin(f"the plugin for {entry.name} fails to load: {error!r}") from error
    if not isinstance(op, Op):
        raise MissingPlugin(f"the plugin for {entry.name} names {entry.value}, which is not an Op")
    # Traces and kits record `op.name`, so another op would replay this one's calls.
    namesake = _entry_named(op.name)
    if namesake is not None and namesake.value != entry.value:
        raise MissingPlugin(
            f"the plugin for {entry.name} calls its op {op.name}, which is the name of "
            f"{namesake.value}"
        )
    return op


def _entry_named(name: str) -> EntryPoint | None:
    return next((each for each in _entries().values() if _key(each.name) == _key(name)), None)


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
