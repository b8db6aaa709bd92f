"""A replay and a located byte, as text."""

from collections import defaultdict
from collections.abc import Sequence

from davsim.jobs import Hop, LiveTensor, Location, ReplayResult
from davsim.model import listed

from .tensors import written_by
from .text import Lines, plural, table, wrap

_MOST_LISTED = 20
_HEADLINES = {
    "corrupt": "DAMAGED",
    "model-changed": "DIVERGED",
    "diverged": "DIVERGED",
    "replaced": "DIFFERENT",
}


def replay_lines(result: ReplayResult) -> Lines:
    """Show the verdict of a replay as text."""
    if result.cause is None:
        yield f"EQUAL: {plural(result.steps, 'step')} replayed, and every digest agrees"
    elif result.cause == "plugin-missing":
        yield from wrap(f"PLUGIN MISSING at step {result.steps}: {result.message}")
    else:
        where = _step(result, result.first_divergent_step)
        yield from wrap(f"{_HEADLINES[result.cause]} at {where}: {result.message}")
    if result.outcome not in (None, "completed"):
        yield from wrap(f"the recorded run did not complete: its outcome is {result.outcome}", 2)
    if result.left_out:
        calls = listed(f"call {number}" for number in result.left_out)
        yield from wrap(f"not replayed, as a kernel raised an error: {calls}", 2)
    if result.stops:
        yield from _spread_lines(result)
    others = [change for change in result.changes if change.what not in (result.message or "")]
    for change in others[:_MOST_LISTED]:
        yield from wrap(f"{_step(result, change.step)}: {change.what}", 2)
    if len(others) > _MOST_LISTED:
        yield f"  and {len(others) - _MOST_LISTED:,} more changes, which --json lists"
    if result.live is not None:
        yield from _live_lines(result.live)


def _step(result: ReplayResult, step: int | None) -> str:
    """A step, with its call if the trace has several."""
    calls = (change.call for change in result.changes if change.step == step)
    call = next(calls, None)
    if call is None or result.calls < 2:
        return f"step {step}"
    return f"step {step}, in call {call}"


def _spread_lines(result: ReplayResult) -> Lines:
    reached = result.reached
    if result.calls > 1:
        share = f"{len(reached):,} of {result.calls:,} calls"
        yield from wrap(f"the change reaches {share}: {listed(reached, _MOST_LISTED)}", 2)
    alike = defaultdict(list)
    for stop in result.stops:
        alike[stop.reason].append(stop)
    for first, *others in alike.values():
        yield from wrap(f"it stops at {first.tensor}: {first.message}", 2)
        if others:
            yield from wrap(f"likewise {len(others):,} more: {listed(s.tensor for s in others)}", 4)


def _live_lines(live: Sequence[LiveTensor]) -> Lines:
    yield f"{plural(len(live), 'tensor')} in GM"
    shown = list(live)
    if len(live) > _MOST_LISTED:
        distinct = {(each.address, each.descriptor): each for each in reversed(live)}
        shown = sorted(distinct.values(), key=lambda each: each.address)[-_MOST_LISTED:]
        yield f"  the newest {len(shown)}, each under its first name; --json lists all"
    for tensor in shown:
        size = plural(tensor.size, "byte")
        if tensor.never_written_bytes:
            size += f", {tensor.never_written_bytes:,} never written"
        yield from wrap(f"{tensor.name} at {tensor.address:#x}: {size}", 2)
        yield from wrap(str(tensor.descriptor), 4)


def location_lines(location: Location) -> Lines:
    """Show a located byte, its elements and its writers as text."""
    address = "" if location.address is None else f", at address {location.address:#x}"
    yield from wrap(_place(location) + address)
    yield from wrap(str(location.descriptor), 2)
    parts = ("low nibble", "high nibble") if location.descriptor.dtype.bits == 4 else ("element",)
    rows = zip(parts, location.codes or (), location.values or (), strict=False)
    yield from table((part, f"code {code:#x}", f"value {value}") for part, code, value in rows)
    no_writer = "never written"
    if location.from_dump and not location.never_written:
        no_writer = "as the call found it"
    yield from wrap(written_by(location) or no_writer, 2)
    for hop in location.trail:
        yield from wrap(f"from {_place(hop)}, {written_by(hop) or no_writer}", 2)
    if location.from_dump:
        yield "  The values are the dump's, and the writer is the model's."
    elif location.never_written:
        yield "  On a device its value is arbitrary."
    for assumption in location.assumptions:
        yield from wrap(f"assumed: {assumption}", 2)


def _place(hop: Hop) -> str:
    if hop.elements is None:
        return f"{hop.tensor} byte {hop.byte}, in a layout that is not known"
    names = dict.fromkeys(
        "padding" if index is None else str(list(index)) for index in hop.elements
    )
    return f"{hop.tensor} byte {hop.byte} = {' and '.join(names)}"
