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
    Format,
    Kernel,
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
from davsim_ops.quant.checks import VERSION_DEPENDENT, refused
from davsim_ops.quant.outputs import plan_with_output

from . import links
from .arguments import Arguments
from .causes import container_warnings, violations_with_causes
from .dumps.rebuild import rebuild
from .formulas import input_names
from .hazards import WARNING_KINDS, version_warnings, warnings_of, why_undefined
from .kernel import DATA_WARNINGS, KERNELS
from .modes import V5, WEIGHT_NZ, WORDS, Sizes
from .order import check_arguments, rules_of

_INPUTS = "x1 x2 x1Scale x2Scale yScale x1Offset x2Offset yOffset bias"


class QuantMatmulOp(Op):
    """One aclnn entry of the quantised matmul: V5 or WeightNz."""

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
        a = check_arguments(call)
        x2 = a.callers_x2
        plan = Plan(
            mode=a.mode_name,
            rewrites={"x2": x2} if x2 and x2 is not call.tensors["x2"] else {},
            warnings=(*version_warnings(a), *container_warnings(a)),
        )
        if a.violations:
            return refused(plan, a, violations_with_causes(call, a))
        if a.not_modelled:
            return plan.replace(not_modelled=a.not_modelled)
        if a.is_empty:
            return plan.replace(idle=True)
        plan = plan.then(Plan(warnings=warnings_of(a), fault=why_undefined(a)))
        if plan.fault:
            return plan
        return plan.then(_relabelled(a)).then(_launches(a, soc))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """[M, N] in the dtype of a 16-bit scale or bias, or else in BF16."""
        a = check_arguments(call)
        return {"out": Descriptor.of(a.half, (a.m, a.n))}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence, self.name)

    def parts(self, call: Call) -> Mapping[str, Part]:
        return links.parts(check_arguments(call))

    def misread(self, call: Call, data: Mapping[str, Bytes]) -> Iterable[Link]:
        for name in ("yScale", "x2Scale"):
            if name in data and call.tensors[name].dtype in WORDS:
                yield from links.misread_words(name, data[name])

    def rules(self) -> Iterable[Rule[Any]]:
        return (*rules_of(self.name), VIEW_IN_BOUNDS)

    def warnings(self) -> Mapping[str, str]:
        return (
            {each.id: each.meaning for each in WARNING_KINDS}
            | {VERSION_DEPENDENT: "the source of August 2026 judges the call otherwise"}
            | {"container-dtype": "an integer x2 beside an FP8 x1 is probably packed FP4"}
            | {rule: f"some {message}" for rule, (message, _) in DATA_WARNINGS.items()}
            | links.MEANINGS
        )

    def fixes(self) -> Mapping[str, str]:
        of_data = {rule: fix for rule, (_, fix) in DATA_WARNINGS.items()}
        return of_data | links.FIXES | {"nz-block-order": "cast the dense weight to NZ again"}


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
    if a.mode.a8w4 and y_scale and y_scale.dtype is DType.INT64:
        # V5 relabels a view of its own, unless the tensor is already as it needs it.
        as_needed = y_scale.storage_shape == y_scale.shape and "yScale" not in a.gathered
        if a.nz or as_needed:
            rewrites["yScale"] = y_scale.replace(dtype=DType.UINT64)
    return Plan(rewrites=rewrites, original_shapes=originals)


def _launches(a: Arguments, soc: Soc) -> Plan:
    """Plan the kernels: a gather for each strided input, the matmul, and any copy into out."""
    names = tuple(name for name in input_names(a.mode) if name in a.given)
    plan, inputs = Plan(), []
    for name in names:
        if name in a.gathered:
            dense = Dense.of(a.op, name, a.gathered[name])
            plan = plan.then(dense.plan)
            inputs.append(dense.operand)
        else:
            padded = a[name].nbytes if a.nz and name == "x2" else None
            inputs.append(Operand.flat(name, a[name], padded))

    def kernel(output: Operand) -> Kernel:
        return KERNELS[a.mode.kernel](
            inputs=tuple(inputs),
            output=output,
            op=a.op,
            mode=a.mode,
            sizes=Sizes(a.m, a.k, a.n),
            flags=a.flags,
            fractal=a.nz,
            parameters=names,
        )

    out = a["out"].replace(format=Format.ND, c0_axis=None)  # Most modes never look at its format.
    return plan.then(plan_with_output("out", out, kernel, soc))


QUANT_MATMUL_V5 = QuantMatmulOp(V5, "aclnnop/aclnn_quant_matmul_v5.h")
"""The op aclnnQuantMatmulV5, which takes an ND weight."""
QUANT_MATMUL_WEIGHT_NZ = QuantMatmulOp(WEIGHT_NZ, "aclnnop/aclnn_quant_matmul_weight_nz.h")
"""The op aclnnQuantMatmulWeightNz, which takes a fractal weight."""
