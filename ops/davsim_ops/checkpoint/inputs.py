"""From a checkpoint's bytes to the inputs of one call."""

from collections import Counter
from functools import cache

import numpy as np

from davsim import (
    Array,
    Bytes,
    DType,
    Finding,
    InputError,
    StoredTensor,
    ceil_div,
    decode,
    encode,
    pack,
    transpose,
    unpack,
    value_table,
)
from davsim_ops.quant.operands import GROUP
from davsim_ops.weight_quant_preprocess import quantize

from .calls import Calls, Piece
from .families import E8M0, FP4
from .losses import fp8_losses
from .settings import finding


class Unconvertible(Exception):
    """The values of a weight, which no header shows, rule the flow out."""

    def __init__(self, violation: Finding) -> None:
        self.violation = violation


class Loader:
    """Maps one weight, for as long as its pieces are being cut."""

    def __init__(self, calls: Calls) -> None:
        self.weight, self.shape = calls.weight, calls.shape
        self.payloads = [tensor.payload() for tensor in calls.weight.tensors]

    def inputs(self, piece: Piece, losses: Counter[str]) -> dict[str, Bytes]:
        """The storages, under the op's names. What FP8 will lose of them is added to `losses`."""
        shape, scale = self.shape, self.weight.scale
        packed, scales = self._cut(piece, scale) if scale else self._quantized(piece)
        if shape.mx:  # MX scales go in pairs. Nothing reads the one that makes a count even.
            paired = np.pad(scales, ((0, 0), (0, 1))) if scales.shape[1] % 2 else scales
            return {"weight": packed, "weightScale": pack(paired, E8M0)}
        if self.weight.scale_dtype is E8M0:
            scales = _widened(scales, shape.scale_dtype)
        losses += fp8_losses(packed, shape.k, scales, shape.scale_dtype)
        scale_bytes = pack(scales, shape.scale_dtype)
        if shape.layout == "nz":
            packed = transpose(packed, (shape.n, shape.k), FP4)
            scale_bytes = transpose(scale_bytes, scales.shape, shape.scale_dtype)
        return {"weight": packed, "weightScale": scale_bytes}

    def _cut(self, piece: Piece, scale: StoredTensor) -> tuple[Bytes, Array]:
        """The packed [rows, K] codes, and the [rows, groups] scale codes."""
        weight, (data, scale_bytes) = self.weight, self.payloads
        stack = (weight.experts or 1, weight.n, -1)
        groups = slice(piece.k.start // GROUP, ceil_div(piece.k.stop, GROUP))
        scales = unpack(scale_bytes, scale.dtype or E8M0).reshape(stack)
        scales = scales[piece.experts, piece.n, groups]
        if weight.k % 2:  # Native FP4 can have rows that end inside a byte.
            packed = pack(unpack(data, FP4).reshape(stack)[piece.experts, piece.n], FP4)
        else:
            pairs = slice(piece.k.start // 2, piece.k.stop // 2)
            packed = data.reshape(stack)[piece.experts, piece.n, pairs].ravel()
        return packed, scales.reshape(-1, scales.shape[-1])

    def _quantized(self, piece: Piece) -> tuple[Bytes, Array]:
        weight, shape = self.weight, self.shape
        dtype = weight.data.dtype or DType.FLOAT
        codes = unpack(self.payloads[0], dtype).reshape(weight.data.shape or ())
        try:
            made = quantize(
                (codes.T if weight.stored_kn else codes)[piece.n, piece.k],
                axes="nk",
                layout="nz" if shape.mx else "nd",  # Either way, K runs fastest.
                scale_dtype=shape.scale_dtype,
                codes_of=dtype,
            )
        except InputError as error:
            raise Unconvertible(finding("weight-not-quantisable", str(error))) from None
        return made.weight_bytes, unpack(made.scale_bytes, shape.scale_dtype).reshape(shape.n, -1)


@cache
def _widening(dtype: DType) -> tuple[Array, int, int]:
    """The code in `dtype` of each MX scale, and the first and last of those that are exact."""
    codes = encode(value_table(E8M0), dtype)
    exact = np.flatnonzero(decode(codes, dtype) == value_table(E8M0))
    return codes, int(exact[0]), int(exact[-1])


def _widened(scales: Array, dtype: DType) -> Array:
    codes, first, last = _widening(dtype)
    low, high = int(scales.min()), int(scales.max())
    if first <= low and high <= last:
        return np.asarray(codes.take(scales))
    code = high if high > last else low
    is_nan = np.isnan(value_table(E8M0)[code])
    raise Unconvertible(
        finding(
            "scale-not-exact",
            f"the scale byte {code} is {'NaN' if is_nan else f'2^{code - 127}'}, and {dtype} "
            f"holds only the bytes {first} to {last}",
            "quantise this weight again" if is_nan else "use --scale-dtype bf16, or --flow mx",
        )
    )
