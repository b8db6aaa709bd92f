"""Follows the outputs into the matmul: derives the call that would consume them, and judges it."""

from dataclasses import dataclass
from typing import Literal

from davsim import Call, Chain, Descriptor, DType, Finding, Format, Plan, Shape, Soc, ceil_div
from davsim_ops.quant.operands import GROUP, HALVES
from davsim_ops.quant_batch_matmul_v4 import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ

from ..registry import IS_MM_A8F4_TCG_NON_TRANS, IS_MM_A8F4_TCG_TRANS, QuantDataFlow
from ..request import BIAS, MX_GROUP_PAIR, OFFSET, ROLES, SCALE, WEIGHT, Request
from .documented import A16_RULES, GMM_RULES, ON_DOCUMENTS, documented_chain

NOT_MODELLED = "chain-not-modelled"
_ENTRIES = {"nz": QUANT_MATMUL_WEIGHT_NZ, "v5": QUANT_MATMUL_V5}
_ARGUMENTS = {"x2": WEIGHT, "x2Scale": SCALE, "x2Offset": OFFSET, "bias": BIAS}

FINDINGS = {
    NOT_MODELLED: "a part of the call that would consume the outputs is not modelled",
    ON_DOCUMENTS: "the consumer is known only from upstream's documents, as are the rules below",
    **{rule.id: f"the consumer demands that {rule.requires}" for rule in A16_RULES + GMM_RULES},
}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the outputs leave open of the matmul call. The defaults are well-formed."""

    m: int = 16
    out_dtype: DType | str | None = None
    """By default the scale's; for MX the bias's if that has 16 bits, and otherwise BF16."""
    entry: Literal["nz", "v5"] | None = None
    """By default the one that suits outWeight's format."""
    transpose_x2: bool = False
    matmul_group_size: int | None = None
    """By default kGroupSize, or 32 if that is 0."""
    y_scale: Shape | Literal["none"] | None = None
    """Its shape; by default [1, N] for T-CG, and none for MX."""


def chain(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain | None:
    """`request` has the outputs as they are, or for a refused call as they should be."""
    if plan.flow is None:
        if not _is_tcg_but_for_its_scale(request):
            return None
        flow = QuantDataFlow.MM_A8F4_TCG
        if request.scale.dtype not in HALVES:  # That is already a violation.
            request = request.having({SCALE.source: request.scale.replace(dtype=DType.BF16)})
        outputs = {role.target: request[role.source] for role in ROLES if role.source in request}
        if request.row_major:
            outputs[WEIGHT.target] = request.weight.as_nz(Format.FRACTAL_NZ_C0_32)
        request = request.having(outputs)
    else:
        flow = QuantDataFlow[plan.flow]
    mx = flow is QuantDataFlow.MM_MX_A8W4
    if not mx and flow is not QuantDataFlow.MM_A8F4_TCG:
        return documented_chain(request, flow, choices.out_dtype)
    op = _ENTRIES[choices.entry or ("nz" if request.out_weight.format.is_nz else "v5")]
    tensors = _outputs(request, plan)
    warnings = []
    if mx and tensors["x2Scale"].format.is_nz:
        tensors["x2Scale"] = request.scale
        message = (
            f"a {request.out_scale.format} x2Scale is not modelled, as CANN versions disagree on "
            "it; the matmul is judged with the ND scale"
        )
        hint = "pass the matmul weightScale itself, or set ndMxScale"
        warnings.append(Finding(op.name, NOT_MODELLED, message, hint))
    group_size = choices.matmul_group_size
    attrs = {
        "transposeX1": False,
        "transposeX2": choices.transpose_x2,
        "groupSize": request.k_group_size or GROUP if group_size is None else group_size,
    }
    tensors |= _free_arguments(request, mx, choices)
    call = Call(op.name, {n: tensors[n] for n in op.inputs + op.outputs if n in tensors}, attrs)
    verdict = op.prepare(call, soc)
    # The rest concern the caller's own aclTensor, and a derived call has none.
    warnings += (each for each in verdict.warnings if each.hazard or verdict.refusal)
    if reason := verdict.not_modelled or verdict.fault:
        warnings.append(Finding(op.name, NOT_MODELLED, f"the matmul is not modelled: {reason}"))
    return Chain(op.name, call, op.violations(call, verdict, soc), tuple(warnings))


def _is_tcg_but_for_its_scale(request: Request) -> bool:
    """A scale of one row, or of another dtype, matches no flow. The weight's goal is clear."""
    if WEIGHT.source not in request or SCALE.source not in request:
        return False
    if request.scale.rank != 2 or request.scale.dtype is DType.FLOAT8_E8M0:
        return False
    return any(
        all(each.subject.startswith(SCALE.source) or each.holds(request) for each in judge)
        for judge in (IS_MM_A8F4_TCG_NON_TRANS, IS_MM_A8F4_TCG_TRANS)
    )


def _outputs(request: Request, plan: Plan) -> dict[str, Descriptor]:
    tensors = {n: request[role.target] for n, role in _ARGUMENTS.items() if role.target in request}
    if axis := plan.c0_axes.get(WEIGHT.target):
        tensors["x2"] = tensors["x2"].replace(c0_axis=axis)
    return tensors


def _free_arguments(request: Request, mx: bool, choices: Choices) -> dict[str, Descriptor]:
    m, k, n = choices.m, request.k, request.n
    like = request.tensors.get(BIAS.source if mx else SCALE.source)
    half = like.dtype if like and like.dtype in HALVES else DType.BF16
    tensors = {
        "x1": Descriptor.of(DType.FLOAT8_E4M3FN, (m, k)),
        "out": Descriptor.of(choices.out_dtype or half, (m, n)),
    }
    if mx:
        tensors["x1Scale"] = Descriptor.of(DType.FLOAT8_E8M0, (m, ceil_div(k, MX_GROUP_PAIR), 2))
    default: Shape | Literal["none"] = "none" if mx else (1, n)
    if (y_scale := default if choices.y_scale is None else choices.y_scale) != "none":
        tensors["yScale"] = Descriptor.of(DType.UINT64, y_scale)
    return tensors
