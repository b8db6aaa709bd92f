"""The launches of DynamicMxQuant. A device has one kernel; the model has one for each output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from davsim import Array, Bytes, Finding, Kernel, Ranges, pack

from .numerics import BLOCK, Recipe

KERNEL = "DynamicMxQuant"
FLOOR_UNDERFLOW = "floor-underflow"
FLOOR_UNDERFLOW_FIX = 'use the round mode "rint" or "round"'


@dataclass(frozen=True, kw_only=True)
class _Pass(Kernel):
    """A pass over x, which is its first input and is dense."""

    name = KERNEL

    recipe: Recipe

    @property
    def dump_name(self) -> None:
        """Neither launch is the kernel of a device's L0 files, so those are judged by address."""
        return None

    @property
    def _k(self) -> int:
        return self.inputs[0].descriptor.shape[-1]

    def _matrix(self, x: Bytes) -> Array:
        return x.view(self.recipe.source.code_type).reshape(-1, self._k)

    def _arbitrary_blocks(self, unwritten: Ranges) -> Array:
        """For each block of each row, whether x has a never-written byte in it."""
        row, block = (self.recipe.source.nbytes(count) for count in (self._k, BLOCK))
        mask = unwritten.mask(self.inputs[0].size).reshape(-1, row)
        return np.asarray(np.logical_or.reduceat(mask, np.arange(0, row, block), 1))


@dataclass(frozen=True, kw_only=True)
class ScalePass(_Pass):
    """Writes the scales."""

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        output[:] = self.recipe.scales(self._matrix(inputs[0])).ravel()

    def carry(self, inputs: Sequence[Ranges], before: Ranges) -> Ranges:
        if not inputs[0]:
            return Ranges()
        blocks = self._arbitrary_blocks(inputs[0])
        return Ranges.from_mask(np.pad(blocks, ((0, 0), (0, blocks.shape[1] % 2))).ravel())


@dataclass(frozen=True, kw_only=True)
class ValuePass(_Pass):
    """Writes y. Its second input is the scales."""

    op: str

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        x = self._matrix(inputs[0])
        scales = inputs[1].reshape(len(x), -1)
        output[:] = pack(self.recipe.values(x, scales), self.recipe.target)
        count = self.recipe.undecided(x, scales).size
        if not count:
            return []
        message = (
            f"{count:,} negative values underflow when scaled. Their result is not modelled: "
            "davsim gives the first negative value, and a device may give -0"
        )
        return [Finding(self.op, FLOOR_UNDERFLOW, message, FLOOR_UNDERFLOW_FIX)]

    def carry(self, inputs: Sequence[Ranges], before: Ranges) -> Ranges:
        if not inputs[0]:
            return Ranges()
        row, block = (self.recipe.target.nbytes(count) for count in (self._k, BLOCK))
        return Ranges.from_mask(self._arbitrary_blocks(inputs[0]).repeat(block, 1)[:, :row].ravel())
