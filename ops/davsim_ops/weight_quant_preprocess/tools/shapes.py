"""Checks a weight of which only the extents are known."""

from typing import Any, Literal

from davsim import (
    AUTO,
    Case,
    CheckResult,
    Descriptor,
    DType,
    InputError,
    TensorSpec,
    ceil_div,
    check_case,
)
from davsim_ops.quant.operands import GROUP, restrided

from ..request import NAME, SCALE, WEIGHT


def weight_case(
    k: int,
    n: int,
    layout: Literal["nz", "nd"] = "nz",
    scale_dtype: DType | str = DType.BF16,
    group_size: int = GROUP,
    experts: int | None = None,
) -> Case:
    """The preprocess call for an FP4 weight [K, N]: MX with an E8M0 scale, and otherwise T-CG.

    With `experts` it is a stack of so many MX weights.
    """
    if min(k, n, group_size) < 0 or layout not in ("nz", "nd"):
        raise InputError(
            f'K, N and the group size cannot be negative, and the layout is "nz" or "nd": '
            f"found {k}, {n}, {group_size} and {layout!r}"
        )
    dtype, groups = DType.parse(scale_dtype), ceil_div(k, group_size or GROUP)
    mx = dtype is DType.FLOAT8_E8M0
    if mx and layout == "nd":
        raise InputError("the preprocessor makes no ND weight for MX: check the matmul's own case")
    weight = Descriptor.of(DType.FLOAT4_E2M1, (k, n))
    scale = Descriptor.of(dtype, (ceil_div(groups, 2), n, 2) if mx else (groups, n))
    if mx or layout == "nd":
        weight, scale = restrided(weight, False), restrided(scale, False, mx)
    if experts is not None:
        if experts < 0 or not mx:
            raise InputError(
                f"a stack has 0 or more experts and FLOAT8_E8M0 scales: found {experts} and {dtype}"
            )
        weight, scale = _stacked(weight, experts), _stacked(scale, experts)
    return Case(
        id=f"{k}x{n}",
        op=NAME,
        tensors={
            WEIGHT.source: TensorSpec(weight),
            SCALE.source: TensorSpec(scale),
            WEIGHT.target: AUTO,
            SCALE.target: AUTO,
        },
        attrs={
            "xDtype": DType.FLOAT8_E4M3FN,
            "xScaleDtype": dtype if mx else DType.UNDEFINED,
            "kGroupSize": group_size,
        },
    )


def _stacked(matrix: Descriptor, experts: int) -> Descriptor:
    return Descriptor.of(matrix.dtype, (experts, *matrix.shape), (matrix.numel, *matrix.strides))


def check_weight(
    k: int,
    n: int,
    layout: Literal["nz", "nd"] = "nz",
    scale_dtype: DType | str = DType.BF16,
    group_size: int = GROUP,
    *,
    experts: int | None = None,
    **choices: Any,
) -> CheckResult:
    """Hold a weight against the preprocessor and its matmul. `choices` are those of `Choices`."""
    return check_case(weight_case(k, n, layout, scale_dtype, group_size, experts), choices=choices)
