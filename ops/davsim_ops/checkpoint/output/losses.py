"""Measures what a weight loses on its way to the matmul: to FP4, and for T-CG then to FP8."""

from dataclasses import dataclass
from math import gcd, isfinite, sqrt
from typing import NamedTuple

import msgspec
import numpy as np

from davsim import Array, DType, map_blocks
from davsim_ops.quant.operands import GROUP
from davsim_ops.quant.weights import cuts
from davsim_ops.quant_batch_matmul_v4.numerics import saturated, unrounded_weights, weight_table
from davsim_ops.weight_quant_preprocess.tools.quantize import exact_floats

OVERFLOW, FLUSHED = "fp8-overflow", "weights-flushed"
_GROUP_BYTES = GROUP // 2
_BLOCK_ELEMENTS = 1 << 19  # With shorter passes, threads would wait for the GIL.
_COUNTED_AT_ONCE = 1 << 17
_SUMMED_AT_ONCE = 512
_NIBBLES = np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1)
"""The two codes of each byte."""
_SAFE_TO_SQUARE = (2.0**-40, 2.0**40)
"""In float32."""


class Losses(msgspec.Struct, frozen=True):
    """Sums over the elements of a weight, so that those of its shards add up."""

    overflow: int = 0
    flushed: int = 0
    squares: float = 0.0
    """Of the stored values."""
    after_fp4: float = 0.0
    """The squares of the errors. It is 0 for a weight that is stored as FP4."""
    after_fp8: float = 0.0

    def __add__(self, other: "Losses") -> "Losses":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Losses(*(ours + theirs for ours, theirs in pairs))

    def relative(self, error: float) -> float | None:
        """The Frobenius norm of an error over that of the weight. None if a scale is not finite."""
        if not (isfinite(error) and isfinite(self.squares)):
            return None
        return sqrt(error / self.squares) if self.squares else 0.0


class Floats(NamedTuple):
    """A float weight [N, K], as the bits of its dtype."""

    codes: Array
    dtype: DType


