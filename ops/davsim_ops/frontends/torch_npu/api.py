"""The calls that a script makes on davsim itself."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from davsim import Bytes, Device, InputError, Soc

from . import session, version

if TYPE_CHECKING:
    import torch

STAND_IN = Path(__file__).with_name("stand_in")
"""Holds `torch_npu`, and the entry point through which a bare `import torch` loads it.

Only `install` and `davsim python` put it on the path, so it never hides a real `torch_npu`.
"""


def stand_in_paths() -> list[str]:
    """Return the folders to put on the path: the stand-in, and metadata with torch's version."""
    return [str(STAND_IN), str(STAND_IN / f"for-torch-{version.installed_series()}")]


def require_torch() -> None:
    """Raise an `InputError` that names the extra, if torch is not installed."""
    if find_spec("torch") is None:
        raise InputError(
            "PyTorch is not installed: install a CPU build of it, or pip install 'davsim[torch]', "
            "which on Linux takes a CUDA build of several GB"
        )


def install(
    soc: Soc | str | None = None, trace: str | os.PathLike[str] | None = None, **options: Any
) -> Device:
    """Make `import torch_npu` and `device="npu"` work in this process, and return the device.

    The arguments are those of `Device`. With any, a new device replaces the present one. The
    trace appears when the device is closed, at the latest when Python exits.
    """
    require_torch()
    loaded = sys.modules.get("torch_npu")
    if loaded and STAND_IN not in Path(getattr(loaded, "__file__", None) or "").parents:
        raise InputError(
            "another torch_npu is already loaded: call install() before importing torch, "
            "or start the script with `davsim python`"
        )
    if str(STAND_IN) not in sys.path:
        sys.path[:0] = stand_in_paths()
    import_module("torch_npu")
    if soc is None and trace is None and not options:
        return session.device()
    return session.start(soc=soc, trace=trace, **options)


def raw_bytes(tensor: "torch.Tensor") -> Bytes:
    """Return the whole storage of an NPU tensor as it lies in GM, NZ tiles and padding included.

    It is a read-only uint8 array, not a copy.
    """
    if not getattr(tensor, "is_npu", False):
        found = f"on {tensor.device}" if hasattr(tensor, "is_cpu") else type(tensor).__name__
        raise InputError(f"raw_bytes takes a tensor on the npu, and this is {found}")
    from .memory import block_of  # It imports torch.

    allocation = block_of(tensor).allocation
    return allocation.read(0, allocation.size)
