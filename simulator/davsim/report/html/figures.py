"""The drawn parts of a page: a mismatch as grids or a heat map, a run as a strip, and GM."""

import json
import math
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import PurePath

from davsim.compare import Difference, Grid, Picture
from davsim.compare.results import ErrorMap
from davsim.jobs import Placement
from davsim.model import ceil_div

from ..calls import ShownCall, State
from ..tensors import held
from ..text import plural
from .markup import Html, cut_short, tag, within

_LEGEND = {
    "agrees": "agrees",
    "differs": "differs",
    "padding": "padding or gap",
    "padding-differs": "padding or gap that differs",
    "never-written": "never written",
}
_HEAT = {
    0: "0",
    0.5: "up to 0.5",
    1: "up to 1 (passes)",
    4: "up to 4",
    16: "up to 16",
    64: "up to 64",
    sys.float_info.max: "more",
    math.inf: "NaN or infinite",
}
"""The steps of the heat map's scale, by the largest ratio of each. The style sheet colours them."""
_REGIONS = {"outside": "outside the view"}
_MOST_PLACEMENTS = 400
_LOOKS: dict[State, tuple[str, str]] = {
    "wrong": ("\N{MULTIPLICATION SIGN}", "wrong"),
    "downstream": ("\N{RIGHTWARDS ARROW}", "fed an earlier call's difference"),
    "unjudged": ("?", "not judged"),
    "suspect": ("!", "suspect operand"),
    "close": ("\N{ALMOST EQUAL TO}", "close"),
    "right": ("", "right"),
}
"""The sign and the meaning of each state, the worst first. The style sheet colours them."""
_RANKS = {state: rank for rank, state in enumerate(_LOOKS)}
_MOST_CELLS, _FEWEST_IN_A_ROW, _MOST_IN_A_ROW = 640, 10, 64
_LONGEST_CAUSE = 160
_STRIP_BYTES = 120_000


def pictures(picture: Picture) -> Html:
    """Draw a reference output as a heat map of its error, and other tensors as grids of bytes."""
    if picture.errors:
        return _heat_map(picture.errors)
    tiles = ", one fractal column to a line" if picture.storage.fractal else ""
    figures = [_figure("Storage order", tiles, picture.storage)]
    if picture.logical:
        padded = ", with any padding" if picture.logical.fractal else ""
        figures.insert(0, _figure("Logical order", padded, picture.logical))
    keys = (part for name, text in _LEGEND.items() for part in (_swatch(name), text))
    legend = tag("p", "Point at a cell. Lines are fractal borders.", *keys, class_="legend faint")
    return Html(tag("div", *figures, class_="pictures") + legend)


def _heat_map(errors: ErrorMap) -> Html:
    limits = list(_HEAT)
    cells = [
        [bisect_left(limits, ratio), f"{ratio:.3g}", row, column, f"{wanted:.5g}", f"{found:.5g}"]
        for ratio, (row, column, wanted, found) in zip(errors.ratios, errors.worst, strict=True)
    ]
    figure = _canvas("Error over its tolerance", "", errors, {"heat": cells})
    keys: list[str] = []
    for step, text in enumerate(_HEAT.values()):
        keys += [_swatch(f"heat-{step}"), text]
    legend = tag("p", "Each cell shows its worst element.", *keys, class_="legend faint")
    return Html(tag("div", figure, class_="pictures") + legend)


def _swatch(name: str) -> Html:
    return tag("i", style=f"background: var(--{name})")


def _figure(title: str, remark: str, grid: Grid) -> Html:
    words: dict[str, int] = {}

    def cell(differing: int, at: Difference, unwritten: bool) -> list[object]:
        region = "never written" if unwritten else _REGIONS.get(at.region, at.region)
        writer = (at.kernel or "") + ("" if at.core is None else f", core {at.core}")
        texts = (
            region,
            held(at.expected_code, at.expected_value),
            held(at.actual_code, at.actual_value),
            writer[:80],
        )
        where, expected, actual, who = (words.setdefault(text, len(words)) for text in texts)
        place = 2 * at.byte + (at.nibble == "high")
        return [differing, where, place, at.index, expected, actual, who, at.thread]

    columns = zip(grid.differing, grid.elements, grid.unwritten, strict=True)
    data = {
        "fractal": grid.fractal,
        "nibbles": any(at and at.nibble for at in grid.elements),
        "cells": [at and cell(differing, at, unwritten) for differing, at, unwritten in columns],
        "words": list(words),
    }
    return _canvas(title, remark, grid, data)


