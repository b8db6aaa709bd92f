"""Each mode's formula, what is unknown about a device, and the mistakes that a kernel can make."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from davsim import Array, Bytes, DType, Variant, ceil_div, unpack, value_table
from davsim_ops.quant.affine import AffineWeight
from davsim_ops.quant.integers import (
    INTEGER_MISTAKES,
    IntegerActivations,
    IntegerProduct,
    IntegerWeight,
)
from davsim_ops.quant.mistakes import MISTAKES, AnyProduct, Changes, Mistake, variants
from davsim_ops.quant.operands import GROUP, HALVES
from davsim_ops.quant.product import Activations, BlockedProduct, Product, mx_bias_error
from davsim_ops.quant.weights import PackedWeight, ScaledWeight, Scales, ScaleTable, values_of

from .modes import (
    A8W4_MX,
    A8W4_TCG,
    BLOCK,
    E8M0,
    INT4_KG,
    INT8_GB,
    INT8_KC,
    INT8_TC,
    KG_GROUP,
    MX_A4W4,
    MX_A8W8,
    WORDS,
    Flags,
    Mode,
    Sizes,
)
from .numerics import (
    FP8_LARGEST,
    Y_SCALE_DROPPED,
    saturated,
    unrounded_weights,
    weight_table,
    y_scale_factors,
)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The bytes of a kernel's inputs, by parameter, and how it reads them."""

    mode: Mode
    sizes: Sizes
    flags: Flags
    fractal: bool
    dtypes: Mapping[str, DType]
    data: Mapping[str, Bytes]
    out: DType

    def codes(self, name: str) -> Array:
        """A dense input in its normalised shape. A scale of one element stays [1]."""
        shape = self.mode.shapes(self.sizes, self.flags)[name]
        codes = unpack(self.data[name], self.dtypes[name])
        if codes.size == 1 and len(shape) == 1:
            return codes
        return codes.reshape(shape)

    def values(self, name: str) -> Array:
        """As float64. The product quiets signalling NaNs, which would make NumPy warn later."""
        with np.errstate(invalid="ignore"):
            return values_of(self.codes(name), self.dtypes[name]) * 1.0

    @property
    def x(self) -> Array:
        """The codes of x1 as [M, K]."""
        return self.codes("x1").T if self.flags.x1 else self.codes("x1")

    @property
    def weight(self) -> PackedWeight:
        """x2, as it is stored."""
        _, k, n = self.sizes
        dtype = self.dtypes["x2"]
        c0 = self.mode.c0(dtype) if self.fractal else None
        return PackedWeight(self.data["x2"], k, n, not self.flags.x2, c0, dtype.bits)

    @property
    def bias(self) -> Array | None:
        """The values of the bias as [N], if there is one."""
        return self.values("bias").ravel() if "bias" in self.data else None


def _mx_activations(read: Inputs) -> Activations:
    return Activations(read.x, read.dtypes["x1"], Scales(read.codes("x1Scale"), read.flags.x1))


def _fp4_by_table(read: Inputs) -> ScaledWeight:
    scales = Scales(read.codes("x2Scale"), not read.flags.x2)
    return ScaledWeight(read.weight, scales, _scale_table(scales, read.dtypes["x2Scale"]))


def _a8w4_tcg(read: Inputs) -> Product:
    return Product(
        x=Activations(read.x, read.dtypes["x1"]),
        weight=_fp4_by_table(read),
        dtype=read.out,
        depth=read.sizes.k,
        factors=y_scale_factors(read.codes("yScale").ravel()),
    )


def _a8w4_mx(read: Inputs) -> Product:
    bias = read.bias
    return Product(
        x=_mx_activations(read),
        weight=_fp4_by_table(read),
        dtype=read.out,
        depth=read.sizes.k,
        bias=bias,
        bias_error=None if bias is None else mx_bias_error(bias, read.out),
    )


def _full_mx(read: Inputs) -> AnyProduct:
    """The tables are float64, since float32 does not hold every value times every scale."""
    weight = AffineWeight(
        read.weight,
        Scales(read.codes("x2Scale"), not read.flags.x2),
        group=GROUP,
        weight_values=value_table(read.dtypes["x2"]),
        scale_values=value_table(E8M0),
    )
    return BlockedProduct(
        x=_mx_activations(read), weight=weight, dtype=read.out, depth=read.sizes.k, bias=read.bias
    )


def _integer_product(
    read: Inputs, weight: IntegerWeight, x_scales: Scales | None, x_group: int
) -> IntegerProduct:
    return IntegerProduct(
        x=IntegerActivations(read.x, read.dtypes["x1"], x_scales, x_group),
        weight=weight,
        dtype=read.out,
        depth=read.sizes.k,
        bias=read.bias,
        bias_is_scaled=read.dtypes.get("bias") is DType.INT32,
    )


def _fixpipe_scales(read: Inputs) -> bool:
    """Whether the fixpipe applies x2Scale, and so reads only 10 of its fraction bits."""
    if read.mode is not INT8_TC:
        return False
    if read.dtypes["x2Scale"] in WORDS:
        return True
    is_one_float = read.dtypes["x2Scale"] is DType.FLOAT and read.codes("x2Scale").size == 1
    return is_one_float and read.dtypes.get("bias", DType.INT32) is DType.INT32


