"""What to warn of, from descriptors alone: accepted but wrong calls, and CANN versions."""

from collections.abc import Iterator
from math import prod

from davsim import DType, Finding, nz_storage_shape
from davsim_ops.quant.causes import with_causes
from davsim_ops.quant.checks import WarningKind, find_warnings, version_warning
from davsim_ops.quant.operands import VALUES_PER_WORD

from . import fixes
from .arguments import Arguments
from .causes import missing_cast_causes
from .modes import INT4_KG, INT8_GB, SCALE_OF
from .rules.a8w4 import is_one_row


def _is_square(a: Arguments, name: str) -> bool:
    return name in a.given and a[name].rank > 1 and a[name].shape[0] == a[name].shape[1] > 1


def _scale_transposed(a: Arguments) -> Iterator[tuple[str, str]]:
    if not a.mode.scales_turn:
        yield from _group_table_transposed(a)
        return
    for operand, scale in SCALE_OF.items():
        if _is_square(a, scale) and (operand in a.exchanged) != (scale in a.exchanged):
            one, other = (operand, scale) if operand in a.exchanged else (scale, operand)
            rows = a[scale].shape[0]
            yield (
                f"{one} is transposed and {other} is not; the scale is square ({rows} by {rows}), "
                "so the call passes and uses it transposed",
                f"give {scale} the axis order and the transposition of {operand}",
            )


def _group_table_transposed(a: Arguments) -> Iterator[tuple[str, str]]:
    """INT4_KG reads its scale and its offset as [groups, N], whatever x2's flag is."""
    for name in ("x2Scale", "x2Offset"):
        if a.mode is INT4_KG and _is_square(a, name) and name in a.exchanged:
            message = f"{name} is square and transposed, so the call passes and uses it transposed"
            yield message, f"pass {name} as dense {list(a[name].shape)}"


def _read_as_nd(a: Arguments) -> Iterator[tuple[str, str]]:
    names = a.nd_inputs if a.nz else ["x2", *a.nd_inputs]
    for name in names:
        format = a.given[name].format
        if format.private:
            yield f"{name} is {format}, and its bytes are read as ND", f"pass {name} in ND"


def _written_as_nd(a: Arguments) -> Iterator[tuple[str, str]]:
    if a["out"].format.private:
        yield f"out is {a['out'].format}, and its bytes are written as ND", "pass out in ND"


def _block_order(a: Arguments) -> Iterator[tuple[str, str]]:
    if not a.nz:
        return
    x2 = a["x2"]
    needed = nz_storage_shape(x2.shape, a.c0)
    along, across = ("N", "K") if a.k_major else ("K", "N")
    if x2.c0_axis == -2:
        found = f"was written with C0 along {across}"
    elif x2.storage_shape[-4:] != needed:
        found = f"has the storage {list(x2.storage_shape)}"
    else:
        return
    yield (
        f"x2 {found}, and is read as {list(needed)} with C0 = {a.c0} along {along}",
        f"cast the dense [{across}, {along}] weight to {a.nz_format}",
    )


def _y_scale_dropped(a: Arguments) -> Iterator[tuple[str, str]]:
    if not a.mode.a8w4 and "yScale" in a.given and not a["yScale"].empty:
        hint = "pass null for yScale" + fixes.instead_of(a, "yScale")
        yield f"{a.mode.name} accepts a yScale on this entry, and does not apply it", hint


def _short_scale(a: Arguments) -> Iterator[tuple[str, str]]:
    if a.mx and a["x2Scale"].shape != a.shapes["x2Scale"]:
        needed = prod(a.shapes["x2Scale"])
        if a["x2Scale"].numel < needed:
            yield (
                f"x2Scale is {fixes.shape_as_checked(a, 'x2Scale')}, which the checks let "
                f"through; the kernel reads {needed} codes, and it has {a['x2Scale'].numel}",
                fixes.reshape(a, "x2Scale"),
            )


def _groups_as_given(a: Arguments) -> Iterator[tuple[str, str]]:
    if a.mode is INT8_GB and a.given_groups != a.mode.groups:
        yield (
            f"tiling takes only (M, N, K) = {tuple(a.mode.groups)}; it logs an error, goes on, "
            f"and hands the kernel {tuple(a.given_groups)}",
            fixes.set_group_size(a) + ", with one row of scales for each row of x1",
        )


def _strided_y_scale(a: Arguments) -> Iterator[tuple[str, str]]:
    if a.nz and a.mode.a8w4 and "yScale" in a.given and not a["yScale"].dense:
        message = f"yScale has the strides {list(a['yScale'].strides)}, and is read as dense"
        yield message, f"pass yScale as dense {list(a['yScale'].shape)}"


def _x2_offset(a: Arguments) -> Iterator[tuple[str, str]]:
    offset, hint = a["x2"].offset, "pass x2 with offset 0, and move its address"
    if "carrier" in a.known and offset:
        yield f"x2's offset of {offset} words is not multiplied by {VALUES_PER_WORD}", hint
    else:
        yield from _half_byte_offset(a, "x2")


