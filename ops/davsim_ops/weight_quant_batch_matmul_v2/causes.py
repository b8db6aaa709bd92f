"""Likely causes. A refusal names a symptom; these patterns name the mistake behind it."""

from collections.abc import Iterator

from davsim import Call, Descriptor, DType, Finding, Format, ceil_div
from davsim_ops.quant.causes import Cause, container_cause, floored_cause, group_causes, with_causes
from davsim_ops.quant.operands import GROUP

from .arguments import E8M0, FP4, FP4_GROUPS, INT4, SCALE, WEIGHT, Arguments, group_sizes
from .rules import SIZE_RULES, sizes_agree


def _mends(call: Call, name: str, tensor: Descriptor) -> bool:
    """Whether the sizes agree once one tensor is described otherwise."""
    return sizes_agree(Call(call.op, {**call.tensors, name: tensor}, call.attrs))


def _container(call: Call, a: Arguments) -> Iterator[Cause]:
    weight, axis = a.given[WEIGHT], 0 if a.transposed else 1
    rules = ("weight-dtype", *SIZE_RULES)
    if weight.dtype not in (DType.UINT8, DType.INT8) or a.broken.isdisjoint(rules):
        return
    held = FP4 if a[SCALE].dtype in (E8M0, DType.UINT8) else INT4
    shape = (2 * a.k, a.n) if a.transposed else (a.k, 2 * a.n)
    if _mends(call, WEIGHT, Descriptor.of(held, shape)):
        yield container_cause(WEIGHT, weight, axis, rules, held)


def _transposition(call: Call, a: Arguments) -> Iterator[Cause]:
    if a.broken.isdisjoint(SIZE_RULES):
        return
    for name in (WEIGHT, SCALE):
        transposed = a.given[name].T
        if _mends(call, name, transposed):
            text = (
                f"{name} fits as its transpose: describe the same bytes as "
                f"{list(transposed.shape)} with the strides {list(transposed.strides)}"
            )
            yield Cause("transpose-mismatch", text, SIZE_RULES)


def _groups(call: Call, a: Arguments) -> Iterator[Cause]:
    if a[SCALE].shape[1:] != (a.n,):
        return
    rows, rules = a[SCALE].shape[0], ("scale-shape", "mx-group-size")
    if a[SCALE].dtype is E8M0:
        groups = ceil_div(a.k, GROUP)
        if groups % 2 and rows == groups + 1:
            text = "the scale is padded to pairs of groups, as A8W4 has it; drop its last row"
            yield Cause("group-count-padded", text, rules)
        yield from group_causes(a.k, rows, 1, rules, a.group)
    elif a.group > 0 and a.k % a.group and rows == a.k // a.group:
        yield floored_cause(a.k, rows, rules)
    elif a.group > 0 and rows == ceil_div(a.k, a.group):
        taken = ", ".join(map(str, FP4_GROUPS)) if a[WEIGHT].dtype is FP4 else "32, 64, 96, ..."
        text = f"the scale fits groups of {a.group}, and only {taken} below K are accepted"
        yield Cause("group-size-unsupported", text, ("group-size", "tiling-fp4-group-size"))
    elif group_sizes(a.k, rows):
        text = f"the scale fits groups of {group_sizes(a.k, rows)[0]}, and the call says {a.group}"
        yield Cause("group-size-mismatch", text, ("group-size", "scale-shape"))


def _label(call: Call, a: Arguments) -> Iterator[Cause]:
    weight = a.given[WEIGHT]
    if weight.format.is_nz and len(weight.storage_shape) < 4:
        text = f"the storage {list(weight.storage_shape)} is flat, so the cast did not happen"
        yield Cause("format-label-wrong", text, ("tiling-nz-storage",))
    elif weight.format is Format.FRACTAL_NZ_C0_32 and weight.dtype.bits == 4:
        text = "C0 = 32 is the layout for FP8 activations; prepare the weight for a 16-bit xDtype"
        yield Cause("format-label-wrong", text, ("weight-format",))


def violations_with_causes(call: Call, a: Arguments) -> tuple[Finding, ...]:
    """List a call's violations, each with its fix and any likely cause."""
    causes: list[Cause] = []
    if {"weight.shape", f"{SCALE}.shape"} <= a.known:
        for pattern in (_container, _transposition, _groups, _label):
            causes += pattern(call, a)
    return with_causes((each.finding for each in a.violations), causes)
