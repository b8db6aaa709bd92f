"""From a float weight to the inputs of MM_A8F4_TCG."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from davsim import (
    Array,
    Bytes,
    Descriptor,
    DType,
    InputError,
    align,
    decode,
    encode,
    map_blocks,
    pack,
)

FP4_MAX = 6.0
_BLOCK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Quantized:
    """Two descriptors, [K, N] and [ceil(K / group size), N], each with its storage bytes."""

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
) -> Quantized:
    """FLOAT4_E2M1 codes, and one scale of absmax / 6 for each group along K.

    Both round to nearest even, and weights are divided by the scale as rounded. `axes` is "nk"
    for a torch Linear. `layout` names what the preprocessor will make of the result: "nz" gives
    row-major tensors, "nd" transposed ones.
    """
    dtype = DType.parse(scale_dtype)
    if axes not in ("kn", "nk") or layout not in ("nz", "nd"):
        raise InputError(f'axes is "kn" or "nk" and layout "nz" or "nd", not {axes!r}, {layout!r}')
    if weight.ndim != 2 or not weight.size:
        raise InputError(f"a weight to quantise is a matrix, not of shape {list(weight.shape)}")
    if group_size < 1 or dtype not in (DType.FLOAT16, DType.BF16):
        raise InputError(
            f"T-CG needs a positive group size and a FLOAT16 or BF16 scale, not {group_size} "
            f"and {dtype}"
        )
    channels = weight if axes == "nk" else weight.T
    n, k = channels.shape
    step = max(1, _BLOCK_ELEMENTS // k)
    blocks = map_blocks(
        lambda at: _quantize_channels(channels[at : at + step], min(group_size, k), dtype),
        range(0, n, step),
        weight.nbytes,
    )
    codes, scales = (np.concatenate(part) for part in zip(*blocks, strict=True))
    return Quantized(*_stored(codes, DType.FLOAT4_E2M1, layout), *_stored(scales, dtype, layout))


def _quantize_channels(channels: Array, group_size: int, dtype: DType) -> tuple[Array, Array]:
    """[n, K] floats to [n, K] codes and [n, G] scale codes."""
    n, k = channels.shape
    padded = np.zeros((n, align(k, group_size)))
    padded[:, :k] = channels
    groups = padded.reshape(n, -1, group_size)
    largest = np.abs(groups).max(axis=-1)
    scale_codes = encode(largest / FP4_MAX, dtype)
    scales = decode(scale_codes, dtype).astype(np.float64)[..., None]
    if not np.isfinite(scales).all():
        raise InputError(f"the weight holds {largest.max()}, for which there is no {dtype} scale")
    scaled = np.divide(groups, scales, out=np.zeros_like(groups), where=scales > 0)
    return encode(scaled, DType.FLOAT4_E2M1).reshape(n, -1)[:, :k], scale_codes


def _stored(by_channel: Array, dtype: DType, layout: str) -> tuple[Descriptor, Bytes]:
    if layout == "nd":
        return Descriptor.of(dtype, by_channel.shape).T, pack(by_channel, dtype)
    return Descriptor.of(dtype, by_channel.T.shape), pack(by_channel.T, dtype)
