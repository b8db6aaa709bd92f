"""The reference matmul: sums in float64, tile by tile, and rounds once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from davsim import (
    FRACTAL_ROWS,
    Array,
    Bytes,
    DType,
    Finding,
    Kernel,
    align,
    ceil_div,
    encode,
    unpack,
)
from davsim_ops.quant.operands import GROUP

from .arguments import C0
from .modes import E4M3, E8M0, FP4
from .numerics import FP8_LIMIT, Y_SCALE_DROPPED, values_of, weight_table, y_scale_factors

# One tile of the weight, as indices and as floats, stays in the L2 cache.
_TILE_K, _TILE_N = 256, 256
_X1_BLOCK_ELEMENTS = 1 << 22
_FP4_CODES = 16

DATA_WARNINGS = {
    "fp8-overflow": (
        f"weights exceed {FP8_LIMIT} once scaled: NaN here, and NaN or 448 on a device",
        "move a power of two from x2Scale into yScale",
    ),
    "weights-flushed": (
        "non-zero weights are at most 2^-10 once scaled, and become 0 in FP8",
        "move a power of two from yScale into x2Scale",
    ),
    "yscale-truncated": (
        "yScale words have more than 10 fraction bits, and the rest is dropped",
        "use powers of two, or aclnnTransQuantParamV3 with roundMode 1",
    ),
    "scale-not-finite": ("scales are infinite or NaN", "replace them with finite values"),
    "nz-padding-not-zero": (
        "padding bytes of x2 are not 0, as upstream's documents demand; they are ignored here",
        "make x2 with aclnnWeightQuantPreprocess or aclnnNpuFormatCast",
    ),
}


@dataclass(frozen=True)
class PackedWeight:
    """The FP4 matrix [K, N], left as it is stored."""

    data: Bytes
    k: int
    n: int
    fractal: bool
    k_major: bool

    def stored(self, k: slice, n: slice) -> tuple[slice, slice]:
        """The rows and columns of the storage that hold a tile."""
        return (k, n) if self.k_major else (n, k)

    @property
    def _strips(self) -> Bytes:
        rows = self.k if self.k_major else self.n
        return self.data.reshape(-1, align(rows, FRACTAL_ROWS), C0 // 2)

    def codes(self, rows: slice, columns: slice) -> Array:
        if self.fractal:
            strips = self._strips[columns.start // C0 : ceil_div(columns.stop, C0), rows]
            packed = strips.view(f"V{C0 // 2}")[..., 0].T.copy().view(np.uint8)
        else:
            packed = self.data.reshape(self.n, -1)[rows, columns.start // 2 : columns.stop // 2]
        return unpack(packed, FP4).reshape(len(packed), -1)[:, : columns.stop - columns.start]

    def dirty_padding(self) -> int:
        if not self.fractal:
            return 0
        rows, columns = (self.k, self.n) if self.k_major else (self.n, self.k)
        tail = self._strips[-1, :rows, (columns % C0 or C0) // 2 :]
        return int(np.count_nonzero(self._strips[:, rows:]) + np.count_nonzero(tail))


class ScaledWeight:
    """Turns tiles of a weight into floats by table look-up, and counts what FP8 loses."""

    def __init__(self, weight: PackedWeight, scales: Array, dtype: DType) -> None:
        self.weight, self.scales = weight, scales
        used = np.zeros(1 << dtype.bits, bool)
        used[scales] = True
        self.table = weight_table(np.flatnonzero(used), dtype)
        self.table_row = np.cumsum(used) - 1
        self.finite = np.isfinite(values_of(np.flatnonzero(used), dtype))
        losses = {"fp8-overflow": self.table.overflows, "weights-flushed": self.table.flushed}
        self.losses = [(rule, lost, lost.max(1)) for rule, lost in losses.items() if lost.any()]

    def odd_scales(self) -> int:
        """How many scales are infinite or NaN."""
        if self.finite.all():
            return 0
        return int(np.count_nonzero(~self.finite[self.table_row][self.scales]))

    def product(self, x: Array, n: slice, counts: Counter[str]) -> Array:
        total = np.zeros((len(x), n.stop - n.start))
        for k in _cuts(self.weight.k, _TILE_K):
            total += x[:, k] @ self._tile(k, n, counts)
        return total

    def _tile(self, k: slice, n: slice, counts: Counter[str]) -> Array:
        weight = self.weight
        codes = weight.codes(*weight.stored(k, n))
        groups = slice(k.start // GROUP, ceil_div(k.stop, GROUP))
        rows = self.table_row[self.scales[weight.stored(groups, n)]]
        index = (rows * _FP4_CODES).repeat(GROUP, 0 if weight.k_major else 1)[:, : codes.shape[1]]
        index += codes
        for rule, lost, at_risk in self.losses:
            if at_risk[rows].any():
                counts[rule] += int(np.count_nonzero(lost.take(index, mode="wrap")))
        values: Array = self.table.values.take(index, mode="wrap")  # Quicker than checking bounds.
        return values if weight.k_major else values.T


def _cuts(size: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, size)) for at in range(0, size, step))


@dataclass(frozen=True, kw_only=True)
class QuantMatmul(Kernel):
    """Its inputs are dense: x1, x2, x2Scale, then yScale (T-CG) or x1Scale and any bias (MX)."""

    name = "QuantBatchMatmulV4"

    op: str
    fractal: bool

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        dtype, (m, n) = self.output.descriptor.dtype, self.output.descriptor.shape
        scale_dtype = self.inputs[2].descriptor.dtype
        mx, x1 = scale_dtype is E8M0, inputs[0].reshape(m, -1)
        k = x1.shape[1]
        packed = PackedWeight(inputs[1], k, n, self.fractal, k_major=self.fractal and not mx)
        scales = unpack(inputs[2], scale_dtype)
        scales = (
            scales.reshape(-1, n)
            if packed.k_major
            else scales.reshape(n, -1)[:, : ceil_div(k, GROUP)]
        )
        weight = ScaledWeight(packed, scales, scale_dtype)
        counts = Counter({"scale-not-finite": weight.odd_scales()})
        counts["nz-padding-not-zero"] = packed.dirty_padding()

        factors, bias = np.ones(n), None
        if not mx:
            words = inputs[3].view(np.uint64)
            factors = y_scale_factors(words)
            counts["yscale-truncated"] = int(np.count_nonzero(words & Y_SCALE_DROPPED))
            counts["scale-not-finite"] += int(np.count_nonzero(~np.isfinite(factors)))
        elif len(inputs) > 4:
            bias = values_of(unpack(inputs[4], dtype), dtype)

        result = output.view(dtype.code_type).reshape(m, n)
        with np.errstate(all="ignore"):
            for rows in _cuts(m, max(1, _X1_BLOCK_ELEMENTS // k)):
                x = values_of(x1[rows], E4M3)
                if mx:
                    x *= values_of(inputs[3].reshape(m, -1)[rows], E8M0).repeat(GROUP, 1)[:, :k]
                for columns in _cuts(n, _TILE_N):
                    total = weight.product(x, columns, Counter() if rows.start else counts)
                    total = total * factors[columns] if bias is None else total + bias[columns]
                    result[rows, columns] = encode(total, dtype)
        return [
            Finding(self.op, rule, f"{counts[rule]} {message}", hint)
            for rule, (message, hint) in DATA_WARNINGS.items()
            if counts[rule]
        ]
