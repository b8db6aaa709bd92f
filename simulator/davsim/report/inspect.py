"""What a file holds, as text."""

from functools import lru_cache
from typing import Any

from davsim.files import TENSOR_ROLES
from davsim.jobs import Inspected, InspectedTensor

from .tensors import SYNTHETIC
from .text import Lines, plural, table, wrap

_DIGEST_DIGITS = 12
_LONGEST_NAME = 24
"""Where a name is longer, each name gets a line to itself."""


def inspect_lines(result: Inspected) -> Lines:
    """Show what a file or a trace holds, as text."""
    if result.kind is None:
        yield from wrap(f"UNREADABLE {result.error}")
        return
    state = "DAMAGED " if result.error else ""
    yield from wrap(f"{state}{result.kind}, {plural(len(result.tensors), 'tensor')}: {result.path}")
    lists = {k: v for k, v in result.details.items() if k in _LIST_VIEWS and isinstance(v, list)}
    facts = (f"{k} {_plain(v)}" for k, v in result.details.items() if k not in lists and v != [])
    yield from wrap("; ".join(facts), 2)
    for key, items in lists.items():
        for item in items:
            yield from _LIST_VIEWS[key](item)
    yield from _tensor_lines(result.tensors)
    notes = (result.error, *result.warnings, SYNTHETIC if result.synthetic else None)
    for note in filter(None, notes):
        yield from wrap(note.removeprefix(f"{result.path}: "), 2)


def _tensor_lines(tensors: tuple[InspectedTensor, ...]) -> Lines:
    apart = any(len(tensor.name) > _LONGEST_NAME for tensor in tensors)
    notes = {tensor.note for tensor in tensors}
    common = notes.pop() if len(notes) == 1 and len(tensors) > 1 else None
    rows = tuple((*_cells(t),) if apart else (t.name, *_cells(t)) for t in tensors)
    for tensor, line in zip(tensors, _aligned(rows, 4 if apart else 2), strict=True):
        checksum = (tensor.sha256 or "")[:_DIGEST_DIGITS] or tensor.details.get("md5") or "-"
        yield from wrap(tensor.name, 2) if apart else ()
        yield f"{line}  {checksum}"
        yield from wrap(tensor.note, 4) if tensor.note and not common else ()
    yield from wrap(common or "", 2)


def _cells(tensor: InspectedTensor) -> list[str]:
    is_tensor = tensor.role in TENSOR_ROLES
    # With no dtype, a header's format is only the default of an absent field.
    unlabelled = tensor.dtype in (None, "UNDEFINED")
    format = None if unlabelled and tensor.format == "NCHW" else tensor.format
    shape = None if tensor.shape is None else "x".join(map(str, tensor.shape))
    described = ["?" if unlabelled else str(tensor.dtype), format or "-", shape or "-"]
    return [*(described if is_tensor else "---"), f"{tensor.size:,} B"]


@lru_cache(maxsize=1024)
def _aligned(rows: tuple[tuple[str, ...], ...], indent: int) -> list[str]:
    """Laying a table out takes longer than reading a dump, and the files of one are much alike."""
    lines = list(table(rows, indent=indent))
    width = max(map(len, lines), default=0)
    return [line.ljust(width) for line in lines]


def _call_lines(call: dict[str, Any]) -> Lines:
    words = (
        call["op"],
        call["flow"],
        *(f"{name}={value}" for name, value in call["attrs"].items()),
    )
    yield from wrap(f"step {call['step']}: {' '.join(filter(None, words))}", 2)
    for launch in call["launches"]:
        via = f" via {launch['via']}" if launch["via"] else ""
        tiling = "".join(f" {name}={_plain(n)}" for name, n in (launch["tiling"] or {}).items())
        yield from wrap(f"step {launch['step']}: {launch['kernel']}{via}{tiling}", 4)
    yield from wrap(f"quirks: {', '.join(call['quirks'])}" if call["quirks"] else "", 4)
    yield from wrap(f"did not run: {call['problem']}" if call["problem"] else "", 4)


def _variant_lines(variant: dict[str, Any]) -> Lines:
    roles = ", ".join(argument["role"] for argument in variant.get("arguments", ()))
    facts = (variant.get("core"), variant.get("vector_style"), roles and f"({roles})")
    yield from wrap(" ".join(map(str, filter(None, (variant["symbol"], *facts)))), 2)


def _plain(value: object) -> str:
    if not isinstance(value, list | tuple):
        return str(value)
    return ", ".join(" ".join(v) if isinstance(v, list) else str(v) for v in value)


_LIST_VIEWS = {"calls": _call_lines, "variants": _variant_lines}
