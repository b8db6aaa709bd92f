"""The two entries, aclnnQuantMatmulV5 and aclnnQuantMatmulWeightNz."""

from collections.abc import Iterable, Mapping
from typing import Any

from davsim import (
    Bytes,
    Call,
    CApi,
    Descriptor,
    DType,
    Evidence,
    Link,
    Op,
    Operand,
    Parameter,
    Part,
    Plan,
    Rebuilt,
    Rule,
    Soc,
)
from davsim_ops.contiguous import VIEW_IN_BOUNDS, Dense
from davsim_ops.view_copy import route_copy

from . import links
from .arguments import Arguments
from .causes import container_notes, explained
from .hazards import CAUTIONS, VERSION_DEPENDENT, cautions, version_notes
from .kernel import DATA_WARNINGS, QuantMatmul, input_names
from .modes import V5, WEIGHT_NZ
from .order import ORDER, judge
from .rebuild import rebuild
from .rules import Check

_INPUTS = "x1 x2 x1Scale x2Scale yScale x1Offset x2Offset yOffset bias"
_RESULT = "result"


class QuantMatmulOp(Op):
    parameters = (
        *(Parameter(name, "input") for name in _INPUTS.split()),
        Parameter("transposeX1", "bool", False),
        Parameter("transposeX2", "bool", False),
        Parameter("groupSize", "int", 0),
        Parameter("out", "output"),
    )
    exact = False

    def __init__(self, name: str, header: str) -> None:
        self.name = name
        self.c_api = CApi(header, fault_core="cube")

    def plan(self, call: Call, soc: Soc) -> Plan:
        a, violations, not_modelled, x2 = judge(call)
        found = explained(call, a, violations) if violations else ()
        plan = Plan(
            mode=a.mode,
            refusal=violations[0]._replace(finding=found[0]) if found else None,
            also_broken=found[1:],
            not_modelled=None if violations else not_modelled,
            rewrites={"x2": x2} if a.nz and x2 and x2 is not call.tensors["x2"] else {},
            warnings=(*version_notes(a, violations), *container_notes(a)),
        )
        return plan.then(_relabelled(a)).then(_launches(a, soc)) if plan.runs else plan

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """[M, N] in the dtype of the scale (T-CG) or of the bias (MX), or else in BF16."""
        a = judge(call).arguments
        return {"out": Descriptor.of(a.half, a.shapes["out"])}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence, nz=self.name == WEIGHT_NZ)

    def parts(self, call: Call) -> Mapping[str, Part]:
        return links.parts(judge(call).arguments)

    def misread(self, call: Call, data: Mapping[str, Bytes]) -> Iterable[Link]:
        return links.misread_y_scale(data["yScale"]) if "yScale" in data else ()

    def rules(self) -> Iterable[Rule[Any]]:
        return (*(step for step in ORDER[self.name] if isinstance(step, Check)), VIEW_IN_BOUNDS)

    def warnings(self) -> Mapping[str, str]:
        return (
            {each.id: each.meaning for each in CAUTIONS}
            | {VERSION_DEPENDENT: "the source of August 2026 judges the call otherwise"}
            | {"container-dtype": "an integer x2 beside an FP8 x1 is probably packed FP4"}
            | {rule: f"some {message}" for rule, (message, _) in DATA_WARNINGS.items()}
            | links.MEANINGS
        )


def _relabelled(a: Arguments) -> Plan:
    """What an accepted call changes in the caller's descriptors, apart from x2's view."""
    rewrites, originals = {}, {}
    if "carrier" in a.known:
        originals["x2"] = a.given["x2"].storage_shape
        for name in ("x1Scale", "x2Scale"):
            scale = a.given.get(name)
            if scale and len(scale.storage_shape) == 1:
                rewrites[name] = scale.replace(storage_shape=scale.shape)
                originals[name] = scale.storage_shape
    y_scale = a.given.get("yScale")
    if y_scale and y_scale.dtype is DType.INT64:
        # V5 relabels a view of its own, unless the tensor is already as it needs it.
        as_needed = y_scale.storage_shape == y_scale.shape and "yScale" not in a.gathered
        if a.nz or as_needed:
            rewrites["yScale"] = y_scale.replace(dtype=DType.UINT64)
    return Plan(rewrites=rewrites, original_shapes=originals)


def _launches(a: Arguments, soc: Soc) -> Plan:
    """Strided inputs are gathered first, and a strided out is filled by a copy afterwards."""
    plan, inputs = Plan(warnings=tuple(cautions(a))), []
    for name in filter(a.given.__contains__, input_names(a.mx)):
        if name in a.gathered:
            dense = Dense.of(a.op, name, a.gathered[name])
            plan = plan.then(dense.plan)
            inputs.append(dense.operand)
        else:
            padded = a[name].nbytes if a.nz and name == "x2" else None
            inputs.append(Operand.flat(name, a[name], padded))
    out = a["out"]
    result = Dense("out", out) if out.dense else Dense(_RESULT, out.as_dense().replace(offset=0))
    kernel = QuantMatmul(inputs=tuple(inputs), output=result.operand, op=a.op, fractal=a.nz)
    plan = plan.then(Plan(launches=(kernel,)))
    if out.dense:
        return plan
    copy = route_copy(_RESULT, result.tensor, "out", out, soc)
    if copy.refusal:  # The entry reports success whatever becomes of this step.
        return plan.then(Plan(fault=f"out cannot be written: {copy.refusal.finding.message}"))
    return plan.then(copy.replace(workspace={_RESULT: result.tensor}))


QUANT_MATMUL_V5 = QuantMatmulOp(V5, "aclnnop/aclnn_quant_matmul_v5.h")
"""The op aclnnQuantMatmulV5, which takes an ND weight."""
QUANT_MATMUL_WEIGHT_NZ = QuantMatmulOp(WEIGHT_NZ, "aclnnop/aclnn_quant_matmul_weight_nz.h")
"""The op aclnnQuantMatmulWeightNz, which takes a fractal weight."""
