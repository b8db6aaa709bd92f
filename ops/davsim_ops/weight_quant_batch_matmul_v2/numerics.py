"""The value of an MX scale, and the results that a device may give beside the reference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from davsim import Array, DType, Variant, encode
from davsim_ops.quant.affine import OVERFLOW, AffineWeight, largest, value_of_code
from davsim_ops.quant.product import BlockedProduct

from .arguments import E8M0

A16Product = BlockedProduct[AffineWeight]

_BF16_FRACTION_BITS = 7
_MX_EDGE_CODES = (0, 255)


def _rounded(values: Array, dtype: DType) -> Array:
    return np.asarray(value_of_code(dtype)[encode(values, dtype)])


@cache
def mx_scales(half: DType) -> Array:
    """The value of each E8M0 code. The kernel shifts it into a BF16, so 0 is 0 and 255 infinity."""
    return _rounded(value_of_code(DType.BF16)[np.arange(256) << _BF16_FRACTION_BITS], half)


def is_mx(weight: AffineWeight) -> bool:
    """Whether a weight's scales are E8M0 codes."""
    return weight.scale_values.size == 1 << E8M0.bits


def with_weight(product: A16Product, **changes: object) -> A16Product:
    """The same product, with some fields of its weight changed."""
    return replace(product, weight=replace(product.weight, **changes))  # type: ignore[arg-type]


def behaviours(product: A16Product) -> Iterator[Variant]:
    """Yield each result that a correct device may give, the reference first.

    Yield nothing if the reference is the only one.
    """
    others = [*_as_the_golden(product), *_saturating(product)]
    if others:
        seen = "weights are rounded as in upstream's kernel, and an overflow gives infinity"
        yield Variant("as-the-kernel", seen, product.estimate)
        yield from others


def _as_the_golden(product: A16Product) -> Iterator[Variant]:
    """Yield the results of upstream's golden script, where it differs from the kernel."""
    weight, half = product.weight, product.dtype
    if weight.offsets is not None and weight.sum_dtype is not half:
        seen = "w + offset is rounded to BF16 before it is scaled, as in upstream's golden"
        yield Variant("as-the-golden", seen, with_weight(product, sum_dtype=half).estimate)
    if is_mx(weight) and np.isin(_MX_EDGE_CODES, weight.scales.distinct()).any():
        golden = with_weight(product, scale_values=_rounded(value_of_code(E8M0), half))
        seen = "the MX codes 0 and 255 are 2^-127 and NaN, as in upstream's golden"
        yield Variant("as-the-golden", seen, golden.estimate)


def _saturating(product: A16Product) -> Iterator[Variant]:
    """Yield the results of a device whose overflows saturate.

    Control bits of unknown state decide that, for the vector unit and for the fixpipe.
    """
    if not _may_overflow(product):
        return
    weight, limit = product.weight, largest(product.dtype)
    result = np.empty(product.shape, np.uint16)
    has_infinite_weights = product.write(result)[OVERFLOW] > 0
    if np.isinf(value_of_code(product.dtype)[result]).any():
        yield Variant("result-saturates", "y saturates", partial(_clipped, product))
    if has_infinite_weights or (is_mx(weight) and np.isinf(_scales_in_use(weight)).any()):
        scales = np.clip(weight.scale_values, -limit, limit)
        saturated = with_weight(product, saturates=True, scale_values=scales)
        yield Variant("weights-saturate", "weights that overflow saturate", saturated.estimate)
        seen = "weights that overflow saturate, and so does y"
        yield Variant("weights-and-result-saturate", seen, partial(_clipped, saturated))


def _clipped(product: A16Product, columns: Array) -> tuple[Array, Array]:
    values, slack = product.estimate(columns)
    limit = largest(product.dtype)
    return np.clip(values, -limit, limit), slack


def _scales_in_use(weight: AffineWeight) -> Array:
    return np.asarray(weight.scale_values[weight.scales.distinct()])


def _peak(values: Array) -> float:
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0))


def _may_overflow(product: A16Product) -> bool:
    """Whether a weight or a sum may overflow, by a rough bound that costs no second product."""
    weight = product.weight
    peak = _peak(weight.weight_values)
    if weight.offsets is not None and weight.offset_values is not None:
        peak += _peak(weight.offset_values[weight.offsets.distinct()])
    peak *= _peak(_scales_in_use(weight))
    total = peak * product.depth * _peak(value_of_code(product.dtype)[product.x.codes])
    if product.bias is not None:
        total += _peak(product.bias)
    return not 2 * max(peak, total) < largest(product.dtype)
