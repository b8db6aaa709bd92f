"""The consumer of the GMM flow, as upstream's documents describe it."""

from dataclasses import dataclass

from davsim import Chain, DType, Plan, Rule, Shape, Soc, align, ceil_div
from davsim_ops.quant.operands import GROUP, HALVES

from ..request import MX_GROUP_PAIR, Request
from .choices import Choices
from .documented import Fed, documented_chain, documented_rule

_FP4_IN_32_BYTES = 64


@dataclass(frozen=True)
class _Fed(Fed):
    out_dtype: DType | None

    @property
    def expert_scale(self) -> Shape:
        r = self.request
        return (r.weight.shape[0], r.n, ceil_div(r.k, MX_GROUP_PAIR), 2)

    @property
    def scale_is_by_expert(self) -> bool:
        """Dense, or the transposed view of that, which goes with the weight's."""
        e, n, pairs, _ = self.expert_scale
        if self.scale.shape == (e, pairs, n, 2):
            exchanged = self.scale.strides[0], self.scale.strides[2], *self.scale.strides[1::2]
            if self.scale.replace(shape=self.expert_scale, strides=exchanged).dense:
                return True
        return self.scale.shape == self.expert_scale and self.scale.dense


# fmt: off
GMM_RULES: tuple[Rule[_Fed], ...] = (
    documented_rule(
        "gmm-align", f"K and N are 32-byte aligned: multiples of {_FP4_IN_32_BYTES}",
        lambda f: f.request.k % _FP4_IN_32_BYTES == f.request.n % _FP4_IN_32_BYTES == 0,
        lambda f: f"K = {f.request.k} and N = {f.request.n}",
        lambda f: f"pad K to {align(f.request.k, _FP4_IN_32_BYTES)} and N to "
        f"{align(f.request.n, _FP4_IN_32_BYTES)}",
    ),
    documented_rule(
        "gmm-even-groups", "K holds an even number of groups",
        lambda f: ceil_div(f.request.k, GROUP) % 2 == 0,
        lambda f: f"K = {f.request.k} holds {ceil_div(f.request.k, GROUP)} groups of {GROUP}",
        lambda f: f"pad K to {align(f.request.k, MX_GROUP_PAIR)}",
    ),
    documented_rule(
        "gmm-scale-shape", "the scale is stored as [E, N, K/64, 2]",
        lambda f: f.scale_is_by_expert,
        lambda f: f"the scale is {f.scale}",
        lambda f: f"pass weightScale as dense {list(f.expert_scale)}",
    ),
    documented_rule(
        "gmm-bias", "a bias is [E, N], in the output's dtype",
        lambda f: not f.bias or (
            f.bias.shape == f.expert_scale[:2]
            and f.bias.dtype in ((f.out_dtype,) if f.out_dtype else HALVES)
        ),
        lambda f: f"the bias is {f.bias}",
        lambda f: f"pass the bias as {f.out_dtype or DType.BF16} {list(f.expert_scale[:2])}",
    ),
)
# fmt: on


def grouped_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    out_dtype = DType.parse(choices.out_dtype) if choices.out_dtype else None
    return documented_chain("GroupedMatmul", GMM_RULES, _Fed(request, out_dtype))
