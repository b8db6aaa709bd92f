"""The Transpose and Pad kernels. Each operand's descriptor gives the shape of a dense array."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from davsim import Array, Bytes, Mover, Operand, Provenance, Shape


def _byte_shape(operand: Operand) -> Shape:
    return (*operand.descriptor.shape, operand.descriptor.dtype.bits // 8)


def _shaped(operand: Operand, data: Bytes) -> Array:
    return data.view(operand.descriptor.dtype.code_type).reshape(operand.descriptor.shape)


@dataclass(frozen=True, kw_only=True)
class Transpose(Mover):
    """The kernel that permutes the axes of a dense tensor."""

    name = "Transpose"

    permutation: Shape

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        source = _shaped(self.inputs[0], inputs[0])
        target, axes = _shaped(self.output, output), self.permutation
        row_bytes = source.shape[-1] * source.itemsize
        if axes[-1] == len(axes) - 1 and row_bytes in (2, 4, 8):
            # NumPy is slow on short rows, such as pairs of MX scales. Each moves as one number.
            source, target = source.view(f"u{row_bytes}"), target.view(f"u{row_bytes}")
        np.copyto(target, source.transpose(axes))

    def provenance(self, at: Array) -> Provenance:
        *index, byte = np.unravel_index(at, _byte_shape(self.output))
        origin = (*(index[axis] for axis in np.argsort(self.permutation)), byte)
        source = np.ravel_multi_index(origin, _byte_shape(self.inputs[0]))
        return Provenance(np.ones(at.shape, bool), source=source)


@dataclass(frozen=True, kw_only=True)
class Pad(Mover):
    """Extends each axis at its end, with zeros."""

    name = "Pad"

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        source = _shaped(self.inputs[0], inputs[0])
        output[:] = 0
        _shaped(self.output, output)[tuple(slice(size) for size in source.shape)] = source

    def provenance(self, at: Array) -> Provenance:
        index, sizes = np.unravel_index(at, _byte_shape(self.output)), _byte_shape(self.inputs[0])
        inside = (np.stack(index, -1) < sizes).all(-1)
        source = np.where(inside, np.ravel_multi_index(index, sizes, mode="clip"), -1)
        return Provenance(np.ones(at.shape, bool), source=source)