def _per_line(read: Inputs) -> IntegerProduct:
    _, k, n = read.sizes
    if _fixpipe_scales(read):
        factors = y_scale_factors(read.codes("x2Scale").astype(np.uint64))
    else:
        factors = read.values("x2Scale")
    scales = Scales(factors[None], k_major=True)
    weight = IntegerWeight(read.weight, scales, group=k, width=n // factors.size)
    x_scales = None
    if "x1Scale" in read.data:
        x_scales = Scales(read.values("x1Scale")[None], k_major=True)
    return _integer_product(read, weight, x_scales, k)


def _per_block(read: Inputs) -> IntegerProduct:
    scales = Scales(read.values("x2Scale"), not read.flags.x2)
    weight = IntegerWeight(read.weight, scales, group=BLOCK, width=BLOCK)
    return _integer_product(read, weight, Scales(read.values("x1Scale"), read.flags.x1), BLOCK)


def _per_group(read: Inputs) -> IntegerProduct:
    scales, offsets = (Scales(read.values(name), k_major=True) for name in ("x2Scale", "x2Offset"))
    weight = IntegerWeight(read.weight, scales, group=KG_GROUP, offsets=offsets)
    x_scales = Scales(read.values("x1Scale").T, k_major=True)
    return _integer_product(read, weight, x_scales, read.sizes.k)


def _count_not_finite(values: Array) -> int:
    return int(np.count_nonzero(~np.isfinite(values)))


def _count_not_finite_codes(scales: Scales, dtype: DType, depth: int) -> int:
    """Count the scales in use that are infinite or NaN."""
    return _count_not_finite(values_of(scales.by_line[:, : ceil_div(depth, GROUP)], dtype))


def _a8w4_warnings(read: Inputs, product: Product) -> Mapping[str, int]:
    counts = {"scale-not-finite": 0}
    if not np.isfinite(product.weight.table.entries).all():
        scales, dtype = product.weight.scales, read.dtypes["x2Scale"]
        counts["scale-not-finite"] += _count_not_finite_codes(scales, dtype, product.depth)
    if product.factors is not None:
        counts["scale-not-finite"] += _count_not_finite(product.factors)
        counts["yscale-truncated"] = int(np.count_nonzero(read.codes("yScale") & Y_SCALE_DROPPED))
    return counts


def _mx_warnings(read: Inputs, product: AnyProduct) -> Mapping[str, int]:
    both = filter(None, (product.x.scales, product.weight.scales))
    return {
        "scale-not-finite": sum(_count_not_finite_codes(each, E8M0, product.depth) for each in both)
    }


def _integer_warnings(read: Inputs, product: IntegerProduct) -> Mapping[str, int]:
    tables = filter(None, (product.x.scales, product.weight.scales, product.weight.offsets))
    return {"scale-not-finite": sum(_count_not_finite(each.stored) for each in tables)}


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


def _not_requantised(product: AnyProduct, _: Array) -> Changes:
    if _is_tcg(product):
        codes = product.weight.scales.distinct()
        table = ScaleTable.of(codes, unrounded_weights(codes, product.dtype), {})
        yield "The scaled weights were not rounded to FP8.", _with_table(product, table)


def _scale_dtype_misread(product: AnyProduct, _: Array) -> Changes:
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


def _mx_faults(product: AnyProduct, found: Array) -> Iterator[Variant]:
    return variants((*MISTAKES, C0_MISTAKE), product, found)


def _other_c0(product: AnyProduct, _: Array) -> Changes:
    packed = product.weight.packed
    if packed.c0 and packed.bits == 4:
        weight = replace(product.weight, packed=replace(packed, c0=packed.c0 // 2))
        seen = f"The weight's fractals were read with C0 = {packed.c0 // 2}, and not {packed.c0}."
        yield seen, replace(product, weight=weight)


C0_MISTAKE = Mistake("weight-c0-wrong", _other_c0, "FP4 has C0 = 64 beside FP4, and 32 beside FP8.")


def _integer_faults(product: IntegerProduct, found: Array) -> Iterator[Variant]:
    """A length is fitted to running sums, and those lack a bias that is scaled."""
    with np.errstate(all="ignore"):
        return variants(INTEGER_MISTAKES, product, found - product.scaled_bias())


class Formula(NamedTuple):
    """How one mode computes its result, and how that may go wrong."""

    inputs: tuple[str, ...]
    """What the kernel reads beside x1, x2 and x2Scale. The bias may be absent."""
    product: Callable[[Inputs], AnyProduct]
    scale_warnings: Callable[[Inputs, Any], Mapping[str, int]]
    """For each warning about scales, how many deserve it. These three take the product."""
    faults: Callable[[Any, Array], Iterable[Variant]]
    behaviours: Callable[[Any], Iterable[Variant]] = lambda product: ()


_SCALED = ("x1Scale", "bias")
FORMULAS = {
    A8W4_TCG: Formula(("yScale",), _a8w4_tcg, _a8w4_warnings, _faults, _behaviours),
    A8W4_MX: Formula(_SCALED, _a8w4_mx, _a8w4_warnings, _faults),
    MX_A8W8: Formula(_SCALED, _full_mx, _mx_warnings, _mx_faults),
    MX_A4W4: Formula(_SCALED, _full_mx, _mx_warnings, _mx_faults),
    INT8_TC: Formula(("bias",), _per_line, _integer_warnings, _integer_faults),
    INT8_KC: Formula(_SCALED, _per_line, _integer_warnings, _integer_faults),
    INT8_GB: Formula(_SCALED, _per_block, _integer_warnings, _integer_faults),
    INT4_KG: Formula(("x1Scale", "x2Offset"), _per_group, _integer_warnings, _integer_faults),
}


def input_names(mode: Mode) -> tuple[str, ...]:
    """The parameters that a mode's kernel reads, in the order of a trace."""
    return ("x1", "x2", "x2Scale", *FORMULAS[mode].inputs)
