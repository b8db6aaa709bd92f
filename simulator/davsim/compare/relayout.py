"""Copying a tensor from one layout to another, packed, in tiles that fit the cache."""

from itertools import product
from math import gcd, prod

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

_TILE_ELEMENTS = 1 << 19
_TILE_EDGE = 1024
_LONGEST_RUN = 256

Tile = tuple[slice, ...]


def relayout(source: Bytes, read: Layout, target: Bytes, write: Layout, dtype: DType) -> None:
    """Copy each logical element from its place in `source` to its place in `target`."""
    if 0 in read.shape:
        return
    reader, writer = _Runs(source, read, dtype), _Runs(target, write, dtype)
    whole_runs = reader.dim == writer.dim and not (reader.nibbles or writer.nibbles)
    if whole_runs:
        reader.length = writer.length = gcd(reader.length, writer.length)

    def copy(tile: Tile) -> None:
        if whole_runs:
            writer.items[writer.places(tile)] = reader.items[reader.places(tile)]
        else:
            writer.put(tile, reader.get(tile))

    # Two threads must not write the halves of one byte.
    map_blocks(copy, _tiles(reader, writer), 0 if writer.nibbles else target.size)


class _Runs:
    """A storage seen as items: the longest runs of elements that its layout keeps together."""

    def __init__(self, storage: Bytes, layout: Layout, dtype: DType) -> None:
        self.storage, self.dtype, self.offset = storage, dtype, layout.offset
        self.axes = layout.axes or (Axis(1, 1),)
        self.length, self.dim = max((self._run(dim), dim) for dim in range(len(self.axes)))
        if dtype.bits == 4 and self.length % 2:
            self.length = 1

    @property
    def nibbles(self) -> bool:
        return self.length * self.dtype.bits < 8

    @property
    def items(self) -> Array:
        size = self.dtype.nbytes(self.length)
        whole = self.storage[: self.storage.size - self.storage.size % size]
        return whole.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")

    def places(self, tile: Tile) -> Array:
        """The item numbers of a tile, with the axis of the runs last."""
        places = np.array(self.offset // self.length)
        for dim in sorted(range(len(tile)), key=lambda dim: dim == self.dim):
            axis, step = self.axes[dim], self.length if dim == self.dim else 1
            outer, inner = np.divmod(np.arange(tile[dim].start, tile[dim].stop, step), axis.block)
            places = places[..., None] + (outer * axis.stride + inner * axis.inner) // self.length
        return places

    def get(self, tile: Tile) -> Array:
        places = self.places(tile)
        if self.nibbles:
            codes = codes_at(self.storage, places, self.dtype)
        else:
            codes = unpack(self.items.take(places).view(np.uint8), self.dtype)
        return np.moveaxis(codes.reshape(*places.shape[:-1], -1), -1, self.dim)

    def put(self, tile: Tile, codes: Array) -> None:
        places, codes = self.places(tile), np.moveaxis(codes, self.dim, -1)
        if not self.nibbles:
            items = self.items
            items[places] = pack(codes, self.dtype).view(items.dtype).reshape(places.shape)
            return
        for half, keep in enumerate((0xF0, 0x0F)):
            chosen = places & 1 == half
            where = places[chosen] >> 1
            self.storage[where] = self.storage[where] & keep | codes[chosen] << 4 * half

    def _run(self, dim: int) -> int:
        size, stride, block, inner = self.axes[dim]
        if (inner if block > 1 else stride) != 1:
            return 1
        others = [a for other, a in enumerate(self.axes) if other != dim and a.size > 1]
        steps = [step for axis in others for step in (axis.stride, axis.inner)]
        own = (block, stride) if block > 1 else ()
        return gcd(_LONGEST_RUN, size, self.offset, *own, *steps)


def _tiles(*sides: _Runs) -> list[Tile]:
    shape = [axis.size for axis in sides[0].axes]
    edges: list[int] = []
    for dim in reversed(range(len(shape))):
        room = max(1, _TILE_ELEMENTS // prod(edges))
        if not edges:
            room = max(_TILE_EDGE, room // prod(shape[:-1]))
        run = max((side.length for side in sides if side.dim == dim), default=1)
        edges.insert(0, min(shape[dim], align(room, run)))
    cuts = [
        [slice(start, min(start + edge, size)) for start in range(0, size, edge)]
        for size, edge in zip(shape, edges, strict=True)
    ]
    return list(product(*cuts))
