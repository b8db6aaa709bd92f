"""Dequantises a weight of any dtype and group size as `(w + offset) * scale`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from davsim import Array, DType

from .weights import TILE_K, Columns, Scales, Weight, cuts, values_of

OVERFLOW, FLUSHED = "weights-overflow", "weights-flushed"
"""What `AffineWeight` counts: the weights that end as infinity, and those that rounding makes 0."""

_EXPONENT_BITS = 0x7F80_0000
_HALF_EXPONENTS = np.uint32((127 - 14) << 23), np.uint32((127 + 15) << 23)
"""The FP32 bits of the smallest and the largest power of two that is a normal FLOAT16."""
_TO_ROUNDING_TERM = 13 << 23 | 1 << 22
"""Added to the FP32 bits of a power of two, it multiplies by 1.5 * 2^13."""
_HALF_TO_FLOAT_RANGE = np.float32(2.0**112)


@cache
def value_of_code(dtype: DType) -> Array:
    """The value of each code of a dtype of at most 16 bits. All are exact as float32."""
    with np.errstate(invalid="ignore"):
        return values_of(np.arange(1 << dtype.bits), dtype).astype(np.float32)


def largest(dtype: DType) -> float:
    """The largest finite value of a dtype of at most 16 bits."""
    values = value_of_code(dtype)
    return float(values[np.isfinite(values)].max())


def round_in_place(values: Array, dtype: DType) -> None:
    """Round float32 values to FLOAT16 or BF16, ties to even. A zero may lose its sign.

    It is several times quicker than a cast there and back.
    """
    bits = values.view(np.uint32)
    if dtype is DType.BF16:
        carry = bits >> 16
        carry &= 1
        carry += 0x7FFF
        bits += carry
        bits &= 0xFFFF_0000
        return
    # In a sum with a term 2^13 times as large, FP32 itself drops the 13 bits that FLOAT16 lacks.
    term = bits & _EXPONENT_BITS
    term.clip(*_HALF_EXPONENTS, out=term)
    term += _TO_ROUNDING_TERM
    values += term.view(np.float32)
    values -= term.view(np.float32)
    values *= _HALF_TO_FLOAT_RANGE  # What is too large for FLOAT16 becomes infinite.
    values *= 1 / _HALF_TO_FLOAT_RANGE


@dataclass(frozen=True, kw_only=True)
class AffineWeight(Weight):
    """A weight with one scale, and perhaps one offset, for each `group` rows of a column.

    Tables give the float32 value of each code. FP32 has more than twice the bits of a 16-bit
    float, so a sum or a product that is rounded again is the one that 16-bit arithmetic gives.
    """

    group: int
    """K, or more, for a scale per channel."""
    weight_values: Array
    scale_values: Array
    offsets: Scales | None = None
    offset_values: Array | None = None
    sum_dtype: DType = DType.FLOAT
    """What `w + offset` is rounded to."""
    dtype: DType = DType.FLOAT
    """What the product is rounded to."""
    saturates: bool = False
    """Whether an overflow gives the largest value, and not infinity."""

    def tiles(
        self, columns: Columns, depth: int, counts: Counter[str] | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield the dequantised columns in tiles along K, and count `OVERFLOW` and `FLUSHED`."""
        codes = self.packed.codes(columns)
        scales = _by_group(self.scales, self.scale_values, columns)
        offsets = None
        if self.offsets is not None and self.offset_values is not None:
            offsets = _by_group(self.offsets, self.offset_values, columns)
        for k in cuts(depth, TILE_K):
            # The mode "wrap" is quicker than checking bounds.
            tile = self.weight_values.take(codes[k], mode="wrap")
            if offsets is not None:
                tile += self._for_rows(offsets, k)
                self._round(tile, self.sum_dtype)
            factors = self._for_rows(scales, k)
            not_zero = (tile != 0) & (factors != 0)
            tile *= factors
            self._round(tile, self.dtype)
            if counts is not None:
                counts[FLUSHED] += int(np.count_nonzero(not_zero & (tile == 0)))
                counts[OVERFLOW] += int(np.count_nonzero(np.isinf(tile)))
            yield k, tile.astype(np.float64)

    def _for_rows(self, by_group: Array, k: slice) -> Array:
        if len(by_group) == 1:
            return by_group
        return by_group.take(np.arange(k.start, k.stop) // self.group, axis=0, mode="clip")

    def _round(self, tile: Array, dtype: DType) -> None:
        if dtype is DType.FLOAT:
            return
        round_in_place(tile, dtype)
        if self.saturates:
            np.clip(tile, -largest(dtype), largest(dtype), out=tile)


def _by_group(table: Scales, values: Array, columns: Columns) -> Array:
    """The values of some columns' scales or offsets, as [group, column]."""
    return np.asarray(values.take(table.by_line[columns].T, mode="wrap"))
