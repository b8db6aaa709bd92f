"""How the matmul reads the operands that other calls prepare."""

from davsim import Part
from davsim_ops.quant.links import (
    OFFSET_PART,
    SCALE_PART,
    WEIGHT_PART,
    fractal_layout,
    plain_layout,
    scale_layout,
)

from .arguments import OFFSET, SCALE, WEIGHT, Arguments, fractal_width


def parts(a: Arguments) -> dict[str, Part]:
    """Say how an accepted call reads each operand.

    A strided tensor is left out, because it does not lie as the kernel reads it.
    """
    weight = a.read_as(WEIGHT).replace(offset=0)
    c0, layout = fractal_width(weight.dtype), None
    # A single strip of fractals lies as the plain matrix does, and a vector has one order.
    if weight.shape[1] != c0 and 1 not in weight.shape:
        layout = fractal_layout(c0, a.transposed) if a.fractal else plain_layout(a.transposed)
    found = {WEIGHT: Part(WEIGHT_PART, layout, weight)}
    for name, kind in ((SCALE, SCALE_PART), (OFFSET, OFFSET_PART)):
        if name in a.given and a[name].permuted_dense:
            order = scale_layout(by_group=not a.transposed) if a.group and a.n > 1 else None
            found[name] = Part(kind, order, a.read_as(name).replace(offset=0))
    return found
