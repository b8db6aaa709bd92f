"""Likely causes. A refusal names a symptom; these patterns name the mistake behind it."""

from collections.abc import Callable, Iterator

from davsim import Call, Finding, align, ceil_div, nz_storage_shape
from davsim_ops.quant.causes import Cause, container_cause, floored_cause, group_causes, with_causes
from davsim_ops.quant.operands import CONTAINERS, GROUP, HALVES, restrided

from .arguments import Arguments
from .modes import E4M3, E8M0, INT4_KG, MX_A4W4, OTHER, SCALE_OF, UNKNOWN
from .order import check_arguments
from .repairs import merge_by_mistake
from .rules.same_width import KG_K, KG_N, lines_and_groups

_MOST_SHARDS = 8
_USUAL_GROUPS = (32, 64, 128, 256, 512)


def container_warnings(a: Arguments) -> Iterator[Finding]:
    """Warn of an integer x2 beside an FP8 x1. No mode takes that, so it is probably packed FP4."""
    if a.mode_name != OTHER or a["x1"].dtype is not E4M3:
        return
    x2 = a["x2"]
    if x2.dtype in CONTAINERS and x2.rank == 2:
        cause = container_cause("x2", x2, -2 if x2.strides[-1] > 1 else -1, ())
        note = Finding(a.op, cause.id, f"no mode takes {E4M3} by {x2.dtype}")
        yield note.with_cause(cause.id, cause.text)


def _a8w4_groups(a: Arguments) -> Iterator[Cause]:
    if a.mode.a8w4 and "x2Scale.shape" in a.known and "x2.shape" in a.known:
        scale = a["x2Scale"].shape
        rows, columns = scale[:2] if a.k_major else scale[1::-1]
        if columns == a.n:
            rules = ("group-size-k", "x2scale-shape")
            groups_per_row = 2 if a.mx else 1
            yield from group_causes(a.k2, rows, groups_per_row, rules, a.groups.k)


def _same_width_groups(a: Arguments) -> Iterator[Cause]:
    if a.mode.a8w4 or not a.mode.groups.k or a.k != a.k2:
        return
    for operand, scale in SCALE_OF.items():
        if f"{scale}.shape" not in a.known:
            continue
        if a.mode is INT4_KG:
            found, wanted = a[scale].shape[::-1], a.shapes[scale][::-1]
        else:
            found = lines_and_groups(a, operand, a[scale].shape)
            wanted = lines_and_groups(a, operand, a.shapes[scale])
        if found[0] != wanted[0] or found[1] == wanted[1]:
            continue
        rules = (f"{scale.lower()}-shape",)
        if a.mx:
            yield from group_causes(a.k, found[1], 2, rules, a.given_groups.k)
        else:
            yield from _integer_groups(a, found[1], rules)


def _integer_groups(a: Arguments, rows: int, rules: tuple[str, ...]) -> Iterator[Cause]:
    accepted = a.mode.groups.k
    sizes = (size for size in (a.given_groups.k, *_USUAL_GROUPS) if size)
    size = next((size for size in sizes if rows == ceil_div(a.k, size)), None)
    if rows == a.k // accepted and size != a.given_groups.k:
        yield floored_cause(a.k, rows, rules)
    elif size:
        text = f"the scale fits groups of {size}, and only {accepted} is accepted; quantise again"
        yield Cause("group-size-unsupported", text, rules)


def _shard(a: Arguments) -> Iterator[Cause]:
    if a.k > 2 * GROUP and a.k % GROUP and a.k * _MOST_SHARDS % GROUP == 0:
        low = a.k - a.k % GROUP
        text = (
            f"if K = {a.k} is a tensor-parallel shard, its edge cuts a group of {GROUP}; split "
            f"K into shards of {low} and {low + GROUP}"
        )
        yield Cause("shard-splits-group", text, ("tcg-k-align",))


def _nearest_extents(a: Arguments) -> tuple[int, int]:
    """The smallest K and N that the mode accepts, and that hold the call's."""
    if a.mode is INT4_KG:
        return align(a.k2, KG_K), align(a.n, KG_N)
    if a.mode is MX_A4W4:
        return max(align(a.k, 2), 4), align(a.n, 2) if a.k_major else a.n
    k = align(a.k, 8) if a.mx else max(align(a.k, GROUP), 2 * GROUP)
    return k, align(a.n, 8) if a.nz else a.n


