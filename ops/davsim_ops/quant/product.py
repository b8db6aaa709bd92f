"""The reference value of a quantised matmul, and how far from it FP32 arithmetic may end."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from davsim import Array, DType, encode

from .operands import GROUP
from .weights import Columns, ScaledWeight, Scales, Weight, cuts, values_of

FP32_ROUNDING = 2.0**-24
"""The largest relative error of one FP32 operation."""

_MX_SHIFT = 64
"""MX A8W4 works on the weights and the bias divided by this, and multiplies at the end."""
_TILE_N = 256
_X_BLOCK_ELEMENTS = 1 << 22

_Weight = TypeVar("_Weight", bound=Weight)


@dataclass(frozen=True)
class Activations:
    """The codes of x [M, K], and any MX scales."""

    codes: Array
    dtype: DType
    scales: Scales | None = None

    def values(self, rows: slice | Array) -> Array:
        """Some rows as float64, with their scales applied."""
        values = values_of(self.codes[rows], self.dtype)
        if self.scales is not None:
            factors = values_of(self.scales.by_line[rows], DType.FLOAT8_E8M0)
            values *= factors.repeat(GROUP, axis=1)[:, : values.shape[1]]
        return values


@dataclass(frozen=True, kw_only=True)
class BlockedProduct(Generic[_Weight]):
    """`x @ weight * factors + bias`, summed in float64 tile by tile and rounded once."""

    x: Activations
    weight: _Weight
    dtype: DType
    """The output's."""
    depth: int
    """How many terms each sum has: K."""
    factors: Array | None = None
    bias: Array | None = None
    bias_error: Array | None = None
    """By how much the kernel's own rounding changes the bias. These three are [N]."""

    @property
    def shape(self) -> tuple[int, int]:
        """The result's: [M, N]."""
        return len(self.x.codes), self.weight.packed.n

    def write(self, result: Array) -> Counter[str]:
        """Fill the codes `result` [M, N]. Return how many weights each warning is about."""
        counts: Counter[str] = Counter()
        with np.errstate(all="ignore"):
            for rows in self._row_blocks():
                x = self.x.values(rows)
                total = np.zeros((len(x), self.shape[1]))
                counter = counts if rows.start == 0 else None  # Count each weight once.
                for columns in cuts(self.shape[1], _TILE_N):
                    for k, tile in self.weight.tiles(columns, self.depth, counter):
                        total[:, columns] += x[:, k] @ tile
                result[rows] = encode(self.finish(total, slice(None)), self.dtype)
        return counts

    def estimate(self, columns: Array) -> tuple[Array, Array]:
        """The unrounded values of some columns, and how far a device may be from each."""
        total, magnitude = np.zeros((2, self.shape[0], len(columns)))
        with np.errstate(all="ignore"):
            for rows in self._row_blocks():
                x = self.x.values(rows)
                size = np.abs(x)
                for part in cuts(len(columns), _TILE_N):
                    for k, tile in self.weight.tiles(columns[part], self.depth):
                        total[rows, part] += x[:, k] @ tile
                        magnitude[rows, part] += size[:, k] @ np.abs(tile)
            return self.finish(total, columns), self._slack(total, magnitude, columns)

    def finish(self, total: Array, columns: Columns) -> Array:
        """Apply the factors and the bias to the sums of some columns."""
        if self.factors is not None:
            total = total * self.factors[columns]
        if self.bias is not None:
            total = total + self.bias[columns]
        return total

    def _slack(self, total: Array, magnitude: Array, columns: Array) -> Array:
        """FP32 summation in any order is off by at most K roundings of the sum of magnitudes."""
        slack = self.depth * FP32_ROUNDING * magnitude
        if self.factors is not None:  # The product is rounded to FP32 too.
            slack = (slack + FP32_ROUNDING * np.abs(total)) * np.abs(self.factors[columns])
        if self.bias is not None:  # It is one more term of the sum.
            slack += self.depth * FP32_ROUNDING * np.abs(self.bias[columns])
        if self.bias_error is not None:
            slack += self.bias_error[columns]
        return slack

    def _row_blocks(self) -> list[slice]:
        m, n = self.shape
        return list(cuts(m, max(1, _X_BLOCK_ELEMENTS // max(n, self.x.codes.shape[1]))))


Product = BlockedProduct[ScaledWeight]
"""The product with a weight that is dequantised by one table."""


def mx_bias_error(bias: Array, dtype: DType) -> Array:
    """What the MX kernel loses of a bias, which it divides in the output's dtype."""
    with np.errstate(invalid="ignore"):
        kept = values_of(encode(bias / _MX_SHIFT, dtype), dtype) * _MX_SHIFT
        return np.asarray(np.abs(kept - bias))
