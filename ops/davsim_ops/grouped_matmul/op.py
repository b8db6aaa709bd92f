"""The two entries, aclnnGroupedMatmulWeightNz and aclnnGroupedMatmulV5."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from davsim import (
    Bytes,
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
    item_name,
)
from davsim_ops.contiguous import Dense
from davsim_ops.quant.checks import VERSION_DEPENDENT, find_warnings, refused
from davsim_ops.quant.links import SCALE_BY_COLUMN, SCALE_PART, WEIGHT_PART, fractal_layout
from davsim_ops.quant.operands import GROUP
from davsim_ops.quant.outputs import plan_with_output

from .arguments import (
    ACTIVATION_INPUTS,
    ACTIVATION_OUTPUTS,
    GROUP_LIST,
    OUT,
    QUANT_LISTS,
    V5,
    WEIGHT,
    WEIGHT_NZ,
    WEIGHT_SCALE,
    Arguments,
    X,
)
from .causes import container_warnings, violations_with_causes
from .groups import GroupList
from .hazards import WARNING_KINDS, version_warnings
from .kernel import DATA_WARNINGS, INPUT_ORDER, GroupedMatmul
from .order import RULES, check_arguments
from .rebuild import rebuild


class GroupedMatmulOp(Op):
    """One aclnn entry of the grouped matmul: WeightNz or V5."""

    exact = False
    steering = (GROUP_LIST,)

    def __init__(self, name: str, header: str, *own: Parameter) -> None:
        self.name = name
        self.c_api = CApi(header, fault_core="cube", libraries=("opapi_transformer",))
        self.log_form = LogForm(unlogged={each.name: lambda _: 0 for each in own})
        self.parameters = (
            *(Parameter(each, "input_list") for each in (X, WEIGHT, *QUANT_LISTS)),
            Parameter(GROUP_LIST, "input"),
            *(Parameter(each, "input_list") for each in ACTIVATION_INPUTS),
            Parameter("splitItem", "int", 3),
            Parameter("groupType", "int", 0),
            Parameter("groupListType", "int"),
            Parameter("actType", "int", 0),
            Parameter("tuningConfigOptional", "int_list", ()),
            *own,
            *(Parameter(each, "output_list") for each in (OUT, *ACTIVATION_OUTPUTS)),
        )

    def plan(self, call: Call, soc: Soc) -> Plan:
        a = check_arguments(call)

        is_rewritten = a.carrier and "view-in-storage" in a.known
        weights = a.every(WEIGHT) if is_rewritten else {}
        plan = Plan(
            mode=a.mode,
            rewrites=weights,
            original_shapes={name: call.tensors[name].storage_shape for name in weights},
            warnings=(*version_warnings(a), *container_warnings(a)),
        )
        if a.violations:
            return refused(plan, a, violations_with_causes(a))
        if a.not_modelled:
            return plan.replace(not_modelled=a.not_modelled)
        if a[OUT].empty:
            return plan.replace(idle=True)
        return plan.then(_launches(a, soc))

    def steer(self, call: Call, plan: Plan, storages: Mapping[str, Bytes]) -> Plan:
        if plan.idle:
            return plan
        view, list_type = call.tensors[GROUP_LIST], call.attrs["groupListType"]
        group_list = GroupList.read(view, storages[GROUP_LIST], list_type)
        m = call.tensors[item_name(X, 0)].shape[0]
        problem = group_list.problem(m)
        if problem:
            hint = group_list.other_type_hint(m)
            if hint:
                problem += f"; {hint}"
            return plan.replace(fault=f"{GROUP_LIST} takes the kernel outside x and out: {problem}")
        launches = (
            replace(each, group_list=group_list) if isinstance(each, GroupedMatmul) else each
            for each in plan.launches
        )
        return plan.replace(launches=tuple(launches))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """[M, N] in the dtype of the bias, or else in BF16."""
        a = check_arguments(call)
        return {item_name(OUT, 0): a.wanted(OUT)} if a.mode else {}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence)

    def parts(self, call: Call) -> Mapping[str, Part]:
        a = check_arguments(call)
        tiled = a.wanted(WEIGHT).T
        scale = a.wanted(WEIGHT_SCALE)
        stored = scale.as_dense(scale.storage_shape)
        order = None if 1 in stored.shape[-3:-1] else SCALE_BY_COLUMN
        parts = {}
        for place in range(a.lengths[WEIGHT]):
            layout = fractal_layout(GROUP, along_k=True)
            parts[item_name(WEIGHT, place)] = Part(WEIGHT_PART, layout, tiled, place)
            parts[item_name(WEIGHT_SCALE, place)] = Part(SCALE_PART, order, stored, place)
        return parts

    def rules(self) -> Iterable[Rule[Any]]:
        return RULES

    def fixes(self) -> Mapping[str, str]:
        return {
            "rows-not-covered": "check groupListType, or read only the rows that the groups cover",
            "scale-not-finite": "replace them with finite values",
        }

    def warnings(self) -> Mapping[str, str]:
        return (
            {each.id: each.meaning for each in WARNING_KINDS}
            | {VERSION_DEPENDENT: "the source of August 2026 judges the call otherwise"}
            | {"container-dtype": "an integer weight beside an FP8 x is probably packed FP4"}
            | DATA_WARNINGS
        )


def _launches(a: Arguments, soc: Soc) -> Plan:
    """Plan the kernels: a gather for each strided input, the matmul, and any copy into out.

    The weight and its scale are never gathered.
    """
    plan, inputs, roles = Plan(warnings=tuple(find_warnings(WARNING_KINDS, a))), [], []
    for role in INPUT_ORDER:
        wanted = a.wanted(role)
        tensors = {role: a[role]} if role == GROUP_LIST else a.every(role)
        for name, tensor in tensors.items():
            is_gathered = role not in (WEIGHT, WEIGHT_SCALE)
            dense = Dense.of(a.op, name, tensor) if is_gathered else Dense(name, tensor)
            plan = plan.then(dense.plan)
            inputs.append(Operand.flat(dense.name, dense.tensor, wanted.nbytes))
            roles.append(role)
    kernel = partial(
        GroupedMatmul, inputs=tuple(inputs), op=a.op, sizes=a.sizes, roles=tuple(roles)
    )
    return plan.then(
        plan_with_output(a.name(OUT), a[OUT], lambda output: kernel(output=output), soc)
    )


GROUPED_MATMUL_WEIGHT_NZ = GroupedMatmulOp(
    WEIGHT_NZ, "aclnnop/aclnn_grouped_matmul_weight_nz.h", Parameter("quantGroupSize", "int", 0)
)
"""The op aclnnGroupedMatmulWeightNz, which takes fractal weights."""
GROUPED_MATMUL_V5 = GroupedMatmulOp(V5, "aclnnop/aclnn_grouped_matmul_v5.h")
"""The op aclnnGroupedMatmulV5. It refuses MX A8W4, and its other modes are not modelled."""
