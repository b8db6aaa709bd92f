"""The integer arithmetic and array types that every layer shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Shape = tuple[int, ...]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def align(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def row_major(shape: Shape) -> Shape:
    """The strides of a dense array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def swap_last(sizes: Shape) -> Shape:
    return (*sizes[:-2], sizes[-1], sizes[-2])
