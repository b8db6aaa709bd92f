"""Follows a call's outputs into the consumer that its registry entry names."""

from davsim import Chain, DType, Finding, Format, Plan, Soc
from davsim_ops.quant.operands import HALVES

from .consumers import a16
from .consumers.a8w4 import tcg_matmul
from .consumers.choices import Choices
from .consumers.derived import FAULTS, NOT_MODELLED
from .registry import IS_MM_A8F4_TCG_NON_TRANS, IS_MM_A8F4_TCG_TRANS, DataFlowEntry
from .request import ROLES, SCALE, WEIGHT, Request

FINDINGS = {
    NOT_MODELLED: "a part of the call that would consume the outputs is not modelled",
    FAULTS: "the call that would consume the outputs is accepted, and its result is undefined",
    a16.GROUP_SIZE_UNUSED: "the scale has no groups, so kGroupSize must not reach the matmul",
}


def follow(entry: DataFlowEntry, request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    """Judge the outputs in `request`: as they are, or for a refused call as they should be."""
    if entry.consumer:
        return entry.consumer(request, plan, soc, choices)
    consumer = f"the consumer of {entry.name}"
    reason = f"{consumer} is not modelled, so nothing says that it takes these outputs"
    return Chain(consumer, warnings=(Finding(consumer, NOT_MODELLED, reason),), not_modelled=reason)


def follow_near_miss(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain | None:
    """Judge the weight of a call that matches no flow, if only its scale keeps it from T-CG."""
    if not _is_tcg_but_for_its_scale(request):
        return None
    if request.scale.dtype not in HALVES:  # That is already a violation.
        request = request.having({SCALE.source: request.scale.replace(dtype=DType.BF16)})
    outputs = {role.target: request[role.source] for role in ROLES if role.source in request}
    if request.row_major:
        outputs[WEIGHT.target] = request.weight.as_nz(Format.FRACTAL_NZ_C0_32)
    return tcg_matmul(request.having(outputs), plan, soc, choices)


def _is_tcg_but_for_its_scale(request: Request) -> bool:
    """Whether a call would be T-CG if its scale had more than one row and a 16-bit dtype."""
    if WEIGHT.source not in request or SCALE.source not in request:
        return False
    if request.scale.rank != 2 or request.scale.dtype is DType.FLOAT8_E8M0:
        return False
    return any(
        all(each.subject.startswith(SCALE.source) or each.holds(request) for each in judge)
        for judge in (IS_MM_A8F4_TCG_NON_TRANS, IS_MM_A8F4_TCG_TRANS)
    )
