"""Likely causes. A refusal names a symptom; these patterns name the mistake behind it."""

from collections.abc import Callable, Iterable, Iterator

from davsim import (
    Call,
    Finding,
    Format,
    Violation,
    align,
    nz_storage_shape,
)
from davsim_ops.quant.causes import Cause, container_cause, group_causes, with_causes
from davsim_ops.quant.operands import CONTAINERS, GROUP, HALVES, restrided

from .arguments import C0, Arguments
from .modes import E4M3, E8M0, OTHER, UNKNOWN
from .order import judge

_MOST_SHARDS = 8


def container_notes(a: Arguments) -> Iterator[Finding]:
    """An FP8 x1 with an integer x2 is no mode at all, so the weight is probably packed."""
    packed = a.mode == OTHER and a["x1"].dtype is E4M3 and a["x2"].dtype in CONTAINERS
    if packed and (x2 := a["x2"]).rank == 2:
        cause = container_cause("x2", x2, -2 if x2.strides[-1] > 1 else -1, ())
        note = Finding(a.op, cause.id, f"no mode takes {E4M3} by {x2.dtype}")
        yield note.with_cause(cause.id, cause.text)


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
