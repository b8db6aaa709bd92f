"""Importing this module sends a script that was written for CUDA to the npu.

It redirects `torch.cuda`, `.cuda()`, `.is_cuda`, and the device "cuda" in torch's functions.
As upstream's does, it turns `torch.jit.script` off.
"""

from collections.abc import Callable
from functools import wraps
from inspect import isbuiltin
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext, _device_constructors

from .. import npu

_DEVICE_ARGUMENTS = ("device", "device_type", "map_location")
_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_NEW = ("empty", "empty_strided", "full", "ones", "tensor", "zeros")

# Torch caches this set of its factories, so it is asked for before they are replaced.
_CONSTRUCTORS = _device_constructors()
_FACTORIES = [
    name for name, each in vars(torch).items() if isbuiltin(each) and each in _CONSTRUCTORS
]
_TAKE_A_DEVICE: dict[object, list[str]] = {
    torch: [
        *_FACTORIES,
        *(f"{name}_like" for name in _LIKE),
        "load",
        "normal",
    ],
    torch.Tensor: ["to", *(f"new_{name}" for name in _NEW)],
    torch.nn.Module: ["to", "to_empty"],
    torch.autocast: ["__init__"],
    DeviceContext: ["__init__"],
}
"""Functions whose first argument is never a device: it may be a file that is named "cuda"."""
_TAKE_A_DEVICE_FIRST = ("get_device_module", "set_default_device")


def _as_npu(value: object) -> object:
    """Return the npu for a CUDA device, and any other value as it is."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu")
    if isinstance(value, dict):  # The map_location of torch.load.
        return {key: _as_npu(each) for key, each in value.items()}
    return value


def _redirected(function: Callable[..., Any], first: int = 1) -> Callable[..., Any]:
    """Return the function with the npu for CUDA in its arguments, from the position `first` on."""

    @wraps(function)
    def on_npu(*args: object, **kwargs: object) -> Any:
        for name in kwargs.keys() & _DEVICE_ARGUMENTS:
            kwargs[name] = _as_npu(kwargs[name])
        return function(*args[:first], *map(_as_npu, args[first:]), **kwargs)

    return on_npu


def _unscripted(obj: object, *args: object, **kwargs: object) -> object:
    """Return the function or module as it is. TorchScript cannot compile a redirected factory."""
    return obj


def _transfer() -> None:
    for name in ("script", "script_method"):
        setattr(torch.jit, name, _unscripted)
    for owner, names in _TAKE_A_DEVICE.items():
        for name in names:
            setattr(owner, name, _redirected(getattr(owner, name)))
    for name in _TAKE_A_DEVICE_FIRST:
        setattr(torch, name, _redirected(getattr(torch, name), first=0))
    UninitializedTensorMixin._allowed_methods.append(torch.Tensor.to)  # For lazy modules.
    # Our torch.npu looks only at a device's index, so it takes "cuda:0" as it is.
    for name in vars(npu).keys() & torch.cuda.__all__:
        setattr(torch.cuda, name, getattr(npu, name))
    for kind in (torch.Tensor, torch.nn.Module):
        kind.cuda = _redirected(kind.npu)  # type: ignore[method-assign, union-attr]
    torch.Tensor.is_cuda = torch.Tensor.is_npu  # type: ignore[attr-defined]


_transfer()
