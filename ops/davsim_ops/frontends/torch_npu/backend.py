"""Registers the npu device and the `npu` ops with torch, once for the process."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch._ops import _OpNamespace
from torch.library import Library, fallthrough_kernel
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves

from davsim import InputError

from . import aten, patches
from .errors import UnmodelledOp
from .npu_ops import schemas

_KEY = "PrivateUse1"

_libraries: list[Any] = []
"""Keeps the libraries alive: torch drops a registration when its library is collected."""


class _NpuOps(_OpNamespace):
    """`torch.ops.npu`, in which an op that is not modelled can be named, and raises when called."""

    def __getattr__(self, op_name: str) -> Any:
        try:
            return super().__getattr__(op_name)
        except AttributeError:
            return UnmodelledOp.member("torch.ops.npu", op_name)


class _IdentityGradient(torch.autograd.Function):
    """Joins a finished result to the graph. It comes in a list, so that it is not an input."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def _with_gradient(
    kernel: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run the kernel, and let the result's gradient flow back to `tensor` unchanged."""
    result = kernel(tensor, *args, **kwargs)
    if result is tensor or not tensor.requires_grad:
        return result
    return _IdentityGradient.apply(tensor, [result])


def _kernel(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        aten.require_all_on_npu(name, tree_leaves((args, kwargs)))
        with torch.no_grad():
            return run(*args, **kwargs)

    return kernel


def register(device_module: ModuleType) -> None:
    """Register the device and the ops. `device_module` becomes `torch.npu`."""
    if _libraries:
        return
    holder = torch._C._get_privateuse1_backend_name()
    if holder != "privateuseone":
        raise InputError(f"torch has one slot for a custom device, and {holder!r} has taken it")
    backend_registration._setup_privateuseone_for_python_backend("npu", device_module)
    backend_registration.generate_methods_for_privateuse1_backend(
        for_tensor=False, for_module=False, for_packed_sequence=False, for_storage=True
    )
    everything = Library("_", "IMPL")
    native = Library("aten", "IMPL")
    ours = Library("npu", "FRAGMENT")
    _libraries.extend((everything, native, ours))

    everything.fallback(aten.run_on_cpu, _KEY)
    for name, kernel in aten.KERNELS.items():
        native.impl(name, kernel, _KEY)
    for key in ("Conjugate", "Negative"):  # Their fallback would resolve the bit by another copy.
        native.impl("_copy_from", fallthrough_kernel, key)
    for key in (_KEY, f"Autograd{_KEY}"):
        native.impl("_has_compatible_shallow_copy_type", aten.may_replace_data, key)
    for schema, run in schemas.KERNELS.items():
        ours.define(schema)
        name = schema.partition("(")[0]
        kernel = _kernel(name, run)
        ours.impl(name, kernel, _KEY)
        # Autograd must not touch an output that is also an input.
        ours.impl(name, fallthrough_kernel, "Autograd")
        if name in schemas.PASS_THE_GRADIENT:
            ours.impl(name, partial(_with_gradient, kernel), f"Autograd{_KEY}")
    for name, kernel in schemas.META_KERNELS.items():
        ours.impl(name, kernel, "Meta")
    torch.ops.npu.__class__ = _NpuOps
    patches.apply()
