"""`npu_dynamic_mx_quant`."""

import torch

from davsim_ops.dynamic_mx_quant import DYNAMIC_MX_QUANT_V3
from davsim_ops.dynamic_mx_quant.numerics import E8M0
from davsim_ops.dynamic_mx_quant.rules import BLOCK_SIZES, SCALE, X, Y, scale_shape

from ..aclnn import acl_input, acl_tensor, call
from ..dtypes import CONSTANTS, carrier_of, named_dtype
from ..errors import require
from ..memory import empty


def dynamic_mx_quant(
    input: torch.Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = CONSTANTS["float4_e2m1fn_x2"],
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise to MX. Return the values, FP4 ones two to a uint8, and the scales as uint8."""
    shape, dtype = tuple(input.shape), named_dtype("dst_type", dst_type)
    require(-len(shape) <= axis < len(shape), f"axis is {axis}, and input has rank {len(shape)}")
    require(
        block_size in BLOCK_SIZES,
        f"block_size is {block_size}; it must be a multiple of 32 from 32 to 1024",
    )
    if dtype.bits == 4:
        require(
            shape[-1] % 2 == 0,
            f"the last size of input is {shape[-1]}; for {dtype} it must be even",
        )
        y = empty((*shape[:-1], shape[-1] // 2), torch.uint8)
    else:
        y = empty(shape, carrier_of(dtype))
    scale = empty(scale_shape(shape, axis, block_size), torch.uint8)
    call(
        DYNAMIC_MX_QUANT_V3,
        {
            X: acl_input("input", input),
            Y: acl_tensor("the output", y, dtype),
            SCALE: acl_tensor("the scale", scale, E8M0),
        },
        axis=axis,
        roundModeOptional=round_mode,
        dstType=dtype.number,
        blocksize=block_size,
        scaleAlg=scale_alg or 0,
        dstTypeMax=dst_type_max,
        maxLowBound=max_low_bound,
    )
    return y, scale
