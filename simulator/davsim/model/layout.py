"""Where each logical element lies in storage. One formula covers strided, NZ and MX scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from .arith import Array, Bytes, Shape, ceil_div, row_major, swap_last
from .codecs import pack, unpack
from .descriptor import Descriptor
from .dtypes import DType
from .errors import InputError, NotModelled
from .formats import FRACTAL_ROWS, Format, nz_storage_shape

_MAX_LISTED = 1 << 25


class Axis(NamedTuple):
    """Index `i` lies `i // block * stride + i % block * inner` elements into the storage."""

    size: int
    stride: int
    block: int = 1
    inner: int = 0


@dataclass(frozen=True)
class Layout:
    """A map between logical indices and storage elements."""

    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def strided(cls, shape: Shape, strides: Shape, offset: int = 0) -> "Layout":
        """The layout of a view with these strides, in elements."""
        return cls(tuple(map(Axis, shape, strides)), offset)

    @classmethod
    def nz(cls, shape: Shape, c0: int, c0_axis: int = -1, offset: int = 0) -> "Layout":
        """The layout of NZ fractals that are `c0` wide along `c0_axis`."""
        stored = shape if c0_axis == -1 else swap_last(shape)
        *batch, strip, _, _, _ = row_major(nz_storage_shape(stored, c0))
        *_, rows, columns = (1, 1, *stored)
        matrix = (Axis(rows, c0), Axis(columns, strip, c0, 1))
        axes = (*map(Axis, shape, batch), *(matrix if c0_axis == -1 else matrix[::-1]))
        return cls(axes[len(axes) - len(shape) :], offset)

    @classmethod
    def of(cls, tensor: Descriptor) -> "Layout":
        """The layout that a descriptor states. Raises where it does not determine one."""
        if not tensor.format.private:
            return cls.strided(tensor.shape, tensor.strides, tensor.offset)
        if not tensor.format.is_nz:
            raise NotModelled(f"the layout of format {tensor.format} is not modelled")
        if _is_mx_scale(tensor):
            groups, columns, _ = tensor.shape
            tile = 2 * FRACTAL_ROWS
            axes = (Axis(groups, tile), Axis(columns, groups * tile, FRACTAL_ROWS, 2), Axis(2, 1))
            return cls(axes, tensor.offset)
        return cls.nz(tensor.shape, fractal_width(tensor), c0_axis_of(tensor), tensor.offset)

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        return tuple(axis.size for axis in self.axes)

    def elements(self, index: ArrayLike) -> Array:
        """The storage element of each index; the last axis of `index` runs over the dims."""
        indices = np.asarray(index, np.int64)
        element = np.full(indices.shape[:-1], self.offset, np.int64)
        for dim, axis in enumerate(self.axes):
            outer, inner = np.divmod(indices[..., dim], axis.block)
            element += outer * axis.stride + inner * axis.inner
        return element

    def grid(self, spans: Iterable[range]) -> Array:
        """The storage element of every index in a box, which has one span along each dim."""
        along = (
            Layout((axis,)).elements(np.c_[span.start : span.stop])
            for axis, span in zip(self.axes, spans, strict=True)
        )
        return np.asarray(sum(np.ix_(*along), self.offset))

    def indices(self, elements: ArrayLike) -> tuple[Array, Array]:
        """The index of each storage element, and whether it has one: padding and gaps do not."""
        wanted = np.asarray(elements, np.int64)
        index = np.zeros((*wanted.shape, len(self.axes)), np.int64)
        if 0 in self.shape:
            return index, np.zeros(wanted.shape, bool)
        if not self.nested:
            return self._search(wanted)
        rest = wanted - self._lowest
        for stride, count, dim, weight in self._digits:
            digit = np.minimum(np.maximum(rest // abs(stride), 0), count - 1)
            rest = rest - digit * abs(stride)
            index[..., dim] += (digit if stride > 0 else count - 1 - digit) * weight
        return index, np.asarray((rest == 0) & (index < self.shape).all(axis=-1))

    def read(self, storage: Bytes, dtype: DType) -> Array:
        """The codes of the logical tensor."""
        blocks = self._blocks(unpack(storage, dtype))
        padded = blocks.reshape([ceil_div(a.size, a.block) * a.block for a in self.axes])
        return np.asarray(padded[tuple(slice(size) for size in self.shape)])

    def write(self, codes: Array, dtype: DType, storage_numel: int) -> Bytes:
        """A storage that holds these logical codes, and zeros everywhere else."""
        storage = np.zeros(storage_numel, dtype.code_type)
        blocks = self._blocks(storage)
        padding = [(0, -axis.size % axis.block) for axis in self.axes]
        if any(after for _, after in padding):
            codes = np.pad(codes, padding)
        blocks[...] = codes.reshape(blocks.shape)
        return pack(storage, dtype)

    @property
    def nested(self) -> bool:
        """Whether each stride steps over all the smaller ones, so that division inverts it."""
        reach = 0
        for stride, count, _, _ in reversed(self._digits):
            if abs(stride) <= reach:
                return False
            reach += (count - 1) * abs(stride)
        return True

    @property
    def overlaps_itself(self) -> bool:
        """Whether two indices share a storage element."""
        if any(axis.size > 1 and not axis.stride for axis in self.axes):
            return True
        if self.nested:
            return False
        elements = self._every_element().reshape(-1)
        elements.sort()  # np.unique takes a hundred times longer.
        return bool((elements[1:] == elements[:-1]).any())

    @property
    def _steps(self) -> list[tuple[int, int, int, int]]:
        """Two (stride, count, dim, weight in the index) per axis: its blocks, and within one."""
        return [
            step
            for dim, (size, stride, block, inner) in enumerate(self.axes)
            for step in ((stride, ceil_div(size, block), dim, block), (inner, block, dim, 1))
        ]

    @property
    def _digits(self) -> list[tuple[int, int, int, int]]:
        moving = [step for step in self._steps if step[0] and step[1] > 1]
        return sorted(moving, key=lambda step: -abs(step[0]))

    @property
    def _lowest(self) -> int:
        return self.offset + sum(min(0, stride * (count - 1)) for stride, count, *_ in self._digits)

    def _blocks(self, codes: Array) -> Array:
        counts = [count for _, count, _, _ in self._steps if count != 1]
        strides = [stride for stride, count, _, _ in self._steps if count != 1]
        if 0 in counts:
            return np.empty(counts, codes.dtype)
        low = self._lowest
        high = low + sum(abs(stride) * (count - 1) for stride, count, *_ in self._digits)
        if low < 0 or high >= codes.size:
            raise InputError(
                f"the view reaches elements {low} to {high} of a storage of {codes.size}"
            )
        return as_strided(codes[self.offset :], counts, [s * codes.itemsize for s in strides])

    def _search(self, wanted: Array) -> tuple[Array, Array]:
        addressed, first = self._listing
        place = np.minimum(np.searchsorted(addressed, wanted), addressed.size - 1)
        index = np.stack(np.unravel_index(first[place], self.shape), -1)
        return index, np.asarray(addressed[place] == wanted)

    @cached_property
    def _listing(self) -> tuple[Array, Array]:
        """The storage elements in rising order, and the first flat index that gives each."""
        return np.unique(self._every_element(), return_index=True)

    def _every_element(self) -> Array:
        """The storage element of every index, for strides that interleave and have no inverse."""
        if prod(self.shape) > _MAX_LISTED:
            raise NotModelled(
                f"the strides of a view of shape {list(self.shape)} interleave, and it has more "
                f"than {_MAX_LISTED} elements"
            )
        return self.grid(map(range, self.shape))


def fractal_width(tensor: Descriptor) -> int:
    """Find a tensor's C0.

    The storage shape overrides the dtype's rule, as 32-bit FRACTAL_NZ also comes with 16.
    """
    stored = tensor.storage_shape
    if len(stored) >= 4 and stored[-2] == FRACTAL_ROWS and stored[-1]:
        return stored[-1]
    return tensor.format.c0(tensor.dtype)


def c0_axis_of(tensor: Descriptor) -> int:
    """The axis that C0 runs along: as recorded, or else the only one that fits the storage."""
    if tensor.rank < 2:
        return -1
    if tensor.c0_axis is not None:
        return tensor.c0_axis
    c0 = fractal_width(tensor)
    shapes = {-1: tensor.shape, -2: swap_last(tensor.shape)}
    needs = {axis: nz_storage_shape(shape, c0) for axis, shape in shapes.items()}
    fits = [axis for axis, need in needs.items() if need[-4:] == tensor.storage_shape[-4:]]
    if not fits:
        fits = [axis for axis, need in needs.items() if prod(need) == tensor.storage_numel]
    if len(fits) != 1:
        problem = "fits both axes" if fits else "fits neither axis"
        raise InputError(
            f"the storage of {tensor} {problem}: say which one C0 runs along "
            "(c0_axis -1 for the last, as in T-CG; -2 for the one before, as in MX)"
        )
    return fits[0]


def _is_mx_scale(tensor: Descriptor) -> bool:
    if tensor.format is not Format.FRACTAL_NZ_C0_2 or tensor.rank != 3 or tensor.shape[2] != 2:
        return False
    groups, columns, _ = tensor.shape
    return tensor.storage_shape == (ceil_div(columns, FRACTAL_ROWS), groups, FRACTAL_ROWS, 2)
