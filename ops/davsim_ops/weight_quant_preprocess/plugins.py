"""Finds the data flows of other packages, through the entry-point group `davsim.flows`."""

import logging
from dataclasses import replace
from enum import Enum
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from davsim import InputError, NpuArch, Rule, respell

from .judges import Condition
from .processes import Process
from .registry import REGISTRY, DataFlowEntry, QuantDataFlow
from .request import BIAS, OFFSET, ROLES, SCALE, WEIGHT
from .rules import Checks, absent

_OTHER_NAMES = dict.fromkeys(("T-CG", "F8F4", "F8F4_TCG"), QuantDataFlow.MM_A8F4_TCG.name)


def installed_entries(arch: NpuArch = NpuArch.DAV_3510) -> tuple[DataFlowEntry, ...]:
    """List the built-in entries, and then the plugins'. So no plugin takes a built-in's call."""
    return REGISTRY[arch] + plugin_entries()


def flow_named(text: str) -> str:
    """Return the name of the installed flow that a user means. `MM_` may be left out."""
    names = [entry.name for entry in installed_entries()]
    spellings = {name.removeprefix("MM_"): name for name in names}
    spellings |= _OTHER_NAMES | {name: name for name in names}
    (spelling,) = respell({text: None}, spellings, "flow")
    return spellings[spelling]


@cache
def plugin_entries() -> tuple[DataFlowEntry, ...]:
    """Load the plugins' entries. A plugin that cannot be used is reported, and left out."""
    entries: list[DataFlowEntry] = []
    owners = {flow.name.upper(): "davsim" for flow in QuantDataFlow}
    for point in sorted(entry_points(group="davsim.flows"), key=lambda point: point.value):
        package = point.dist.name if point.dist else point.module
        try:
            found = _load(point)
            for entry in found:
                owner = owners.get(entry.name.upper(), package)
                if owner != package:
                    raise InputError(f"{owner} already has the flow {entry.name}")
        except Exception as error:  # Whatever one plugin does wrong, the others keep working.
            logging.getLogger("davsim").warning(
                "davsim: warning: %s of the package %s is left out of davsim.flows: %s",
                point.name,
                package,
                error if isinstance(error, InputError) else repr(error),
            )
        else:
            owners |= {entry.name.upper(): package for entry in found}
            entries += found
    return tuple(entries)


def _load(point: EntryPoint) -> list[DataFlowEntry]:
    """An entry point names one entry, or a tuple of them."""
    value = point.load()
    entries = value if isinstance(value, tuple | list) else [value]
    _require_all(point.value, entries, DataFlowEntry)
    return [_completed(entry) for entry in entries]


def _completed(entry: DataFlowEntry) -> DataFlowEntry:
    """Validate an entry, and add the checks that its processes rely on after its own."""
    if not isinstance(entry.flow, str | Enum) or not entry.name.isidentifier():
        raise InputError(f"the flow is {entry.flow!r}, and must be a name such as MM_A8W8")
    _require_all("judge", entry.judge, Condition)
    _require_all("checks", entry.checks, Rule)
    _require_all("processes", entry.processes, Process)
    if not (entry.consumer is None or callable(entry.consumer)):
        raise InputError(f"the consumer is {entry.consumer!r}, and must be a function or None")
    roles = [process.role for process in entry.processes]
    is_repeated = len(set(roles)) < len(roles)
    if is_repeated or not {WEIGHT, SCALE} <= set(roles) <= set(ROLES):
        raise InputError(
            f"{entry.name} needs one process each for WEIGHT and SCALE, and at most one each for "
            "OFFSET and BIAS"
        )
    needed: Checks = ()
    for role in (OFFSET, BIAS):
        if role not in roles:
            needed += absent(role)
    for process in entry.processes:
        needed += process.checks()
    own = {check.id for check in entry.checks}
    added = [check for check in needed if check.id not in own]
    return replace(entry, checks=(*entry.checks, *added))


def _require_all(what: str, items: object, kind: type) -> None:
    if not isinstance(items, tuple | list):
        raise InputError(f"{what} is a {type(items).__name__}, and must be a tuple")
    for item in items:
        if not isinstance(item, kind):
            raise InputError(f"{what} holds a {type(item).__name__} in place of a {kind.__name__}")
