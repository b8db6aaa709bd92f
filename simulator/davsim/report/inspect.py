"""What a file holds, as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from davsim.crosscheck.history import split_number
from davsim.crosscheck.runs.filters import Row
from davsim.files import TENSOR_ROLES
from davsim.jobs import Inspected, InspectedTensor
from davsim.model import listed

from .tensors import SYNTHETIC
from .text import Lines, plural, table, wrap

_DIGEST_DIGITS = 12
_LONGEST_NAME = 24
"""Where a name is longer, each name gets a line to itself."""
_FEW_CALLS, _SOME_LINES, _MOST_LINES = 3, 20, 500
_LISTS = ("calls", "call_count", "not_modelled", "variants")
"""The details that get lines of their own."""
_FINE = (None, "ok", "match", "close")


def inspect_lines(result: Inspected, every: bool = False, in_full: bool = False) -> Lines:
    """Show what a file, a trace or a dump holds, as text.

    Long lists are summed up, unless `every` line is wanted. A call takes one line, unless it is
    one of a few or is wanted `in_full`.
    """
    if result.kind is None:
        yield from wrap(f"UNREADABLE {result.error}")
        return
    if result.kind == "more files":
        yield from wrap(f"and more files, which --all lists: {_counted(result.details)}")
        return
    if result.kind in ("trace", "dump"):
        yield from _run_lines(result, every or in_full, in_full)
    else:
        yield from _file_lines(result, every or in_full)
    notes = (result.error, *result.warnings, SYNTHETIC if result.synthetic else None)
    for note in filter(None, notes):
        yield from wrap(note.removeprefix(f"{result.path}: "), 2)


def _heading(result: Inspected, contents: str) -> Lines:
    state = "DAMAGED " if result.error else ""
    yield from wrap(f"{state}{result.kind}, {contents}: {result.path}")
    facts = (f"{k} {_plain(v)}" for k, v in result.details.items() if k not in _LISTS and v != [])
    yield from wrap("; ".join(facts), 2)


def _file_lines(result: Inspected, every: bool) -> Lines:
    yield from _heading(result, plural(len(result.tensors), "tensor"))
    variants: Any = result.details.get("variants", ())
    for variant in variants:
        yield from _variant_lines(variant)
    if every or len(result.tensors) <= _MOST_LINES:
        yield from _tensor_lines(result.tensors)
        return
    yield from _tensor_lines(result.tensors[:_SOME_LINES])
    rest = result.tensors[_SOME_LINES:]
    size, dtypes = sum(each.size for each in rest), Counter(each.dtype or "?" for each in rest)
    yield from wrap(
        f"and {len(rest):,} more of {size:,} B, which --all lists: {_counted(dtypes)}", 2
    )


def _run_lines(result: Inspected, every: bool, in_full: bool) -> Lines:
    """A trace or a dump: its calls, and of a trace's few calls also the launches and tensors."""
    details: dict[str, Any] = result.details
    calls, total = details["calls"], details["call_count"]
    count = plural(total, "call" if result.kind == "trace" else "modelled call")
    yield from _heading(result, count if len(calls) == total else f"{len(calls):,} of {count}")
    if result.kind == "trace" and (in_full or len(calls) <= _FEW_CALLS):
        tensors = defaultdict(list)
        for tensor in result.tensors:
            tensors[split_number(tensor.name)[0] or 0].append(tensor)
        for call in calls:
            yield from _call_lines(call)
            yield from _tensor_lines(tuple(tensors[call["call"]]))
        return
    if len(calls) > _SOME_LINES:
        yield from _summary_lines(calls)
    shown = calls if every or len(calls) <= _MOST_LINES else _telling(calls)
    yield from _call_table(shown)
    if len(shown) < len(calls):
        yield f"  and {len(calls) - len(shown):,} more, which --all lists; --op and --call filter"
    if details.get("not_modelled"):
        yield from wrap(f"not modelled, so with no number: {_counted(details['not_modelled'])}", 2)


