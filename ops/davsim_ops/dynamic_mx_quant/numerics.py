"""The arithmetic of MX quantisation, on the codes of a [rows, K] matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TypeVar

import numpy as np

from davsim import Array, DType, ceil_div, map_blocks, value_table

BLOCK = 32
"""The elements of a row that share one scale."""
PAIR = 2 * BLOCK
"""Scales are stored in pairs, and one pair covers so many elements."""
NAN_SCALE = 255

E8M0, E2M1 = DType.FLOAT8_E8M0, DType.FLOAT4_E2M1
SOURCES = (DType.FLOAT16, DType.BF16, DType.FLOAT)
ROUND_MODES = {
    DType.FLOAT8_E5M2: ("rint",),
    DType.FLOAT8_E4M3FN: ("rint",),
    DType.FLOAT4_E2M1: ("rint", "round", "floor"),
    DType.FLOAT4_E1M2: ("rint", "round", "floor"),
}
"""For each dtype of y, the round modes that it takes."""
SCALE_ALGS = {
    DType.FLOAT8_E5M2: (0, 1),
    DType.FLOAT8_E4M3FN: (0, 1),
    DType.FLOAT4_E2M1: (0,),
    DType.FLOAT4_E1M2: (0,),
}
"""For each dtype of y, the scale algorithms that are modelled."""

_FRACTION_BITS = 23
_SMALLEST_NORMAL = np.float32(2.0**-126)
_TILE_ELEMENTS = 1 << 16

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Recipe:
    """How codes of the dtype `source` become scales, and codes of the dtype `target`."""

    source: DType
    target: DType
    round_mode: str = "rint"
    scale_alg: int = 0

    def scales(self, x: Array) -> Array:
        """The scale codes, [rows, 2 * pairs]. After an odd number of blocks the last is 0."""
        rows, k = x.shape
        scales = np.zeros((rows, 2 * ceil_div(k, PAIR)), np.uint8)

        def fill(tile: tuple[slice, slice], blocks: tuple[slice, slice]) -> None:
            scales[blocks] = self._scales_of(self._largest(x[tile]))

        _for_each_tile(x, fill)
        return scales

    def values(self, x: Array, scales: Array) -> Array:
        """The codes of y, one to a byte, under these scales."""
        y = np.empty(x.shape, np.uint8)
        table = _rounding_table(self.target, self.round_mode)

        def fill(tile: tuple[slice, slice], blocks: tuple[slice, slice]) -> None:
            scaled = self._scaled(x[tile], scales[blocks])
            if self.round_mode == "floor":  # However small a negative value is, it goes down.
                scaled[self._underflows(x[tile], scales[blocks])] = -_SMALLEST_NORMAL
            table.take(self._as_bf16(scaled), out=y[tile], mode="wrap")

        _for_each_tile(x, fill)
        return y

    def undecided(self, x: Array, scales: Array) -> Array:
        """Find the elements that a device may round to -0, and `values` rounds below 0."""
        if self.round_mode != "floor" or self.source is DType.FLOAT16:
            return np.empty(0, np.int64)

        def find(tile: tuple[slice, slice], blocks: tuple[slice, slice]) -> Array:
            rows, columns = self._underflows(x[tile], scales[blocks])
            return np.asarray((rows + tile[0].start) * x.shape[1] + columns + tile[1].start)

        return np.concatenate(_for_each_tile(x, find))

    def _floats(self, codes: Array) -> Array:
        if self.source is DType.BF16:
            bits = codes.astype(np.uint32)
            bits <<= np.uint32(16)
            return bits.view(np.float32)
        if self.source is DType.FLOAT16:
            return np.asarray(_float16_table().take(codes, mode="wrap"))
        return codes.view(np.float32)

    def _largest(self, x: Array) -> Array:
        """Each block's largest magnitude. Codes order as magnitudes do, with NaN at the top."""
        magnitudes = x & x.dtype.type(_sign_bit(self.source) - 1)
        return self._floats(np.maximum.reduceat(magnitudes, np.arange(0, x.shape[1], BLOCK), 1))

    def _scales_of(self, largest: Array) -> Array:
        top = _magnitudes(self.target)[-1]
        if self.scale_alg == 0:
            exponents = largest.view(np.int32) >> _FRACTION_BITS
            codes = np.maximum(exponents - int(np.log2(top)), 0)
        else:
            with np.errstate(invalid="ignore", under="ignore"):
                ratios = largest * np.float32(1 / top)
            exponents, fractions = np.divmod(ratios.view(np.int32), 1 << _FRACTION_BITS)
            # The ratio is rounded up to a power of two. The least one is half the least normal.
            at_a_power = np.where(exponents == 0, 1 << (_FRACTION_BITS - 1), 0)
            codes = exponents + (fractions > at_a_power)
        return np.where(np.isfinite(largest), codes, NAN_SCALE)

    def _factors(self, scales: Array, k: int) -> Array:
        return np.asarray(_factor_table(self.scale_alg).take(scales).repeat(BLOCK, 1)[:, :k])

    def _scaled(self, x: Array, scales: Array) -> Array:
        """Divide x by its scales. That is exact, but far below any target's smallest value."""
        with np.errstate(all="ignore"):
            return np.asarray(self._floats(x) * self._factors(scales, x.shape[1]))

    def _underflows(self, x: Array, scales: Array) -> tuple[Array, ...]:
        """The rows and columns of the negative values that scale to less than a normal number."""
        sign = _sign_bit(self.source)
        # The subtraction wraps round, so that the least result is the negative value nearest to 0.
        nearest = min(int((x - x.dtype.type(sign + 1)).min()) + 1, sign - 1)
        magnitude = self._floats(np.array([nearest], x.dtype)).item()
        if not magnitude * 2.0 ** (127 - int(scales.max())) < float(_SMALLEST_NORMAL):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        is_tiny = (x > sign) & (self._scaled(x, scales) > -_SMALLEST_NORMAL)
        return np.nonzero(is_tiny & (self._factors(scales, x.shape[1]) > 0))

    def _as_bf16(self, scaled: Array) -> Array:
        """Turn scaled values into BF16 codes in place, with the last bit set where bits are lost.

        Such a code lies on the same side of each FP8 or FP4 value, and of each tie, as the value.
        """
        bits = scaled.view(np.uint32)
        if self.source is not DType.BF16:
            carried = bits & np.uint32(0xFFFF)
            carried += np.uint32(0xFFFF)
            bits |= carried
        bits >>= np.uint32(16)
        return bits


