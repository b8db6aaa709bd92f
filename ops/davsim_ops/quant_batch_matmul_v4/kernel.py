"""The A8W4 kernel: its formula, what is unknown about a device, and how a dump shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from davsim import (
    Array,
    Bytes,
    DType,
    ErrorBound,
    Finding,
    Format,
    Kernel,
    Operand,
    Variant,
    ceil_div,
    unpack,
)
from davsim_ops.quant.mistakes import MISTAKES, Changes, Mistake, variants
from davsim_ops.quant.operands import GROUP, HALVES
from davsim_ops.quant.product import Activations, Product
from davsim_ops.quant.weights import PackedWeight, ScaledWeight, Scales, ScaleTable, values_of

from .arguments import C0
from .modes import E4M3, E8M0
from .numerics import (
    FP8_LARGEST,
    FP8_LIMIT,
    Y_SCALE_DROPPED,
    mx_bias_error,
    saturated,
    unrounded_weights,
    weight_table,
    y_scale_factors,
)

DUMP_ORDER = ("x1", "x2", "bias", "x1Scale", "x2Scale", "yScale")
"""The order of the inputs in an L0 dump."""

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
"""The matmul's warnings that depend on values: by id, the message and the fix."""


def input_names(mx: bool) -> tuple[str, ...]:
    """The kernel's inputs in the order of `QuantMatmul.inputs`. The bias may be absent."""
    return ("x1", "x2", "x2Scale", "x1Scale", "bias") if mx else ("x1", "x2", "x2Scale", "yScale")


@dataclass(frozen=True, kw_only=True)
class QuantMatmul(Kernel):
    """Its inputs are dense, and `input_names` says which they are."""

    name = "QuantBatchMatmulV4"

    op: str
    fractal: bool

    @property
    def _scale_dtype(self) -> DType:
        return self.inputs[2].descriptor.dtype

    @property
    def _mx(self) -> bool:
        return self._scale_dtype is E8M0

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        product = self._product(inputs)
        counts = product.write(output.view(product.dtype.code_type).reshape(product.shape))
        counts["nz-padding-not-zero"] = product.weight.packed.dirty_padding()
        counts["scale-not-finite"] = self._count_odd_scales(product)
        if not self._mx:
            words = inputs[3].view(np.uint64)
            counts["yscale-truncated"] = int(np.count_nonzero(words & Y_SCALE_DROPPED))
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
            behaviours=lambda: _behaviours(product()),
            faults=lambda found: _faults(product(), found),
        )

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        named = dict(zip(input_names(self._mx), self.inputs, strict=False))
        return tuple(self._as_dumped(name, named[name]) for name in DUMP_ORDER if name in named)

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()

    def _as_dumped(self, name: str, operand: Operand) -> Operand:
        """The op's own view of a tensor. WeightNz makes none of yScale."""
        tensor = operand.descriptor
        if name == "yScale":
            tensor = tensor.replace(dtype=DType.UINT64)
        if self.fractal and name == "x2":
            tensor = tensor.replace(format=Format.FRACTAL_NZ, c0_axis=-1)
        elif self.fractal and name == "yScale":
            tensor = tensor.replace(format=Format.ND)
        else:
            tensor = tensor.as_dense().replace(format=Format.ND, c0_axis=None)
        return operand._replace(descriptor=tensor)

    def _product(self, inputs: Sequence[Bytes]) -> Product:
        dtype, (m, n) = self.output.descriptor.dtype, self.output.descriptor.shape
        x = Activations(inputs[0].reshape(m, -1), E4M3)
        k, k_major = x.codes.shape[1], self.fractal and not self._mx
        packed = PackedWeight(inputs[1], k, n, k_major, C0 if self.fractal else None)
        stored = unpack(inputs[2], self._scale_dtype).reshape(self.inputs[2].descriptor.shape)
        scales = Scales(stored, k_major)
        weight = ScaledWeight(packed, scales, _scale_table(scales, self._scale_dtype))
        product = Product(x=x, weight=weight, dtype=dtype, depth=k)
        if not self._mx:
            return replace(product, factors=y_scale_factors(inputs[3].view(np.uint64)))
        product = replace(product, x=replace(x, scales=Scales(inputs[3].reshape(m, -1, 2))))
        if len(inputs) == 4:
            return product
        bias = values_of(unpack(inputs[4], dtype), dtype)
        return replace(product, bias=bias, bias_error=mx_bias_error(bias, dtype))

    def _count_odd_scales(self, product: Product) -> int:
        """Count the scales in use that are infinite or NaN."""
        count = 0
        if not np.isfinite(product.weight.table.entries).all():
            used = product.weight.scales.by_line[:, : ceil_div(product.depth, GROUP)]
            count += int(np.count_nonzero(~np.isfinite(values_of(used, self._scale_dtype))))
        if product.factors is not None:
            count += int(np.count_nonzero(~np.isfinite(product.factors)))
        return count


def _scale_table(scales: Scales, dtype: DType) -> ScaleTable:
    codes = scales.distinct()
    table = weight_table(codes, dtype)
    marks = {"fp8-overflow": table.overflows, "weights-flushed": table.flushed}
    return ScaleTable.of(codes, table.values, marks)


def _is_tcg(product: Product) -> bool:
    return product.x.scales is None


def _with_table(product: Product, table: ScaleTable) -> Product:
    return replace(product, weight=replace(product.weight, table=table))


def _saturating(product: Product) -> Product | None:
    """The product on a device whose cast to FP8 saturates. None if that changes nothing."""
    if not _is_tcg(product) or np.isfinite(product.weight.table.entries).all():
        return None
    codes, dtype = product.weight.scales.distinct(), product.dtype
    values = saturated(weight_table(codes, dtype), codes, dtype)
    return _with_table(product, ScaleTable.of(codes, values, {}))


def _behaviours(product: Product) -> Iterator[Variant]:
    saturating = _saturating(product)
    if saturating is not None:
        yield Variant("fp8-overflow-nan", "weights that overflow FP8 become NaN", product.estimate)
        seen = f"weights that overflow FP8 saturate at {FP8_LARGEST}, and NaN becomes 0"
        yield Variant("fp8-overflow-saturates", seen, saturating.estimate)


def _faults(product: Product, found: Array) -> Iterator[Variant]:
    for each in filter(None, (product, _saturating(product))):
        yield from variants((*MISTAKES, *TCG_MISTAKES), each, found)


def _not_requantised(product: Product, _: Array) -> Changes:
    if _is_tcg(product):
        codes = product.weight.scales.distinct()
        table = ScaleTable.of(codes, unrounded_weights(codes, product.dtype), {})
        yield "The scaled weights were not rounded to FP8.", _with_table(product, table)


def _scale_dtype_misread(product: Product, _: Array) -> Changes:
    if _is_tcg(product):
        (other,) = set(HALVES) - {product.dtype}
        table = _scale_table(product.weight.scales, other)
        yield f"The bits of the scales were read as {other}.", _with_table(product, table)


TCG_MISTAKES = (
    Mistake(
        "weight-not-requantised",
        _not_requantised,
        "The kernel rounds w * scale to FLOAT8_E4M3FN, and a golden must do so too.",
    ),
    Mistake("scale-dtype-misread", _scale_dtype_misread, "Give x2Scale the dtype of out."),
)
