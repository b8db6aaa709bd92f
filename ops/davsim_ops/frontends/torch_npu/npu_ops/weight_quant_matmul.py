"""`npu_weight_quant_batchmatmul`: 16-bit activations by a quantised weight."""

from typing import Any

import torch

from davsim import DType, Format
from davsim_ops.quant.operands import GROUP
from davsim_ops.trans_quant_param import TRANS_QUANT_PARAM_V2
from davsim_ops.weight_quant_batch_matmul_v2 import (
    WEIGHT_QUANT_MATMUL_NZ,
    WEIGHT_QUANT_MATMUL_V2,
    WEIGHT_QUANT_MATMUL_V3,
)

from ..aclnn import acl_input, acl_tensor, call
from ..dtypes import VALUES_PER_WORD, element_dtype, named_dtype
from ..errors import require
from ..memory import block_of, empty

_NZ_TAGS = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_2, Format.FRACTAL_NZ_C0_8)
_CARRIERS = (torch.int32, torch.float32)


def _is_whole_transpose(weight: torch.Tensor) -> bool:
    """Whether it is the `.t()` of a tensor that fills its storage."""
    is_whole = weight.numel() * weight.itemsize == weight.untyped_storage().nbytes()
    return is_whole and weight.stride()[-2:] == (1, weight.size(-2))


def _weight_sizes(weight: torch.Tensor, named: DType) -> tuple[int, int]:
    """Return K and N, counted in values. A weight is packed along its axis of stride 1."""
    rows, columns = weight.shape[-2:]
    if weight.dtype in _CARRIERS:
        packed, along_k = VALUES_PER_WORD, _is_whole_transpose(weight)
    elif named.bits == 4 or weight.dtype == torch.float4_e2m1fn_x2:
        packed = 2
        along_k = weight.stride(-2) == 1 and (weight.stride(-1) != 1 or columns > 1)
    else:
        return rows, columns
    return (rows * packed, columns) if along_k else (rows, columns * packed)


def _result_shape(x: torch.Tensor, weight: torch.Tensor, named: DType) -> tuple[int, ...]:
    ranks = f"x has rank {x.dim()} and weight has rank {weight.dim()}"
    require(min(x.dim(), weight.dim()) >= 2, f"{ranks}; each must have rank 2 or more")
    require(
        min(x.dim(), weight.dim()) == 2 or x.dim() == weight.dim(),
        f"{ranks}; ranks above 2 must be equal",
    )
    k, n = _weight_sizes(weight, named)
    require(x.size(-1) == k, f"x has K = {x.size(-1)} and weight has K = {k}; they must be equal")
    batches = tuple(x.shape[:-2]), tuple(weight.shape[:-2])
    require(
        not all(batches) or batches[0] == batches[1],
        f"x has the batch sizes {list(batches[0])} and weight has {list(batches[1])}",
    )
    return (*(batches[0] or batches[1]), x.size(-2), n)


def weight_quant_batchmatmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    antiquant_scale: torch.Tensor,
    antiquant_offset: torch.Tensor | None = None,
    quant_scale: torch.Tensor | None = None,
    quant_offset: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> torch.Tensor:
    """Check the arguments as `torch_npu` does, and call the entry that they select."""
    named, group = named_dtype("weight_dtype", weight_dtype), antiquant_group_size
    shape = _result_shape(x, weight, named)
    require(
        group == 0 or (group % GROUP == 0 and GROUP <= group < x.size(-1)),
        f"antiquant_group_size is {group}; it must be 0, or a multiple of {GROUP} from {GROUP} to "
        f"K - 1 = {x.size(-1) - 1}",
    )
    require(quant_offset is None or quant_scale is not None, "quant_offset needs a quant_scale")
    require(inner_precise in (0, 1), f"inner_precise is {inner_precise}; it must be 0 or 1")
    element_dtype("weight", weight, named)

    out = empty(shape, x.dtype if quant_scale is None else torch.int8)
    op, attrs = WEIGHT_QUANT_MATMUL_V2, {"antiquantGroupSize": group}
    if block_of(weight).tag in _NZ_TAGS:
        op = WEIGHT_QUANT_MATMUL_NZ
    elif quant_scale is not None and quant_scale.dtype == torch.float32:
        quant_scale, quant_offset = _quant_words(quant_scale, quant_offset), None
    elif inner_precise:
        op, attrs = WEIGHT_QUANT_MATMUL_V3, attrs | {"innerPrecise": inner_precise}
    arguments = {
        "x": ("x", x),
        "antiquantScale": ("antiquant_scale", antiquant_scale),
        "antiquantOffsetOptional": ("antiquant_offset", antiquant_offset),
        "quantScaleOptional": ("quant_scale", quant_scale),
        "quantOffsetOptional": ("quant_offset", quant_offset),
        "biasOptional": ("bias", bias),
        "y": ("the output", out),
    }
    tensors = {
        parameter: acl_tensor(name, tensor)
        for parameter, (name, tensor) in arguments.items()
        if tensor is not None
    }
    call(op, {**tensors, "weight": acl_input("weight", weight, named)}, **attrs)
    return out


def _quant_words(scale: torch.Tensor, offset: torch.Tensor | None) -> torch.Tensor:
    out = empty(tuple(scale.shape), torch.int64)
    given = {"scale": scale, "offset": offset, "out": out}
    tensors = {name: acl_tensor(name, each) for name, each in given.items() if each is not None}
    call(TRANS_QUANT_PARAM_V2, tensors)
    return out


def weight_quant_batchmatmul_meta(
    x: torch.Tensor, weight: torch.Tensor, *others: Any
) -> torch.Tensor:
    """Return the result's shape and dtype alone."""
    # The dispatcher passes arguments by position, and leaves out trailing defaults.
    optional = dict(enumerate(others))
    quant_scale, weight_dtype = optional.get(2), optional.get(7)
    shape = _result_shape(x, weight, named_dtype("weight_dtype", weight_dtype))
    return x.new_empty(shape, dtype=x.dtype if quant_scale is None else torch.int8)
