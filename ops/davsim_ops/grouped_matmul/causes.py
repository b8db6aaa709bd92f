"""Likely causes. A refusal names a symptom; these patterns name the mistake behind it."""

from collections.abc import Iterator

from davsim import Finding, align, ceil_div
from davsim_ops.quant.causes import Cause, container_cause, group_causes, with_causes
from davsim_ops.quant.operands import CONTAINERS, GROUP, has_transposed_strides

from .arguments import (
    ALIGN,
    E4M3,
    E8M0,
    OTHER,
    SCALE,
    WEIGHT,
    WEIGHT_SCALE,
    Arguments,
    X,
)

_MOST_SHARDS = 8


def container_warnings(a: Arguments) -> Iterator[Finding]:
    """Warn of an integer weight beside an FP8 x. No mode takes that: it is probably packed FP4."""
    if a.mode != OTHER or a[X].dtype is not E4M3:
        return
    weight = a[WEIGHT]
    if weight.dtype in CONTAINERS and weight.rank >= 2:
        cause = container_cause(
            a.name(WEIGHT), weight, -2 if has_transposed_strides(weight) else -1, ()
        )
        note = Finding(a.op, cause.id, f"no mode of {a.op} takes {E4M3} by {weight.dtype}")
        yield note.with_cause(cause.id, cause.text)


def _scale(a: Arguments) -> Iterator[Cause]:
    _, k, n, _, _ = a.sizes
    if WEIGHT_SCALE not in a.known:
        if SCALE in a.known and a[SCALE].dtype is E8M0:
            text = f"the weight's scales go into {WEIGHT_SCALE}, and not into {SCALE}"
            yield Cause("scale-in-wrong-list", text, ("weight-scale-required",))
        return
    shape, pairs = a[WEIGHT_SCALE].shape, ceil_div(k, ALIGN)
    if shape[-3:] == (n, pairs, 2) and a[WEIGHT_SCALE].dense:
        text = "the bytes lie as they should; pass the view with N and the groups exchanged"
        yield Cause("transpose-mismatch", text, ("weight-scale-shape",))
    elif shape[-2:] == (n, 2 * pairs):
        text = f"reshape the last axis to {[pairs, 2]}, and then exchange N and the groups"
        yield Cause("scale-not-paired", text, ("weight-scale-shape",))
    elif len(shape) >= 3 and shape[-2] == n:
        yield from group_causes(k, shape[-3], 2, ("weight-scale-groups",))


def _weight(a: Arguments) -> Iterator[Cause]:
    weight = a[WEIGHT]
    if weight.dense and weight.shape[-1] == a.sizes.k and not has_transposed_strides(weight):
        text = "the weight looks like [N, K]; pass the view with its last two axes exchanged"
        yield Cause("transpose-mismatch", text, ("weight-transposed",))
    if not weight.format.private or len(weight.storage_shape) < 4:
        text = f"the storage {list(weight.storage_shape)} is flat, so the cast did not happen"
        rules = ("entry-weight-nz", "weight-format", "tiling-weight-rank")
        yield Cause("format-label-wrong", text, rules)
    elif len(weight.storage_shape) == 5 and (not a.stacked or weight.storage_shape[0] > a.groups):
        text = "a fractal stack cannot be sliced or indexed; slice it while it is ND, then cast"
        yield Cause("stack-sliced", text, ("tiling-weight-rank", "tiling-group-count"))


def _extents(a: Arguments) -> Iterator[Cause]:
    _, k, n, _, _ = a.sizes
    for name, size, rule in (("K", k, "x-scale-groups"), ("N", n, "n-align")):
        if size > ALIGN and size % ALIGN and size * _MOST_SHARDS % ALIGN == 0:
            high = align(size, ALIGN)
            text = (
                f"if {name} = {size} is a tensor-parallel shard, split the experts and not their "
                f"matrices, or split {name} into shards of {high - ALIGN} and {high}"
            )
            yield Cause("shard-splits-group", text, (rule,))
    if k % ALIGN or n % ALIGN:
        text = (
            f"the nearest accepted extents are K = {align(k, ALIGN)}, N = {align(n, ALIGN)}; "
            f"the scales come in pairs of groups of {GROUP}"
        )
        yield Cause("extent-unsupported", text, ("x-scale-groups", "n-align"))


def violations_with_causes(a: Arguments) -> tuple[Finding, ...]:
    """List a call's violations, each with its fix and any likely cause."""
    findings = [each.finding for each in a.violations]
    if "sizes" not in a.known:
        return tuple(findings)
    return with_causes(findings, (*_scale(a), *_weight(a), *_extents(a)))
