"""A word holds 19 bits of the scale, 9 bits of the offset, and a marker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from davsim import Array, Bytes, Finding, Kernel, Operand

_KEPT, _SIGN, _EXPONENT = (np.uint32(bits) for bits in (0xFFFFE000, 0x80000000, 0x7F800000))
_DROPPED_BITS = 13
_MARKER = np.uint64(1 << 46)
_OFFSET_SHIFT, _OFFSET_BITS = np.uint64(37), 9

TRUNCATED = "yscale-truncated"


def quant_words(scale: ArrayLike, offset: ArrayLike = 0, round_mode: int = 0) -> Array:
    """Code scales as the UINT64 words that a matmul reads.

    Mode 0 truncates the scale; mode 1 rounds it to nearest, ties to even.
    """
    values = np.asarray(scale, np.float32)
    bits = values.view(np.uint32)
    if round_mode:
        rounded = bits + (~_KEPT >> 1) + (bits >> _DROPPED_BITS & 1)
        bits = np.where(bits & _EXPONENT, np.where(np.isnan(values), bits, rounded), bits & _SIGN)
    limit = 1 << _OFFSET_BITS - 1
    whole = np.clip(np.rint(np.nan_to_num(offset)), -limit, limit - 1).astype(np.int64)
    field = (whole % (2 * limit)).astype(np.uint64) << _OFFSET_SHIFT
    return np.asarray((bits & _KEPT).astype(np.uint64) | _MARKER | field)


@dataclass(frozen=True, kw_only=True)
class TransQuantParam(Kernel):
    """Its inputs are dense: the scale, and any offset."""

    name = "TransQuantParamV2"

    op: str
    round_mode: int

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        return tuple(each.as_dense() for each in self.inputs)

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        scale, *offset = (
            data.view(np.float32).reshape(operand.descriptor.shape)
            for data, operand in zip(inputs, self.inputs, strict=True)
        )
        words = quant_words(scale, offset[0] if offset else 0, self.round_mode)
        output.view(np.uint64)[:] = words.ravel()
        if self.round_mode or not (cut := np.count_nonzero(scale.view(np.uint32) & ~_KEPT)):
            return []
        message = f"{cut} of {scale.size} scales lose bits: they are truncated to 10 fraction bits"
        hint = "use powers of two, or aclnnTransQuantParamV3 with roundMode 1"
        return [Finding(self.op, TRUNCATED, message, hint)]
