"""The parts of torch that bypass the dispatcher.

A backend written in Python has no allocator and no pinned memory. Left as they are, most of these
would follow a null pointer, and the others would write GM behind the trace's back.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import UntypedStorage

from . import serialization
from .aten import require_first_card
from .errors import Code, not_modelled, require
from .memory import block_of, new_storage, resize_storage


def _on_npu(storage: object) -> bool:
    return isinstance(storage, UntypedStorage) and storage.device.type == "npu"


def _overwritten(storage: UntypedStorage) -> UntypedStorage:
    block = block_of(storage)
    require(block.tiles is None, f"a storage in {block.tag} cannot be written", Code.UNSUPPORTED)
    return block.writable(0, block.allocation.size)


def _reading(name: str, storage: UntypedStorage, *args: Any) -> Any:
    if args and isinstance(args[0], slice):
        raise not_modelled("a slice of an npu storage")
    return getattr(UntypedStorage, name)(_padded(storage), *args)


def _writing(name: str, storage: UntypedStorage, *args: Any) -> UntypedStorage:
    getattr(UntypedStorage, name)(_overwritten(storage), *args)
    return storage


def _set_from_file(storage: UntypedStorage, *args: Any) -> UntypedStorage:
    """Fill a storage from a file in torch's old format, which makes the tensors first."""
    _writing("_set_from_file", storage, *args)
    block = block_of(storage)
    if block.loaded_as is not None:
        block_of(block.loaded_as).write_tiled(block)
    return storage


def _padded(storage: UntypedStorage) -> UntypedStorage:
    """Return the logical bytes on the CPU, at the storage's own length."""
    logical = block_of(storage).readable()
    if logical.nbytes() == storage.nbytes():
        return logical
    padded = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
    padded[: logical.nbytes()].copy_(logical)
    return padded


def _to_cpu(storage: UntypedStorage) -> UntypedStorage:
    block = block_of(storage)
    return block.readable() if block.tiles else block.readable().clone()


def _clone(storage: UntypedStorage) -> UntypedStorage:
    """Copy a storage byte for byte and with its tag, so that `copy.deepcopy` keeps a tensor NZ."""
    copy = new_storage(storage.nbytes())
    old, new = block_of(storage), block_of(copy)
    new.write_copy(old)
    new.tag, new.tiles = old.tag, old.tiles
    return copy


def _unshareable(storage: UntypedStorage, *args: Any) -> None:
    raise not_modelled("sharing npu memory between processes")


_STORAGE_METHODS: dict[str, Callable[..., Any]] = {
    "new": lambda storage: new_storage(0),
    "resize_": resize_storage,
    "clone": _clone,
    "cpu": _to_cpu,
    **{name: partial(_reading, name) for name in ("__getitem__", "_write_file")},
    **{name: partial(_writing, name) for name in ("__setitem__", "fill_", "_byteswap")},
    "_set_from_file": _set_from_file,
    **dict.fromkeys(("_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_"), _unshareable),
}


def _for_npu(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (replacement if _on_npu(storage) else original)(storage, *args, **kwargs)

    return method


def _new(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "npu":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    require_first_card(device)
    if args and not isinstance(args[0], int):
        content = UntypedStorage(*args)
        return _copy(new_storage(content.nbytes()), content)
    return new_storage(args[0] if args else 0)


def _copy(target: UntypedStorage, src: UntypedStorage, non_blocking: Any = None) -> UntypedStorage:
    if _on_npu(target) and _on_npu(src):
        block = block_of(src)
        require(block.tiles is None, f"a storage in {block.tag} cannot be copied", Code.UNSUPPORTED)
    torch._C.StorageBase.copy_(  # type: ignore[attr-defined]
        _overwritten(target) if _on_npu(target) else target,
        _padded(src) if _on_npu(src) else src,
        bool(non_blocking),
    )
    return target


def _pin_memory(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only CPU tensors can be")
    return tensor.clone()


def _printing_from_cpu(original: Callable[..., str]) -> Callable[..., str]:
    """Print an npu tensor from a copy on the CPU, as upstream does. So an NZ tensor prints too."""

    def text(tensor: torch.Tensor, indent: int) -> str:
        return original(tensor.cpu() if tensor.device.type == "npu" else tensor, indent)

    return text


def apply() -> None:
    """Replace these parts of torch, for the whole process."""
    replacements: list[tuple[object, str, object]] = [
        *(
            (UntypedStorage, name, _for_npu(getattr(UntypedStorage, name), replacement))
            for name, replacement in _STORAGE_METHODS.items()
        ),
        (UntypedStorage, "__new__", staticmethod(_new)),
        (UntypedStorage, "copy_", _copy),
        (torch.Tensor, "pin_memory", _pin_memory),
        (torch.Tensor, "record_stream", lambda tensor, stream: None),
        (torch.accelerator, "synchronize", lambda device=None, /: require_first_card(device)),
        (torch._tensor_str, "_tensor_str", _printing_from_cpu(torch._tensor_str._tensor_str)),
        (torch._utils, "get_tensor_metadata", serialization.get_metadata),
        (torch._utils, "set_tensor_metadata", serialization.set_metadata),
    ]
    for owner, name, value in replacements:
        setattr(owner, name, value)
