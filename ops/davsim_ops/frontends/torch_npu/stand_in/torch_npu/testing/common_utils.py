"""What tests import besides their base class."""

import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..npu import get_device_name


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    """Skip a test unless the list has `Ascend950`."""
    name = get_device_name(0)
    return unittest.skipUnless(
        any(each.startswith("Ascend950") and name.startswith(each) for each in supported_devices),
        f"runs only on {list(supported_devices)}, and this is {name}",
    )


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the same uniform values on the CPU and on the npu.

    `item` is a NumPy dtype, a format and a shape.
    """
    dtype, format, shape = item
    on_cpu = torch.from_numpy(np.random.uniform(minValue, maxValue, shape).astype(dtype))
    on_npu = on_cpu.to(device or "npu")
    return on_cpu, on_npu if format == -1 else torch.ops.npu.npu_format_cast(on_npu, format)