@dataclass(frozen=True)
class _Tables:
    """What each FP4 code stands for under each scale of a weight. They are [scale, code]."""

    keys: Array
    """[N, groups]: each group's scale code, and above it the number of its column's factor."""
    starts: Array
    """For each key, where its scale starts in a table of 256 entries for each scale."""
    exact: Array
    rounded: Array
    """As the matmul multiplies by it. An overflow counts as the largest FP8 value."""
    overflows: Array
    flushed: Array

    @classmethod
    def of(cls, scales: Array, dtype: DType, factors: Array | None) -> "_Tables":
        keys, distinct = scales, np.ones(1)
        if factors is not None:
            distinct, which = np.unique(factors, return_inverse=True)
            keys = scales + (which.reshape(-1, 1) << dtype.bits)
        is_used = np.zeros(int(keys.max()) + 1, bool)
        for part in cuts(len(keys), max(1, _COUNTED_AT_ONCE // keys.shape[1])):
            is_used[keys[part].astype(np.intp)] = True  # Narrow indices are slow.
        which_factor, codes = np.divmod(np.flatnonzero(is_used), 1 << dtype.bits)
        table, by = weight_table(codes, dtype), distinct[which_factor, None]
        kind = np.min_scalar_type(len(codes) << 8)  # Narrow numbers are quicker to add.
        starts = np.zeros(len(is_used), kind)
        starts[is_used] = np.arange(len(codes)) << 8
        return cls(
            keys=keys,
            starts=starts,
            exact=unrounded_weights(codes, dtype) * by,
            rounded=saturated(table, codes, dtype) * by,
            overflows=table.overflows,
            flushed=table.flushed,
        )

    def byte_index(self, packed: Array, keys: Array) -> Array:
        """For each byte of some groups, its place in a table of 256 entries for each scale."""
        index = self.starts.take(keys.ravel(), mode="wrap").repeat(_GROUP_BYTES)
        index += packed.ravel()
        return np.asarray(index, np.intp)


def is_lossless(scales: Array, dtype: DType) -> bool:
    """Whether FP8 holds every FP4 value times each of these scale codes."""
    return np.array_equal(unrounded_weights(scales, dtype), weight_table(scales, dtype).values)


def losses_of(
    packed: Array, scales: Array, dtype: DType, factors: Array | None, source: Floats | None
) -> Losses:
    """Measure [N, groups * 16] packed codes under [N, groups] scale codes of `dtype`.

    `factors` are the N values of yScale, unless they are 1. `source` is what was quantised.
    """
    tables = _Tables.of(scales, dtype, factors)
    groups, keys = packed.reshape(-1, _GROUP_BYTES), tables.keys.ravel()
    if source is None:
        if np.array_equal(tables.exact, tables.rounded):
            return Losses()
        counts = _code_counts(groups, keys, tables)
        with np.errstate(invalid="ignore"):
            squares = float((counts * tables.exact**2).sum())
            errors = [0.0, float((counts * (tables.rounded - tables.exact) ** 2).sum())]
    else:
        loses = np.asarray((tables.overflows | tables.flushed).any(axis=1))
        at_risk = np.empty(0, np.intp)
        if loses.any():
            at_risk = np.flatnonzero(loses[tables.starts >> 8].take(keys))
        counts = _code_counts(groups.take(at_risk, 0), keys[at_risk], tables)
        squares, *errors = _squared_errors(packed, tables, source)
    overflow, flushed = counts[tables.overflows].sum(), counts[tables.flushed].sum()
    return Losses(int(overflow), int(flushed), squares, *errors)


def _code_counts(groups: Array, keys: Array, tables: _Tables) -> Array:
    """How often each code occurs under each scale."""
    scales = len(tables.exact)
    step = max(_COUNTED_AT_ONCE // _GROUP_BYTES, scales * _GROUP_BYTES)  # At least the result.
    by_byte = np.zeros(scales << 8, np.int64)
    for at in range(0, len(groups), step):
        index = tables.byte_index(groups[at : at + step], keys[at : at + step])
        by_byte += np.bincount(index, minlength=by_byte.size)
    by_nibbles = by_byte.reshape(scales, 16, 16)
    return np.asarray(by_nibbles.sum(axis=1) + by_nibbles.sum(axis=2))


def _squared_errors(packed: Array, tables: _Tables, source: Floats) -> list[float]:
    """The sums of squares of the source, of its error after FP4, and of its error after FP8."""
    n, k = source.codes.shape
    least, most = _SAFE_TO_SQUARE
    kind = np.float32 if least < np.abs(tables.exact).max() < most else np.float64
    stages = [tables.exact]
    if not np.array_equal(tables.exact, tables.rounded):
        stages.append(tables.rounded)
    by_byte = [stage.astype(kind).take(_NIBBLES, 1).reshape(-1, 2) for stage in stages]
    step = max(1, _BLOCK_ELEMENTS // k)

    def block(at: int) -> list[float]:
        band = slice(at, at + step)
        values: Array = exact_floats(source.codes[band], source.dtype).astype(kind, copy=False)
        if k % GROUP:
            values = np.pad(values, ((0, 0), (0, -k % GROUP)))
        values = values.reshape(-1)
        index = tables.byte_index(packed[band], tables.keys[band])
        sums = [_sum_of_squares(values)]
        for table in by_byte:
            errors: Array = table.take(index, 0, mode="wrap").ravel()
            errors -= values
            sums.append(_sum_of_squares(errors))
        return sums

    totals = np.sum(map_blocks(block, range(0, n, step), source.codes.nbytes), axis=0).tolist()
    return [totals[0], totals[1], totals[-1]]


def _sum_of_squares(values: Array) -> float:
    """Add up short runs first: a long sum in float32 drops its small terms."""
    runs = values.reshape(-1, 1, gcd(values.size, _SUMMED_AT_ONCE))
    return float((runs @ runs.swapaxes(1, 2)).sum(dtype=np.float64))
