"""The value that the cube multiplies by, for each scale and each of the 16 FP4 codes."""

from typing import NamedTuple

import numpy as np

from davsim import Array, DType, decode, encode, value_table

from .modes import E4M3, E8M0, FP4

FP8_LIMIT = 464
"""The largest magnitude that still rounds to FLOAT8_E4M3FN's 448."""
Y_SCALE_DROPPED = np.uint64(0x1FFF)
"""The fixpipe reads a sign, 8 exponent bits and 10 fraction bits of each word."""


class WeightTable(NamedTuple):
    """Each array is [scale, FP4 code]."""

    values: Array
    overflows: Array
    flushed: Array


def values_of(codes: Array, dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN raises the flag.
        return decode(codes, dtype).astype(np.float64, copy=False)


def weight_table(scale_codes: Array, dtype: DType) -> WeightTable:
    """MX scales exactly. T-CG rounds twice: to the scale's dtype, and then to FP8."""
    with np.errstate(invalid="ignore"):
        exact = np.outer(values_of(scale_codes, dtype), value_table(FP4))
    if dtype is E8M0:
        return WeightTable(exact, *np.zeros((2, *exact.shape), bool))
    product = values_of(encode(exact, dtype), dtype)
    values = values_of(encode(product, E4M3), E4M3)
    return WeightTable(values, np.abs(product) > FP8_LIMIT, (values == 0) & (exact != 0))


def y_scale_factors(words: Array) -> Array:
    return values_of((words & ~Y_SCALE_DROPPED).astype(np.uint32), DType.FLOAT)
