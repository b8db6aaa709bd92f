"""The integer arithmetic and array types that every layer shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""A NumPy array of any dtype."""
Bytes = NDArray[np.uint8]
"""A NumPy array of uint8, as which every storage is held."""
Shape = tuple[int, ...]
"""A size, a stride or an index for each axis."""


def ceil_div(value: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-value // divisor)


def align(value: int, multiple: int) -> int:
    """Round up to a multiple."""
    return ceil_div(value, multiple) * multiple


def row_major(shape: Shape) -> Shape:
    """The strides of a dense array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def swap_last(sizes: Shape) -> Shape:
    """Exchange the last two entries of a shape, or of its strides."""
    return (*sizes[:-2], sizes[-1], sizes[-2])
