"""The consumers of the A16 and GMM flows, as upstream's documents describe them."""

from collections.abc import Callable
from dataclasses import dataclass

from davsim import Chain, Descriptor, DType, Finding, Format, Rule, Shape, align, ceil_div
from davsim_ops.quant.operands import GROUP, HALVES

from ..registry import QuantDataFlow
from ..request import BIAS, MX_GROUP_PAIR, OFFSET, Request

ON_DOCUMENTS = "rests-on-documents"
_V2, _NZ = "aclnnWeightQuantBatchMatmulV2", "aclnnWeightQuantBatchMatmulNz"
_GROUPED = "GroupedMatmul"
_FP4_IN_32_BYTES = 64


@dataclass(frozen=True)
class _Fed:
    """The outputs, as the consumer's inputs."""

    request: Request
    flow: QuantDataFlow
    out_dtype: DType | None

    @property
    def scale(self) -> Descriptor:
        return self.request.out_scale

    @property
    def offset(self) -> Descriptor | None:
        return self.request.tensors.get(OFFSET.target)

    @property
    def bias(self) -> Descriptor | None:
        return self.request.tensors.get(BIAS.target)

    @property
    def mx(self) -> bool:
        return self.flow is QuantDataFlow.MM_A16MXF4

    @property
    def per_group(self) -> bool:
        return self.flow.name.endswith("PERGROUP")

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
        return (self.scale.shape,) if self.flow.name.endswith("PERTENSOR") else ((1, n), (n,))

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


def _rule(
    id: str,
    requires: str,
    holds: Callable[[_Fed], object],
    found: Callable[[_Fed], str],
    hint: Callable[[_Fed], str],
) -> Rule[_Fed]:
    def message(fed: _Fed) -> str:
        return f"{found(fed)}; by upstream's documents, {requires}"

    return Rule(id, requires, holds, message, hint=hint)


# fmt: off
A16_RULES: tuple[Rule[_Fed], ...] = (
    _rule(
        "a16-weight-layout", "an 8-bit weight is ND, and row-major or transposed",
        lambda f: f.request.weight.dtype.bits == 4
        or (f.request.out_weight.format is Format.ND and f.request.out_weight.permuted_dense),
        lambda f: f"the weight is {f.request.out_weight}",
        lambda f: f"pass the weight as dense ND {list(f.request.weight.shape)}",
    ),
    _rule(
        "a16-group-size", "the group size is 32 for MX, and otherwise a multiple of 32 below K",
        lambda f: f.group == GROUP if f.mx
        else not f.per_group or (f.group % GROUP == 0 and 0 < f.group < f.request.k),
        lambda f: f"the group size is {f.group} and K = {f.request.k}",
        lambda f: f"quantise in groups of {GROUP}" if f.mx or f.request.k > GROUP
        else "quantise per channel",
    ),
    _rule(
        "a16-scale-dtype", "the scale has x's dtype, unless it is an MX scale",
        lambda f: f.mx or f.scale.dtype is f.request.x_dtype,
        lambda f: f"the scale is {f.scale.dtype} and x is {f.request.x_dtype}",
        lambda f: f"make weightScale {f.request.x_dtype}",
    ),
    _rule(
        "a16-scale-shape", "a scale is [ceil(K/G), N] per group, and [1, N] or [N] per channel",
        lambda f: f.scale.shape in f.scale_shapes,
        lambda f: f"the scale is {list(f.scale.shape)}",
        lambda f: f"pass weightScale as {list(f.scale_shapes[0])}",
    ),
    _rule(
        "a16-scale-transposition", "the scale and the offset have the weight's transposition",
        lambda f: not f.misoriented,
        lambda f: f"the weight is {'' if f.request.transposed else 'not '}transposed, unlike "
        + " and ".join(f.misoriented),
        lambda f: f"store {' and '.join(f.misoriented)} with the strides {list(f.scale_strides)}",
    ),
    _rule(
        "a16-offset-absent", "only INT4 and INT8 weights take an offset",
        lambda f: not f.offset or f.request.weight.dtype in (DType.INT4, DType.INT8),
        lambda f: f"the {f.request.weight.dtype} weight has an offset",
        lambda f: "pass null for the offset",
    ),
    _rule(
        "a16-offset-like-scale", "an offset has x's dtype and the scale's shape",
        lambda f: not f.offset
        or (f.offset.dtype is f.request.x_dtype and f.offset.shape == f.scale.shape),
        lambda f: f"the offset is {f.offset}",
        lambda f: f"pass the offset as {f.request.x_dtype} {list(f.scale.shape)}",
    ),
    _rule(
        "a16-bias-shape", "a bias is [N] or [1, N]",
        lambda f: not f.bias or f.bias.shape in ((f.request.n,), (1, f.request.n)),
        lambda f: f"the bias is {f.bias}",
        lambda f: f"pass the bias as [1, {f.request.n}]",
    ),
)
GMM_RULES: tuple[Rule[_Fed], ...] = (
    _rule(
        "gmm-align", f"K and N are 32-byte aligned: multiples of {_FP4_IN_32_BYTES}",
        lambda f: f.request.k % _FP4_IN_32_BYTES == f.request.n % _FP4_IN_32_BYTES == 0,
        lambda f: f"K = {f.request.k} and N = {f.request.n}",
        lambda f: f"pad K to {align(f.request.k, _FP4_IN_32_BYTES)} and N to "
        f"{align(f.request.n, _FP4_IN_32_BYTES)}",
    ),
    _rule(
        "gmm-even-groups", "K holds an even number of groups",
        lambda f: ceil_div(f.request.k, GROUP) % 2 == 0,
        lambda f: f"K = {f.request.k} holds {ceil_div(f.request.k, GROUP)} groups of {GROUP}",
        lambda f: f"pad K to {align(f.request.k, MX_GROUP_PAIR)}",
    ),
    _rule(
        "gmm-scale-shape", "the scale is stored as [E, N, K/64, 2]",
        lambda f: f.scale_is_by_expert,
        lambda f: f"the scale is {f.scale}",
        lambda f: f"pass weightScale as dense {list(f.expert_scale)}",
    ),
    _rule(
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


def documented_chain(request: Request, flow: QuantDataFlow, out_dtype: DType | str | None) -> Chain:
    fed = _Fed(request, flow, DType.parse(out_dtype) if out_dtype else None)
    note = "its code is not modelled, and these checks rest on upstream's documents"
    if flow is QuantDataFlow.GMM_MX_A8W4:
        consumer, rules = _GROUPED, GMM_RULES
    elif request.weight.dtype.bits == 4 and request.out_weight.format.is_nz:
        consumer, rules = _NZ, A16_RULES
        note += f"; its source of August 2026 does not name {request.out_weight.format}"
    else:
        consumer, rules = _V2, A16_RULES
    broken = (rule.violation(consumer, fed).finding for rule in rules if not rule.holds(fed))
    notes = [Finding(consumer, ON_DOCUMENTS, f"{consumer} takes these outputs; {note}")]
    if request.k_group_size and rules is A16_RULES and not (fed.mx or fed.per_group):
        # No violation: the flow ignores kGroupSize, so it need not reach the consumer.
        message = f"kGroupSize is {request.k_group_size}, and the scale has no groups"
        notes.append(Finding(consumer, "a16-group-size", message, "pass it a group size of 0"))
    return Chain(consumer, violations=tuple(broken), notes=tuple(notes))
