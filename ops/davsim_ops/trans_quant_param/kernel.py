"""Packs scales into UINT64 words: 19 bits of the scale, 9 bits of the offset, and a marker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from davsim import Array, Bytes, Finding
from davsim_ops.quant.dense_kernel import DenseKernel

_KEPT, _SIGN, _EXPONENT = (np.uint32(bits) for bits in (0xFFFFE000, 0x80000000, 0x7F800000))
_DROPPED_BITS = 13
_MARKER = np.uint64(1 << 46)
_OFFSET_SHIFT, _OFFSET_BITS = np.uint64(37), 9

TRUNCATED = "yscale-truncated"
TRUNCATED_FIX = "use powers of two, or aclnnTransQuantParamV3 with roundMode 1"


def quant_words(scale: ArrayLike, offset: ArrayLike = 0, round_mode: int = 0) -> Array:
    """Code scales as the UINT64 words that a matmul reads.

    Mode 0 truncates the scale; mode 1 rounds it to nearest, ties to even.
    """
    values = np.asarray(scale, np.float32)
    bits = values.view(np.uint32)
    if round_mode:
        last_kept_bit = (bits >> _DROPPED_BITS) & 1
        rounded = bits + (~_KEPT >> 1) + last_kept_bit
        rounded = np.where(np.isnan(values), bits, rounded)
        bits = np.where(bits & _EXPONENT, rounded, bits & _SIGN)  # A subnormal becomes 0.
    limit = 1 << (_OFFSET_BITS - 1)
    whole = np.clip(np.rint(np.nan_to_num(offset)), -limit, limit - 1).astype(np.int64)
    field = (whole % (2 * limit)).astype(np.uint64) << _OFFSET_SHIFT
    return np.asarray((bits & _KEPT).astype(np.uint64) | _MARKER | field)


@dataclass(frozen=True, kw_only=True)
class TransQuantParam(DenseKernel):
    """The kernel that makes the words. Its inputs are dense: the scale, and any offset."""

    name = "TransQuantParamV2"

    op: str
    round_mode: int

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        scale, *offset = (
            data.view(np.float32).reshape(operand.descriptor.shape)
            for data, operand in zip(inputs, self.inputs, strict=True)
        )
        words = quant_words(scale, offset[0] if offset else 0, self.round_mode)
        output.view(np.uint64)[:] = words.ravel()
        cut = np.count_nonzero(scale.view(np.uint32) & ~_KEPT)
        if self.round_mode or cut == 0:
            return []
        message = f"{cut} of {scale.size} scales lose bits: they are truncated to 10 fraction bits"

        return [Finding(self.op, TRUNCATED, message, TRUNCATED_FIX)]
