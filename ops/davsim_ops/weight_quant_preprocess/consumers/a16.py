"""The consumer of the A16 flows, as upstream's documents describe it."""

from dataclasses import dataclass

from msgspec.structs import replace

from davsim import Chain, DType, Finding, Format, Plan, Rule, Shape, Soc, align, ceil_div
from davsim_ops.quant.operands import GROUP

from ..request import Request
from .choices import Choices
from .documented import Fed, documented_chain, documented_rule

_V2, _NZ = "aclnnWeightQuantBatchMatmulV2", "aclnnWeightQuantBatchMatmulNz"


@dataclass(frozen=True)
class _Fed(Fed):
    flow: str

    @property
    def mx(self) -> bool:
        return self.flow == "MM_A16MXF4"

    @property
    def per_group(self) -> bool:
        return self.flow.endswith("PERGROUP")

    @property
    def group(self) -> int:
        """kGroupSize. Where that is 0, the multiple of 32 that the scale suggests."""
        if self.request.k_group_size or self.mx:
            return self.request.k_group_size or GROUP
        return align(ceil_div(self.request.k, max(1, self.scale.shape[0])), GROUP) or GROUP

    @property
    def scale_shapes(self) -> tuple[Shape, ...]:
        k, n = self.request.k, self.request.n
        if self.mx or self.per_group:
            return ((ceil_div(k, GROUP if self.mx or self.group < 1 else self.group), n),)
        return (self.scale.shape,) if self.flow.endswith("PERTENSOR") else ((1, n), (n,))

    @property
    def scale_strides(self) -> Shape:
        rows, columns = self.scale.shape
        return (1, rows) if self.request.transposed else (columns, 1)

    @property
    def misoriented(self) -> list[str]:
        """A row or a column has no transposition."""
        return [
            name
            for name, each in (("the scale", self.scale), ("the offset", self.offset))
            if each
            and each.rank == 2
            and each.shape == self.scale.shape
            and min(each.shape) > 1
            and each.strides != self.scale_strides
        ]


# fmt: off
A16_RULES: tuple[Rule[_Fed], ...] = (
    documented_rule(
        "a16-weight-layout", "an 8-bit weight is ND, and row-major or transposed",
        lambda f: f.request.weight.dtype.bits == 4
        or (f.request.out_weight.format is Format.ND and f.request.out_weight.permuted_dense),
        lambda f: f"the weight is {f.request.out_weight}",
        lambda f: f"pass the weight as dense ND {list(f.request.weight.shape)}",
    ),
    documented_rule(
        "a16-group-size", "the group size is 32 for MX, and otherwise a multiple of 32 below K",
        lambda f: f.group == GROUP if f.mx
        else not f.per_group or (f.group % GROUP == 0 and 0 < f.group < f.request.k),
        lambda f: f"the group size is {f.group} and K = {f.request.k}",
        lambda f: f"quantise in groups of {GROUP}" if f.mx or f.request.k > GROUP
        else "quantise per channel",
    ),
    documented_rule(
        "a16-scale-dtype", "the scale has x's dtype, unless it is an MX scale",
        lambda f: f.mx or f.scale.dtype is f.request.x_dtype,
        lambda f: f"the scale is {f.scale.dtype} and x is {f.request.x_dtype}",
        lambda f: f"make weightScale {f.request.x_dtype}",
    ),
    documented_rule(
        "a16-scale-shape", "a scale is [ceil(K/G), N] per group, and [1, N] or [N] per channel",
        lambda f: f.scale.shape in f.scale_shapes,
        lambda f: f"the scale is {list(f.scale.shape)}",
        lambda f: f"pass weightScale as {list(f.scale_shapes[0])}",
    ),
    documented_rule(
        "a16-scale-transposition", "the scale and the offset have the weight's transposition",
        lambda f: not f.misoriented,
        lambda f: f"the weight is {'' if f.request.transposed else 'not '}transposed, unlike "
        + " and ".join(f.misoriented),
        lambda f: f"store {' and '.join(f.misoriented)} with the strides {list(f.scale_strides)}",
    ),
    documented_rule(
        "a16-offset-absent", "only INT4 and INT8 weights take an offset",
        lambda f: not f.offset or f.request.weight.dtype in (DType.INT4, DType.INT8),
        lambda f: f"the {f.request.weight.dtype} weight has an offset",
        lambda f: "pass null for the offset",
    ),
    documented_rule(
        "a16-offset-like-scale", "an offset has x's dtype and the scale's shape",
        lambda f: not f.offset
        or (f.offset.dtype is f.request.x_dtype and f.offset.shape == f.scale.shape),
        lambda f: f"the offset is {f.offset}",
        lambda f: f"pass the offset as {f.request.x_dtype} {list(f.scale.shape)}",
    ),
    documented_rule(
        "a16-bias-shape", "a bias is [N] or [1, N]",
        lambda f: not f.bias or f.bias.shape in ((f.request.n,), (1, f.request.n)),
        lambda f: f"the bias is {f.bias}",
        lambda f: f"pass the bias as [1, {f.request.n}]",
    ),
)
# fmt: on


def a16_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    fed, out = _Fed(request, str(plan.flow)), request.out_weight
    if request.weight.dtype.bits == 4 and out.format.is_nz:
        caveat = f"; its source of August 2026 does not name {out.format}"
        chain = documented_chain(_NZ, A16_RULES, fed, caveat)
    else:
        chain = documented_chain(_V2, A16_RULES, fed)
    if not request.k_group_size or fed.mx or fed.per_group:
        return chain
    # No violation: the flow ignores kGroupSize, so it need not reach the consumer.
    message = f"kGroupSize is {request.k_group_size}, and the scale has no groups"
    note = Finding(chain.consumer, "a16-group-size", message, "pass it a group size of 0")
    return replace(chain, notes=(*chain.notes, note))
