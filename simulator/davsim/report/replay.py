"""A replay and a located byte, as text."""

from davsim.jobs import Hop, Location, ReplayResult

from .tensors import written_by
from .text import Lines, plural, table, wrap

_MOST_CHANGES = 20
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
        headline = _HEADLINES[result.cause]
        yield from wrap(f"{headline} at step {result.first_divergent_step}: {result.message}")
    if result.outcome not in (None, "completed"):
        yield from wrap(f"the recorded run did not complete: its outcome is {result.outcome}", 2)
    others = [change for change in result.changes if change.what not in (result.message or "")]
    for change in others[:_MOST_CHANGES]:
        yield from wrap(f"step {change.step}: {change.what}", 2)
    if len(others) > _MOST_CHANGES:
        yield f"  and {len(others) - _MOST_CHANGES:,} more changes, which --json lists"
    if result.live is not None:
        yield f"{plural(len(result.live), 'tensor')} in GM"
        for tensor in result.live:
            unwritten = f", {tensor.never_written_bytes:,} never written"
            size = plural(tensor.size, "byte") + unwritten * bool(tensor.never_written_bytes)
            yield from wrap(f"{tensor.name} at {tensor.address:#x}: {size}", 2)
            yield from wrap(str(tensor.descriptor), 4)


def location_lines(location: Location) -> Lines:
    """Show a located byte, its elements and its writers as text."""
    yield from wrap(f"{_place(location)}, at address {location.address:#x}")
    yield from wrap(str(location.descriptor), 2)
    parts = ("low nibble", "high nibble") if location.descriptor.dtype.bits == 4 else ("element",)
    rows = zip(parts, location.codes or (), location.values or (), strict=False)
    yield from table((part, f"code {code:#x}", f"value {value}") for part, code, value in rows)
    yield from wrap(_writer(location), 2)
    for hop in location.trail:
        yield from wrap(f"from {_place(hop)}, {_writer(hop)}", 2)
    if location.never_written:
        yield "  On a device its value is arbitrary."


def _place(hop: Hop) -> str:
    if hop.elements is None:
        return f"{hop.tensor} byte {hop.byte}, in a layout that is not known"
    names = dict.fromkeys(
        "padding" if index is None else str(list(index)) for index in hop.elements
    )
    return f"{hop.tensor} byte {hop.byte} = {' and '.join(names)}"


def _writer(hop: Hop) -> str:
    return written_by(hop) or "never written"