def _extents(a: Arguments) -> Iterator[Cause]:
    k, n = _nearest_extents(a)
    rules: tuple[str, ...]
    rules = ("tcg-k-align", "mx-k-align", "nz-n-align", "kg-k-align", "kg-n-align", "fp4-k-min")
    if (k, n) != (a.k, a.n):
        rules += ("fp4-inner-even",)
    if a.n:
        yield Cause(
            "extent-unsupported", f"the nearest accepted extents are K = {k}, N = {n}", rules
        )


def _wrong_label(a: Arguments, found: str, rules: tuple[str, ...]) -> Cause:
    needed = list(nz_storage_shape(a.shapes["x2"], a.c0))
    text = f"{found}; it needs {a.nz_format} with the storage {needed}"
    return Cause("format-label-wrong", text, rules)


def missing_cast_causes(a: Arguments) -> Iterator[Cause]:
    """Yield a cause if x2's storage is flat, so that it was never cast to NZ.

    A flat storage of the right size passes every rule, so this explains a warning too.
    """
    if a.nz and "x2.shape" in a.known and len(a["x2"].storage_shape) < 4:
        found = f"x2's storage {list(a['x2'].storage_shape)} is flat, so the cast did not happen"
        yield _wrong_label(a, found, ("nz-x2-format", "nz-storage-size", "nz-block-order"))


def _other_c0(a: Arguments) -> Iterator[Cause]:
    if not a.nz or "x2.shape" not in a.known or len(a["x2"].storage_shape) < 4:
        return
    x2 = a["x2"]
    if x2.storage_shape[-1] != a.c0 or "x2.fractal" not in a.known:
        found = f"x2 is {x2.format} with C0 = {x2.storage_shape[-1]}"
        yield _wrong_label(a, found, ("nz-x2-format", "nz-storage-size"))


def _scale_dtype(a: Arguments) -> Iterator[Cause]:
    if a.mode_name == UNKNOWN and a["x2Scale"].rank == 3:
        text = f"the nearest mode is MX, which takes {E8M0} for x1Scale and x2Scale"
    elif a.mode_name == UNKNOWN and "x1Scale" not in a.given:
        text = f"the nearest mode is T-CG, which takes a {' or '.join(HALVES)} x2Scale"
    else:
        return
    yield Cause("scale-dtype-wrong", text, ("scale-mode", "tcg-x2scale-dtype"))


_PATTERNS: tuple[Callable[[Arguments], Iterator[Cause]], ...] = (
    _a8w4_groups,
    _same_width_groups,
    _shard,
    _extents,
    missing_cast_causes,
    _other_c0,
    _scale_dtype,
)
_ORIENTATION_RULES = {
    "x2": {"x2-transposition", "nz-storage-size"},
    "x2Scale": {"x2scale-shape"},
    "x1Scale": {"x1scale-shape"},
}


def _transposition(call: Call, a: Arguments, broken: set[str]) -> Iterator[Cause]:
    """Yield a cause for each tensor whose rules pass once its strides are the other way round."""
    for name, rules in _ORIENTATION_RULES.items():
        if not broken & rules or a.given[name].rank < 2:
            continue
        if name == "x1Scale" and a.mode.a8w4:  # There x1 is never transposed.
            continue
        other = restrided(a.given[name], name in a.exchanged, mx_scale=name != "x2" and a.mx)
        trial = check_arguments(
            Call(call.op, {**call.tensors, name: other}, call.attrs), worded=False
        )
        if trial.broken <= broken - rules:
            text = f"{name} fits once it is stored with the strides {list(other.strides)}"
            yield Cause("transpose-mismatch", text, rules)


def violations_with_causes(call: Call, a: Arguments) -> tuple[Finding, ...]:
    """List a call's mistakes, each as one violation with its fix and any likely cause."""
    findings = [each.finding for each in a.violations]
    causes = [cause for pattern in _PATTERNS for cause in pattern(a)]
    causes += _transposition(call, a, a.broken)
    return merge_by_mistake(call, a, with_causes(findings, causes))
