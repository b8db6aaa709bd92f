"""The call that prepares a shard, and what the contracts say of it and of its matmul."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from davsim import (
    AUTO,
    Case,
    CheckResult,
    Descriptor,
    DType,
    Finding,
    Format,
    Shape,
    Soc,
    TensorSpec,
    ceil_div,
    check_case,
)
from davsim_ops.npu_format_cast import NPU_FORMAT_CAST
from davsim_ops.quant.operands import GROUP
from davsim_ops.quant_batch_matmul_v4.modes import MX_A4W4, MX_A8W8, V5, WEIGHT_NZ
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS, Choices, weight_case

from .settings import WeightLayout, finding
from .stored.families import E4M3, E8M0, FP4

CAST_INPUT, CAST_OUTPUT = "srcTensor", "dstTensor"
EXPERTS_NOT_MODELLED = {
    MX_A4W4.name: "the grouped matmul for W4A4_MXFP4 is not modelled",
    MX_A8W8.name: "the grouped matmul for W8A8_MXFP8 is not modelled",
}
"""The error of a stack of experts that cannot be judged, by its matmul's mode."""
GROUPED_ASSUMED = "grouped-matmul-assumed"
_UNTESTED_SPLIT = re.compile(r"(^|; )likely cause shard-splits-group: .*?(?=; likely cause |$)")
"""An op's guess at how to shard. The checkpoint gives only advice that it has tested."""


class Route(NamedTuple):
    """How a weight gets from the file to its matmul, whatever its extents."""

    dtype: DType
    scale_dtype: DType
    mode: str | None
    """The matmul's mode, where no flow of the preprocessor leads to it."""
    layout: WeightLayout
    nd_mx_scale: bool
    served: bool
    """A server prepares it, with the format cast or not at all."""
    soc: Soc

    @property
    def mx(self) -> bool:
        return self.scale_dtype is E8M0

    @property
    def k_first(self) -> bool:
        """Whether the weight and its scale are turned, so that N runs fastest in memory."""
        return self.layout == "nz" and (not self.mx or self.mode == MX_A8W8.name)


class CallShape(NamedTuple):
    """All that the contracts depend on. A model has few of these, however many weights it has."""

    route: Route
    k: int
    n: int
    experts: int | None = None

    @property
    def extents(self) -> Shape:
        return (self.k, self.n) if self.experts is None else (self.experts, self.k, self.n)


class Verdict(NamedTuple):
    flow: str | None = None
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    error: str | None = None
    """Why it could not be judged."""
    runs: bool = True
    """The shard can be prepared. The matmul still may not take it."""


@lru_cache(maxsize=4096)
def operands_of(shape: CallShape) -> tuple[Descriptor, Descriptor]:
    """The shard's weight and scale before any call, both as the matmul sees them: K first."""
    route, k, n, experts = shape
    layout: WeightLayout = "nz" if route.mx else route.layout
    plain = weight_case(k, n, layout, route.scale_dtype, experts=experts).descriptors
    weight, scale = plain["weight"], plain["weightScale"]
    assert isinstance(weight, Descriptor) and isinstance(scale, Descriptor)
    weight = weight.replace(dtype=route.dtype)
    if route.mx and route.k_first:
        return weight.as_dense(), scale.as_dense()
    return weight, scale


@lru_cache(maxsize=4096)
def case_of(shape: CallShape) -> Case | None:
    """The call that prepares a shard. None if the matmul reads the shard as it is."""
    route = shape.route
    if route.mode and route.layout == "nd":
        return None
    if not route.served:
        return _preprocess_case(shape)
    weight = operands_of(shape)[0]
    source = weight if route.k_first else weight.T.as_dense()
    return Case(
        id="cast",
        op=NPU_FORMAT_CAST.name,
        tensors={CAST_INPUT: TensorSpec(source), CAST_OUTPUT: AUTO},
        attrs={},
    )


def _preprocess_case(shape: CallShape) -> Case:
    route, k, n, experts = shape
    case = weight_case(k, n, route.layout, route.scale_dtype, experts=experts)
    return replace(case, attrs={**case.attrs, "ndMxScale": route.nd_mx_scale})


