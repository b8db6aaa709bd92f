"""Finds the view that a dumped storage had.

A dump has no strides, and starts at the view's offset. An L2 file holds what the caller `passed`,
and an L0 file what a kernel `read`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from math import isqrt, prod
from typing import NamedTuple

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

Named = Mapping[str, StoredTensor]
"""The tensors of one level of a dump, L2 or L0, by their names in the call."""

_VIEW_FIELDS = ("shape", "strides", "offset")
_MOST_PERMUTED_AXES = 4


def element_count(stored: StoredTensor) -> int:
    """How many elements a dumped storage has."""
    if stored.shape is None or stored.dtype is None:
        raise CannotRebuild(f"the dump has no dtype or no shape for {stored.name}")
    return prod(stored.shape)


def divisors(number: int) -> list[int]:
    """The divisors of a number, rising. They are the sizes that an axis of a flat dump can have."""
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def join_assumptions(*assumptions: str | None) -> str | None:
    """Join the assumptions that are not None into one text. Return None if there are none."""
    return "; ".join(filter(None, assumptions)) or None


def without_given(evidence: Evidence) -> Evidence:
    """Drop what the user gave. It describes the call's arguments, and not a kernel's operands."""
    return replace(evidence, given={})


def given_shape(evidence: Evidence, name: str) -> Shape | None:
    """The shape that the user gave with `--given NAME.shape=...`, or None."""
    text = evidence.given.get(f"{name}.shape")
    return parse_shape(text) if text else None


def has_given_view(evidence: Evidence, name: str) -> bool:
    """Whether the user gave a tensor's shape, strides or offset."""
    return any(f"{name}.{field}" in evidence.given for field in _VIEW_FIELDS)


def view_advice(*names: str) -> str:
    """Tell the user which flags give the views of some tensors."""
    flags = " ".join(f"--given {name}.shape=..." for name in names)
    return f"add {flags}, and {' or '.join(f'{name}.strides' for name in names)} if not row-major"


def view_of(evidence: Evidence, stored: StoredTensor, name: str, shape: Shape) -> Descriptor:
    """Describe parameter `name` as the user gave it, or else as row-major with `shape`.

    Raises `CannotRebuild` if that view leaves the storage.
    """
    given = {f"{name}.shape": ",".join(map(str, shape)), **evidence.given}
    tensor = replace(evidence, given=given).describe(stored, name)
    if not tensor.format.private and not tensor.in_bounds:
        raise CannotRebuild(f"{name} as {tensor} leaves its storage; {view_advice(name)}")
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
    if _may_be_a_copy(evidence, passed, read) or element_count(passed) != dense.numel:
        return None
    return dense  # It was read where it lies, so the checker reports the bytes that differ.


def _may_be_a_copy(evidence: Evidence, passed: StoredTensor, read: StoredTensor) -> bool:
    """Whether another kernel may have made `read` from `passed`. They share no address."""
    if not read.address:
        return len(evidence.kernels) > 1
    if passed.address:
        return True
    written = (each.address for kernel in evidence.kernels for each in kernel.outputs)
    return any(not address or address == read.address for address in written)


def argument_view(
    evidence: Evidence, name: str, shape: Shape, passed: StoredTensor, read: StoredTensor
) -> Descriptor | None:
    """The view of an L2 input: as the user gave it, or as the kernel's input shows it, or None."""
    if has_given_view(evidence, name):
        return view_of(evidence, passed, name, shape)
    return view_read_by_kernel(evidence, name, shape, passed, read)


def find_input(
    evidence: Evidence, name: str, shape: Shape, passed: StoredTensor, read: StoredTensor | None
) -> tuple[Descriptor, Named]:
    """Find the view of an L2 input, or else take the kernel's dense input in its place.

    Return the view, and what `Rebuilt.filled` needs for it. `read` is None without L0 files.
    """
    if read is None:
        return view_of(evidence, passed, name, shape), {}
    view = argument_view(evidence, name, shape, passed, read)
    if view is None:
        return view_of(evidence, read, name, shape), {name: read}
    return view, {}


def used_inputs(names: Iterable[str], filled: Named) -> list[str | None]:
    """Make `Rebuilt.inputs`: the L2 inputs' names, with None for each that `filled` replaces."""
    return [None if name in filled else name for name in names]


class KernelFiles(NamedTuple):
    """The tensors in the L0 files of one kernel."""

    inputs: Sequence[StoredTensor]
    outputs: Sequence[StoredTensor]


def find_kernel(evidence: Evidence, name: str) -> KernelFiles | None:
    """The first dumped kernel that has this name, and both inputs and outputs."""
    for kernel in evidence.kernels:
        if kernel.name.startswith(name) and kernel.inputs and kernel.outputs:
            return KernelFiles(kernel.inputs, kernel.outputs)
    return None


def content_before(evidence: Evidence, output: StoredTensor) -> StoredTensor | None:
    """What an output held before the call, which a ViewCopy into it dumps as its first input."""
    copy = find_kernel(evidence, "ViewCopy")
    if copy is None or len(copy.inputs) < 2:
        return None
    before = copy.inputs[0]
    return before if before.used_size == output.used_size and before.load else None
