"""The modelled ops of `torch.ops.npu`: upstream's schemas, and the functions that run them."""

from collections.abc import Callable
from typing import Any

from . import formats, grouped_matmul, matmul, mx_quant, preprocess, weight_quant_matmul

_CAST_DTYPES = "*, int? customize_dtype=None, int? input_dtype=None"
_GROUPED = (
    "Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
    "int[]? tuning_config=None, int? output_dtype=None"
)

KERNELS: dict[str, Callable[..., Any]] = {
    "npu_weight_quant_preprocess(Tensor weight, Tensor weight_scale, int x_dtype, "
    "int weight_dtype, int weight_scale_dtype, Tensor? weight_offset=None, Tensor? bias=None, "
    "int? x_scale_dtype=None, int? k_group_size=0) -> (Tensor, Tensor, Tensor, Tensor)": (
        preprocess.weight_quant_preprocess
    ),
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, "
    "int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor": matmul.quant_matmul,
    f"npu_grouped_matmul({_GROUPED.format('Tensor')}, int? x_dtype=None, int? weight_dtype=None, "
    "int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]": (
        grouped_matmul.grouped_matmul
    ),
    f"npu_grouped_matmul.List({_GROUPED.format('int[]')}) -> Tensor[]": (
        grouped_matmul.grouped_matmul_of_ints
    ),
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
    "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, "
    "Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, "
    "int? weight_dtype=None) -> Tensor": weight_quant_matmul.weight_quant_batchmatmul,
    "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor": (
        matmul.trans_quant_param
    ),
    'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, '
    "int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) "
    "-> (Tensor, Tensor)": mx_quant.dynamic_mx_quant,
    f"npu_format_cast(Tensor self, int acl_format, {_CAST_DTYPES}) -> Tensor": formats.format_cast,
    f"npu_format_cast.Tensor(Tensor self, Tensor dst, {_CAST_DTYPES}) -> Tensor": (
        formats.format_cast_like
    ),
    f"npu_format_cast_(Tensor(a!) self, Tensor src, {_CAST_DTYPES}) -> Tensor(a!)": (
        formats.format_cast_like_in_place
    ),
    f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {_CAST_DTYPES}) -> Tensor(a!)": (
        formats.format_cast_in_place
    ),
    "get_npu_format(Tensor self) -> int": formats.get_npu_format,
    "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor": (
        formats.convert_weight_to_int4pack
    ),
}
"""The function for npu tensors, by schema."""

META_KERNELS: dict[str, Callable[..., Any]] = {
    "npu_weight_quant_preprocess": preprocess.weight_quant_preprocess_meta,
    "npu_weight_quant_batchmatmul": weight_quant_matmul.weight_quant_batchmatmul_meta,
}
"""The function for meta tensors, by name."""

PASS_THE_GRADIENT = ("npu_format_cast", "npu_format_cast.Tensor")
"""The ops whose gradient is the identity. No other op has a gradient."""
