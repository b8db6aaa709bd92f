"""davsim's stand-in for `torch_npu`. Importing it registers the simulated npu with torch."""

# ruff: noqa: E402


def _autoload() -> None:
    """Torch calls this at the end of its own import, which may be the one just below."""


from enum import IntEnum
from typing import Any

import torch

from davsim import Format as _AclFormat
from davsim_ops.frontends.torch_npu import version as _version

_version.check(torch)

from davsim_ops.frontends.torch_npu import backend as _backend
from davsim_ops.frontends.torch_npu import dtypes as _dtypes
from davsim_ops.frontends.torch_npu import errors as _errors
from davsim_ops.frontends.torch_npu import session as _session

from . import _C as _C
from . import contrib as contrib
from . import npu

_backend.register(npu)
_session.device()

__version__ = f"{_version.release_of(torch)}+davsim"

npu_weight_quant_preprocess = torch.ops.npu.npu_weight_quant_preprocess
npu_quant_matmul = torch.ops.npu.npu_quant_matmul
npu_dynamic_mx_quant = torch.ops.npu.npu_dynamic_mx_quant
npu_grouped_matmul = torch.ops.npu.npu_grouped_matmul
npu_weight_quant_batchmatmul = torch.ops.npu.npu_weight_quant_batchmatmul
npu_format_cast = torch.ops.npu.npu_format_cast
npu_format_cast_ = torch.ops.npu.npu_format_cast_
npu_trans_quant_param = torch.ops.npu.npu_trans_quant_param
npu_convert_weight_to_int4pack = torch.ops.npu.npu_convert_weight_to_int4pack

globals().update(_dtypes.CONSTANTS)


class _Named(IntEnum):
    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else self.name


_NOT_IN_TORCH_NPU = ("FRACTAL_Z_C04", "FRACTAL_ZZ", "DHWCN", "RESERVED")
Format: Any = _Named(  # type: ignore[call-arg]
    "Format",  # type: ignore[arg-type]
    {each.name: each.number for each in _AclFormat if each not in _NOT_IN_TORCH_NPU},
)


def get_npu_format(tensor: torch.Tensor) -> Any:
    """Return the `Format` of the tensor's storage."""
    return Format(torch.ops.npu.get_npu_format(tensor))


vars(get_npu_format)["_schemas"] = torch.ops.npu.get_npu_format._schemas


_OPS_WITHOUT_PREFIX = (
    "copy_memory_",
    "empty_with_format",
    "empty_with_swapped_memory",
    "fast_gelu",
    "get_storage_size",
    "one_",
    "scatter_update",
    "scatter_update_",
)


def __getattr__(name: str) -> _errors.UnmodelledOp:
    """Return any other op as one that raises when it is called."""
    if not name.startswith(("npu_", "_npu_")) and name not in _OPS_WITHOUT_PREFIX:
        raise _errors.not_modelled(f"torch_npu.{name}", _errors.MissingAttribute)
    return _errors.UnmodelledOp(f"torch_npu.{name}")
