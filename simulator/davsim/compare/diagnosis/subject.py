"""The tensor under diagnosis, in the terms that fault kinds use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

from davsim.model import FRACTAL_ROWS, Bytes, DType, Layout, Shape, fractal_width, row_major

from ..pair import Pair
from .lazy_bytes import LazyBytes, Moved, Stored

Repack = Callable[[LazyBytes], LazyBytes]


def dense(shape: Shape, offset: int = 0) -> Layout:
    return Layout.strided(shape, row_major(shape), offset)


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

    @classmethod
    def of(cls, pair: Pair) -> "Subject":
        dtype, layout, tensor = pair.dtype, pair.layout, pair.tensor
        stored = tensor.storage_shape
        if layout is None and tensor.format.is_nz and dtype is tensor.dtype and len(stored) >= 4:
            *batch, across, down, height, width = stored  # K and N are unknown, so padded.
            if height == FRACTAL_ROWS and width > 1 and all(stored):
                layout = Layout.nz((*batch, down * height, across * width), width)
        if layout is None or not layout.nested or not layout.axes:
            layout = dense((pair.expected.size * 8 // dtype.bits,))
        axes, c0, turned = layout.axes, None, False
        if len(axes) >= 2:
            rows, columns = axes[-2:]
            if not tensor.format.private:
                turned = 1 not in (rows.size, columns.size) and 0 < rows.stride < columns.stride
            elif rows.inner == 1 or columns.inner == 1:
                turned = rows.inner == 1
            layout = replace(layout, axes=(*axes[:-2], columns, rows)) if turned else layout
        if tensor.format.is_nz and layout.axes[-1].inner == 1:
            c0 = fractal_width(tensor)
            if len(axes) == 1:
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

    @property
    def plain(self) -> bool:
        """Whether the storage is just the elements in row-major order."""
        tensor = self.pair.tensor
        whole = tensor.numel == tensor.storage_numel and not tensor.format.private
        return whole and self.layout.elements([[0] * self.rank])[0] == 0 and self._row_major

    @property
    def _row_major(self) -> bool:
        wanted = zip(self.layout.axes, row_major(self.shape), strict=True)
        return all(axis.size == 1 or axis.stride == stride for axis, stride in wanted)

    @property
    def may_be_scale(self) -> bool:
        """Per-group scales and offsets are told by name; a bare file could be anything."""
        name = self.pair.source.name.casefold()
        return self.dtype.bits >= 8 and (self.is_scale or not ("weight" in name or self.c0))

    @property
    def is_scale(self) -> bool:
        name = self.pair.source.name.casefold()
        return "scale" in name or "offset" in name or self.dtype is DType.FLOAT8_E8M0

    @property
    def unfinished(self) -> "Subject":
        """The subject for a step that is not the last."""
        return replace(self, finish=_unchanged)

    def written_as(self, layout: Layout, elements: int, over: Bytes | None = None) -> LazyBytes:
        """The source, stored by another layout in a storage of so many elements."""
        return self.moved(((dense(layout.shape), layout),), elements, over)

    def moved(
        self, moves: tuple[tuple[Layout, Layout], ...], elements: int, over: Bytes | None = None
    ) -> LazyBytes:
        return self.finish(Moved(self.source, self.dtype, moves, self.dtype.nbytes(elements), over))

    def reread(self, source: LazyBytes, layout: Layout) -> LazyBytes:
        """The storage, rightly laid out, of what `layout` reads from `source`."""
        pair = self.pair
        if self.plain and layout == dense(self.shape) and source.size == pair.expected.size:
            return self.finish(source)
        over = pair.expected if pair.gaps == "outside" else None
        moves = ((layout, self.layout),)
        return self.finish(Moved(source, self.dtype, moves, pair.expected.size, over))

    def before(self, repack: Repack) -> "Subject":
        """The subject with a packing fault in its source."""
        source = repack(self.source)
        storage = self.reread(source, dense(self.shape))
        return replace(self, source=source, storage=storage, repacked=True)

    def after(self, repack: Repack) -> "Subject":
        """The subject with a packing fault on its stored bytes."""
        return replace(self, finish=repack, storage=repack(self.storage), repacked=True)
