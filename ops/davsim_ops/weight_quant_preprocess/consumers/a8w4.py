"""Derives the QuantBatchMatmulV4 call that would read the outputs, and judges it."""

from davsim import Call, Chain, Descriptor, DType, Finding, Plan, Soc, ceil_div
from davsim_ops.quant.operands import GROUP, HALVES
from davsim_ops.quant_batch_matmul_v4 import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ

from ..request import BIAS, MX_GROUP_PAIR, OFFSET, SCALE, WEIGHT, Request
from .choices import Choices
from .derived import NOT_MODELLED, judged, outputs_as

_ENTRIES = {"nz": QUANT_MATMUL_WEIGHT_NZ, "v5": QUANT_MATMUL_V5}
_ARGUMENTS = {"x2": WEIGHT, "x2Scale": SCALE, "x2Offset": OFFSET, "bias": BIAS}


def mx_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    """The consumer of an MX flow: the quantised matmul with E8M0 scales on x and the weight."""
    return _matmul(request, plan, soc, choices, mx=True)


def tcg_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    """The consumer of a T-CG flow: the quantised matmul with a scale per group, and a yScale."""
    return _matmul(request, plan, soc, choices, mx=False)


def _matmul(request: Request, plan: Plan, soc: Soc, choices: Choices, mx: bool) -> Chain:
    op = _ENTRIES[choices.entry or ("nz" if request.out_weight.format.is_nz else "v5")]
    tensors = outputs_as(_ARGUMENTS, request, plan)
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
    if group_size is None:
        group_size = request.k_group_size or GROUP
    attrs = {"transposeX1": False, "transposeX2": choices.transpose_x2, "groupSize": group_size}
    tensors |= _free_arguments(request, mx, choices)
    call = Call(op.name, {n: tensors[n] for n in op.inputs + op.outputs if n in tensors}, attrs)
    return judged(op, call, soc, warnings)


def _free_arguments(request: Request, mx: bool, choices: Choices) -> dict[str, Descriptor]:
    m, k, n = choices.m, request.k, request.n
    like = request.tensors.get(BIAS.source if mx else SCALE.source)
    half = like.dtype if like and like.dtype in HALVES else DType.BF16
    tensors = {
        "x1": Descriptor.of(request.x_dtype, (m, k)),
        "out": Descriptor.of(choices.out_dtype or half, (m, n)),
    }
    if mx:
        tensors["x1Scale"] = Descriptor.of(DType.FLOAT8_E8M0, (m, ceil_div(k, MX_GROUP_PAIR), 2))
    y_scale = choices.y_scale
    if y_scale is None:
        y_scale = "none" if mx else (1, n)
    if y_scale != "none":
        tensors["yScale"] = Descriptor.of(DType.UINT64, y_scale)
    return tensors
