"""How the matmul reads the operands that other calls prepare."""

from collections.abc import Iterator

import numpy as np

from davsim import Bytes, Descriptor, DType, Link, Part
from davsim_ops.quant.links import (
    ACTIVATION_PART,
    ACTIVATION_SCALE_PART,
    SCALE_PART,
    WEIGHT_PART,
    Y_SCALE_PART,
    fractal_layout,
    scale_layout,
)

from .arguments import Arguments
from .modes import A8W4_TCG, MX_A4W4, WORDS
from .numerics import y_scale_factors

MEANINGS = {
    "yscale-not-packed": "the words of yScale or x2Scale are not what aclnnTransQuantParam makes",
    "yscale-zero": "their factor is 0, and so is the output",
}

_SMALLEST_FLOAT_WORD = 1 << 23
"""A smaller word is a subnormal FP32 value, and far likelier a plain integer."""
_UNUSED_BITS = np.uint64(0xFFFF_801F_0000_0000)
"""Those of a word that hold neither the scale, nor the offset, nor the marker."""
_PACK_IT = "make it from FLOAT factors with aclnnTransQuantParamV2, or npu_trans_quant_param"
FIXES = {"yscale-not-packed": _PACK_IT, "yscale-zero": "for no scaling, pack factors of 1"}


def parts(a: Arguments) -> dict[str, Part]:
    """Say how an accepted call reads each operand.

    A gathered tensor is left out, because it does not lie as the kernel reads it.
    """
    if a.is_empty:
        return {}
    found = {"x2": _weight(a), "x2Scale": _weight_scale(a)}
    if a.mode is MX_A4W4:
        found |= _activation(a, WEIGHT_PART, SCALE_PART)  # A quantiser calls any FP4 a weight.
    elif a.mx:
        found |= _activation(a, ACTIVATION_PART, ACTIVATION_SCALE_PART)
    elif a.mode is A8W4_TCG:
        found["yScale"] = Part(Y_SCALE_PART, view=Descriptor.of(DType.UINT64, a.shapes["yScale"]))
    return {name: part for name, part in found.items() if name not in a.gathered}


def _activation(a: Arguments, kind: str, scale_kind: str) -> dict[str, Part]:
    """The parts of x1 and its scale. Their `item` keeps them apart from x2 and its scale."""
    kinds = {"x1": kind, "x1Scale": scale_kind}
    return {
        name: Part(each, view=Descriptor.of(a[name].dtype, a.shapes[name]), item=0)
        for name, each in kinds.items()
    }


def _weight(a: Arguments) -> Part:
    weight = Descriptor.of(a["x2"].dtype, a.shapes["x2"])
    if not a.nz:
        return Part(WEIGHT_PART, view=weight)
    layout = fractal_layout(a.c0, along_k=not a.k_major)
    return Part(WEIGHT_PART, layout, weight.as_nz(a.nz_format))


def _weight_scale(a: Arguments) -> Part:
    scale = Descriptor.of(a["x2Scale"].dtype, a["x2Scale"].shape)
    if scale.dtype in WORDS:
        return Part(Y_SCALE_PART, view=scale.replace(dtype=DType.UINT64))
    if scale.rank < 2 or 1 in scale.shape[:2]:
        return Part(SCALE_PART, view=scale)
    by_group = a.k_major or not a.mode.scales_turn
    return Part(SCALE_PART, scale_layout(by_group), scale)


def misread_words(name: str, data: Bytes) -> Iterator[Link]:
    """Yield a link if the UINT64 words of a scale are not packed scales, or are 0.

    The kernel takes the low half of each word for an FP32 value, whatever was meant.
    """
    words = data[: data.size // 8 * 8].view(np.uint64)
    is_zero = y_scale_factors(words) == 0
    is_integer = (words > 0) & (words < _SMALLEST_FLOAT_WORD)
    has_stray_bits = (words & _UNUSED_BITS) != 0
    if is_integer.any():
        message = (
            f"{name} holds plain integers, such as {words[is_integer][0]}, and not packed scales: "
            "the factor is 0, or all but 0"
        )
        yield Link("yscale-not-packed", message, _PACK_IT)
    elif has_stray_bits.all():
        message = f"{name}'s words, such as {words[0]:#x}, are no packed scales"
        if is_zero.all():
            message += ": they look like DOUBLE values, and the factor is 0"
        yield Link("yscale-not-packed", message, _PACK_IT, proven=bool(is_zero.all()))
    elif is_zero.any():
        message = f"{name} is 0 in {np.count_nonzero(is_zero):,} of {words.size:,} columns"
        hint = FIXES["yscale-zero"]
        yield Link("yscale-zero", message, hint, proven=bool(is_zero.all()))
