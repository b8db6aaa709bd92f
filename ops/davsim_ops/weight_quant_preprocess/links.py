"""How the preprocessor writes the operands that a matmul reads."""

from davsim import Descriptor, Part
from davsim_ops.quant.links import (
    SCALE_BY_COLUMN,
    SCALE_BY_GROUP,
    SCALE_PART,
    WEIGHT_PART,
    fractal_layout,
)

from .processes import ToFractal
from .registry import DataFlowEntry
from .request import SCALE, WEIGHT, Request


def parts(request: Request, entry: DataFlowEntry) -> dict[str, Part]:
    layout = None
    for process in entry.processes:
        if isinstance(process, ToFractal):
            layout = fractal_layout(process.format.c0(request.weight.dtype), process.c0_axis == -2)
    return {
        WEIGHT.target: Part(WEIGHT_PART, layout),
        SCALE.target: Part(SCALE_PART, _scale_order(request.out_scale, request.n)),
        SCALE.source: Part(SCALE_PART, _scale_order(request.scale, request.n)),
    }


def _scale_order(scale: Descriptor, n: int) -> str | None:
    """Which of the groups and N is the outer axis in memory, where the view says so."""
    if scale.rank == 4 and scale.shape[1] != scale.shape[2]:  # One expert of a stack shows it.
        scale = scale.replace(shape=scale.shape[1:], strides=scale.strides[1:])
    if scale.rank not in (2, 3) or scale.format.private or 1 in scale.shape[:2]:
        return None
    if scale.shape[1] != n or not scale.permuted_dense:
        return None
    return SCALE_BY_GROUP if scale.strides[0] > scale.strides[1] else SCALE_BY_COLUMN
