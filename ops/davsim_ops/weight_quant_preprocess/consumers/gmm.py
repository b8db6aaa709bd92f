"""Derives the GroupedMatmul call that would read the outputs, and judges it."""

from davsim import Chain, DType, Plan, Soc
from davsim_ops.grouped_matmul import GROUPED_MATMUL_V5, GROUPED_MATMUL_WEIGHT_NZ
from davsim_ops.grouped_matmul import arguments as gmm
from davsim_ops.quant.operands import HALVES

from ..request import BIAS, OFFSET, SCALE, WEIGHT, Request
from .choices import Choices
from .derived import judged, outputs_as

SUCCESSORS = {
    "gmm-align": "n-align",
    "gmm-even-groups": "x-scale-groups",
    "gmm-scale-shape": "weight-scale-shape",
    "gmm-bias": "bias-shape",
}
"""For each id that was once taken from upstream's documents, the matmul's own rule."""

_ARGUMENTS = {
    gmm.WEIGHT: WEIGHT,
    gmm.WEIGHT_SCALE: SCALE,
    gmm.WEIGHT_OFFSET: OFFSET,
    gmm.BIAS: BIAS,
}


def grouped_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    op = GROUPED_MATMUL_V5 if choices.entry == "v5" else GROUPED_MATMUL_WEIGHT_NZ
    outputs = outputs_as(_ARGUMENTS, request, plan)
    bias = outputs.get(gmm.BIAS)
    half = bias.dtype if bias and bias.dtype in HALVES else DType.BF16
    sizes = gmm.Sizes(choices.m, request.k, request.n, request.weight.shape[0], stacked=True)
    usual = sizes.tensors(DType.parse(choices.out_dtype or half))
    free = {name: usual[name] for name in (gmm.X, gmm.X_SCALE, gmm.GROUP_LIST, gmm.OUT)}
    return judged(op, op.bind(outputs | free, {"groupListType": gmm.COUNTS}), soc)
