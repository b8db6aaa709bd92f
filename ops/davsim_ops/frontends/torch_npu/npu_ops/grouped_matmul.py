"""`npu_grouped_matmul`."""

from collections.abc import Sequence

import torch

from davsim import DType, Format, Tensor
from davsim_ops.grouped_matmul import GROUPED_MATMUL_V5, GROUPED_MATMUL_WEIGHT_NZ

from ..aclnn import acl_input, acl_tensor, call
from ..dtypes import carrier_of, element_dtype, named_dtype
from ..errors import not_modelled, require
from ..memory import block_of, empty

Tensors = Sequence[torch.Tensor] | None

_WEIGHT_NZ_TAGS = (
    Format.FRACTAL_NZ,
    Format.FRACTAL_NZ_C0_16,
    Format.FRACTAL_NZ_C0_2,
    Format.FRACTAL_NZ_C0_4,
)


def _acl_list(name: str, tensors: Tensors, number: int | None = None) -> list[Tensor]:
    dtype = named_dtype(f"{name}_dtype", number)
    return [acl_input(f"{name}[{at}]", each, dtype) for at, each in enumerate(tensors or ())]


def _weight_scales(tensors: Tensors, nz: bool) -> list[Tensor]:
    """Convert the scales, which have no dtype argument. Beside an NZ weight, UINT8 means E8M0."""
    scales = _acl_list("antiquant_scale", tensors)
    return [
        each.view(each.descriptor.replace(dtype=DType.FLOAT8_E8M0))
        if nz and each.dtype is DType.UINT8
        else each
        for each in scales
    ]


def grouped_matmul(
    x: Sequence[torch.Tensor],
    weight: Sequence[torch.Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    offset: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: torch.Tensor | None = None,
    activation_input: Tensors = None,
    activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: int | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[torch.Tensor]:
    """Multiply each group of x's rows by its expert's weight, and return a list of one result."""
    require(group_type in (-1, 0, 2), f"group_type is {group_type}; it must be -1, 0 or 2")
    require(x and weight, "x and weight must each hold at least one tensor")
    require(split_item in (None, 0, 1, 2, 3), f"split_item is {split_item}; it must be 0 to 3")
    require(all(each.dim() for each in (*x, *weight)), "x and weight cannot have rank 0")
    nz = block_of(weight[0]).tag in _WEIGHT_NZ_TAGS
    tensors: dict[str, Tensor | list[Tensor] | None] = {
        "x": _acl_list("x", x, x_dtype),
        "weight": _acl_list("weight", weight, weight_dtype),
        "biasOptional": _acl_list("bias", bias),
        "scaleOptional": _acl_list("scale", scale, scale_dtype),
        "offsetOptional": _acl_list("offset", offset),
        "antiquantScaleOptional": _weight_scales(antiquant_scale, nz),
        "antiquantOffsetOptional": _acl_list("antiquant_offset", antiquant_offset),
        "perTokenScaleOptional": _acl_list(
            "per_token_scale", per_token_scale, per_token_scale_dtype
        ),
        "groupListOptional": None if group_list is None else acl_tensor("group_list", group_list),
        "activationInputOptional": _acl_list("activation_input", activation_input),
        "activationQuantScaleOptional": _acl_list("activation_quant_scale", activation_quant_scale),
        "activationQuantOffsetOptional": _acl_list(
            "activation_quant_offset", activation_quant_offset
        ),
    }
    dtype = element_dtype("x[0]", x[0])
    if output_dtype is not None:
        dtype = named_dtype("output_dtype", output_dtype)
    # One output is all that the modelled mode takes. It refuses any other split_item.
    out = empty((x[0].size(0), weight[0].size(-1)), carrier_of(dtype))
    tensors["out"] = acl_tensor("the output", out, dtype)
    call(
        GROUPED_MATMUL_WEIGHT_NZ if nz else GROUPED_MATMUL_V5,
        tensors,
        splitItem=split_item or 0,
        groupType=group_type,
        groupListType=group_list_type or 0,
        actType=act_type or 0,
        tuningConfigOptional=tuning_config,
    )
    return [out]


def grouped_matmul_of_ints(*_: object, **__: object) -> list[torch.Tensor]:
    """Raise "not modelled" for the overload whose `group_list` is a list of ints."""
    raise not_modelled(
        "npu_grouped_matmul with group_list as a list of ints calls the first version of the API, "
        "which has no per_token_scale; pass group_list as an int64 tensor"
    )
