"""The matmul as a Python function."""

from davsim import AUTO, InputError, Tensor

from .arguments import BIAS, GROUP_SIZE, OFFSET, SCALE, WEIGHT, X, Y
from .op import WEIGHT_QUANT_MATMUL_NZ, WEIGHT_QUANT_MATMUL_V2


def weight_quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group_size: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `x @ ((weight + offset) * scale) + bias` for a 16-bit x.

    It calls aclnnWeightQuantBatchMatmulV2, or Nz for a fractal weight. The result is a reference
    value. The outputs of `preprocess` go in as they are. `group_size` is 0 for a scale per tensor
    or per channel. Raises `Refused` where upstream refuses.
    """
    if not isinstance(weight, Tensor):
        raise InputError(f"weight is a {type(weight).__name__}: make it with device.tensor(...)")
    op = WEIGHT_QUANT_MATMUL_NZ if weight.format.is_nz else WEIGHT_QUANT_MATMUL_V2
    inputs = {X: x, WEIGHT: weight, SCALE: scale, OFFSET: offset, BIAS: bias}
    return weight.device.call(op, {**inputs, Y: out or AUTO}, {GROUP_SIZE: group_size}).outputs[Y]
