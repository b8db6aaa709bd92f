"""Reads a group of entry points, so that no plugin takes the place of another in silence."""

import logging
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint, entry_points

_OURS = "davsim"


def installed(
    group: str, built_in: Iterable[EntryPoint] = (), key: Callable[[str], str] = str
) -> dict[str, EntryPoint]:
    """Return the entry points of a group, by name.

    Two names with the same `key` collide. davsim's own entry then wins, or else that of the first
    module by name, and the other is reported on standard error.
    """
    kept: dict[str, EntryPoint] = {}
    for entry in sorted((*built_in, *entry_points(group=group)), key=_rank):
        first = kept.setdefault(key(entry.name), entry)
        if first.value != entry.value:
            logging.getLogger("davsim").warning(
                "davsim: warning: %s of the package %s is left out of %s: %s already has %s",
                entry.name,
                _package(entry),
                group,
                _package(first),
                first.name,
            )
    return {entry.name: entry for entry in kept.values()}


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else _OURS


def _rank(entry: EntryPoint) -> tuple[bool, str]:
    """Sort by module, since a package's name is slow to read."""
    package = entry.module.partition(".")[0]
    return package not in (_OURS, "davsim_ops"), package
