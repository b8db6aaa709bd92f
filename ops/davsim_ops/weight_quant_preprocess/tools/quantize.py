"""From a float weight to the inputs of MM_A8F4_TCG or MM_MX_A8W4."""

from dataclasses import dataclass
from functools import cache, reduce
from typing import Literal, NamedTuple

import numpy as np

from davsim import (
    Array,
    Bytes,
    Descriptor,
    DType,
    InputError,
    Shape,
    decode,
    encode,
    map_blocks,
    pack,
    transpose,
    unpack,
    value_table,
)
from davsim_ops.dynamic_mx_quant.numerics import BLOCK, E8M0, NAN_SCALE, ROUND_MODES, Recipe
from davsim_ops.quant.operands import HALVES, exchange_mx
from davsim_ops.quant.pages import keep_freed_pages

FP4_MAX = 6.0
_BLOCK_ELEMENTS = 1 << 17
_HALVES_BLOCK_ELEMENTS = 1 << 19  # With shorter passes, threads would wait for the GIL.
_FP4 = DType.FLOAT4_E2M1
_HALVES_IN_WORD = 4
_MAGNITUDES = 1 << 15
"""The codes of a 16-bit float that have no sign. They order as their values do."""


@dataclass(frozen=True)
class Quantized:
    """A [K, N] weight and its scale, each with its storage bytes.

    The scale is [ceil(K / group size), N], or for MX [ceil(K / 64), N, 2].
    """

    weight: Descriptor
    weight_bytes: Bytes
    scale: Descriptor
    scale_bytes: Bytes