def _half_byte_offset(a: Arguments, name: str) -> Iterator[tuple[str, str]]:
    tensor = a[name]
    if tensor.dtype.bits == 4 and tensor.offset % 2:
        values = "INT4" if tensor.dtype is DType.INT4 else "FP4"
        yield (
            f"{name}'s offset of {tensor.offset} {values} values is rounded down to a whole byte",
            f"pass {name} with offset 0, and move its address",
        )


def _rewritten(a: Arguments) -> Iterator[tuple[str, str]]:
    if a.nz and ("x2" in a.exchanged or "carrier" in a.known):
        message = f"in C, the call rewrites the caller's x2 descriptor to {a['x2']}"
        if "x2" in a.exchanged:
            outcome = "fails x2-transposition" if a.mode.a8w4 else "reads the weight transposed"
            message += f", so a second call with it {outcome}"
        yield message, "create x2's aclTensor again for each call"


_UNDEFINED = (
    WarningKind(
        "x2scale-short",
        "an MX x2Scale with a size of 1 passes, and the kernel reads past its end",
        _short_scale,
    ),
    WarningKind(
        "group-size-not-tiled",
        "INT8_GB passes with a groupSize that is inferred or has M = 128, and tiling misreads it",
        _groups_as_given,
    ),
)
"""The hazards after which no result can be given."""
WARNING_KINDS: tuple[WarningKind[Arguments], ...] = (
    WarningKind(
        "scale-transposed",
        "a square scale is not transposed as its operand is, and so is used transposed",
        _scale_transposed,
    ),
    WarningKind("private-format-read-as-nd", "a tiled input is read as ND", _read_as_nd),
    WarningKind("private-format-written-as-nd", "a tiled out is written as ND", _written_as_nd),
    WarningKind(
        "yscale-ignored", "WeightNz drops a yScale in MX_A8W8 and MX_A4W4", _y_scale_dropped
    ),
    *_UNDEFINED,
    WarningKind(
        "nz-block-order",
        "x2's storage has the right size, but another block order or C0",
        _block_order,
    ),
    WarningKind(
        "yscale-strides-ignored", "WeightNz reads a strided yScale as dense", _strided_y_scale
    ),
    WarningKind("x2-offset-misread", "x2's offset is odd, or counts carrier words", _x2_offset),
    WarningKind(
        "x1-offset-misread", "a 4-bit x1 has an odd offset", lambda a: _half_byte_offset(a, "x1")
    ),
    WarningKind(
        "x2-descriptor-rewritten",
        "WeightNz changes a transposed or FLOAT x2's descriptor in place",
        _rewritten,
        hazard=False,
    ),
)


def warnings_of(a: Arguments) -> tuple[Finding, ...]:
    """The warnings for a call that passes the host's checks, with any likely cause."""
    found = tuple(find_warnings(WARNING_KINDS, a))
    return with_causes(found, missing_cast_causes(a)) if found else ()


def why_undefined(a: Arguments) -> str | None:
    """Why a call that passes the host's checks has no defined result, if it has none."""
    return next((each.message for each in find_warnings(_UNDEFINED, a)), None)


def version_warnings(a: Arguments) -> Iterator[Finding]:
    """Warn where the source of August 2026 judges the call otherwise. davsim follows the newest."""

    find_differences = _a8w4_differences if a.mode.a8w4 else _same_width_differences
    for difference in find_differences(a, a.broken):
        yield version_warning(a.op, difference)


def _same_width_differences(a: Arguments, broken: set[str]) -> Iterator[str]:
    if a.nz and a.is_empty and a.m > 0 and not broken:
        yield "has no shortcut for N = 0 on this entry, and refuses the call"
    if a.mode is INT8_GB and "bias-dtype" in broken:
        yield "lacks this early check of the bias, so it may name another rule, or none"


def _a8w4_differences(a: Arguments, broken: set[str]) -> Iterator[str]:
    if "tcg-x2scale-matches-out" in broken and "tcg-x2scale-dtype" not in broken:
        yield (
            "accepts an x2Scale whose dtype is not out's, reads its bits as out's dtype, and gives "
            "wrong results"
        )
    if a.nz and "x2offset-null" in broken:
        yield "accepts an x2Offset here, and does not apply it"
    if not a.nz and "x1-dtype" in broken:
        yield "accepts a FLOAT8_E5M2 x1 here, but has no kernel for it"
    if "tcg-x2scale-dtype" in broken:
        yield "refuses this x2Scale under scale-mode, with the same status"
    y_scale = a.given.get("yScale")
    if a.nz and y_scale and y_scale.dtype is DType.INT64 and not is_one_row(y_scale.storage_shape):
        yield "holds an INT64 yScale to tiling-yscale-storage too, and this one fails it"