def _summary_lines(calls: Sequence[Row]) -> Lines:
    """For each op: how many calls it has, where they lie, and how they ended."""
    by_op = defaultdict(list)
    for call in calls:
        by_op[call["op"]].append(call)
    rows = []
    for op, own in by_op.items():
        verdicts = Counter(call["verdict"] for call in own if call["verdict"])
        numbers = f"from {own[0]['call']} to {own[-1]['call']}"
        rows.append((op or "?", plural(len(own), "call"), numbers, _counted(verdicts)))
    yield from table(rows)


def _telling(calls: Sequence[Row]) -> list[Row]:
    """The first calls, the first that went wrong, and the last."""
    odd = [call for call in calls if call["verdict"] not in _FINE or call.get("quirks")]
    picked = (*calls[:_SOME_LINES], *odd[:_SOME_LINES], *calls[-_FEW_CALLS:])
    by_number = {call["call"]: call for call in picked}
    return [by_number[number] for number in sorted(by_number)]


def _call_table(calls: Sequence[Row]) -> Lines:
    """One line for each call, without the columns that no call fills."""
    if not calls:
        return
    rows = list(map(_call_cells, calls))
    headers = [key for key in rows[0] if any(row[key] for row in rows)]
    yield from table(([row[key] for key in headers] for row in rows), headers)


def _call_cells(call: Row) -> dict[str, str | None]:
    path = PurePath(call.get("path", ""))
    return {
        "call": str(call["call"]),
        "op": call["op"] or "?",
        "verdict": call["verdict"],
        "flow": call.get("flow") or call.get("mode"),
        "output": call["output"],
        "rules": ", ".join(filter(None, (call.get("rule"), *call.get("quirks", ())))),
        "label": call.get("label"),
        "files": "/".join(path.parts[-2:]),
    }


def _counted(counts: Mapping[str, Any]) -> str:
    return listed((f"{count:,} {name}" for name, count in counts.items()), _MOST_LINES)


def _tensor_lines(tensors: tuple[InspectedTensor, ...]) -> Lines:
    apart = any(len(tensor.name) > _LONGEST_NAME for tensor in tensors)
    notes = {tensor.note for tensor in tensors}
    common = notes.pop() if len(notes) == 1 and len(tensors) > 1 else None
    rows = tuple((*_cells(t),) if apart else (t.name, *_cells(t)) for t in tensors)
    for tensor, line in zip(tensors, _aligned(rows, 4 if apart else 2), strict=True):
        checksum = (tensor.sha256 or "")[:_DIGEST_DIGITS] or tensor.details.get("md5") or "-"
        if apart:
            yield from wrap(tensor.name, 2)
        yield f"{line}  {checksum}"
        if tensor.note and not common:
            yield from wrap(tensor.note, 4)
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


def _call_lines(call: Row) -> Lines:
    attrs = (f"{name}={value}" for name, value in call["attrs"].items())
    words = " ".join(filter(None, (call["op"], call["flow"], *attrs)))
    yield from wrap(f"call {call['call']}, step {call['step']}: {words}", 2)
    if call["label"]:
        yield from wrap(f"label: {call['label']}", 4)
    for launch in call["launches"]:
        via = f" via {launch['via']}" if launch["via"] else ""
        tiling = "".join(f" {name}={_plain(n)}" for name, n in (launch["tiling"] or {}).items())
        yield from wrap(f"step {launch['step']}: {launch['kernel']}{via}{tiling}", 4)
    if call["quirks"]:
        yield from wrap(f"quirks: {', '.join(call['quirks'])}", 4)
    if call["problem"]:
        yield from wrap(f"did not run: {call['problem']}", 4)


def _variant_lines(variant: dict[str, Any]) -> Lines:
    roles = ", ".join(argument["role"] for argument in variant.get("arguments", ()))
    facts = (variant.get("core"), variant.get("vector_style"), roles and f"({roles})")
    yield from wrap(" ".join(map(str, filter(None, (variant["symbol"], *facts)))), 2)


def _plain(value: object) -> str:
    if not isinstance(value, list | tuple):
        return str(value)
    return ", ".join(" ".join(v) if isinstance(v, list) else str(v) for v in value)