def quantize(
    weight: Array,
    *,
    axes: Literal["kn", "nk"],
    layout: Literal["nz", "nd"] = "nz",
    group_size: int = 32,
    scale_dtype: DType | str = DType.BF16,
    codes_of: DType | None = None,
    round_mode: str = "rint",
) -> Quantized:
    """Quantise a float weight to FLOAT4_E2M1 codes, with one scale for each group along K.

    For T-CG the scale is absmax / 6. Both round to nearest even, and weights are divided by the
    scale as rounded. A `scale_dtype` of FLOAT8_E8M0 gives MX, as aclnnDynamicMxQuant makes it
    with `round_mode`.

    `axes` is "nk" for a torch Linear. `layout` names what the preprocessor will make of the
    result: for T-CG "nz" gives row-major tensors, and "nd" transposed ones. With `codes_of`,
    `weight` holds the bits of that dtype, and they are widened a block at a time.
    """
    dtype = DType.parse(scale_dtype)
    if axes not in ("kn", "nk") or layout not in ("nz", "nd"):
        raise InputError(f'axes is "kn" or "nk" and layout "nz" or "nd", not {axes!r}, {layout!r}')
    if weight.ndim != 2 or not weight.size:
        raise InputError(f"a weight to quantise is a matrix, not of shape {list(weight.shape)}")
    if dtype is E8M0:
        _require_mx(layout, group_size, round_mode)
    else:
        _require_tcg(dtype, group_size, round_mode)
    channels = weight if axes == "nk" else weight.T
    n, k = channels.shape
    group_size = min(group_size, k)
    by_thresholds = dtype in HALVES and codes_of in HALVES and group_size % _HALVES_IN_WORD == 0
    elements = _HALVES_BLOCK_ELEMENTS if by_thresholds else _BLOCK_ELEMENTS
    step = 2 * max(1, elements // (2 * k))  # Even, so that each block is whole bytes.
    keep_freed_pages(8 * min(elements, weight.size))

    def block(at: int) -> tuple[Bytes, Array]:
        if codes_of and by_thresholds:
            return _tcg_halves(channels[at : at + step], group_size, dtype, codes_of)
        values = exact_floats(channels[at : at + step], codes_of)
        if dtype is E8M0:
            return _mx_channels(values, round_mode)
        return _tcg_channels(values, group_size, dtype)

    blocks = map_blocks(block, range(0, n, step), weight.nbytes)
    packed, scales = (np.concatenate(part) for part in zip(*blocks, strict=True))
    if dtype is E8M0:  # The MX flow takes both transposed.
        pairs = Descriptor.of(E8M0, (n, scales.shape[1] // 2, 2))
        view = pairs.replace(shape=exchange_mx(pairs.shape), strides=exchange_mx(pairs.strides))
        return Quantized(Descriptor.of(_FP4, (n, k)).T, packed, view, pack(scales, E8M0))
    return Quantized(
        *_stored(packed, (n, k), _FP4, layout),
        *_stored(pack(scales, dtype), scales.shape, dtype, layout),
    )


def _require_tcg(dtype: DType, group_size: int, round_mode: str) -> None:
    if group_size < 1 or dtype not in HALVES:
        raise InputError(
            f"T-CG needs a positive group size and a FLOAT16 or BF16 scale, not {group_size} "
            f"and {dtype}; MX needs a {E8M0} scale"
        )
    if round_mode != "rint":
        raise InputError(f"the round mode {round_mode!r} is for MX, which has a {E8M0} scale")


def _require_mx(layout: str, group_size: int, round_mode: str) -> None:
    if layout != "nz":
        raise InputError("the preprocessor makes no ND weight for MX: leave out the layout")
    if group_size != BLOCK:
        raise InputError(f"MX has groups of {BLOCK}, not {group_size}")
    if round_mode not in ROUND_MODES[_FP4]:
        modes = ", ".join(ROUND_MODES[_FP4])
        raise InputError(f"the round mode is one of {modes}, not {round_mode!r}")


def _mx_channels(channels: Array, round_mode: str) -> tuple[Bytes, Array]:
    """Turn [n, K] floats into packed [n, K] codes and [n, 2 * pairs] scale codes."""
    recipe = Recipe(DType.FLOAT, _FP4, round_mode)
    with np.errstate(over="ignore"):  # The op takes no DOUBLE, so that is rounded first.
        x = channels.astype(np.float32, copy=False).view(np.uint32)
    scales = recipe.scales(x)
    if (scales == NAN_SCALE).any():
        raise _no_scale(np.abs(channels).max(), E8M0)
    return pack(recipe.values(x, scales), _FP4), scales


def exact_floats(block: Array, codes_of: DType | None) -> Array:
    """Give the exact values of a block, as float32 where that holds them."""
    if codes_of is DType.BF16:
        # Each code is widened two bytes further on, so it lands in a float's upper half.
        halves = np.empty(2 * block.size + 1, "<u2")
        halves[0] = 0
        halves[1:].view("<u4").reshape(block.shape)[:] = block
        return halves[:-1].view("<f4").reshape(block.shape)
    values = block if codes_of is None else decode(block, codes_of)
    narrow = np.can_cast(values.dtype, np.float32)
    return np.ascontiguousarray(values, np.float32 if narrow else np.float64)


def _tcg_channels(channels: Array, group_size: int, dtype: DType) -> tuple[Bytes, Array]:
    """Turn [n, K] floats into packed [n, K] codes and [n, G] scale codes."""
    n, k = channels.shape
    groups = _in_groups(channels, group_size)
    magnitudes = np.abs(groups)
    largest = _row_maxima(magnitudes)
    scale_codes, scales = _scales_for(largest, dtype)
    if not np.isfinite(scales).all():
        raise _no_scale(largest.max(), dtype)
    # A scale times a tie of FP4 is a float32, so no other float32 divides to that tie.
    vanished = scales == 0
    magnitudes /= np.where(vanished, 1, scales)[:, None]
    codes = _magnitude_codes(magnitudes)
    codes += np.signbit(groups).view(np.uint8) * np.uint8(8)
    if vanished.any():
        codes[vanished] = 0
    return pack(codes.reshape(n, -1)[:, :k], _FP4), scale_codes.reshape(n, -1)


def _tcg_halves(
    channels: Array, group_size: int, dtype: DType, source: DType
) -> tuple[Bytes, Array]:
    """Do what `_tcg_channels` does, on the codes of 16-bit floats. Most models are stored so.

    Nothing is widened or divided: an FP4 code is the number of thresholds that a magnitude reaches.
    """
    n, k = channels.shape
    groups = _in_groups(np.ascontiguousarray(channels, np.uint16), group_size)
    # NumPy is slow on short rows. So each long row here holds one word of every group.
    lanes = groups.view(np.uint64).T.copy().view(np.int16)
    codes = (lanes < 0).view(np.uint8) * np.uint8(8)
    lanes &= _MAGNITUDES - 1
    largest = reduce(np.maximum, lanes.max(axis=0).reshape(-1, _HALVES_IN_WORD).T).astype(np.intp)
    table = _halves_table(source, dtype)
    if largest.max() >= len(table.scale_codes):
        raise _no_scale(decode(largest.max(), source), dtype)
    for threshold in table.thresholds.take(largest, axis=1, mode="wrap").view(np.int16):
        codes += (lanes >= threshold).view(np.uint8)
    scale_codes = table.scale_codes.take(largest)
    if not scale_codes.all():
        codes.view(np.uint32)[:, scale_codes == 0] = 0
    packed = np.stack(list(pack(codes, _FP4).view(np.uint16).reshape(len(lanes), -1)), axis=1)
    weight = packed.view(np.uint8).reshape(-1)
    if k % group_size:
        weight = pack(unpack(weight, _FP4).reshape(n, -1)[:, :k], _FP4)
    return weight, scale_codes.reshape(n, -1)


class _HalvesTable(NamedTuple):
    """What follows from the code of a group's largest magnitude, as far as there is a scale."""

    scale_codes: Array
    thresholds: Array
    """[7, code]: the least magnitude's code that rounds to FP4's 1 to 7, four times in a word."""


@cache
def _halves_table(source: DType, dtype: DType) -> _HalvesTable:
    magnitudes = exact_floats(np.arange(_MAGNITUDES, dtype=np.uint16), source)
    magnitudes = magnitudes[np.isfinite(magnitudes)].astype(np.float64)
    scale_codes, scales = _scales_for(magnitudes, dtype)
    has_scale = np.isfinite(scales)
    fp4 = value_table(_FP4)
    thresholds = np.empty((7, np.count_nonzero(has_scale)), np.uint64)
    for code in range(1, 8):
        ties = scales[has_scale] * (fp4[code - 1] + fp4[code]) / 2
        # A tie goes to the even code.
        thresholds[code - 1] = np.searchsorted(magnitudes, ties, "right" if code % 2 else "left")
    return _HalvesTable(scale_codes[has_scale], thresholds * np.uint64(0x0001_0001_0001_0001))


def _in_groups(channels: Array, group_size: int) -> Array:
    """One row for each group. Zeros fill the last group of a channel."""
    missing = -channels.shape[1] % group_size
    if missing:
        channels = np.pad(channels, ((0, 0), (0, missing)))
    return channels.reshape(-1, group_size)


def _no_scale(largest: Array, dtype: DType) -> InputError:
    return InputError(f"the weight holds {largest}, for which there is no {dtype} scale")


def _scales_for(largest: Array, dtype: DType) -> tuple[Array, Array]:
    """The codes and the values of the scales, for groups with these largest magnitudes."""
    with np.errstate(invalid="ignore"):
        codes = encode(largest.astype(np.float64) / FP4_MAX, dtype)
        return codes, decode(codes, dtype).astype(largest.dtype)


def _row_maxima(magnitudes: Array) -> Array:
    """Find each row's largest value. Its bits order as it does, and are quicker to compare."""
    bits = magnitudes.reshape(-1).view(f"i{magnitudes.itemsize}")
    starts = np.arange(0, bits.size, magnitudes.shape[1])
    return np.asarray(np.maximum.reduceat(bits, starts).view(magnitudes.dtype))


def _magnitude_codes(magnitudes: Array) -> Array:
    """Round magnitudes to FP4 codes.

    FP4 counts in halves up to 2, in ones up to 4 and in twos up to 6, and the least count is the
    code. Adding a number whose last bit is worth one step rounds to that step, ties to even, and
    leaves the count in the low byte. No magnitude passes 9, since even a subnormal scale rounds
    down by at most a third.
    """
    codes = np.full(magnitudes.shape, 7, np.uint8)
    scratch = np.empty_like(magnitudes)
    whole_numbers_from = 2.0 ** np.finfo(magnitudes.dtype).nmant
    for step, first in ((0.5, 0), (1, 2), (2, 4)):
        np.add(magnitudes, magnitudes.dtype.type(step * (whole_numbers_from + first)), out=scratch)
        np.minimum(codes, scratch.view(f"u{scratch.itemsize}").astype(np.uint8), out=codes)
    return codes


def _stored(by_channel: Bytes, shape: Shape, dtype: DType, layout: str) -> tuple[Descriptor, Bytes]:
    view = Descriptor.of(dtype, shape).T
    if layout == "nd":
        return view, by_channel
    return view.as_dense(), transpose(by_channel, shape, dtype)
