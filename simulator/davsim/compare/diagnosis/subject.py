"""The tensor under diagnosis, in the terms that fault kinds use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from davsim.model import (
    FRACTAL_ROWS,
    Array,
    Bytes,
    Descriptor,
    DType,
    Format,
    Layout,
    Shape,
    ceil_div,
    codes_at,
    fractal_width,
    row_major,
)

from ..pair import Pair
from .lazy_bytes import LazyBytes, Moved, Stored

Repack = Callable[[LazyBytes], LazyBytes]


def dense(shape: Shape, offset: int = 0) -> Layout:
    """Return the row-major layout of a shape."""
    return Layout.strided(shape, row_major(shape), offset)


def mx_scale_fractals(groups: int, columns: int) -> Descriptor:
    """Describe an MX scale `[groups, columns, 2]` in its fractal format."""
    stored = (ceil_div(columns, FRACTAL_ROWS), groups, FRACTAL_ROWS, 2)
    tensor = Descriptor.of(DType.FLOAT8_E8M0, (groups, columns, 2), storage_shape=stored)
    return tensor.replace(format=Format.FRACTAL_NZ_C0_2)


def _padded_layout(pair: Pair) -> Layout | None:
    """Return the layout of an NZ storage whose K and N are unknown, with its padding as data."""
    tensor, stored = pair.tensor, pair.tensor.storage_shape
    if not tensor.format.is_nz or pair.dtype is not tensor.dtype or len(stored) < 4:
        return None
    *batch, across, down, height, width = stored
    if height != FRACTAL_ROWS or width <= 1 or 0 in stored:
        return None
    if tensor.dtype is DType.FLOAT8_E8M0 and width == 2 and not batch:
        return Layout.of(mx_scale_fractals(down, across * height))
    return Layout.nz((*batch, down * height, across * width), width)


def _is_turned(layout: Layout, tensor: Descriptor) -> bool:
    """Whether it is the last axis but one that runs along memory."""
    if len(layout.axes) < 2:
        return False
    rows, columns = layout.axes[-2:]
    if tensor.format.private:
        return rows.inner == 1
    return 1 not in (rows.size, columns.size) and 0 < rows.stride < columns.stride


def _unchanged(source: LazyBytes) -> LazyBytes:
    return source


@dataclass(frozen=True)
class Subject:
    """The weight `[..., K, N]` as its writer saw it: N is the axis that runs along memory.

    For a transposed view or a K-first NZ tensor that is the logical tensor's transpose.
    """

    pair: Pair
    layout: Layout
    c0: int | None
    """The fractal width of an NZ matrix; None for every other layout."""
    turned: bool
    """Whether the last two axes are exchanged against the logical ones."""
    source: LazyBytes
    """The elements in row-major order."""
    storage: LazyBytes
    finish: Repack = _unchanged
    """A fault that is taken to follow the layout step."""
    repacked: bool = False
    """Whether a packing fault was put in, before the layout step or after it."""

    @classmethod
    def of(cls, pair: Pair) -> "Subject":
        """Describe the expected tensor of a pair, with no fault in it."""
        dtype, tensor = pair.dtype, pair.tensor
        layout = pair.layout or _padded_layout(pair)
        if layout is None or not layout.nested or not layout.axes:
            layout = dense((pair.expected.size * 8 // dtype.bits,))
        turned = _is_turned(layout, tensor)
        if turned:
            *batch, rows, columns = layout.axes
            layout = replace(layout, axes=(*batch, columns, rows))
        c0 = None
        if tensor.format.is_nz and layout.axes[-1].inner == 1:
            c0 = fractal_width(tensor)
            if len(layout.axes) == 1:
                layout = Layout.nz((1, *layout.shape), c0, offset=layout.offset)
        storage, shape = Stored(pair.expected), layout.shape
        size = dtype.nbytes(prod(shape))
        source: LazyBytes = Moved(storage, dtype, ((layout, dense(shape)),), size)
        if layout == dense(shape):
            source = Stored(pair.expected[:size])
        return cls(pair, layout, c0, turned, source, storage)

    @property
    def dtype(self) -> DType:
        return self.pair.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def actual(self) -> Bytes:
        return self.pair.actual

    @cached_property
    def plain(self) -> bool:
        """Whether the storage is just the elements in row-major order."""
        tensor = self.pair.tensor
        whole = tensor.numel == tensor.storage_numel and not tensor.format.private
        return whole and self.layout.offset == 0 and self._row_major

    @property
    def _row_major(self) -> bool:
        wanted = zip(self.layout.axes, row_major(self.shape), strict=True)
        return all(axis.size == 1 or axis.stride == stride for axis, stride in wanted)

    @property
    def may_be_scale(self) -> bool:
        """Whether it is a scale, or at least nothing says that it is a weight."""
        name = self.pair.source.name.casefold()
        return self.dtype.bits >= 8 and (self.is_scale or not ("weight" in name or self.c0))

    @property
    def is_scale(self) -> bool:
        """Whether its name or its dtype says that it is a scale or an offset."""
        name = self.pair.source.name.casefold()
        return "scale" in name or "offset" in name or self.dtype is DType.FLOAT8_E8M0

    @property
    def has_paired_groups(self) -> bool:
        """Whether it has the form of an MX scale, which keeps two groups on its last axis."""
        is_paired = self.rank >= 3 and self.shape[-1] == 2
        return is_paired and self.may_be_scale and self.dtype.bits == 8

    @property
    def repacked_after(self) -> bool:
        """Whether a packing fault was put in after the layout step."""
        return self.finish is not _unchanged

    def expected_codes(self, numbers: Array) -> Array:
        """Return the codes of some elements of the source, counted in row-major order."""
        return self.source.codes(numbers, self.dtype)

    def actual_codes(self, numbers: Array) -> Array:
        """Return the actual codes in the places where those elements should lie."""
        if not self.plain:
            numbers = self.layout.elements(np.stack(np.unravel_index(numbers, self.shape), -1))
        return codes_at(self.actual, numbers, self.dtype)

    @property
    def unfinished(self) -> "Subject":
        """The subject without the fault that follows the layout step, for an earlier step."""
        return replace(self, finish=_unchanged)

    def written_as(self, layout: Layout, elements: int, over: Bytes | None = None) -> LazyBytes:
        """Store the source by another layout, in a storage of so many elements."""
        return self.moved(((dense(layout.shape), layout),), elements, over)

    def moved(
        self, moves: tuple[tuple[Layout, Layout], ...], elements: int, over: Bytes | None = None
    ) -> LazyBytes:
        """Store the source by some (read, write) pairs of layouts, over zeros or over `over`."""
        return self.finish(Moved(self.source, self.dtype, moves, self.dtype.nbytes(elements), over))

    def reread(self, source: LazyBytes, layout: Layout) -> LazyBytes:
        """Read `source` by `layout`, and store what that gives in the right layout."""
        pair = self.pair
        if self.plain and layout == dense(self.shape) and source.size == pair.expected.size:
            return self.finish(source)
        over = pair.expected if pair.gaps == "outside" else None
        moves = ((layout, self.layout),)
        return self.finish(Moved(source, self.dtype, moves, pair.expected.size, over))

    def before(self, repack: Repack) -> "Subject":
        """Return the subject with a packing fault in its source."""
        source = repack(self.source)
        storage = self.reread(source, dense(self.shape))
        return replace(self, source=source, storage=storage, repacked=True)

    def after(self, repack: Repack) -> "Subject":
        """Return the subject with a packing fault on its stored bytes."""

        def finish(stored: LazyBytes) -> LazyBytes:
            return repack(self.finish(stored))

        return replace(self, finish=finish, storage=repack(self.storage), repacked=True)
