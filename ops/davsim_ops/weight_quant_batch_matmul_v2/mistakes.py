"""The mistakes of an A16 kernel or golden. Each is the same product with one change."""

from dataclasses import replace

import numpy as np

from davsim import Array, DType, ceil_div
from davsim_ops.quant.affine import value_of_code
from davsim_ops.quant.mistakes import MISTAKES, Changes, Mistake
from davsim_ops.quant.operands import HALVES
from davsim_ops.quant.weights import Scales

from .arguments import FP4, FP8, INT4, INT8, group_sizes
from .numerics import A16Product, is_mx, with_weight

_LIKE_DTYPES = {4: (INT4, FP4), 8: (INT8, *FP8, DType.FLOAT8_E5M2)}
_MOST_GROUP_SIZES = 4


def _offset_missing(product: A16Product, _: Array) -> Changes:
    if product.weight.offsets is not None:
        yield "The offset was not added.", with_weight(product, offsets=None)


def _offset_subtracted(product: A16Product, _: Array) -> Changes:
    if product.weight.offsets is not None:
        negated = with_weight(product, offset_values=-value_of_code(product.dtype))
        yield "The offset was subtracted.", negated


def _offset_and_scale_exchanged(product: A16Product, _: Array) -> Changes:
    weight = product.weight
    if weight.offsets is not None:
        exchanged = with_weight(product, scales=weight.offsets, offsets=weight.scales)
        yield "The offset was taken for the scale, and the scale for the offset.", exchanged


def _unsigned(product: A16Product, _: Array) -> Changes:
    codes = np.arange(1 << product.weight.packed.bits, dtype=np.float32)
    yield "The weight's codes were read as unsigned.", with_weight(product, weight_values=codes)
    middle = codes.size // 2
    shifted = with_weight(product, weight_values=codes - middle)
    yield f"The weight's codes were read as unsigned, less {middle}.", shifted


def _weight_dtype_misread(product: A16Product, _: Array) -> Changes:
    for dtype in _LIKE_DTYPES[product.weight.packed.bits]:
        if value_of_code(dtype) is not product.weight.weight_values:
            misread = with_weight(product, weight_values=value_of_code(dtype))
            yield f"The bits of the weight were read as {dtype}.", misread


def _scale_dtype_misread(product: A16Product, _: Array) -> Changes:
    if not is_mx(product.weight):
        (other,) = set(HALVES) - {product.dtype}
        misread = with_weight(product, scale_values=value_of_code(other))
        yield f"The bits of the scales were read as {other}.", misread


def _not_rounded(product: A16Product, _: Array) -> Changes:
    wide = with_weight(product, sum_dtype=DType.FLOAT, dtype=DType.FLOAT)
    if is_mx(product.weight):
        wide = with_weight(wide, scale_values=value_of_code(DType.FLOAT8_E8M0))
    yield f"The scaled weights were not rounded to {product.dtype}.", wide


def _group_size_wrong(product: A16Product, _: Array) -> Changes:
    group = product.weight.group
    rows = ceil_div(product.depth, group)
    if rows > 1:
        sizes = (*group_sizes(product.depth, rows)[:_MOST_GROUP_SIZES], 2 * group, product.depth)
        for size in sizes:
            if size != group:
                yield f"Each scale was used for {size} rows.", with_weight(product, group=size)


def _one_scale(product: A16Product, _: Array) -> Changes:
    def first(table: Scales) -> Scales:
        return replace(table, stored=np.broadcast_to(table.stored[:1, :1], table.stored.shape))

    weight = product.weight
    offsets = weight.offsets and first(weight.offsets)
    changed = with_weight(product, scales=first(weight.scales), offsets=offsets)
    yield "The first scale was used for the whole weight.", changed


A16_MISTAKES = (
    *MISTAKES,
    Mistake("offset-missing", _offset_missing, "Check that the offset reaches the kernel."),
    Mistake(
        "offset-subtracted",
        _offset_subtracted,
        "The weight is (w + offset) * scale: the offset is minus the usual zero point.",
    ),
    Mistake(
        "offset-and-scale-exchanged",
        _offset_and_scale_exchanged,
        "The scale comes before the offset.",
    ),
    Mistake("weight-read-unsigned", _unsigned, "INT4 and INT8 are in two's complement."),
    Mistake("weight-dtype-misread", _weight_dtype_misread, "Check the dtype of the weight."),
    Mistake("scale-dtype-misread", _scale_dtype_misread, "Give the scale the dtype of x."),
    Mistake(
        "weight-not-rounded",
        _not_rounded,
        "The kernel rounds each scaled weight to x's dtype, and a golden must do so too.",
    ),
    Mistake("group-size-wrong", _group_size_wrong, "Check the group size that the kernel gets."),
    Mistake("scale-read-per-tensor", _one_scale, "Check the shape that the scale arrives with."),
)
