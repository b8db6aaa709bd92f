"""A matmul writes a dense result. An out with other strides is filled from it by a copy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from davsim import (
    Array,
    Bytes,
    Descriptor,
    Doubt,
    Evidence,
    Kernel,
    Operand,
    Plan,
    Rebuilt,
    Soc,
    StoredTensor,
    unpack,
)
from davsim_ops.view_copy import route_copy

from .views import content_before, has_given_view, strided_views, view_advice
from .weights import values_of

NEAR = 2.0**-6
"""Two units in the last place of BF16. It tells a result from unrelated bytes, and passes none."""
_RESULT = "result"


def plan_with_output(
    name: str, out: Descriptor, kernel: Callable[[Operand], Kernel], soc: Soc
) -> Plan:
    """Plan the kernel that `kernel(output)` makes, and a copy into `out` if that is strided."""
    if out.dense:
        return Plan(launches=(kernel(Operand.flat(name, out)),))
    result = out.as_dense().replace(offset=0)
    plan = Plan(launches=(kernel(Operand.flat(_RESULT, result)),), workspace={_RESULT: result})
    copy = route_copy(_RESULT, result, name, out, soc)
    if copy.refusal:  # The entry reports success whatever becomes of this step.
        copy = Plan(fault=f"{name} cannot be written: {copy.refusal.finding.message}")
    return plan.then(copy)


def readings_of_output(
    evidence: Evidence, call: Rebuilt, kernel: str, result: StoredTensor
) -> list[Rebuilt]:
    """List the views that a rebuilt call's output can have had.

    `result` is what the dumped `kernel` wrote. If a copy followed, each of the usual strides is one
    reading. In the last reading the strides are unknown, so only the kernel is judged, and the call
    cannot pass.
    """
    (name,), (out,) = call.outputs, evidence.outputs
    is_last = evidence.kernels[-1].name.startswith(kernel)
    is_elsewhere = out.address and result.address and out.address != result.address
    if is_last and not is_elsewhere:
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
    reason = f"the result was copied into {name} through unknown strides; {view_advice(name)}"
    doubts = {name: Doubt(reason, explanation=lambda *_: True)}
    return [*readings, replace(call, doubts=doubts, unchecked=(*call.unchecked, reason))]


def output_values(storage: Bytes, out: Descriptor) -> Array:
    """Decode the storage of a dense output as a matrix."""
    return values_of(unpack(storage, out.dtype), out.dtype)[: out.numel].reshape(out.shape)


def are_near(wanted: Array, found: Array) -> Array:
    """For each element, whether two results are within `NEAR` of each other, or both NaN."""
    return np.asarray(np.isclose(found, wanted, rtol=NEAR, atol=0, equal_nan=True))


def transposed_output_doubt(out: Descriptor, rows: int | None = None) -> Doubt:
    """Leave the verdict open if `out` holds the right result, stored column by column.

    Only the first `rows` rows count, or all by default.
    """

    def is_transposed(expected: Bytes, actual: Bytes) -> bool:
        if actual.size != out.dtype.nbytes(out.numel):
            return False
        m, n = out.shape
        wanted, found = output_values(expected, out), output_values(actual, out)
        wrong_by_row = np.count_nonzero(~are_near(wanted, found)[:rows])
        wrong_by_column = np.count_nonzero(~are_near(wanted, found.reshape(n, m).T)[:rows])
        return bool(wrong_by_column < wrong_by_row / 16)

    reason = f"the output is the result transposed, as a view may be; {view_advice('out')}"
    return Doubt(reason, explanation=is_transposed)