def _sign_bit(dtype: DType) -> int:
    return 1 << (dtype.bits - 1)


def _for_each_tile(
    x: Array, work: Callable[[tuple[slice, slice], tuple[slice, slice]], _Result]
) -> list[_Result]:
    """Call `work` with the index of each cache-sized tile of x, and with that of its scales."""
    rows, k = x.shape
    height = max(1, _TILE_ELEMENTS // k)

    def at(corner: tuple[int, int]) -> _Result:
        row, start = corner
        band, stop = slice(row, row + height), min(k, start + _TILE_ELEMENTS)
        return work(
            (band, slice(start, stop)), (band, slice(start // BLOCK, ceil_div(stop, BLOCK)))
        )

    corners = product(range(0, rows, height), range(0, k, _TILE_ELEMENTS))
    return map_blocks(at, list(corners), x.nbytes)


@cache
def _float16_table() -> Array:
    """The value of each FLOAT16 code. A look-up is quicker than NumPy's own cast."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@cache
def _factor_table(scale_alg: int) -> Array:
    """What the kernel multiplies a block by, for each scale code. It is NaN for the NaN scale."""
    factors = (1 / value_table(E8M0)).astype(np.float32)
    if scale_alg == 0:
        factors[0] = 0
    return factors


@cache
def _magnitudes(dtype: DType) -> Array:
    """The finite values of the codes without a sign, which rise with the code."""
    values = value_table(dtype)[: _sign_bit(dtype)]
    return np.asarray(values[np.isfinite(values)])


@cache
def _rounding_table(target: DType, round_mode: str) -> Array:
    """For each BF16 code, the target's code: rounded and saturated, and 0 for a NaN."""
    grid, values = _magnitudes(target), value_table(DType.BF16)
    magnitudes, is_negative = np.abs(values), np.signbit(values)
    below = np.searchsorted(grid, magnitudes, side="right") - 1
    above = np.minimum(below + 1, grid.size - 1)
    ties = (grid[below] + grid[above]) / 2
    grows = {
        "rint": (magnitudes > ties) | ((magnitudes == ties) & (below % 2 == 1)),
        "round": magnitudes >= ties,
        "floor": is_negative & (magnitudes > grid[below]),
    }
    codes = np.where(grows[round_mode], above, below) | np.where(is_negative, _sign_bit(target), 0)
    return np.where(np.isnan(values), 0, codes).astype(np.uint8)
