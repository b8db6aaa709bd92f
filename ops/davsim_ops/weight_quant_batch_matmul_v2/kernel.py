"""The A16 kernel: its formula, what is unknown about a device, and how a dump shows it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from davsim import Bytes, DType, ErrorBound, Finding, Format, Kernel, Operand, ceil_div, unpack
from davsim_ops.quant.affine import FLUSHED, OVERFLOW, AffineWeight, value_of_code
from davsim_ops.quant.mistakes import variants
from davsim_ops.quant.product import Activations, BlockedProduct
from davsim_ops.quant.weights import PackedWeight, Scales, values_of

from .arguments import BIAS, E8M0, INT8, OFFSET, SCALE, WEIGHT, X, fractal_width
from .mistakes import A16_MISTAKES
from .numerics import A16Product, behaviours, mx_scales

DATA_WARNINGS = {
    "mx-scale-out-of-range": (
        "MX scales are 0 or infinite in x's dtype, to which the kernel converts them first",
        "use BF16 activations, or keep the codes from 103 to 142 for FLOAT16",
    ),
    "scale-not-finite": ("scales or offsets are infinite or NaN", "replace them by finite values"),
    OVERFLOW: (
        "weights are infinite in x's dtype once scaled; a device may saturate them",
        "use BF16 activations, or move a power of two from the scale into x",
    ),
    FLUSHED: (
        "non-zero weights become 0 in x's dtype once scaled",
        "use BF16 activations, or move a power of two from x into the scale",
    ),
}
"""The warnings that depend on values: by id, the message and the fix."""


@dataclass(frozen=True, kw_only=True)
class WeightQuantMatmul(Kernel):
    """The kernel of the matmul with 16-bit x.

    Each operand is a dense array in the order of memory, as `Arguments.read_as` gives it.
    """

    name = "WeightQuantBatchMatmulV2"

    op: str
    parameters: tuple[str, ...]
    """Which parameter each input is."""
    transposed: bool
    group: int

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        product = self._product(inputs)
        counts = product.write(output.view(product.dtype.code_type).reshape(product.shape))
        counts += Counter(dict(self._count_bad_scales(inputs)))
        return [
            Finding(self.op, rule, f"{counts[rule]} {message}", hint)
            for rule, (message, hint) in DATA_WARNINGS.items()
            if counts[rule]
        ]

    def error_bound(self, inputs: Sequence[Bytes]) -> ErrorBound:
        product = cache(partial(self._product, inputs))
        return ErrorBound(
            shape=self.output.descriptor.shape,
            dtype=self.output.descriptor.dtype,
            estimate=lambda columns: product().estimate(columns),
            behaviours=lambda: behaviours(product()),
            faults=lambda found: variants(A16_MISTAKES, product(), found),
        )

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        """The op's own view of a fractal weight is FRACTAL_NZ, whatever was passed."""
        x, weight, *others = self.inputs
        if weight.descriptor.format.is_nz:
            weight = weight._replace(descriptor=weight.descriptor.replace(format=Format.FRACTAL_NZ))
        return x, weight, *others

    def _dtype(self, name: str) -> DType:
        return self.inputs[self.parameters.index(name)].descriptor.dtype

    def _product(self, inputs: Sequence[Bytes]) -> A16Product:
        data = dict(zip(self.parameters, inputs, strict=True))
        half, (m, k) = self._dtype(X), self.inputs[0].descriptor.shape
        x = Activations(unpack(data[X], half).reshape(m, k), half)
        bias = None
        if BIAS in data:
            bias = values_of(unpack(data[BIAS], self._dtype(BIAS)), self._dtype(BIAS))
        return BlockedProduct(x=x, weight=self._weight(data, k), dtype=half, depth=k, bias=bias)

    def _weight(self, data: dict[str, Bytes], k: int) -> AffineWeight:
        half, dtype, n = self._dtype(X), self._dtype(WEIGHT), self.output.descriptor.shape[1]
        c0 = fractal_width(dtype) if self.inputs[1].descriptor.format.is_nz else None
        group = self.group or k

        def table(name: str) -> Scales:
            codes, rows = unpack(data[name], self._dtype(name)), ceil_div(k, group)
            if rows == 1:
                return Scales(np.broadcast_to(codes, (1, n)), k_major=True)
            shape = (n, rows) if self.transposed else (rows, n)
            return Scales(codes.reshape(shape), k_major=not self.transposed)

        # This one kernel adds and multiplies in FP32, and rounds once.
        is_wide = c0 and dtype is INT8 and half is DType.BF16
        return AffineWeight(
            packed=PackedWeight(data[WEIGHT], k, n, not self.transposed, c0, dtype.bits),
            weight_values=value_of_code(dtype),
            scales=table(SCALE),
            scale_values=mx_scales(half) if self._dtype(SCALE) is E8M0 else value_of_code(half),
            offsets=table(OFFSET) if OFFSET in data else None,
            offset_values=value_of_code(half),
            group=group,
            sum_dtype=DType.FLOAT if is_wide else half,
            dtype=half,
        )

    def _count_bad_scales(self, inputs: Sequence[Bytes]) -> Iterator[tuple[str, int]]:
        half, data = self._dtype(X), dict(zip(self.parameters, inputs, strict=True))
        if self._dtype(SCALE) is E8M0:
            is_bad = (mx_scales(half) == 0) | np.isinf(mx_scales(half))
            yield "mx-scale-out-of-range", int(np.count_nonzero(is_bad.take(data[SCALE])))
        else:
            is_bad = ~np.isfinite(value_of_code(half))
            tables = (unpack(data[name], half) for name in (SCALE, OFFSET) if name in data)
            yield "scale-not-finite", sum(int(np.count_nonzero(is_bad.take(t))) for t in tables)
