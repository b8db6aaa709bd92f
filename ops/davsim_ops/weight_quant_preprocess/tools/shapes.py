"""Checks a weight of which only the extents are known."""

from dataclasses import replace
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
)
from davsim_ops.quant.operands import GROUP, HALVES, restrided

from ..judges import SCALE_DTYPE, WEIGHT_DTYPE, dtypes_of
from ..plugins import flow_named, installed_entries
from ..registry import REGISTRY, QuantDataFlow
from ..request import NAME, SCALE, WEIGHT, usual_x_scale_dtype
from .forms import forms_of, stacked, with_outputs

_E8M0 = DType.FLOAT8_E8M0
_InputsAndAttrs = tuple[dict[str, Descriptor], dict[str, Any]]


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
    dtype, name = DType.parse(scale_dtype), _name_of(flow)
    if name is None or name in QuantDataFlow.__members__:
        built_in = None if name is None else QuantDataFlow[name]
        inputs, attrs = _built_in_call(k, n, layout, dtype, group_size, experts, built_in)
    else:
        inputs, attrs = _plugin_call(k, n, layout, dtype, group_size, experts, name)
    specs = {name: TensorSpec(each) for name, each in inputs.items()}
    return Case(
        id=f"{k}x{n}",
        op=NAME,
        tensors={**specs, WEIGHT.target: AUTO, SCALE.target: AUTO},
        attrs=attrs,
    )


def _built_in_call(
    k: int,
    n: int,
    layout: str,
    dtype: DType,
    group_size: int,
    experts: int | None,
    flow: QuantDataFlow | None,
) -> _InputsAndAttrs:
    if flow is None or "A8" in flow.name:
        if flow is not None:
            dtype, experts = _of_a8w4_flow(flow, dtype, experts)
        weight, scale = _a8w4_tensors(k, n, layout, dtype, group_size, experts)
        x = DType.FLOAT8_E4M3FN
    elif experts is not None:
        raise InputError(f"{flow.name} has no experts")
    else:
        weight, scale = _a16_tensors(k, n, layout, dtype, group_size, flow)
        x = dtype if dtype in HALVES else DType.BF16
        group_size = group_size if _has_groups(flow) else 0
    attrs = {"xDtype": x, "xScaleDtype": usual_x_scale_dtype(x, dtype), "kGroupSize": group_size}
    return {WEIGHT.source: weight, SCALE.source: scale}, attrs


def _plugin_call(
    k: int, n: int, layout: str, dtype: DType, group_size: int, experts: int | None, flow: str
) -> _InputsAndAttrs:
    """A plugin's flow is known only by the calls that it takes. BF16 stands for any scale."""
    entries = [entry for entry in installed_entries() if entry.name == flow]
    for entry in entries:
        for form in forms_of(entry):
            call = with_outputs(form.inputs(*form.aligned), form.attrs)
            is_nz = call.tensors[WEIGHT.target].format.is_nz
            fits = is_nz == (layout == "nz") and form.stacked == (experts is not None)
            takes_dtype = dtype in dtypes_of(entry.judge, SCALE_DTYPE)
            if fits and (form.scale_dtype is dtype or (dtype is DType.BF16 and not takes_dtype)):
                sized = replace(form, group_size=group_size or form.group_size)
                return sized.inputs(k, n, experts or 0), sized.attrs
    stack = "no experts" if experts is None else "experts"
    raise InputError(
        f"{flow} has no call with the layout {layout}, this scale dtype and {stack}; "
        "give its own with --layout, --scale-dtype or --experts"
    )


def implied_choices(flow: QuantDataFlow | str | None, group_size: int) -> dict[str, Any]:
    """Give the matmul the group size of a flow with groups, even if K holds only one of them."""
    built_in = QuantDataFlow.__members__.get(_name_of(flow) or "")
    if built_in and _has_groups(built_in) and group_size:
        return {"matmul_group_size": group_size}
    return {}


def _name_of(flow: QuantDataFlow | str | None) -> str | None:
    if flow is None:
        return None
    return flow_named(flow) if isinstance(flow, str) else flow.name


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
        problem = "needs a number of experts" if is_grouped else "has no experts"
        raise InputError(f"{flow.name} {problem}")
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
    return stacked(weight, experts), stacked(scale, experts)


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
