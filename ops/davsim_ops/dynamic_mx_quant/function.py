"""The op as a Python function."""

from davsim import AUTO, DType, InputError, Tensor

from .op import DYNAMIC_MX_QUANT
from .rules import ROUND_MODE, SCALE, X, Y


def dynamic_mx_quant(
    x: Tensor,
    dtype: DType | str = DType.FLOAT8_E4M3FN,
    *,
    round_mode: str = "rint",
    scale_alg: int = 0,
) -> tuple[Tensor, Tensor]:
    """Quantise x in blocks of 32 along its last axis, and return the values and the scales.

    For an x of [M, K] they are [M, K] in `dtype` and [M, ceil(K / 64), 2] in FLOAT8_E8M0.
    Raises `Refused`, with `status` and `rule`, where upstream refuses.
    """
    if not isinstance(x, Tensor):
        raise InputError(f"x is a {type(x).__name__}: make it with device.tensor(...)")
    attrs = {ROUND_MODE: round_mode, "dstType": DType.parse(dtype).number, "scaleAlg": scale_alg}
    outputs = x.device.call(DYNAMIC_MX_QUANT, {X: x, Y: AUTO, SCALE: AUTO}, attrs).outputs
    return outputs[Y], outputs[SCALE]
