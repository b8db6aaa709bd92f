"""From a checkpoint's bytes to the operands of one call."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from davsim import (
    Array,
    Bytes,
    DType,
    Finding,
    InputError,
    ceil_div,
    decode,
    encode,
    pack,
    transpose,
    unpack,
    value_table,
)
from davsim_ops.quant.operands import GROUP
from davsim_ops.quant.weights import cuts
from davsim_ops.weight_quant_preprocess import quantize
from davsim_ops.weight_quant_preprocess.tools.y_scale import fitted_to_fp8

from ..calls import Route
from ..pieces import Piece, Source
from ..settings import finding
from ..shards import RankCut
from ..stored.families import E8M0, FP4
from .losses import Floats, Losses, is_lossless, losses_of

_E8M0_ONE = 127
_WIDENED_AT_ONCE = 1 << 16  # NumPy makes an index of 8 bytes for each.


class Unconvertible(Exception):
    """The values of a weight, which no header shows, rule the flow out."""

    def __init__(self, violation: Finding) -> None:
        self.violation = violation


class Operands(NamedTuple):
    """The storages that go into a call."""

    weight: Bytes
    scale: Bytes
    factors: Array | None
    """The values of yScale, if they are not all 1."""


class _Shard(NamedTuple):
    """The arrays are [experts, rows, ...]."""

    codes: Array
    """Bytes as they are stored. If an FP4 row ends inside a byte, each code has a byte."""
    scales: Array
    factors: Array | None = None


class Loader:
    """Cuts pieces out of the mapped files, and adds up what each stored weight loses."""

    def __init__(self, route: Route, fit_fp8: bool) -> None:
        self.route, self.fit_fp8 = route, fit_fp8
        self.losses: dict[str, Losses] = defaultdict(Losses)

    def operands(self, piece: Piece) -> Operands:
        route, k, n, experts = piece.shape
        grid = [self._row(row, is_one_of_many=len(piece.sources) > 1) for row in piece.sources]
        codes = _joined([[shard.codes for shard in row] for row in grid])
        scales = _joined([[shard.scales for shard in row] for row in grid])
        weight = pack(codes, FP4) if route.dtype is FP4 and k % 2 else codes.ravel()
        # MX scales go in pairs. Nothing reads the one that makes a count even.
        if route.mx and scales.shape[-1] % 2:
            scales = np.pad(scales, ((0, 0), (0, 0), (0, 1)))
        scale = pack(scales, route.scale_dtype)
        if route.k_first:
            weight = transpose(weight, (experts or 1, n, k), route.dtype)
            # A pair of MX scales moves as one, like a 16-bit scale.
            scale = transpose(scale, (experts or 1, n, scales[0, 0].nbytes // 2), DType.UINT16)
        return Operands(weight, scale, grid[0][0].factors)

    def _row(self, sources: Sequence[Source], is_one_of_many: bool) -> list[_Shard]:
        shards = [self._shard(source) for source in sources]
        if is_one_of_many:  # Each mapping holds a file open, and a layer has hundreds of experts.
            return [_Shard(shard.codes.copy(), shard.scales.copy()) for shard in shards]
        return shards

    def _shard(self, source: Source) -> _Shard:
        weight, dtype, floats = source.weight, self.route.scale_dtype, None
        if weight.scale:
            codes, scales = _stored(source)
            if self.route.mx:
                return _Shard(codes, scales)
            if weight.scale_dtype is E8M0:
                scales, possible = _widened(scales, dtype)
                if not self.fit_fp8 and is_lossless(possible, dtype):
                    self.losses[weight.name] += Losses()
                    return _Shard(codes, scales)
        else:
            floats = _floats(source)
            codes, scales = _quantized(floats, dtype, len(source.cut.experts))
        factors = None
        if self.fit_fp8:
            scales, factors = fitted_to_fp8(scales, dtype, group_axis=-1)
        by_row = scales.reshape(-1, scales.shape[-1])
        groups = _in_whole_groups(codes.reshape(len(by_row), -1), len(source.cut.k))
        self.losses[weight.name] += losses_of(groups, by_row, dtype, factors, floats)
        return _Shard(codes, scales, factors)


def _joined(grid: Sequence[Sequence[Array]]) -> Array:
    """Join each row along N, and stack the rows. One array alone is not copied."""
    if len(grid) == len(grid[0]) == 1:
        return grid[0][0]
    return np.block([[[array] for array in row] for row in grid])


def _taken(stack: Array, cut: RankCut, columns: slice, padding: int = 0) -> Array:
    """A cut of [experts, N, ...]. Rows past the end hold `padding`."""
    experts = stack[cut.experts.start : cut.experts.stop]
    taken = _joined([[experts[:, span.start : span.stop, columns] for span in cut.rows]])
    missing = cut.n - taken.shape[1]
    if missing:
        return np.pad(taken, ((0, 0), (0, missing), (0, 0)), constant_values=padding)
    return taken


def _stored(source: Source) -> tuple[Array, Array]:
    """The codes and the scales of a quantised weight's shard."""
    weight, cut = source
    assert weight.scale
    stack, data = (weight.experts or 1, weight.n, -1), weight.data.payload()
    if weight.dtype is not FP4:
        codes = _taken(data.reshape(stack), cut, slice(cut.k.start, cut.k.stop))
    elif weight.k % 2:  # Native FP4 can have rows that end inside a byte.
        codes = _taken(unpack(data, FP4).reshape(stack), cut, slice(cut.k.start, cut.k.stop))
    else:
        codes = _taken(data.reshape(stack), cut, slice(cut.k.start // 2, cut.k.stop // 2))
    scales = unpack(weight.scale.payload(), weight.scale.dtype or E8M0).reshape(stack)
    groups = slice(cut.k.start // GROUP, ceil_div(cut.k.stop, GROUP))
    return codes, _taken(scales, cut, groups, _E8M0_ONE if weight.scale_dtype is E8M0 else 0)


def _floats(source: Source) -> Floats:
    """A float weight's shard, with the rows of its experts one after the other."""
    weight, cut = source
    dtype, shape = weight.data.dtype or DType.FLOAT, weight.data.shape or ()
    stack = unpack(weight.data.payload(), dtype).reshape(-1, *shape[-2:])
    if weight.stored_kn:
        stack = stack.swapaxes(1, 2)
    taken = _taken(stack, cut, slice(cut.k.start, cut.k.stop))
    if weight.stored_kn:  # Turned once, and not for each pass over it.
        turned = taken.swapaxes(1, 2)
        taken = unpack(transpose(pack(turned, dtype), turned.shape, dtype), dtype)
    return Floats(taken.reshape(-1, len(cut.k)), dtype)


def _quantized(floats: Floats, dtype: DType, experts: int) -> tuple[Array, Array]:
    rows, k = floats.codes.shape
    try:
        made = quantize(
            floats.codes,
            axes="nk",
            layout="nz" if dtype is E8M0 else "nd",  # Either way, K runs fastest.
            scale_dtype=dtype,
            codes_of=floats.dtype,
        )
    except InputError as error:
        raise Unconvertible(finding("weight-not-quantisable", str(error))) from None
    stack = (experts, rows // experts, -1)
    codes = unpack(made.weight_bytes, FP4)[: rows * k] if k % 2 else made.weight_bytes
    scales = unpack(made.scale_bytes, dtype).reshape(stack)
    return codes.reshape(stack), scales[..., : ceil_div(k, GROUP)]


def _in_whole_groups(codes: Array, k: int) -> Array:
    """Packed rows whose last group is filled with zeros, which lose nothing."""
    if k % GROUP == 0:
        return codes
    if k % 2:
        return pack(np.pad(codes, ((0, 0), (0, -k % GROUP))), FP4).reshape(len(codes), -1)
    return np.pad(codes, ((0, 0), (0, -k % GROUP // 2)))


@cache
def _widening(dtype: DType) -> tuple[Array, int, int]:
    """The code in `dtype` of each MX scale, and the first and last of those that are exact."""
    codes = encode(value_table(E8M0), dtype)
    exact = np.flatnonzero(decode(codes, dtype) == value_table(E8M0))
    return codes, int(exact[0]), int(exact[-1])


def _widened(scales: Array, dtype: DType) -> tuple[Array, Array]:
    """MX scales as codes of `dtype`, and the code of each power of two in their range."""
    codes, first, last = _widening(dtype)
    low, high = int(scales.min()), int(scales.max())
    if first <= low and high <= last:
        narrow, wide = scales.reshape(-1), np.empty(scales.size, codes.dtype)
        for part in cuts(scales.size, _WIDENED_AT_ONCE):
            codes.take(narrow[part], out=wide[part], mode="wrap")
        return wide.reshape(scales.shape), codes[low : high + 1]
    code = high if high > last else low
    if np.isnan(value_table(E8M0)[code]):
        value, hint = "NaN", "quantise this weight again"
    else:
        value, hint = f"2^{code - _E8M0_ONE}", "use --scale-dtype bf16, or --flow mx"
    message = (
        f"the scale byte {code} is {value}, and {dtype} holds only the bytes {first} to {last}"
    )
    raise Unconvertible(finding("scale-not-exact", message, hint))
