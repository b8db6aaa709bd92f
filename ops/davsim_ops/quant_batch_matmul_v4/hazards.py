"""What to warn of, from descriptors alone: accepted but wrong calls, and CANN versions."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from davsim import DType, Finding, Format, Violation, nz_storage_shape

from .arguments import C0, CARRIED, Arguments
from .rules import ND_INPUTS, one_row


class Caution(NamedTuple):
    id: str
    meaning: str
    find: Callable[[Arguments], Iterator[tuple[str, str]]]
    """The message and the hint of each occurrence."""
    hazard: bool = True


def _scale_transposed(a: Arguments) -> Iterator[tuple[str, str]]:
    rows, columns, *_ = a["x2Scale"].shape
    if rows == columns > 1 and ("x2" in a.exchanged) != ("x2Scale" in a.exchanged):
        one, other = ("x2", "x2Scale") if "x2" in a.exchanged else ("x2Scale", "x2")
        yield (
            f"{one} is transposed and {other} is not; the scale is square ({rows} by {rows}), so "
            "the call passes and uses it transposed",
            "give x2Scale the axis order and the transposition of x2",
        )


def _read_as_nd(a: Arguments) -> Iterator[tuple[str, str]]:
    for name in ND_INPUTS if a.nz else ("x2", *ND_INPUTS):
        if (tensor := a.given.get(name)) and tensor.format.private:
            yield f"{name} is {tensor.format}, and its bytes are read as ND", f"pass {name} in ND"


def _block_order(a: Arguments) -> Iterator[tuple[str, str]]:
    x2 = a["x2"]
    needed = nz_storage_shape(x2.shape, C0)
    if a.nz and (x2.storage_shape[-4:] != needed or x2.c0_axis == -2):
        along, across = "NK" if a.k_major else "KN"
        found = (
            f"was written with C0 along {across}"
            if x2.c0_axis == -2
            else f"has the storage {list(x2.storage_shape)}"
        )
        yield (
            f"x2 {found}, and is read as {list(needed)} with C0 = {C0} along {along}",
            f"cast the dense [{across}, {along}] weight to {Format.FRACTAL_NZ_C0_32}",
        )


def _strided_y_scale(a: Arguments) -> Iterator[tuple[str, str]]:
    if a.nz and "yScale" in a.given and not a["yScale"].dense:
        message = f"yScale has the strides {list(a['yScale'].strides)}, and is read as dense"
        yield message, f"pass yScale as dense {list(a['yScale'].shape)}"


def _x2_offset(a: Arguments) -> Iterator[tuple[str, str]]:
    offset, hint = a["x2"].offset, "pass x2 with offset 0, and move its address"
    if "carrier" in a.known and offset:
        yield f"x2's offset of {offset} words is not multiplied by {CARRIED}", hint
    elif offset % 2:
        yield f"x2's offset of {offset} FP4 values is rounded down to a whole byte", hint


def _rewritten(a: Arguments) -> Iterator[tuple[str, str]]:
    if a.nz and (swaps := "x2" in a.exchanged) | ("carrier" in a.known):
        yield (
            f"in C, the call rewrites the caller's x2 descriptor to {a['x2']}"
            + ", so a second call with it fails x2-transposition" * swaps,
            "create x2's aclTensor again for each call",
        )


CAUTIONS = (
    Caution(
        "scale-transposed",
        "a square x2Scale is not transposed as x2 is, and so is used transposed",
        _scale_transposed,
    ),
    Caution("private-format-read-as-nd", "a tiled input is read as ND", _read_as_nd),
    Caution(
        "nz-block-order",
        "x2's storage has the right size, but another block order or C0",
        _block_order,
    ),
    Caution("yscale-strides-ignored", "WeightNz reads a strided yScale as dense", _strided_y_scale),
    Caution("x2-offset-misread", "x2's offset is odd, or counts carrier words", _x2_offset),
    Caution(
        "x2-descriptor-rewritten",
        "WeightNz changes a transposed or FLOAT x2's descriptor in place",
        _rewritten,
        hazard=False,
    ),
)


def cautions(a: Arguments) -> Iterator[Finding]:
    """For a call that passes the host's checks."""
    for each in CAUTIONS:
        for message, hint in each.find(a):
            yield Finding(a.op, each.id, message, hint, each.hazard)


VERSION_DEPENDENT = "cann-version"
"""The id of the warning that another version of CANN judges a call otherwise."""
_OLDER = "CANN of August 2026"


def version_notes(a: Arguments, violations: Sequence[Violation]) -> Iterator[Finding]:
    """davsim follows the newest source. Where that of August 2026 judges otherwise, say so."""
    broken = {each.finding.rule for each in violations}
    y_scale = a.given.get("yScale")
    differences = {
        "accepts an x2Scale whose dtype is not out's, reads its bits as out's dtype, and gives "
        "wrong results": "tcg-x2scale-matches-out" in broken and "tcg-x2scale-dtype" not in broken,
        "accepts an x2Offset here, and does not apply it": a.nz and "x2offset-null" in broken,
        "accepts a FLOAT8_E5M2 x1 here, but has no kernel for it": (
            not a.nz and "x1-dtype" in broken
        ),
        "refuses this x2Scale under scale-mode, with the same status": (
            "tcg-x2scale-dtype" in broken
        ),
        "holds an INT64 yScale to tiling-yscale-storage too, and this one fails it": (
            a.nz and y_scale and y_scale.dtype is DType.INT64 and not one_row(y_scale.storage_shape)
        ),
    }
    for difference, applies in differences.items():
        if applies:
            message = f"the verdict depends on the CANN version: {_OLDER} {difference}"
            yield Finding(a.op, VERSION_DEPENDENT, message)
