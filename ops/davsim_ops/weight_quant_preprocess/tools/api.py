"""The op as a Python function."""

from dataclasses import dataclass, field

from davsim import AUTO, DType, Finding, InputError, Outcome, Tensor

from ..op import WEIGHT_QUANT_PREPROCESS
from ..request import ROLES, usual_x_scale_dtype


@dataclass(frozen=True)
class Preprocessed:
    """The outputs of `preprocess`, with the flow that made them and the quirks that it met."""

    weight: Tensor
    scale: Tensor
    offset: Tensor | None
    bias: Tensor | None
    flow: str
    quirks: tuple[Finding, ...]
    outcome: Outcome = field(repr=False)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The call's own, and what the matmul would say of its outputs."""
        return self.outcome.plan.warnings + self.outcome.foreseen(self.weight.device.soc)


def preprocess(
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    x_dtype: DType | str = DType.FLOAT8_E4M3FN,
    x_scale_dtype: DType | str | None = None,
    k_group_size: int = 32,
    nd_mx_scale: bool = False,
) -> Preprocessed:
    """Preprocess a [K, N] weight into fresh tensors. The defaults are T-CG's, or MX's for E8M0.

    Raises `Refused`, with `status` and `rule`, where upstream refuses.
    """
    if not isinstance(weight, Tensor):
        raise InputError(f"weight is a {type(weight).__name__}: make it with device.tensor(...)")
    if x_scale_dtype is None and isinstance(scale, Tensor):
        x_scale_dtype = usual_x_scale_dtype(x_dtype, scale.dtype)
    inputs = dict(zip((role.source for role in ROLES), (weight, scale, offset, bias), strict=True))
    attrs = {
        "xDtype": x_dtype,
        "xScaleDtype": x_scale_dtype,
        "kGroupSize": k_group_size,
        "ndMxScale": nd_mx_scale,
    }
    arguments = {**inputs, **dict.fromkeys(WEIGHT_QUANT_PREPROCESS.outputs, AUTO)}
    outcome = weight.device.call(WEIGHT_QUANT_PREPROCESS, arguments, attrs)
    out, plan = outcome.outputs, outcome.plan
    return Preprocessed(
        out["outWeight"],
        out["outWeightScale"],
        out.get("outWeightOffsetOptional"),
        out.get("outBiasOptional"),
        str(plan.flow),
        plan.quirks,
        outcome,
    )
