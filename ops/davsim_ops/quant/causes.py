"""Likely causes that any quantised call can have. A refusal names only the symptom."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from davsim import Descriptor, DType, Finding, ceil_div

from .operands import CONTAINERS, GROUP

_OTHER_GROUPS = (16, 64, 128, 256, 512, 1024)


class Cause(NamedTuple):
    """A likely cause of some violations, as `with_causes` adds it to their hints."""

    id: str
    text: str
    explains: Collection[str]
    """The rules that it can break. It is reported once, with the first that is broken."""


def with_causes(findings: Iterable[Finding], causes: Iterable[Cause]) -> tuple[Finding, ...]:
    """Add each cause to the hint of the first finding that it explains."""
    result = list(findings)
    for cause in causes:
        for place, finding in enumerate(result):
            if finding.rule in cause.explains:
                result[place] = finding.with_cause(cause.id, cause.text)
                break
    return tuple(result)


def group_causes(
    k: int, rows: int, per_row: int, explains: Collection[str], stated: int = 0
) -> Iterator[Cause]:
    """Explain why a scale has this many rows along K. A row holds one group, or for MX two.

    `stated` is the group size that the call gives.
    """
    needed = ceil_div(k, GROUP * per_row)
    if rows == needed or not k:
        return
    size = _fitting_group_size(k, rows, per_row, stated)
    if rows == k // (GROUP * per_row) and size != stated:
        what = "groups" if per_row == 1 else "pairs of groups, an odd count being padded"
        yield floored_cause(k, rows, explains, what)
    elif size:
        text = f"the scale fits groups of {size}, and only {GROUP} is accepted; quantise again"
        yield Cause("group-size-unsupported", text, explains)


def _fitting_group_size(k: int, rows: int, per_row: int, stated: int) -> int | None:
    """The likeliest group size that gives a scale this many rows, or None."""
    candidates = [stated]
    if rows > 1 and k % (8 * rows * per_row) == 0:
        candidates.append(k // (rows * per_row))
    candidates += sorted(_OTHER_GROUPS, key=lambda size: k % size > 0)  # Divisors of K first.
    for size in candidates:
        if size > 0 and rows == ceil_div(k, size * per_row):
            return size
    return None


def floored_cause(k: int, rows: int, explains: Collection[str], what: str = "groups") -> Cause:
    """Say that a scale lacks the row of the last, short group."""
    text = f"K = {k} was divided rounding down to {rows}; allocate {rows + 1} {what}"
    return Cause("group-count-floored", text, explains)


def container_cause(
    name: str,
    packed: Descriptor,
    axis: int,
    explains: Collection[str],
    held: DType = DType.FLOAT4_E2M1,
) -> Cause:
    """Say that a tensor holds 4-bit values in a wider dtype, packed along `axis`."""
    shape = list(packed.shape)
    shape[axis] *= CONTAINERS[packed.dtype]
    text = f"{name} looks like 4-bit data held as {packed.dtype}; describe it as {held} {shape}"
    return Cause("container-dtype", text, explains)
