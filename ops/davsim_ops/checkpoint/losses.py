"""Counts the weights that T-CG loses when the matmul turns them into FP8."""

from collections import Counter
from functools import cache

import numpy as np

from davsim import Array, Bytes, DType, map_blocks, pack, unpack
from davsim_ops.quant.operands import GROUP
from davsim_ops.quant_batch_matmul_v4 import weight_table

from .families import FP4

OVERFLOW, FLUSHED = "fp8-overflow", "weights-flushed"
_MAGNITUDES = 8
_BLOCK_GROUPS = 1 << 13
_SCALES_AT_ONCE = 1 << 10


@cache
def _lost_magnitudes(dtype: DType) -> dict[str, Array]:
    """For each scale code, a bit for each FP4 magnitude that is lost under it."""
    codes = np.arange(1 << dtype.bits).reshape(-1, _SCALES_AT_ONCE)
    tables = ((t.overflows, t.flushed) for t in (weight_table(some, dtype) for some in codes))
    return {
        rule: np.packbits(np.concatenate(lost)[:, :_MAGNITUDES], bitorder="little")
        for rule, lost in zip((OVERFLOW, FLUSHED), zip(*tables, strict=True), strict=True)
    }


def fp8_losses(packed: Bytes, k: int, scales: Array, dtype: DType) -> Counter[str]:
    """Of packed [N, K] codes with [N, groups] scale codes. Only the groups at risk are read."""
    if k % GROUP:  # Zeros, which are never lost, fill the last group.
        codes = unpack(packed, FP4)[: len(scales) * k].reshape(-1, k)
        packed = pack(np.pad(codes, ((0, 0), (0, -k % GROUP))), FP4)
    groups, flat = packed.reshape(-1, GROUP // 2), scales.reshape(-1)
    tables = _lost_magnitudes(dtype)

    def count(start: int) -> Counter[str]:
        block, counts = slice(start, start + _BLOCK_GROUPS), Counter[str]()
        for rule, table in tables.items():
            lost = table.take(flat[block])
            at_risk = np.flatnonzero(lost)
            magnitudes = unpack(groups[block].take(at_risk, 0), FP4) & (_MAGNITUDES - 1)
            counts[rule] = int(np.count_nonzero(lost[at_risk].repeat(GROUP) >> magnitudes & 1))
        return counts

    return sum(map_blocks(count, range(0, flat.size, _BLOCK_GROUPS), packed.size), Counter())
