"""Copying a tensor from one layout to another, packed, in tiles that fit the cache."""

from itertools import pairwise, product
from math import gcd, lcm, prod

import numpy as np

from davsim.model import (
    Array,
    Axis,
    Bytes,
    DType,
    Layout,
    align,
    codes_at,
    map_blocks,
    pack,
    unpack,
)

_TILE_ELEMENTS = 1 << 20
_TILE_EDGE = 2048
_LONGEST_RUN = 256

Tile = tuple[range, ...]


def relayout(source: Bytes, read: Layout, target: Bytes, write: Layout, dtype: DType) -> None:
    """Copy each logical element from its place in `source` to its place in `target`."""
    if 0 in read.shape:
        return
    reader, writer = _Runs(source, read, write, dtype), _Runs(target, write, read, dtype)
    whole_runs = reader.dim == writer.dim and not (reader.nibbles or writer.nibbles)
    if whole_runs:
        reader.length = writer.length = gcd(reader.length, writer.length)

    def copy(tile: Tile) -> None:
        if whole_runs:
            items = writer.items(tile)
            items[...] = reader.items(tile).reshape(items.shape)
        else:
            writer.put(tile, reader.get(tile))

    # Two threads must not write the halves of one byte.
    map_blocks(copy, _tiles(reader, writer), 0 if writer.nibbles else target.size)


class _Runs:
    """A storage seen as items: the longest runs of elements that its layout keeps together."""

    def __init__(self, storage: Bytes, layout: Layout, other: Layout, dtype: DType) -> None:
        self.storage, self.dtype = storage, dtype
        self.layout = layout if layout.axes else Layout((Axis(1, 1),), layout.offset)
        self.length, self.dim = max((self._run(dim), dim) for dim in range(len(self.layout.axes)))
        block = other.axes[self.dim].block if other.axes else 1
        if self.length % block:
            self.length = gcd(self.length, block)  # A tile may end where such a block does.

    @property
    def nibbles(self) -> bool:
        """Whether an item is half a byte, so that NumPy cannot view it."""
        return self.length * self.dtype.bits < 8

    def items(self, tile: Tile) -> Array:
        """View a tile with two axes for each of the tensor's: its blocks, and within one."""
        size, shape, steps = self.dtype.nbytes(self.length), [], []
        for dim, (span, axis) in enumerate(zip(tile, self.layout.axes, strict=True)):
            run = self.length if dim == self.dim else 1
            within = min(len(span), axis.block)
            if axis.block == 1:
                shape += [len(span) // run, 1]
                steps += [axis.stride * run, 0]
            else:
                shape += [len(span) // within, within // run]
                steps += [axis.stride, axis.inner * run]
        first = int(self.layout.elements([span.start for span in tile]))
        start, *strides = (elements * self.dtype.bits // 8 for elements in (first, *steps))
        item = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
        return np.ndarray(shape, item, self.storage.data, start, strides)

    def get(self, tile: Tile) -> Array:
        """Read the codes of a tile."""
        if self.nibbles:
            return codes_at(self.storage, self.layout.grid(tile), self.dtype)
        items = np.moveaxis(self.items(tile).reshape(self._counts(tile)), self.dim, -1)
        codes = unpack(np.ascontiguousarray(items).view(np.uint8), self.dtype)
        return np.moveaxis(codes.reshape(*items.shape[:-1], -1), -1, self.dim)

    def put(self, tile: Tile, codes: Array) -> None:
        """Write the codes of a tile."""
        if self.nibbles:
            elements = self.layout.grid(tile)
            for half, keep in enumerate((0xF0, 0x0F)):
                chosen = elements % 2 == half
                where = elements[chosen] >> 1
                self.storage[where] = (self.storage[where] & keep) | (codes[chosen] << 4 * half)
            return
        items, codes = self.items(tile), np.moveaxis(codes, self.dim, -1)
        if self.dtype.bits == 4 and self.length == 2:  # Not worth the transpose that `pack` needs.
            packed = codes[..., 0::2] | codes[..., 1::2] * np.uint8(16)
        else:
            packed = pack(codes, self.dtype).view(items.dtype).reshape(*codes.shape[:-1], -1)
        items[...] = np.moveaxis(packed, -1, self.dim).reshape(items.shape)

    def _counts(self, tile: Tile) -> list[int]:
        return [len(span) // (self.length if d == self.dim else 1) for d, span in enumerate(tile)]

    def _run(self, dim: int) -> int:
        """Return how many elements lie together along an axis, at every place in the tensor."""
        size, stride, block, inner = self.layout.axes[dim]
        step = inner if block > 1 else stride
        if step != 1:
            return 1
        others = [a for other, a in enumerate(self.layout.axes) if other != dim and a.size > 1]
        steps = [each for axis in others for each in (axis.stride, axis.inner)]
        own = (block, stride) if block > 1 else ()
        return gcd(_LONGEST_RUN, size, self.layout.offset, *own, *steps)


def _tiles(*sides: _Runs) -> list[Tile]:
    """Cut the tensor into tiles. Along each axis a tile is whole blocks, or lies within one."""
    shape = sides[0].layout.shape
    cuts: list[list[range]] = []
    for dim, size in reversed(list(enumerate(shape))):
        room = max(1, _TILE_ELEMENTS // prod(len(spans[0]) for spans in cuts))
        if not cuts:
            room = max(_TILE_EDGE, room // prod(shape[:-1]))
        blocks = [side.layout.axes[dim].block for side in sides]
        unit = lcm(*blocks, *(side.length for side in sides if side.dim == dim))
        whole = size - size % unit
        edges = {*range(0, whole, align(room, unit)), whole, size}
        edges |= {edge for block in blocks if block > 1 for edge in range(whole, size, block)}
        cuts.insert(0, [range(*ends) for ends in pairwise(sorted(edges))])
    return list(product(*cuts))
