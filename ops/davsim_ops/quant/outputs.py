"""A matmul writes a dense result. An out with other strides is filled from it by a copy."""

from collections.abc import Callable
from dataclasses import replace

from davsim import (
    Descriptor,
    Doubt,
    Evidence,
    Kernel,
    Operand,
    Plan,
    Rebuilt,
    Soc,
    StoredTensor,
)
from davsim_ops.view_copy import route_copy

from .views import content_before, flags_for, has_given_view, strided_views

_RESULT = "result"


def writing(name: str, out: Descriptor, kernel: Callable[[Operand], Kernel], soc: Soc) -> Plan:
    """Plan a kernel, which is made from its output, and any copy of its result into `out`."""
    if out.dense:
        return Plan(launches=(kernel(Operand.flat(name, out)),))
    result = out.as_dense().replace(offset=0)
    plan = Plan(launches=(kernel(Operand.flat(_RESULT, result)),), workspace={_RESULT: result})
    copy = route_copy(_RESULT, result, name, out, soc)
    if copy.refusal:  # The entry reports success whatever becomes of this step.
        copy = Plan(fault=f"{name} cannot be written: {copy.refusal.finding.message}")
    return plan.then(copy)


def with_each_out(
    evidence: Evidence, call: Rebuilt, kernel: str, result: StoredTensor
) -> list[Rebuilt]:
    """If a dumped kernel's result was copied, try the usual strides, and else judge the kernel."""
    (name,), (out,) = call.outputs, evidence.outputs
    is_last = evidence.kernels[-1].name.startswith(kernel)
    moved = out.address and result.address and out.address != result.address
    if is_last and not moved:
        return [call]
    before = content_before(evidence, out)
    copied = replace(call, filled={**call.filled, name: before}) if before else call
    if has_given_view(evidence, name):
        return [copied]
    readings = [
        replace(
            copied,
            tensors={**call.tensors, name: view},
            assumption=f"{name} has the strides {list(view.strides)}",
        )
        for view in strided_views(call.tensors[name])
    ]
    reason = f"the result was copied into {name} through unknown strides; {flags_for(name)}"
    doubts = {name: Doubt(reason, explanation=lambda *_: True)}
    return [*readings, replace(call, doubts=doubts, unchecked=(*call.unchecked, reason))]
