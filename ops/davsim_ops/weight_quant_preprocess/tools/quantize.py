"""From a float weight to the inputs of MM_A8F4_TCG or MM_MX_A8W4."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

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
)
from davsim_ops.dynamic_mx_quant.numerics import BLOCK, E8M0, NAN_SCALE, ROUND_MODES, Recipe
from davsim_ops.quant.operands import HALVES, exchange_mx

FP4_MAX = 6.0
_BLOCK_ELEMENTS = 1 << 17  # With larger scratch arrays, each block pays for fresh pages.
_FP4 = DType.FLOAT4_E2M1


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
    step = 2 * max(1, _BLOCK_ELEMENTS // (2 * k))  # Even, so that each block is whole bytes.

    def block(at: int) -> tuple[Bytes, Array]:
        values = exact_floats(channels[at : at + step], codes_of)
        if dtype is E8M0:
            return _mx_channels(values, round_mode)
        return _tcg_channels(values, min(group_size, k), dtype, codes_of)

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
        largest = np.abs(channels).max()
        raise InputError(f"the weight holds {largest}, for which there is no {E8M0} scale")
    return pack(recipe.values(x, scales), _FP4), scales


def exact_floats(block: Array, codes_of: DType | None) -> Array:
    """Give the exact values of a block, as float32 where that holds them."""
    if codes_of is DType.BF16:
        bits = block.astype(np.uint32, order="C")
        bits <<= np.uint32(16)
        return bits.view(np.float32)
    values = block if codes_of is None else decode(block, codes_of)
    narrow = np.can_cast(values.dtype, np.float32)
    return np.ascontiguousarray(values, np.float32 if narrow else np.float64)


def _tcg_channels(
    channels: Array, group_size: int, dtype: DType, source: DType | None
) -> tuple[Bytes, Array]:
    """Turn [n, K] floats into packed [n, K] codes and [n, G] scale codes."""
    n, k = channels.shape
    if k % group_size:
        channels = np.pad(channels, ((0, 0), (0, -k % group_size)))
    groups = channels.reshape(-1, group_size)
    magnitudes = np.abs(groups)
    largest = _row_maxima(magnitudes)
    if source is DType.BF16:
        places = (largest.view(np.uint32) >> 16).astype(np.intp)
        scale_codes, scales = (table.take(places) for table in _bf16_scales(dtype))
    else:
        scale_codes, scales = _scales_for(largest, dtype)
    if not np.isfinite(scales).all():
        raise InputError(f"the weight holds {largest.max()}, for which there is no {dtype} scale")
    # A scale times a tie of FP4 is a float32, so no other float32 divides to that tie.
    vanished = scales == 0
    magnitudes /= np.where(vanished, 1, scales)[:, None]
    codes = _magnitude_codes(magnitudes)
    codes += np.signbit(groups).view(np.uint8) * np.uint8(8)
    if vanished.any():
        codes[vanished] = 0
    return pack(codes.reshape(n, -1)[:, :k], _FP4), scale_codes.reshape(n, -1)


def _scales_for(largest: Array, dtype: DType) -> tuple[Array, Array]:
    """The codes and the values of the scales, for groups with these largest magnitudes."""
    with np.errstate(invalid="ignore"):
        codes = encode(largest.astype(np.float64) / FP4_MAX, dtype)
        return codes, decode(codes, dtype).astype(largest.dtype)


@cache
def _bf16_scales(dtype: DType) -> tuple[Array, Array]:
    """The same for every BF16 magnitude. Most models are BF16, and a look-up is quicker."""
    return _scales_for(exact_floats(np.arange(1 << 15, dtype=np.uint16), DType.BF16), dtype)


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
