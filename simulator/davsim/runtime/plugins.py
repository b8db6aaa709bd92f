"""Finds ops through the entry-point group `davsim.ops`, each on its first use."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from davsim.model import InputError, name_key, unknown

from .op import Op


class MissingPlugin(InputError):
    """No working plugin provides an op."""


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
        raise MissingPlugin(str(unknown("op", name, op_names())))
    try:
        op = entry.load()
    except Exception as error:  # Whatever one plugin does wrong, the others keep working.
        raise MissingPlugin(f"the plugin for {entry.name} fails to load: {error!r}") from error
    if not isinstance(op, Op):
        raise MissingPlugin(f"the plugin for {entry.name} names {entry.value}, which is not an Op")
    return op
