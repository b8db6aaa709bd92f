"""Likely causes. A refusal names a symptom; these patterns name the mistake behind it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from davsim import (
    Call,
    Descriptor,
    DType,
    Finding,
    Format,
    Violation,
    align,
    ceil_div,
    nz_storage_shape,
)

from .arguments import C0, GROUP, Arguments, restrided
from .modes import E4M3, E8M0, FP4, HALVES, OTHER, UNKNOWN
from .order import judge

_OTHER_GROUPS = (16, 64, 128, 256, 512, 1024)
_MOST_SHARDS = 8
CONTAINERS = {DType.UINT8: 2, DType.INT8: 2, DType.INT32: 8, DType.FLOAT: 8}
"""The dtypes in which frameworks keep 4-bit data, and how many values each holds."""


class Cause(NamedTuple):
    id: str
    text: str
    explains: Collection[str]
    """The rules that it can break. It is told once, with the first of them."""

    def __str__(self) -> str:
        return f"likely cause {self.id}: {self.text}"


def with_causes(findings: Iterable[Finding], causes: Iterable[Cause]) -> tuple[Finding, ...]:
    told = list(findings)
    for cause in causes:
        for place, finding in enumerate(told):
            if finding.rule in cause.explains:
                hint = f"{finding.hint}; {cause}" if finding.hint else str(cause)
                told[place] = replace(finding, hint=hint)
                break
    return tuple(told)


def group_causes(
    k: int, rows: int, per_row: int, explains: Collection[str], stated: int = 0
) -> Iterator[Cause]:
    """Why a scale has this many rows along K. A row holds one group, or for MX two.

    `stated` is the group size that the call gives.
    """
    needed = ceil_div(k, GROUP * per_row)
    if rows == needed or not k:
        return
    exact = k // (rows * per_row) if rows > 1 and k % (8 * rows * per_row) == 0 else 0
    candidates = (stated, exact, *sorted(_OTHER_GROUPS, key=lambda size: k % size > 0))
    size = next((s for s in candidates if s > 0 and rows == ceil_div(k, s * per_row)), None)
    if rows == k // (GROUP * per_row) and size != stated:
        what = "groups" if per_row == 1 else "pairs of groups, an odd count being padded"
        text = f"K = {k} was divided rounding down to {rows}; allocate {needed} {what}"
        yield Cause("group-count-floored", text, explains)
    elif size:
        text = f"the scale fits groups of {size}, and only {GROUP} is accepted; quantise again"
        yield Cause("group-size-unsupported", text, explains)


def container_cause(
    name: str, packed: Descriptor, axis: int, explains: Collection[str], held: DType = FP4
) -> Cause:
    shape = list(packed.shape)
    shape[axis] *= CONTAINERS[packed.dtype]
    text = f"{name} looks like 4-bit data held as {packed.dtype}; describe it as {held} {shape}"
    return Cause("container-dtype", text, explains)


def container_notes(a: Arguments) -> Iterator[Finding]:
    """An FP8 x1 with an integer x2 is no mode at all, so the weight is probably packed."""
    packed = a.mode == OTHER and a["x1"].dtype is E4M3 and a["x2"].dtype in CONTAINERS
    if packed and (x2 := a["x2"]).rank == 2:
        cause = container_cause("x2", x2, -2 if x2.strides[-1] > 1 else -1, ())
        yield Finding(a.op, cause.id, f"no mode takes {E4M3} by {x2.dtype}", str(cause))


def _groups(a: Arguments) -> Iterator[Cause]:
    if "x2Scale.shape" in a.known and "x2.shape" in a.known:
        scale = a["x2Scale"].shape
        rows, columns = scale[:2] if a.k_major else scale[1::-1]
        if columns == a.n:
            rules = ("group-size-k", "x2scale-shape")
            yield from group_causes(a.k2, rows, 1 + a.mx, rules, a.group_k)


def _shard(a: Arguments) -> Iterator[Cause]:
    if a.k > 2 * GROUP and a.k % GROUP and a.k * _MOST_SHARDS % GROUP == 0:
        low = a.k - a.k % GROUP
        text = (
            f"if K = {a.k} is a tensor-parallel shard, its edge cuts a group of {GROUP}; split "
            f"K into shards of {low} and {low + GROUP}"
        )
        yield Cause("shard-splits-group", text, ("tcg-k-align",))


def _extents(a: Arguments) -> Iterator[Cause]:
    k = align(a.k, 8) if a.mx else max(align(a.k, GROUP), 2 * GROUP)
    text = f"the nearest accepted extents are K = {k}, N = {align(a.n, 8) if a.nz else a.n}"
    if a.n:
        yield Cause("extent-unsupported", text, ("tcg-k-align", "mx-k-align", "nz-n-align"))


def _label(a: Arguments) -> Iterator[Cause]:
    if not a.nz or "x2.shape" not in a.known:
        return
    x2, needed = a["x2"], list(nz_storage_shape(a.shapes["x2"], C0))
    if len(x2.storage_shape) < 4:
        found = f"x2's storage {list(x2.storage_shape)} is flat, so the cast did not happen"
    elif x2.storage_shape[-1] != C0 or "x2.fractal" not in a.known:
        found = f"x2 is {x2.format} with C0 = {x2.storage_shape[-1]}"
    else:
        return
    text = f"{found}; it needs {Format.FRACTAL_NZ_C0_32} with the storage {needed}"
    yield Cause("format-label-wrong", text, ("nz-x2-format", "nz-storage-size"))


def _scale_dtype(a: Arguments) -> Iterator[Cause]:
    if a.mode == UNKNOWN and a["x2Scale"].rank == 3:
        text = f"the nearest mode is MX, which takes {E8M0} for x1Scale and x2Scale"
    elif a.mode == UNKNOWN and "x1Scale" not in a.given:
        text = f"the nearest mode is T-CG, which takes a {' or '.join(HALVES)} x2Scale"
    else:
        return
    yield Cause("scale-dtype-wrong", text, ("scale-mode", "tcg-x2scale-dtype"))


_PATTERNS: tuple[Callable[[Arguments], Iterator[Cause]], ...] = (
    _groups,
    _shard,
    _extents,
    _label,
    _scale_dtype,
)
_ORIENTATION_RULES = {"x2": {"x2-transposition", "nz-storage-size"}, "x2Scale": {"x2scale-shape"}}


def _transposition(call: Call, a: Arguments, broken: set[str]) -> Iterator[Cause]:
    for name, rules in _ORIENTATION_RULES.items():
        if not broken & rules or (tensor := a.given[name]).rank < 2:
            continue
        other = restrided(tensor, name in a.exchanged, mx_scale=name == "x2Scale" and a.mx)
        trial = judge(Call(call.op, {**call.tensors, name: other}, call.attrs))
        if {each.finding.rule for each in trial.violations} <= broken - rules:
            text = f"{name} fits once it is stored with the strides {list(other.strides)}"
            yield Cause("transpose-mismatch", text, rules)


def explained(call: Call, a: Arguments, violations: Iterable[Violation]) -> tuple[Finding, ...]:
    """A call's violations, each with its fix and any likely cause."""
    findings = [each.finding for each in violations]
    causes = [cause for pattern in _PATTERNS for cause in pattern(a)]
    causes += _transposition(call, a, {finding.rule for finding in findings})
    return with_causes(findings, causes)
