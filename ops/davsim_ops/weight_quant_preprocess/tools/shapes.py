"""Checks a weight of which only the extents are known."""

from typing import Any, Literal

from davsim import (
    AUTO,
    Case,
    CheckResult,
    Descriptor,
    DType,
    InputError,
    NpuArch,
    Shape,
    TensorSpec,
    ceil_div,
    check_case,
    respell,
)
from davsim_ops.quant.operands import GROUP, HALVES, restrided

from ..judges import WEIGHT_DTYPE, dtypes_of
from ..registry import REGISTRY, QuantDataFlow
from ..request import NAME, SCALE, WEIGHT

_E8M0 = DType.FLOAT8_E8M0


def weight_case(
    k: int,
    n: int,
    layout: Literal["nz", "nd"] = "nz",
    scale_dtype: DType | str = DType.BF16,
    group_size: int = GROUP,
    experts: int | None = None,
    flow: QuantDataFlow | str | None = None,
) -> Case:
    """The preprocess call for a weight [K, N], which is row-major for "nz", or else transposed.

    Without `flow` it is FP4: MX with an E8M0 scale, and otherwise T-CG. With `experts` it is a
    stack of so many MX weights. In an A16 flow x has `scale_dtype` too, or BF16 in place of E8M0.
    """
    if min(k, n, group_size) < 0 or layout not in ("nz", "nd"):
        raise InputError(
            f'K, N and the group size cannot be negative, and the layout is "nz" or "nd": '
            f"found {k}, {n}, {group_size} and {layout!r}"
        )
    dtype, named = DType.parse(scale_dtype), _flow_named(flow)
    if named is None or "A8" in named.name:
        if named is not None:
            dtype, experts = _of_a8w4_flow(named, dtype, experts)
        weight, scale = _a8w4_tensors(k, n, layout, dtype, group_size, experts)
        x, x_scale = DType.FLOAT8_E4M3FN, dtype if dtype is _E8M0 else DType.UNDEFINED
    elif experts is not None:
        raise InputError(f"{named.name} has no experts")
    else:
        weight, scale = _a16_tensors(k, n, layout, dtype, group_size, named)
        x, x_scale = dtype if dtype in HALVES else DType.BF16, DType.UNDEFINED
        group_size = group_size if _has_groups(named) else 0
    return Case(
        id=f"{k}x{n}",
        op=NAME,
        tensors={
            WEIGHT.source: TensorSpec(weight),
            SCALE.source: TensorSpec(scale),
            WEIGHT.target: AUTO,
            SCALE.target: AUTO,
        },
        attrs={"xDtype": x, "xScaleDtype": x_scale, "kGroupSize": group_size},
    )


def implied_choices(flow: QuantDataFlow | str | None, group_size: int) -> dict[str, Any]:
    """The matmul gets the group size of a flow with groups, even if K holds only one of them."""
    named = _flow_named(flow)
    if named and _has_groups(named) and group_size:
        return {"matmul_group_size": group_size}
    return {}


def _flow_named(flow: QuantDataFlow | str | None) -> QuantDataFlow | None:
    if not isinstance(flow, str):
        return flow
    flows = {
        spelling: each
        for each in QuantDataFlow
        for spelling in (each.name, each.name.removeprefix("MM_"))
    }
    (name,) = respell({flow: None}, flows, "flow")
    return flows[name]


def _has_groups(flow: QuantDataFlow) -> bool:
    return flow.name.endswith(("PERGROUP", "MXF4"))


def _of_a8w4_flow(
    flow: QuantDataFlow, dtype: DType, experts: int | None
) -> tuple[DType, int | None]:
    """The scale's dtype, which is BF16 unless it is given, and the number of experts."""
    is_mx, is_grouped = flow is not QuantDataFlow.MM_A8F4_TCG, flow is QuantDataFlow.GMM_MX_A8W4
    if dtype is not DType.BF16 and is_mx != (dtype is _E8M0):
        raise InputError(f"{flow.name} has no {dtype} scale")
    if is_grouped != (experts is not None):
        raise InputError(f"{flow.name} {'needs a number of' if is_grouped else 'has no'} experts")
    return _E8M0 if is_mx else dtype, experts


def _a8w4_tensors(
    k: int, n: int, layout: str, dtype: DType, group_size: int, experts: int | None
) -> tuple[Descriptor, Descriptor]:
    mx, groups = dtype is _E8M0, ceil_div(k, group_size or GROUP)
    if mx and layout == "nd":
        raise InputError("the preprocessor makes no ND weight for MX: check the matmul's own case")
    weight = Descriptor.of(DType.FLOAT4_E2M1, (k, n))
    scale = Descriptor.of(dtype, (ceil_div(groups, 2), n, 2) if mx else (groups, n))
    if mx or layout == "nd":
        weight, scale = restrided(weight, False), restrided(scale, False, mx)
    if experts is None:
        return weight, scale
    if experts < 0 or not mx:
        raise InputError(
            f"a stack has 0 or more experts and FLOAT8_E8M0 scales: found {experts} and {dtype}"
        )
    return _stacked(weight, experts), _stacked(scale, experts)


def _a16_tensors(
    k: int, n: int, layout: str, dtype: DType, group_size: int, flow: QuantDataFlow
) -> tuple[Descriptor, Descriptor]:
    judge = next(entry.judge for entry in REGISTRY[NpuArch.DAV_3510] if entry.flow is flow)
    is_mx = flow is QuantDataFlow.MM_A16MXF4
    if dtype not in HALVES and not (is_mx and dtype is _E8M0):
        raise InputError(f"{flow.name} has no {dtype} scale")
    weight = Descriptor.of(dtypes_of(judge, WEIGHT_DTYPE)[0], (k, n))
    shape: Shape = (1,) if flow.name.endswith("PERTENSOR") else (n,)
    if _has_groups(flow):
        shape = (ceil_div(k, group_size or GROUP), n)
    scale = Descriptor.of(_E8M0 if is_mx else dtype, shape)
    if layout == "nz":
        return weight, scale
    return restrided(weight, False), restrided(scale, False) if scale.rank == 2 else scale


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
    flow: QuantDataFlow | str | None = None,
    **choices: Any,
) -> CheckResult:
    """Hold a weight against the preprocessor and its matmul. `choices` are those of `Choices`."""
    case = weight_case(k, n, layout, scale_dtype, group_size, experts, flow)
    return check_case(case, choices=implied_choices(flow, group_size) | choices)