@lru_cache(maxsize=4096)
def verdict_on(shape: CallShape) -> Verdict:
    """Hold a shard against the call that prepares it, and against the matmul that reads it."""
    route = shape.route
    if route.mode:
        verdict = _in_own_mode(shape)
    else:
        verdict = _of_check(check_case(_preprocess_case(shape), soc=route.soc))
    if route.served:
        verdict = _as_served(shape, verdict)
    groups = ceil_div(shape.k, GROUP)
    if route.mx and groups % 2:
        verdict = _with_odd_groups(shape, groups, verdict)
    return verdict._replace(violations=tuple(map(_without_split_advice, verdict.violations)))


def _of_check(checked: CheckResult) -> Verdict:
    error = None
    if not checked.violations:
        of_consumer = checked.consumer.not_modelled if checked.consumer else None
        error = checked.fault or checked.not_modelled or of_consumer
    runs = bool(checked.launched and not checked.fault)
    return Verdict(checked.flow, checked.violations, checked.warnings, error, runs)


def _in_own_mode(shape: CallShape) -> Verdict:
    """Judge a W4A4 or MXFP8 shard by the plain matmul."""
    route, k, n, experts = shape
    weight, scale = operands_of(CallShape(route, k, n))
    if route.layout == "nz":
        weight = weight.as_nz(Format.FRACTAL_NZ)
    m = Choices().m
    tensors = {
        "x1": Descriptor.of(FP4 if route.mode == MX_A4W4.name else E4M3, (m, k)),
        "x2": weight,
        "x1Scale": Descriptor.of(E8M0, (m, *scale.shape[::2])),
        "x2Scale": scale,
        "out": Descriptor.of(DType.BF16, (m, n)),
    }
    case = Case(
        id=f"{k}x{n}",
        op=WEIGHT_NZ if route.layout == "nz" else V5,
        tensors={name: TensorSpec(each) for name, each in tensors.items()},
        attrs={"transposeX1": False, "transposeX2": False, "groupSize": MX_A4W4.groups.packed},
    )
    verdict = _of_check(check_case(case, soc=route.soc))._replace(flow=route.mode)
    return verdict if experts is None else _as_stack(shape, verdict)


def _as_stack(shape: CallShape, verdict: Verdict) -> Verdict:
    """The grouped matmul is modelled for A8W4 only. Extents that it refuses there stay unjudged."""
    mode = str(shape.route.mode)
    a8w4 = shape.route._replace(dtype=FP4, mode=None, layout="nz", served=False)
    if verdict_on(shape._replace(route=a8w4)).violations:
        return verdict._replace(error=EXPERTS_NOT_MODELLED[mode])
    message = (
        f"the grouped matmul in {mode} is assumed to take what the plain one takes in {mode}, "
        "and the grouped one in A8W4"
    )
    return verdict._replace(warnings=(*verdict.warnings, finding(GROUPED_ASSUMED, message)))


def _as_served(shape: CallShape, verdict: Verdict) -> Verdict:
    """Put the format cast in the preprocessor's place. Both leave the weight in one layout."""
    case, unused = case_of(shape), WEIGHT_QUANT_PREPROCESS.name
    if case is None:
        return verdict
    cast = _of_check(check_case(case, soc=shape.route.soc))
    return Verdict(
        flow=verdict.flow,
        violations=(*cast.violations, *(e for e in verdict.violations if e.op != unused)),
        warnings=(*cast.warnings, *(e for e in verdict.warnings if e.op != unused)),
        error=cast.error or verdict.error,
        runs=cast.runs,
    )


def _with_odd_groups(shape: CallShape, groups: int, verdict: Verdict) -> Verdict:
    """MX scales go in pairs. vllm-ascend pads an odd count only for its W4A4 and MXFP8 layers."""
    route, is_stack = shape.route, shape.experts is not None
    if is_stack and not route.mode:
        return verdict  # The grouped matmul has a rule of its own for it.
    message = f"K = {shape.k} has an odd count of {groups} scale groups"
    if is_stack or (route.served and not route.mode):
        odd = finding("scale-groups-odd", f"{message}, which the loader cannot put in pairs")
        return verdict._replace(violations=(*verdict.violations, odd), error=None, runs=False)
    message += ", so one scale of 0 is added"
    if not route.mode:
        message += "; vllm-ascend does not do that, and fails to load it"
    return verdict._replace(warnings=(*verdict.warnings, finding("scale-groups-odd", message)))


def _without_split_advice(violation: Finding) -> Finding:
    hint = _UNTESTED_SPLIT.sub("", violation.hint or "").removeprefix("; ")
    return msgspec.structs.replace(violation, hint=hint or None)
