"""How ViewCopy cuts a view into tiles and deals them to cores."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from davsim import Shape, Soc, Tiling, align, ceil_div, row_major

from .rules import Views

MAX_DIMS = 8
_PURE_MOVE_DIMS = 4
_SHORT_RUN_BYTES = 64
_SIMT_CACHE_BYTES = 131072
_SMALLEST_TILE_BYTES = 1024
_KEY_BASE = {"pure move": 10000, "SIMT": 200, "DMA": 100}

# Byte offsets of the int64 fields in the tiling data.
_PURE_MOVE_OFFSETS = {
    "ubDim": 0,
    "blockFactor": 8,
    "tailBlockFactor": 16,
    "ubFactor": 24,
    "tailUbFactor": 32,
    "uo": 40,
    "dstStorageOffset": 48,
    "srcStorageOffset": 56,
    "pureDstSize": 64,
    "pureDstStride": 96,
}
_STAGED_OFFSETS = {
    "bufferSize": 8,
    "dstStorageOffset": 16,
    "srcStorageOffset": 24,
    "ubFactor": 32,
    "blockFactor": 40,
    "fusedBlockDims": 48,
    "blockFusedDimsNumber": 56,
    "ubDimSize": 64,
    "uo": 72,
}


@dataclass(frozen=True)
class Split:
    """The dims that a variant works on, in units of `width` bytes, and their tiles."""

    variant: str
    width: int
    sizes: Shape
    src_strides: Shape
    dst_strides: Shape
    src_offset: int
    dst_offset: int
    budget: int
    """The bytes of UB for two buffers."""
    soc: Soc

    @cached_property
    def _cut(self) -> tuple[int, int, int]:
        """The dim that is split, how much of it a tile takes, and the tile's padded bytes."""
        padded = (*self.sizes[:-1], align(self.sizes[-1], self.soc.block_bytes // self.width))
        capacity = self.budget // 2 // self.width
        for axis in reversed(range(len(padded))):
            inner = prod(padded[axis + 1 :])
            room = capacity // inner
            if padded[axis] >= room:
                return axis, room, room * inner * self.width
        return 0, self.sizes[0], prod(padded) * self.width

    @property
    def axis(self) -> int:
        """The dim that is cut into tiles."""
        return self._cut[0]

    @property
    def ub_factor(self) -> int:
        """How much of that dim one tile takes."""
        return self._cut[1]

    @property
    def tiles_along_axis(self) -> int:
        """How many tiles that dim is cut into."""
        return ceil_div(self.sizes[self.axis], self.ub_factor)

    @property
    def tiles(self) -> int:
        """How many tiles there are in all."""
        return prod(self.sizes[: self.axis]) * self.tiles_along_axis

    @property
    def tiles_per_core(self) -> int:
        """How many tiles each core takes. The last may take fewer."""
        return ceil_div(self.tiles, self.soc.vector_cores)

    @property
    def threads(self) -> int | None:
        """The threads of one core. None for a variant that has no threads."""
        if self.variant != "SIMT":
            return None
        return 1024 if len(self.sizes) == 2 else 512

    @property
    def offsets(self) -> dict[str, int]:
        """Where each field lies in this variant's tiling data."""
        return _PURE_MOVE_OFFSETS if self.variant == "pure move" else _STAGED_OFFSETS

    def spread(self) -> "Split":
        """Smaller tiles, for as long as half the cores would idle."""
        idle = self.tiles <= self.soc.vector_cores // 2
        if idle and self._cut[2] > _SMALLEST_TILE_BYTES:
            return replace(self, budget=self.budget // 2).spread()
        return self

    def tiling(self) -> Tiling:
        """The tiling key, the core count and the fields, by upstream's names."""
        rank, size = len(self.sizes), self.sizes[self.axis]
        block_dim = ceil_div(self.tiles, self.tiles_per_core)
        unused = [0] * (_PURE_MOVE_DIMS - rank)
        fields: Tiling = {
            "dstStorageOffset": self.dst_offset,
            "srcStorageOffset": self.src_offset,
            "ubFactor": self.ub_factor,
            "blockFactor": self.tiles_per_core,
            "uo": self.tiles_along_axis,
            "ubDim": self.axis,
            "tailBlockFactor": self.tiles - (block_dim - 1) * self.tiles_per_core,
            "tailUbFactor": size - (self.tiles_along_axis - 1) * self.ub_factor,
            "pureDstSize": [*self.sizes, *unused],
            "pureDstStride": [*self.dst_strides, *unused],
            "bufferSize": self.budget // 2,
            "fusedBlockDims": self.tiles,
            "blockFusedDimsNumber": self.axis + 1,
            "ubDimSize": size,
        }
        rank_code = rank if rank < 6 else MAX_DIMS
        if self.variant == "pure move":
            rank_code = 0
        key = _KEY_BASE[self.variant] + 10 * rank_code + self.width
        return {"tiling_key": key, "block_dim": block_dim} | {f: fields[f] for f in self.offsets}

    @property
    def meets_pitch_defect(self) -> bool:
        """Whether upstream merges two source dims across the padding of a tile's rows."""
        run, dim = 1, len(self.sizes) - 1
        while dim >= 0 and self.dst_strides[dim] == run:
            run, dim = run * self.sizes[dim], dim - 1
        in_tile = dim > self.axis or (dim == self.axis and self.ub_factor > 1)
        if self.variant == "pure move" or run == 1 or not in_tile:
            return False
        padded = align(run, self.soc.block_bytes // self.width)
        inner = self.sizes[dim + 1] * self.src_strides[dim + 1]
        return run != padded and self.src_strides[dim] == padded and inner == padded


def split(views: Views, soc: Soc) -> Split:
    """Choose the variant and its tiles, as upstream's tiling does."""
    src, dst = views
    width = src.tensor.dtype.bits // 8
    sizes, strides = _merged(dst.sizes, dst.strides)
    run_bytes = sizes[-1] * width if strides[-1] == 1 else 0
    offsets = (src.tensor.offset, dst.tensor.offset)
    if src.tensor.dense and len(sizes) <= _PURE_MOVE_DIMS and run_bytes > _SHORT_RUN_BYTES:
        dims = (sizes, row_major(sizes), strides)
        return Split("pure move", width, *dims, *offsets, soc.ub_bytes, soc).spread()
    simt = run_bytes < _SHORT_RUN_BYTES
    budget = soc.ub_bytes - _SIMT_CACHE_BYTES if simt else soc.ub_bytes
    dims = (dst.sizes, src.strides, dst.strides)
    if width == 8 and len(dst.sizes) < MAX_DIMS:
        dims = ((*dst.sizes, 2), _in_halves(src.strides), _in_halves(dst.strides))
        width, offsets = 4, (2 * offsets[0], 2 * offsets[1])
    return Split("SIMT" if simt else "DMA", width, *dims, *offsets, budget, soc).spread()


def _in_halves(strides: Shape) -> Shape:
    """The strides of 64-bit elements, when each is moved as two 32-bit halves."""
    return (*(2 * stride for stride in strides), 1)


def _merged(sizes: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """Join each dim with the one before it, where one stride serves both."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        outer = dims.pop()[0] if dims and dims[-1][1] == size * stride else 1
        dims.append((outer * size, stride))
    return tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
