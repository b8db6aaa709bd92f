"""How the preprocessor writes the operands that a matmul reads."""

from davsim import Descriptor, Part
from davsim_ops.quant.links import (
    OFFSET_PART,
    SCALE_PART,
    WEIGHT_PART,
    fractal_layout,
    plain_layout,
    scale_layout,
)

from .processes import Drop, ToFractal
from .registry import DataFlowEntry
from .request import OFFSET, SCALE, WEIGHT, Request


def parts(request: Request, entry: DataFlowEntry) -> dict[str, Part]:
    layout = _plain_order(request.out_weight)
    for process in entry.processes:
        if isinstance(process, ToFractal):
            layout = fractal_layout(process.format.c0(request.weight.dtype), process.c0_axis == -2)
    found = {WEIGHT.target: Part(WEIGHT_PART, layout)}
    for role, kind in ((SCALE, SCALE_PART), (OFFSET, OFFSET_PART)):
        if role.source in request and Drop(role) not in entry.processes:
            for name in (role.target, role.source):
                found[name] = Part(kind, _scale_order(request[name], request.n))
    return found


def _plain_order(weight: Descriptor) -> str | None:
    """The order of a weight that is copied, where the view says so."""
    if weight.rank != 2 or weight.format.private or 1 in weight.shape or not weight.permuted_dense:
        return None
    return plain_layout(along_k=weight.strides[0] == 1)


def _scale_order(scale: Descriptor, n: int) -> str | None:
    """Which of the groups and N is the outer axis in memory, where the view says so."""
    if scale.rank == 4 and scale.shape[1] != scale.shape[2]:  # One expert of a stack shows it.
        scale = scale.replace(shape=scale.shape[1:], strides=scale.strides[1:])
    if scale.rank not in (2, 3) or scale.format.private or 1 in scale.shape[:2]:
        return None
    if scale.shape[1] != n or not scale.permuted_dense:
        return None
    return scale_layout(by_group=scale.strides[0] > scale.strides[1])
