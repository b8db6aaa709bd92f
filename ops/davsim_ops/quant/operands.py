"""The dtypes and the layouts of a quantised matmul's operands."""

from davsim import Descriptor, DType, Shape, row_major, swap_last

GROUP = 32
"""The rows of K that share one scale."""
HALVES = (DType.FLOAT16, DType.BF16)
"""The two 16-bit float dtypes."""
CONTAINERS = {DType.UINT8: 2, DType.INT8: 2, DType.INT32: 8, DType.FLOAT: 8}
"""The dtypes in which frameworks keep 4-bit data, and how many values each holds."""
VALUES_PER_WORD = 8
"""The 4-bit values in one 32-bit word. A weight passed in such words is called a carrier."""


def in_values(sizes: Shape, axis: int = -1) -> Shape:
    """Count one of some sizes or strides in 4-bit values, and not in words."""
    widened = list(sizes)
    if widened:
        widened[axis] *= VALUES_PER_WORD
    return tuple(widened)


def exchange_mx(sizes: Shape) -> Shape:
    """Exchange the two axes before the last. That is how an MX scale is transposed."""
    return (*swap_last(sizes[:-1]), sizes[-1])


def restrided(tensor: Descriptor, transposed: bool, mx_scale: bool = False) -> Descriptor:
    """Give a view the other layout: row-major strides if it is `transposed`, else transposed ones.

    An `mx_scale` is transposed on the two axes before its pair.
    """
    if transposed:
        return tensor.replace(strides=row_major(tensor.shape))
    exchange = exchange_mx if mx_scale and tensor.rank > 2 else swap_last
    return tensor.replace(strides=exchange(row_major(exchange(tensor.shape))))


def has_transposed_strides(tensor: Descriptor) -> bool:
    """Whether the strides are exactly those of a dense array with its last two axes exchanged.

    This is the grouped matmul's test. It holds for a [1, 1] view, and at any rank from 2.
    """
    shape, strides = tensor.shape, tensor.strides
    if len(shape) < 2 or strides[-2] != 1:
        return False
    return strides == swap_last(row_major(swap_last(shape)))


def counts_as_transposed(tensor: Descriptor) -> bool:
    """Whether the other matmuls take a view for transposed. They exclude [1, 1], and rank 7 up."""
    return has_transposed_strides(tensor) and tensor.rank <= 6 and tensor.shape[-2:] != (1, 1)
