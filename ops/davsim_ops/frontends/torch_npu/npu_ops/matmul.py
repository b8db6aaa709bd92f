"""`npu_quant_matmul`, and `npu_trans_quant_param`, which makes its `y_scale`."""

from collections.abc import Mapping, Sequence

import torch

from davsim import DType, Format, Shape, Tensor
from davsim_ops.quant_batch_matmul_v4 import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ
from davsim_ops.trans_quant_param import TRANS_QUANT_PARAM_V3

from ..aclnn import acl_input, acl_tensor, call, transposed
from ..dtypes import VALUES_PER_WORD, carrier_of, named_dtype
from ..errors import require
from ..memory import block_of, empty

_WEIGHT_NZ_TAGS = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_16, Format.FRACTAL_NZ_C0_4)
_GROUP_BITS = 16


def _packed_group_sizes(sizes: Sequence[int] | None) -> int:
    if not sizes:
        return 0
    require(
        len(sizes) == 3 and all(0 <= size < 1 << _GROUP_BITS for size in sizes),
        f"group_sizes is {list(sizes)}; it must be [m, n, k], each from 0 to 65535",
    )
    m, n, k = sizes
    return (m << (2 * _GROUP_BITS)) | (n << _GROUP_BITS) | k


def _require_same_transposition(pair: Mapping[str, torch.Tensor], is_mx: bool) -> None:
    """Refuse an operand and its scale, given by name, if only one of them is transposed."""
    (operand_name, operand), (scale_name, scale) = pair.items()
    operand_dim = operand.dim() - 2
    scale_dim = max(0, scale.dim() - (3 if is_mx else 2))  # An MX scale ends in a pair of groups.
    matrices = (operand.shape[-2:], scale.shape[scale_dim : scale_dim + 2])
    if operand.dim() < 2 or (1, 1) in matrices:
        return
    operand_transposed = transposed(operand, operand_dim)
    odd = operand_name if operand_transposed else scale_name
    message = f"{operand_name} and {scale_name} must both be transposed, or neither; only {odd} is"
    if 1 in pair[odd].shape and pair[odd].is_contiguous():
        message += (
            ". It has an axis of size 1, so .contiguous() keeps its strides; "
            ".clone(memory_format=torch.contiguous_format) resets them"
        )
    require(operand_transposed == transposed(scale, scale_dim), message)


def _require_scales_like_operands(
    x1: torch.Tensor, x2: torch.Tensor, x1_scale: torch.Tensor, x2_scale: torch.Tensor, is_mx: bool
) -> None:
    have_one_rank = (x1_scale.dim(), x2_scale.dim()) == (x1.dim(), x2.dim())
    is_carrier = x2.dtype == torch.float32
    if min(x1_scale.dim(), x2_scale.dim()) >= 2 and (is_mx or have_one_rank) and not is_carrier:
        _require_same_transposition({"x1": x1, "pertoken_scale": x1_scale}, is_mx)
        _require_same_transposition({"x2": x2, "scale": x2_scale}, is_mx)


def _result_shape(x2: torch.Tensor, views: Mapping[str, Tensor]) -> Shape:
    """Return the result's shape. The views count 4-bit values, but not in a float32 carrier."""
    rows, columns = views["x1"].shape[:-1], views["x2"].shape[-1:]
    if x2.dtype == torch.float32 and not transposed(x2, x2.dim() - 2):
        columns = tuple(size * VALUES_PER_WORD for size in columns)
    return (*rows, *columns)


def quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    offset: torch.Tensor | None = None,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the scaled product of two quantised matrices."""
    dtype = DType.INT8 if output_dtype is None else named_dtype("output_dtype", output_dtype)
    is_int8 = x1.dtype == x2.dtype == torch.int8 and x1_dtype is None
    is_static_int8 = is_int8 and pertoken_scale is None
    if is_static_int8 and scale.dtype == torch.float32 and dtype not in (DType.BF16, DType.INT32):
        scale = trans_quant_param(scale, offset)
    arguments = {
        "x1": ("x1", x1, x1_dtype),
        "x2": ("x2", x2, x2_dtype),
        "x1Scale": ("pertoken_scale", pertoken_scale, pertoken_scale_dtype),
        "x2Scale": ("scale", scale, scale_dtype),
        "yScale": ("y_scale", y_scale, None),
        "x2Offset": ("offset", offset, None),
        "bias": ("bias", bias, None),
    }
    tensors = {
        parameter: acl_input(name, tensor, named_dtype(f"{name}_dtype", number))
        for parameter, (name, tensor, number) in arguments.items()
        if tensor is not None
    }
    group_size = _packed_group_sizes(group_sizes)
    if pertoken_scale is not None:
        is_mx = tensors["x1Scale"].dtype is DType.FLOAT8_E8M0
        _require_scales_like_operands(x1, x2, pertoken_scale, scale, is_mx)

    out = empty(_result_shape(x2, tensors), carrier_of(dtype))
    tensors["out"] = acl_tensor("the output", out, dtype)
    # Upstream passes empty tensors here, not null pointers.
    tensors["x1Offset"] = tensors["yOffset"] = acl_tensor("offset", empty((0,), torch.float32))
    op = QUANT_MATMUL_WEIGHT_NZ if block_of(x2).tag in _WEIGHT_NZ_TAGS else QUANT_MATMUL_V5
    call(op, tensors, transposeX1=False, transposeX2=False, groupSize=group_size)
    return out


def trans_quant_param(
    scale: torch.Tensor, offset: torch.Tensor | None = None, round_mode: int | None = 0
) -> torch.Tensor:
    """Return a float32 scale and its offset packed into the 64-bit words that the cube reads."""
    require(round_mode in (None, 0, 1), f"round_mode is {round_mode}; it must be 0 or 1")
    longer = scale
    if offset is not None and scale.dim() == 1 and offset.numel() > scale.numel():
        longer = offset
    out = empty(tuple(longer.shape), torch.int64)
    given = {"scale": scale, "offset": offset, "out": out}
    tensors = {name: acl_tensor(name, each) for name, each in given.items() if each is not None}
    call(TRANS_QUANT_PARAM_V3, tensors, roundMode=round_mode or 0)
    return out
