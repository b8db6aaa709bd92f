"""`l0op::ViewCopy`: the host function that picks a memcpy or one of three kernels."""

from dataclasses import replace

from davsim import Descriptor, Operand, Plan, Soc
from davsim_ops.flat_copy import Memcpy, plan_tensor_move
from davsim_ops.transpose import Transpose

from .op import plan_view_copy
from .rules import AI_CPU_DTYPES, VECTOR_DTYPES

_VIA = "l0op::ViewCopy"
_MEMCPY_LIMIT = 400_000
_SUB_BYTE_SIZE_CODE = 1000  # Upstream's size of a sub-byte type is 1000 + bits, and it leaks here.


def route_copy(source: str, x: Descriptor, target: str, y: Descriptor, soc: Soc) -> Plan:
    """Copy `x` into `y`. The caller has checked that dtypes, formats and shapes agree."""
    if x.contiguous and y.contiguous:
        plan = _flat(source, x, target, y, soc)
    elif x.dtype in AI_CPU_DTYPES:
        plan = Plan(not_modelled=f"a strided copy of {x.dtype} ({source}) goes to the AI CPU")
    elif x.contiguous and y.permuted_dense:
        plan = _transposing(source, x, target, y)
    elif x.offset:  # Upstream loses the strides of a source that has an offset.
        dense = x.as_dense().replace(offset=0)
        plan = plan_view_copy(source, dense, target, y, soc, src_start=x.byte_offset)
    else:
        plan = plan_view_copy(source, x, target, y, soc)
    return plan.replace(launches=tuple(replace(kernel, via=_VIA) for kernel in plan.launches))


def _flat(source: str, x: Descriptor, target: str, y: Descriptor, soc: Soc) -> Plan:
    """Plan a memcpy or a TensorMove. Both move x's whole storage, whatever its view."""
    if not x.dtype.bits:
        return Plan(not_modelled=f"{source} is {x.dtype}, which has no size")
    if x.storage_shape != y.storage_shape:
        y = y.replace(storage_shape=y.shape)
    size = x.dtype.bits // 8 if x.dtype.bits >= 8 else _SUB_BYTE_SIZE_CODE + x.dtype.bits
    if x.numel * size > _MEMCPY_LIMIT:
        return plan_tensor_move(source, x, target, y, soc)
    if not 0 < x.nbytes <= y.nbytes:
        return Plan(
            fault=f"the memcpy from {source} to {target} fails at launch: it moves {x.nbytes} "
            f"bytes, and must move between 1 and the destination's {y.nbytes}"
        )
    read, written = Operand.flat(source, x, x.nbytes), Operand.flat(target, y, x.nbytes)
    return Plan(launches=(Memcpy(inputs=(read,), output=written),))


def _transposing(source: str, x: Descriptor, target: str, y: Descriptor) -> Plan:
    if x.dtype not in VECTOR_DTYPES:
        return Plan(not_modelled=f"a Transpose of {x.dtype} ({source}) goes to the AI CPU")
    order = tuple(sorted(range(y.rank), key=lambda axis: -y.strides[axis]))
    kernel = Transpose(
        inputs=(Operand.flat(source, x.as_dense()),),
        output=Operand.flat(target, y.as_dense(tuple(y.shape[axis] for axis in order))),
        permutation=order,
    )
    return Plan(launches=(kernel,))
