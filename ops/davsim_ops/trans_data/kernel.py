"""The TransData kernels: strips of C0 columns, each stored row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from davsim import FRACTAL_ROWS, Array, Bytes, Mover, Provenance, align, ceil_div, map_blocks


class Block(NamedTuple):
    """The size of the part of a matrix that one NumPy call transposes."""

    row_bytes: int
    rows: int


# NumPy's inner loop follows the destination, so each block is long in that direction.
_TO_NZ, _TO_ND = Block(1024, 400), Block(4096, 128)


@dataclass(frozen=True)
class Strips:
    """A stack of matrices, measured in bytes, and how NZ cuts it."""

    batches: int
    rows: int
    row_bytes: int
    strip_bytes: int
    strips: int

    @property
    def padded_rows(self) -> int:
        """The rows of a strip: whole fractals."""
        return align(self.rows, FRACTAL_ROWS)

    @property
    def nd_bytes(self) -> int:
        """The size of the ND storage."""
        return self.batches * self.rows * self.row_bytes

    @property
    def nz_bytes(self) -> int:
        """The size of the NZ storage, padding included."""
        return self.batches * self.strips * self.padded_rows * self.strip_bytes

    def shaped(self, nz: Bytes) -> Bytes:
        """View an NZ storage as [batch, strip, row, byte]."""
        return nz.reshape(self.batches, self.strips, self.padded_rows, self.strip_bytes)

    def pieces(self, nd: Bytes, nz: Bytes, block: Block) -> list[tuple[Array, Array]]:
        """Matching (ND, NZ) views that cover all the data. An item is one row of one strip."""
        whole, rest = divmod(self.row_bytes, self.strip_bytes)
        matrices = nd.reshape(self.batches, self.rows, -1)
        strips = self.shaped(nz)[:, :, : self.rows]
        pieces = []
        for first, count, width in ((0, whole, self.strip_bytes), (whole, 1, rest)):
            if count == 0 or width == 0:
                continue
            columns = matrices[..., first * self.strip_bytes :][..., : count * width]
            plain = columns.view(f"V{width}").swapaxes(1, 2)
            tiled = strips[:, first : first + count, :, :width].view(f"V{width}")[..., 0]
            pieces += [(plain[cut], tiled[cut]) for cut in self._cuts(count, block)]
        return pieces

    def _cuts(self, strips: int, block: Block) -> list[tuple[slice, ...]]:
        strip_step = ceil_div(block.row_bytes, self.strip_bytes)
        batch_step = max(1, block.row_bytes * block.rows // (self.rows * self.row_bytes))
        axes = ((self.batches, batch_step), (strips, strip_step), (self.rows, block.rows))
        cuts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in axes)
        return list(product(*cuts))


@dataclass(frozen=True, kw_only=True)
class _TransData(Mover):
    name = "TransData"

    matrix: Strips
    unit_bytes: int
    """What one thread moves at a time: an element, or a byte of 4-bit data."""
    threads: int
    cores: int

    @property
    def tiling_offsets(self) -> Mapping[str, int]:
        fields = [name for name in self.tiling or () if name not in ("tiling_key", "block_dim")]
        return {name: 8 * place for place, name in enumerate(fields)}

    def _written_from(self, at: Array, source: Array) -> Provenance:
        run, thread = np.divmod(at // self.unit_bytes, self.threads)
        return Provenance(np.ones(at.shape, bool), run % self.cores, thread, source)


@dataclass(frozen=True, kw_only=True)
class NdToNz(_TransData):
    """Cuts matrices into strips, and fills the padding with zeros."""

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        matrix, strips = self.matrix, self.matrix.shaped(output)
        strips[:, :, matrix.rows :] = 0
        if matrix.row_bytes % matrix.strip_bytes:
            strips[:, -1] = 0
        pieces = matrix.pieces(inputs[0], output, _TO_NZ)
        map_blocks(lambda piece: np.copyto(piece[1], piece[0]), pieces, output.size)

    def provenance(self, at: Array) -> Provenance:
        m = self.matrix
        shape = (m.batches, m.strips, m.padded_rows, m.strip_bytes)
        batch, strip, row, byte = np.unravel_index(at, shape)
        column = strip * m.strip_bytes + byte
        source = (batch * m.rows + row) * m.row_bytes + column
        return self._written_from(at, np.where((row < m.rows) & (column < m.row_bytes), source, -1))


@dataclass(frozen=True, kw_only=True)
class NzToNd(_TransData):
    """Joins strips into matrices, and drops the padding."""

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        pieces = self.matrix.pieces(output, inputs[0], _TO_ND)
        map_blocks(lambda piece: np.copyto(*piece), pieces, output.size)

    def provenance(self, at: Array) -> Provenance:
        m = self.matrix
        batch, row, column = np.unravel_index(at, (m.batches, m.rows, m.row_bytes))
        strip, byte = np.divmod(column, m.strip_bytes)
        source = ((batch * m.strips + strip) * m.padded_rows + row) * m.strip_bytes + byte
        return self._written_from(at, source)
