"""The value that the cube multiplies by, for each scale and each of the 16 FP4 codes."""

from functools import cache
from typing import NamedTuple

import numpy as np

from davsim import Array, DType, encode, value_table
from davsim_ops.quant.weights import values_of

from .modes import E4M3, E8M0, FP4

FP8_LIMIT = 464
"""The largest magnitude that still rounds to FLOAT8_E4M3FN's 448."""
FP8_LARGEST = 448
Y_SCALE_DROPPED = np.uint64(0x1FFF)
"""The fixpipe reads a sign, 8 exponent bits and 10 fraction bits of each word."""


class WeightTable(NamedTuple):
    """The dequantised weights, and which overflow FP8 or become 0. Each is [scale, FP4 code]."""

    values: Array
    overflows: Array
    flushed: Array


def unrounded_weights(scale_codes: Array, dtype: DType) -> Array:
    """Each scale times each FP4 value."""
    with np.errstate(invalid="ignore"):
        return np.outer(values_of(scale_codes, dtype), value_table(FP4))


def weight_table(scale_codes: Array, dtype: DType) -> WeightTable:
    """Tabulate the dequantised weights, by scale and by FP4 code.

    MX scales exactly. T-CG rounds twice: to the scale's dtype, and then to FP8.
    """
    exact = unrounded_weights(scale_codes, dtype)
    if dtype is E8M0:
        return WeightTable(exact, *np.zeros((2, *exact.shape), bool))
    products = encode(exact, dtype)
    values, overflows = (table.take(products) for table in _casts_to_fp8(dtype))
    return WeightTable(values, overflows, (values == 0) & (exact != 0))


@cache
def _casts_to_fp8(dtype: DType) -> tuple[Array, Array]:
    """For each code of a 16-bit dtype: its value once rounded to FP8, and whether it overflows."""
    values = values_of(np.arange(1 << 16), dtype)
    return values_of(encode(values, E4M3), E4M3), np.abs(values) > FP8_LIMIT


def y_scale_factors(words: Array) -> Array:
    """The factor that the fixpipe reads from each 64-bit word of yScale."""
    return values_of((words & ~Y_SCALE_DROPPED).astype(np.uint32), DType.FLOAT)


def saturated(table: WeightTable, scale_codes: Array, dtype: DType) -> Array:
    """The values on a device whose cast to FP8 saturates, and turns NaN into 0."""
    signs = np.sign(unrounded_weights(scale_codes, dtype))
    return np.where(table.overflows, signs * FP8_LARGEST, np.nan_to_num(table.values))
