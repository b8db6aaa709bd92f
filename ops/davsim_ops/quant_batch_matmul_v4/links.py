"""How the matmul reads the operands that other calls prepare."""

from collections.abc import Iterator

import numpy as np

from davsim import Bytes, Descriptor, DType, Format, Link, Part
from davsim_ops.quant.links import (
    SCALE_BY_COLUMN,
    SCALE_BY_GROUP,
    SCALE_PART,
    WEIGHT_PART,
    Y_SCALE_PART,
    fractal_layout,
)

from .arguments import C0, Arguments
from .modes import FP4
from .numerics import y_scale_factors

MEANINGS = {
    "yscale-not-packed": "yScale's words are not what aclnnTransQuantParam makes",
    "yscale-zero": "yScale's factor is 0, and so is the output",
}

_SMALLEST_FLOAT_WORD = 1 << 23
"""A smaller word is a subnormal FP32 value, and far likelier a plain integer."""
_UNUSED_BITS = np.uint64(0xFFFF_801F_0000_0000)
"""Those of a word that hold neither the scale, nor the offset, nor the marker."""
_PACK_IT = "make it from FLOAT factors with aclnnTransQuantParamV2, or npu_trans_quant_param"


def parts(a: Arguments) -> dict[str, Part]:
    """For a call that passes the checks. A gathered tensor does not lie as the kernel reads it."""
    weight = Descriptor.of(FP4, a.shapes["x2"])
    scale = Descriptor.of(a["x2Scale"].dtype, a.shapes["x2Scale"])
    order = SCALE_BY_GROUP if a.k_major else SCALE_BY_COLUMN
    found = {
        "x2": Part(WEIGHT_PART, view=weight),
        "x2Scale": Part(SCALE_PART, order if 1 not in scale.shape[:2] else None, scale),
    }
    if a.nz:
        tiled = weight.as_nz(Format.FRACTAL_NZ_C0_32)
        found["x2"] = Part(WEIGHT_PART, fractal_layout(C0, along_k=not a.k_major), tiled)
    if not a.mx:
        found["yScale"] = Part(Y_SCALE_PART, view=Descriptor.of(DType.UINT64, a.shapes["yScale"]))
    return {name: part for name, part in found.items() if name not in a.gathered}


def misread_y_scale(data: Bytes) -> Iterator[Link]:
    """The kernel takes the low half of each word for an FP32 value, whatever was meant."""
    words = data[: data.size // 8 * 8].view(np.uint64)
    is_zero = y_scale_factors(words) == 0
    is_integer = (words > 0) & (words < _SMALLEST_FLOAT_WORD)
    has_stray_bits = (words & _UNUSED_BITS) != 0
    if is_integer.any():
        message = (
            f"yScale holds plain integers, such as {words[is_integer][0]}, and not packed scales: "
            "the factor is 0, or all but 0"
        )
        yield Link("yscale-not-packed", message, _PACK_IT)
    elif has_stray_bits.all():
        message = f"yScale's words, such as {words[0]:#x}, are no packed scales"
        if is_zero.all():
            message += ": they look like DOUBLE values, and the factor is 0"
        yield Link("yscale-not-packed", message, _PACK_IT, proven=bool(is_zero.all()))
    elif is_zero.any():
        message = f"yScale is 0 in {np.count_nonzero(is_zero):,} of {words.size:,} columns"
        hint = "for no scaling, pack factors of 1"
        yield Link("yscale-zero", message, hint, proven=bool(is_zero.all()))
