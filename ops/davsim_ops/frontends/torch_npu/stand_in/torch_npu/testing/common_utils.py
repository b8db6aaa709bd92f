"""Decorators for tests."""

import unittest
from collections.abc import Callable, Sequence
from typing import Any

from ..npu import get_device_name


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    """Skip a test unless the list has `Ascend950`."""
    name = get_device_name(0)
    return unittest.skipUnless(
        any(each.startswith("Ascend950") and name.startswith(each) for each in supported_devices),
        f"runs only on {list(supported_devices)}, and this is {name}",
    )