def _canvas(title: str, remark: str, grid: Grid | ErrorMap, cells: Mapping[str, object]) -> Html:
    """A figure with the data from which the page's script draws it."""
    data = {"shape": grid.shape, "cell": grid.cell, **cells}
    size = "{:,} x {:,} elements".format(*grid.shape)
    scale = ", {:,} x {:,} to a cell".format(*grid.cell) * (grid.cell != (1, 1))
    # With no "<" in it, nothing in the data can end its script element.
    script = Html(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
    return tag(
        "figure",
        tag("figcaption", tag("b", title + remark), tag("span", size + scale, class_="faint")),
        tag("canvas", role="img", aria_label=f"{title} of the mismatch"),
        tag("script", script, type="application/json"),
    )


def memory_rows(tensors: Iterable[Placement], marked: Collection[str]) -> Iterator[list[object]]:
    """Name, address, size and a bar. Lengths are compressed, and gaps more so: GM is mostly gap."""
    placed = sorted(dict.fromkeys(tensors), key=lambda each: each.address)[:_MOST_PLACEMENTS]
    spans = [(each.address, each.address + each.size) for each in placed]
    edges = sorted({edge for span in spans for edge in span})
    widths = [
        (high - low) ** 0.5 if any(start <= low < stop for start, stop in spans) else 0.0
        for low, high in pairwise(edges)
    ]
    gap = sum(widths) / 10 / max(10, widths.count(0.0))
    position = dict(zip(edges, accumulate((w or gap for w in widths), initial=0.0), strict=False))
    whole = max(position.values(), default=0.0) or 1.0
    for tensor, (start, stop) in zip(placed, spans, strict=True):
        left, width = position[start] / whole, (position[stop] - position[start]) / whole
        style = f"margin-left: {left:.2%}; width: {width:.2%}"
        bar = tag("div", style=style, class_="finding" if tensor.name in marked else "")
        yield [tensor.name, f"{start:#x}", f"{tensor.size:,}", tag("div", bar, class_="track")]


def anchor(call: ShownCall) -> str:
    return f"call-{call.place}"


def strip(calls: Sequence[ShownCall], described: Collection[int]) -> Html:
    """Draw a run: a row for each device, and time from left to right.

    A cell leads to its call's section, if the call's place is among `described`.
    """
    if len(calls) < 2:
        return Html()
    devices: dict[str, list[ShownCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: (len(call.device), call.device, call.time)):
        devices[call.device].append(call)
    width = max(_FEWEST_IN_A_ROW, min(_MOST_IN_A_ROW, _MOST_CELLS // len(devices)))
    per_cell = ceil_div(max(map(len, devices.values())), width)
    runs = list(devices.values())
    if len(runs) * width > _MOST_CELLS:  # Some may find no room, so the worst go first.
        runs.sort(key=lambda run: _RANKS[_worst(run).state])
    rows, complete = within(_STRIP_BYTES, (_strip_row(run, per_cell, described) for run in runs))
    return tag(
        "section",
        tag("h2", f"The run: {plural(len(calls), 'call')}"),
        *rows,
        cut_short(complete),
        _strip_legend(calls, per_cell),
    )


def _worst(calls: Sequence[ShownCall]) -> ShownCall:
    return min(calls, key=lambda call: _RANKS[call.state])


def _strip_row(run: Sequence[ShownCall], per_cell: int, described: Collection[int]) -> Html:
    folder = PurePath(run[0].device).name
    label = f"device {folder}" if folder.isdecimal() else folder or "calls"
    cells = (_strip_cell(run[at : at + per_cell], described) for at in range(0, len(run), per_cell))
    name = tag("span", label, title=run[0].device, class_="faint")
    return tag("div", name, tag("div", *cells), class_="strip")


def _strip_cell(calls: Sequence[ShownCall], described: Collection[int]) -> Html:
    call = _worst(calls)
    sign, meaning = _LOOKS[call.state]
    attributes = {"class_": call.state, "title": f"{call.name}: {meaning}"}
    if call.state == "wrong":
        attributes["title"] = f"{call.name}: {call.cause[:_LONGEST_CAUSE]}"
    if len(calls) > 1:
        alike = sum(each.state == call.state for each in calls)
        attributes["title"] += f" ({alike:,} of these {len(calls):,} calls)"
    if call.place in described:
        attributes["href"] = f"#{anchor(call)}"
    return tag("a", sign, **attributes)


def _strip_legend(calls: Sequence[ShownCall], per_cell: int) -> Html:
    counts = Counter(call.state for call in calls)
    text = "Time runs to the right. Point at a cell."
    if per_cell > 1:
        text = f"Time runs to the right. A cell shows the worst of {per_cell:,} calls."
    keys: list[str] = []
    for state, (sign, meaning) in _LOOKS.items():
        if counts[state]:
            keys += [tag("a", sign, class_=state), f"{meaning} ({counts[state]:,})"]
    return tag("p", text, *keys, class_="legend faint")
