"""What to warn of, from descriptors alone: accepted but wrong calls, and CANN versions."""

from collections.abc import Callable, Iterator

from davsim import Descriptor, Finding
from davsim_ops.quant.checks import WarningKind, version_warning
from davsim_ops.quant.operands import VALUES_PER_WORD

from .arguments import (
    BIAS,
    GROUP_LIST,
    PAIRS,
    WEIGHT,
    WEIGHT_SCALE,
    X_SCALE,
    Arguments,
)

_Found = Iterator[tuple[str, str]]


def _first_wrong(a: Arguments, parameter: str, is_wrong: Callable[[Descriptor], object]) -> _Found:
    """Yield the name of the first wrong tensor of a list, if any, and the start of a message."""
    wrong = [name for name, each in a.every(parameter).items() if is_wrong(each)]
    if len(wrong) == 1:
        yield wrong[0], f"{wrong[0]} is {a.tensors[wrong[0]]}"
    elif wrong:
        yield wrong[0], f"{wrong[0]}, like {len(wrong) - 1} more, is {a.tensors[wrong[0]]}"


def _lies_as_read(scale: Descriptor, wanted: Descriptor) -> bool:
    """Whether a weight scale is the transposed view that the kernel takes it for."""
    if scale.format.private or scale.shape != wanted.shape:
        return False
    axes = zip(scale.shape, scale.strides, wanted.strides, strict=True)
    return all(size == 1 or stride == needed for size, stride, needed in axes)


def _is_square(scale: Descriptor, wanted: Descriptor) -> bool:
    """Whether it may be the dense [E, N, K / 64, 2] of upstream's documents."""
    is_dense = scale.dense and not scale.format.private and scale.shape == wanted.shape
    return is_dense and scale.shape[-3] == scale.shape[-2] > 1


def _scale_misread(a: Arguments) -> _Found:
    wanted = a.wanted(WEIGHT_SCALE)

    def is_wrong(scale: Descriptor) -> bool:
        return not (_lies_as_read(scale, wanted) or _is_square(scale, wanted))

    for name, seen in _first_wrong(a, WEIGHT_SCALE, is_wrong):
        message = f"{seen}, and its bytes are read as a dense {list(wanted.storage_shape)}"
        yield message, f"pass {name} as {wanted}"


def _scale_square(a: Arguments) -> _Found:
    wanted = a.wanted(WEIGHT_SCALE)
    for name, seen in _first_wrong(a, WEIGHT_SCALE, lambda each: _is_square(each, wanted)):
        yield (
            f"{seen} and N equals K / 64, so the shape does not show its order; the result is "
            "right only if N is the outer of the two axes",
            f"pass {name} as {wanted}",
        )


def _block_order(a: Arguments) -> _Found:
    wanted = a.wanted(WEIGHT)

    def is_wrong(weight: Descriptor) -> bool:
        is_tiled_so = weight.format.is_nz and weight.storage_shape == wanted.storage_shape
        return not is_tiled_so or weight.c0_axis == -1

    for name, seen in _first_wrong(a, WEIGHT, is_wrong):
        if a.tensors[name].c0_axis == -1:
            seen += ", written with C0 along N"
        message = f"{seen}, and is read as {list(wanted.storage_shape)} with C0 along K"
        yield message, f"pass {name} as {wanted}"


def _weight_offset(a: Arguments) -> _Found:
    def is_wrong(weight: Descriptor) -> bool:
        return weight.offset != 0 if a.carrier else weight.offset % 2 != 0

    why = "an odd offset is rounded down to a whole byte"
    if a.carrier:
        why = f"its offset in words is not multiplied by {VALUES_PER_WORD}"
    for name, seen in _first_wrong(a, WEIGHT, is_wrong):
        yield f"{seen}, and {why}", f"give {name} the offset 0, and move its address"


def _read_as_nd(a: Arguments) -> _Found:
    tiled = [name for each in (BIAS, X_SCALE) for name, _ in _first_wrong(a, each, _is_private)]
    if _is_private(a[GROUP_LIST]):
        tiled.append(GROUP_LIST)
    for name in tiled:
        yield f"{name} is {a.tensors[name].format}, and is read as dense", f"pass {name} in ND"


def _is_private(tensor: Descriptor) -> bool:
    return tensor.format.private


WARNING_KINDS: tuple[WarningKind[Arguments], ...] = (
    WarningKind(
        "weight-scale-misread",
        "a weight scale has other strides, a tiled format or no pairs, and is read as dense",
        _scale_misread,
    ),
    WarningKind(
        "weight-scale-square",
        "a dense weight scale with N = K / 64 is right only if N is its outer axis",
        _scale_square,
        hazard=False,
    ),
    WarningKind("nz-block-order", "a weight has another block order or C0", _block_order),
    WarningKind(
        "weight-offset-misread", "a weight's offset is odd, or counts carrier words", _weight_offset
    ),
    WarningKind("private-format-read-as-nd", "a tiled input is read as ND", _read_as_nd),
)

_NEWER_RULES = {
    "view-in-storage": "does not hold views against their storage, and lets most such calls run",
    "list-element-null": "drops a list that starts with null, and may crash on another null",
}


def version_warnings(a: Arguments) -> Iterator[Finding]:
    """Warn where the source of August 2026 judges the call otherwise."""
    for each in a.violations:
        if each.finding.rule in _NEWER_RULES:
            yield version_warning(a.op, _NEWER_RULES[each.finding.rule])
    if a.not_modelled and a.attrs["groupListType"] == PAIRS and "sizes" in a.known:
        yield version_warning(a.op, "refuses groupListType 2 with the status 561103")
