"""The dtypes and the layouts of a quantised matmul's operands."""

from davsim import Descriptor, DType, Shape, row_major, swap_last

GROUP = 32
"""The rows of K that share one scale."""
HALVES = (DType.FLOAT16, DType.BF16)
"""The two 16-bit float dtypes."""
CONTAINERS = {DType.UINT8: 2, DType.INT8: 2, DType.INT32: 8, DType.FLOAT: 8}
"""The dtypes in which frameworks keep 4-bit data, and how many values each holds."""


def exchange_mx(sizes: Shape) -> Shape:
    """An MX scale is transposed on the two axes before its pair."""
    return (*swap_last(sizes[:-1]), sizes[-1])


def restrided(tensor: Descriptor, transposed: bool, mx_scale: bool = False) -> Descriptor:
    """The same view on the other layout: row-major if it is `transposed`, and else transposed."""
    exchange = exchange_mx if mx_scale and tensor.rank > 2 else swap_last
    shape = tensor.shape
    strides = row_major(shape) if transposed else exchange(row_major(exchange(shape)))
    return tensor.replace(strides=strides)


def swapped(tensor: Descriptor) -> bool:
    """Whether upstream takes the view for a dense array with its last two axes exchanged."""
    shape = tensor.shape
    if not 2 <= len(shape) <= 6 or tensor.strides[-2] != 1 or shape[-2:] == (1, 1):
        return False
    return tensor.strides == swap_last(row_major(swap_last(shape)))
