"""The ViewCopy kernel: `dst[index] = src[index]`, each side by its own strides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from davsim import Array, Bytes, Layout, Mover, Provenance, Shape, row_major

from .tiling import Split


@dataclass(frozen=True, kw_only=True)
class ViewCopyKernel(Mover):
    """Copies one strided view into another, tile by tile."""

    name = "ViewCopy"
    output_is_input = True

    split: Split

    @property
    def dump_name(self) -> str:
        return "ViewCopyAiCore"

    @property
    def fills_output(self) -> bool:
        return prod(self.split.sizes) * self.split.width == self.output.size

    @property
    def tiling_offsets(self) -> Mapping[str, int]:
        return self.split.offsets

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        source = self._view(inputs[0], self.split.src_strides)
        np.copyto(self._view(output, self.split.dst_strides), source)

    def races(self, source: Bytes, output: Bytes) -> bool:
        read = self._view(source, self.split.src_strides)
        written = self._view(output, self.split.dst_strides)
        onto_itself = read.ctypes.data == written.ctypes.data and read.strides == written.strides
        return not onto_itself and bool(np.shares_memory(read, written))

    def provenance(self, at: Array) -> Provenance:
        split, axis = self.split, self.split.axis
        element, byte = np.divmod(at, split.width)
        index, written = Layout.strided(split.sizes, split.dst_strides).indices(element)
        tile, row = np.divmod(index[..., axis], split.ub_factor)
        outer = Layout.strided(split.sizes[:axis], row_major(split.sizes[:axis]))
        tile += outer.elements(index[..., :axis]) * split.tiles_along_axis
        source = (index @ np.array(split.src_strides)) * split.width + byte
        index[..., axis] = row
        place_in_tile = index[..., axis:] @ np.array(row_major(split.sizes[axis:]))
        thread = place_in_tile % split.threads if split.threads else None
        return Provenance(written, tile // split.tiles_per_core, thread, source)

    def _view(self, data: Bytes, strides: Shape) -> Array:
        width = self.split.width
        return np.ndarray(self.split.sizes, f"u{width}", data, 0, [s * width for s in strides])


@dataclass(frozen=True, kw_only=True)
class EmptyViewCopy(Mover):
    """An empty view is launched on no cores."""

    name = "ViewCopy"

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        return None
