"""Registers the npu device and the `npu` ops with torch, once for the process."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._ops import _OpNamespace
from torch.library import Library, fallthrough_kernel
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves

from davsim import InputError

from . import (
    aten,
    formats,
    grouped_matmul,
    matmul,
    mx_quant,
    patches,
    preprocess,
    weight_quant_matmul,
)
from .errors import MissingAttribute, not_modelled

_KEY = "PrivateUse1"
_CAST_DTYPES = "*, int? customize_dtype=None, int? input_dtype=None"
_GROUPED = (
    "Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
    "int[]? tuning_config=None, int? output_dtype=None"
)

_OPS: dict[str, Callable[..., Any]] = {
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
    "get_npu_format(Tensor self) -> int": formats.get_npu_format,
    "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor": (
        formats.convert_weight_to_int4pack
    ),
}

_libraries: list[Any] = []
"""Torch drops a registration when its library is collected."""


class _NpuOps(_OpNamespace):
    def __getattr__(self, op_name: str) -> Any:
        try:
            return super().__getattr__(op_name)
        except AttributeError:
            raise not_modelled(f"torch.ops.npu.{op_name}", MissingAttribute) from None


def _kernel(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        aten.require_all_on_npu(name, tree_leaves((args, kwargs)))
        with torch.no_grad():
            return run(*args, **kwargs)

    return kernel


def register(device_module: ModuleType) -> None:
    """`device_module` becomes `torch.npu`."""
    if _libraries:
        return
    if (holder := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise InputError(f"torch has one slot for a custom device, and {holder!r} has taken it")
    backend_registration._setup_privateuseone_for_python_backend("npu", device_module)
    backend_registration.generate_methods_for_privateuse1_backend(
        False, False, False, for_storage=True
    )
    everything, native, ours = (
        Library("_", "IMPL"),
        Library("aten", "IMPL"),
        Library("npu", "FRAGMENT"),
    )
    _libraries.extend((everything, native, ours))

    everything.fallback(aten.run_on_cpu, _KEY)
    for name, kernel in aten.KERNELS.items():
        native.impl(name, kernel, _KEY)
    for key in ("Conjugate", "Negative"):  # Their fallback would resolve the bit by another copy.
        native.impl("_copy_from", fallthrough_kernel, key)
    for key in (_KEY, f"Autograd{_KEY}"):
        native.impl("_has_compatible_shallow_copy_type", aten.may_replace_data, key)
    for schema, run in _OPS.items():
        ours.define(schema)
        name = schema.partition("(")[0]
        ours.impl(name, _kernel(name, run), _KEY)
        # None has a gradient, and autograd must not touch an output that is also an input.
        ours.impl(name, fallthrough_kernel, "Autograd")
    ours.impl("npu_weight_quant_preprocess", preprocess.weight_quant_preprocess_meta, "Meta")
    ours.impl(
        "npu_weight_quant_batchmatmul", weight_quant_matmul.weight_quant_batchmatmul_meta, "Meta"
    )
    torch.ops.npu.__class__ = _NpuOps
    patches.apply()
