"""Which view a dumped storage had. A dump has no strides, and starts at the view's offset."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import prod

import numpy as np

from davsim import (
    CannotRebuild,
    Descriptor,
    Evidence,
    Layout,
    Shape,
    StoredTensor,
    parse_shape,
    row_major,
)

_VIEW_FIELDS = ("shape", "strides", "offset")
_MOST_PERMUTED_AXES = 4


def count(stored: StoredTensor) -> int:
    """How many elements a dumped storage has."""
    if stored.shape is None or stored.dtype is None:
        raise CannotRebuild(f"the dump has no dtype or no shape for {stored.name}")
    return prod(stored.shape)


def given_shape(evidence: Evidence, name: str) -> Shape | None:
    text = evidence.given.get(f"{name}.shape")
    return parse_shape(text) if text else None


def has_given_view(evidence: Evidence, name: str) -> bool:
    return any(f"{name}.{field}" in evidence.given for field in _VIEW_FIELDS)


def flags_for(*names: str) -> str:
    """Tell the user how to give the views of some tensors."""
    flags = " ".join(f"--given {name}.shape=..." for name in names)
    return f"add {flags}, and {' or '.join(f'{name}.strides' for name in names)} if not row-major"


def view_of(evidence: Evidence, stored: StoredTensor, name: str, shape: Shape) -> Descriptor:
    """Parameter `name` as the user gave it, or else as a row-major view with `shape`."""
    given = {f"{name}.shape": ",".join(map(str, shape)), **evidence.given}
    tensor = Evidence(inputs=(), outputs=(), soc=evidence.soc, given=given).describe(stored, name)
    if not tensor.format.private and not tensor.in_bounds:
        raise CannotRebuild(f"{name} as {tensor} leaves its storage; {flags_for(name)}")
    return tensor


def strided_views(dense: Descriptor) -> list[Descriptor]:
    """The usual views of the same shape and storage that are not row-major: slices, transposes."""
    views = (dense.replace(strides=strides) for strides in _usual_strides(dense))
    usable = (view for view in views if view.in_bounds and not view.dense)
    return list(dict.fromkeys(usable))


def _usual_strides(tensor: Descriptor) -> Iterator[Shape]:
    shape, size = tensor.shape, tensor.storage_numel
    if len(tensor.storage_shape) == tensor.rank:
        yield row_major(tensor.storage_shape)
    for axis in range(tensor.rank):  # A slice on this axis alone, or with a step on it.
        length, rest = divmod(size * shape[axis], tensor.numel)
        if not rest:
            strides = row_major((*shape[:axis], length, *shape[axis + 1 :]))
            yield strides
            yield (*strides[:axis], strides[axis] * (length // shape[axis]), *strides[axis + 1 :])
    if size == tensor.numel and tensor.rank <= _MOST_PERMUTED_AXES:
        for order in permutations(range(tensor.rank)):
            strides = row_major(tuple(shape[axis] for axis in order))
            yield tuple(strides[order.index(axis)] for axis in range(tensor.rank))


def view_read_by_kernel(
    evidence: Evidence, name: str, shape: Shape, passed: StoredTensor, read: StoredTensor
) -> Descriptor | None:
    """The view of an L2 input that gives the dense input of a kernel. None if none is found."""
    if passed.address and passed.address == read.address:
        return view_of(evidence, passed, name, shape)
    dense = evidence.describe(passed, name).replace(shape=shape, strides=row_major(shape))
    wanted = read.payload()[: dense.dtype.nbytes(dense.numel)]
    if dense.in_bounds and np.array_equal(passed.payload()[: wanted.size], wanted):
        return dense
    if dense.dtype.bits >= 8 and not dense.format.private:
        for view in strided_views(dense):
            codes = Layout.of(view).read(passed.payload(), view.dtype)
            if np.array_equal(np.ascontiguousarray(codes).reshape(-1).view(np.uint8), wanted):
                return view
    # With no address to show a copy, a tensor of the right size was read where it lies.
    was_copied = len(evidence.kernels) > 1
    if read.address:
        written = (each.address for kernel in evidence.kernels for each in kernel.outputs)
        was_copied = bool(passed.address) or any(not at or at == read.address for at in written)
    return None if was_copied or count(passed) != dense.numel else dense


def find_kernel(evidence: Evidence, name: str) -> int | None:
    """The place of the first dumped kernel that has this name, and both inputs and outputs."""
    for place, kernel in enumerate(evidence.kernels):
        if kernel.name.startswith(name) and kernel.inputs and kernel.outputs:
            return place
    return None


def content_before(evidence: Evidence, output: StoredTensor) -> StoredTensor | None:
    """What an output held before the call, which a ViewCopy into it dumps as its first input."""
    place = find_kernel(evidence, "ViewCopy")
    inputs: Sequence[StoredTensor] = () if place is None else evidence.kernels[place].inputs
    if len(inputs) > 1 and inputs[0].size == output.size and inputs[0].load:
        return inputs[0]
    return None
