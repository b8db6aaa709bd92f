"""The three entries: aclnnWeightQuantBatchMatmulV2, V3 and Nz."""

from collections.abc import Iterable, Mapping
from typing import Any

from davsim import (
    Call,
    CApi,
    Descriptor,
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
from davsim_ops.quant.checks import VERSION_DEPENDENT, Check, find_warnings, refused

from .arguments import (
    BIAS,
    GROUP_SIZE,
    INNER_PRECISE,
    NZ,
    OFFSET,
    QUANT_PARAMS,
    SCALE,
    V2,
    V3,
    WEIGHT,
    Arguments,
    X,
    Y,
    usual_group,
)
from .causes import violations_with_causes
from .dumps.rebuild import rebuild
from .fixes import fitting_group
from .hazards import WARNING_KINDS, version_warnings
from .kernel import DATA_WARNINGS, WeightQuantMatmul
from .links import parts
from .rules import ORDER, check_arguments


class WeightQuantMatmulOp(Op):
    """One aclnn entry of the matmul with 16-bit x: V2, V3 or Nz."""

    exact = False

    def __init__(self, name: str, header: str, *attributes: str) -> None:
        self.name = name
        self.parameters = (
            *(Parameter(each, "input") for each in (X, WEIGHT, SCALE, OFFSET, *QUANT_PARAMS, BIAS)),
            *(Parameter(each, "int", 0) for each in (GROUP_SIZE, *attributes)),
            Parameter(Y, "output"),
        )
        self.c_api = CApi(f"aclnnop/{header}", fault_core="cube", const_outputs=True)
        unlogged = {GROUP_SIZE: _suggested_group, **dict.fromkeys(attributes, lambda _: 0)}
        self.log_form = LogForm(unlogged, step=WeightQuantMatmul.name)

    def plan(self, call: Call, soc: Soc) -> Plan:
        a = check_arguments(call)
        plan = Plan(rewrites=a.relabelled, warnings=tuple(version_warnings(a)))
        if a.violations:
            return refused(plan, a, violations_with_causes(call, a))
        if a.not_modelled:
            return plan.replace(not_modelled=a.not_modelled)
        return plan.then(_launches(a))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """[M, N] in the dtype of x."""
        a = check_arguments(call)
        return {Y: Descriptor.of(a.half, (a.m, a.n))}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(self, evidence)

    def parts(self, call: Call) -> Mapping[str, Part]:
        return parts(check_arguments(call))

    def rules(self) -> Iterable[Rule[Any]]:
        for step in ORDER[self.name]:
            if isinstance(step, Check):
                yield step
            elif step is Arguments.gather:
                yield VIEW_IN_BOUNDS

    def warnings(self) -> Mapping[str, str]:
        return (
            {each.id: each.meaning for each in WARNING_KINDS}
            | {VERSION_DEPENDENT: "the source of August 2026 refuses the call"}
            | {rule: f"some {message}" for rule, (message, _) in DATA_WARNINGS.items()}
        )

    def fixes(self) -> Mapping[str, str]:
        of_data = {rule: fix for rule, (_, fix) in DATA_WARNINGS.items()}
        return of_data | {"scale-storage-read": "give the one value a storage of its own"}


def _suggested_group(call: Call) -> int:
    """The group size with which the scale would be right, for a log that does not have it."""
    if not call.tensors.keys() >= {WEIGHT, SCALE}:
        return 0
    a = check_arguments(Call(call.op, call.tensors, {GROUP_SIZE: 0}))
    fitting = fitting_group(a)
    if fitting is not None:
        return fitting
    has_groups = a[SCALE].rank == 2 and a[SCALE].shape[0] > 1
    return usual_group(a.k, a[SCALE]) if has_groups else 0


def _launches(a: Arguments) -> Plan:
    """Plan the kernels: a gather for each strided vector, then the matmul.

    An empty bias counts as none.
    """
    plan, inputs = Plan(mode=a.mode, warnings=tuple(find_warnings(WARNING_KINDS, a))), {}
    for name in (X, WEIGHT, SCALE, OFFSET, BIAS):
        if name in a.gathered:
            dense = Dense.of(a.op, name, a[name])
            plan, inputs[name] = plan.then(dense.plan), dense.operand
        elif name == WEIGHT and a.fractal:
            size = a[name].replace(storage_shape=a.fractal_storage).nbytes
            inputs[name] = Operand.flat(name, a.read_as(name), size)
        elif name in a.given and not a[name].empty:
            inputs[name] = Operand.flat(name, a.read_as(name))
    kernel = WeightQuantMatmul(
        inputs=tuple(inputs.values()),
        output=Operand.flat(Y, a.read_as(Y)),
        op=a.op,
        parameters=tuple(inputs),
        transposed=a.transposed,
        group=a.group,
    )
    return plan.then(Plan(launches=(kernel,)))


WEIGHT_QUANT_MATMUL_V2 = WeightQuantMatmulOp(V2, "aclnn_weight_quant_batch_matmul_v2.h")
"""The op aclnnWeightQuantBatchMatmulV2, which takes an ND weight."""
WEIGHT_QUANT_MATMUL_V3 = WeightQuantMatmulOp(
    V3, "aclnn_weight_quant_batch_matmul_v3.h", INNER_PRECISE
)
"""The op aclnnWeightQuantBatchMatmulV3: V2 with `innerPrecise`, which changes nothing here."""
WEIGHT_QUANT_MATMUL_NZ = WeightQuantMatmulOp(NZ, "aclnn_weight_quant_batch_matmul_nz.h")
"""The op aclnnWeightQuantBatchMatmulNz, which takes a fractal weight."""
