"""The three versions. V2 adds `dstTypeMax`, and V3 `maxLowBound`; with 0 they change nothing."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from davsim import (
    Call,
    CApi,
    Descriptor,
    DType,
    Evidence,
    LogForm,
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
from davsim_ops.quant.links import (
    ACTIVATION_PART,
    ACTIVATION_SCALE_PART,
    SCALE_BY_COLUMN,
    SCALE_PART,
    WEIGHT_PART,
    plain_layout,
)

from .kernel import FLOOR_UNDERFLOW, FLOOR_UNDERFLOW_FIX, KERNEL, ScalePass, ValuePass
from .numerics import BLOCK, E8M0, SCALE_ALGS, Recipe
from .rebuild import rebuild
from .rules import (
    BLOCK_SIZES,
    ROUND_MODE,
    RULES,
    SCALE,
    TARGETS,
    Arguments,
    X,
    Y,
    scale_shape,
    violations,
)


def _not_modelled(a: Arguments) -> Iterator[str]:
    """What an accepted call asks for beyond the model."""
    if a.axis not in (-1, a.x.rank - 1):
        yield f"axis {a.axis}, which is not the last"
    if a.blocksize != BLOCK:
        yield f"blocksize {a.blocksize}"
    if a.scaleAlg not in SCALE_ALGS[a.yOut.dtype]:
        yield f"scaleAlg {a.scaleAlg}"
    if a.dstTypeMax:
        yield f"dstTypeMax {a.dstTypeMax}, which is not 0"
    if a.maxLowBound:
        yield f"maxLowBound {a.maxLowBound}, which is not 0"
    if a.x.empty:
        yield "an empty x"
    for name, tensor in ((X, a.x), (Y, a.yOut), (SCALE, a.mxscaleOut)):
        if tensor.format.private:
            yield f"{name} in {tensor.format}"
        elif name != X and not tensor.dense:
            yield f"{name} with the strides {list(tensor.strides)}, which are not row-major"


class DynamicMxQuantOp(Op):
    """One version of aclnnDynamicMxQuant. `limits` names the float attributes that it adds."""

    def __init__(self, name: str, header: str, *limits: str) -> None:
        self.name = name
        self.c_api = CApi(header, const_outputs=True)
        self.parameters = (
            Parameter(X, "input"),
            Parameter("axis", "int", -1),
            Parameter(ROUND_MODE, "str", "rint"),
            Parameter("dstType", "int"),
            Parameter("blocksize", "int", BLOCK),
            Parameter("scaleAlg", "int", 0),
            *(Parameter(limit, "float", 0.0) for limit in limits),
            Parameter(Y, "output"),
            Parameter(SCALE, "output"),
        )
        if not limits:  # What the later versions log is not known.
            self.log_form = LogForm(kernel=KERNEL, kernel_attributes=tuple(self.attributes))

    def plan(self, call: Call, soc: Soc) -> Plan:
        broken = list(violations(call))
        if broken:
            return Plan(refusal=broken[0], also_broken=tuple(each.finding for each in broken[1:]))
        a = Arguments.of(call)
        x = Dense.of(self.name, X, a.x)
        reasons = list(_not_modelled(a))
        if reasons:
            return x.plan.then(Plan(not_modelled="; ".join(reasons)))
        recipe = Recipe(a.x.dtype, a.yOut.dtype, a.roundModeOptional, a.scaleAlg)
        y, scales = Operand.flat(Y, a.yOut), Operand.flat(SCALE, a.mxscaleOut)
        launches = (
            ScalePass(inputs=(x.operand,), output=scales, recipe=recipe),
            ValuePass(inputs=(x.operand, scales), output=y, recipe=recipe, op=self.name),
        )
        return x.plan.then(Plan(launches=launches))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """Describe y and its scales.

        A wrong argument gets a default, so that its rule refuses it.
        """
        shape = call.tensors[X].shape if X in call.tensors else ()
        axis, block_size = call.attrs["axis"], call.attrs["blocksize"]
        if block_size not in BLOCK_SIZES:
            block_size = BLOCK
        scales = shape
        if -len(shape) <= axis < len(shape):
            scales = scale_shape(shape, axis, block_size)
        dtype = TARGETS.get(call.attrs["dstType"], DType.FLOAT8_E4M3FN)
        return {Y: Descriptor.of(dtype, shape), SCALE: Descriptor.of(E8M0, scales)}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence, self.attributes.keys())

    def parts(self, call: Call) -> Mapping[str, Part]:
        """Say what the outputs are for: in the modelled matmuls FP4 is a weight, and FP8 is x."""
        y = call.tensors[Y]
        if y.dtype.bits != 4:
            return {Y: Part(ACTIVATION_PART), SCALE: Part(ACTIVATION_SCALE_PART)}
        # With one block in a row, plain bytes can be fractals as well.
        layout = plain_layout(along_k=True) if y.shape[-1] > BLOCK else None
        return {Y: Part(WEIGHT_PART, layout), SCALE: Part(SCALE_PART, SCALE_BY_COLUMN)}

    def rules(self) -> Iterable[Rule[Any]]:
        return (*RULES, VIEW_IN_BOUNDS)

    def fixes(self) -> Mapping[str, str]:
        return {FLOOR_UNDERFLOW: FLOOR_UNDERFLOW_FIX}

    def warnings(self) -> Mapping[str, str]:
        return {FLOOR_UNDERFLOW: "under 'floor', a device may give -0 for a tiny negative value"}


DYNAMIC_MX_QUANT = DynamicMxQuantOp("aclnnDynamicMxQuant", "aclnnop/aclnn_dynamic_mx_quant.h")
"""The op aclnnDynamicMxQuant."""
DYNAMIC_MX_QUANT_V2 = DynamicMxQuantOp(
    "aclnnDynamicMxQuantV2", "aclnnop/aclnn_dynamic_mx_quant_v2.h", "dstTypeMax"
)
"""The op aclnnDynamicMxQuantV2, which adds `dstTypeMax`."""
DYNAMIC_MX_QUANT_V3 = DynamicMxQuantOp(
    "aclnnDynamicMxQuantV3", "aclnnop/aclnn_dynamic_mx_quant_v3.h", "dstTypeMax", "maxLowBound"
)
"""The op aclnnDynamicMxQuantV3, which also adds `maxLowBound`. PyTorch calls this one."""
