"""Gathers a strided view into a dense tensor.

Upstream picks one of several kernels for this. The bytes are known; the cores are not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from davsim import (
    INNER_NULLPTR,
    Array,
    Bytes,
    Descriptor,
    Layout,
    Mover,
    Operand,
    Plan,
    Provenance,
    Rule,
)

VIEW_IN_BOUNDS = Rule[tuple[str, Descriptor]](
    "view-in-bounds",
    "a view that has to be gathered lies within its storage",
    lambda each: each[1].in_bounds,
    lambda each: (
        f"{each[0]} reaches elements {each[1].reach.start} to {each[1].reach.stop - 1} of a "
        f"storage of {each[1].storage_numel}"
    ),
    INNER_NULLPTR,
    lambda each: f"pass {each[0]} as dense {list(each[1].shape)}, or state its whole storage",
)
"""The rule that a view which has to be gathered lies within its storage."""


@dataclass(frozen=True, kw_only=True)
class Gather(Mover):
    """Reads a view of whole-byte elements in row-major order."""

    name = "Contiguous"
    stands_for = ("Slice", "AsStrided")

    @property
    def _layout(self) -> Layout:
        view = self.inputs[0].descriptor
        return Layout.strided(view.shape, view.strides, view.offset - view.reach.start)

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        codes = self._layout.read(inputs[0], self.inputs[0].descriptor.dtype)
        output.view(codes.dtype).reshape(codes.shape)[...] = codes

    def provenance(self, at: Array) -> Provenance:
        width = self.output.descriptor.dtype.nbytes(1)
        element, byte = np.divmod(at, width)
        index = np.stack(np.unravel_index(element, self._layout.shape), -1)
        source = self._layout.elements(index) * width + byte
        return Provenance(np.ones(at.shape, bool), source=source)


class Dense(NamedTuple):
    """A tensor that a kernel can read as a plain array, and the plan that makes it so."""

    name: str
    tensor: Descriptor
    plan: Plan = Plan()

    @classmethod
    def of(cls, op: str, name: str, view: Descriptor) -> "Dense":
        """Plan a gather into the workspace, unless the view is contiguous already."""
        if view.contiguous:
            return cls(name, view)
        if not view.in_bounds:
            return cls(name, view, Plan(refusal=VIEW_IN_BOUNDS.violation(op, (name, view))))
        target, dense = f"{name}.dense", Descriptor.of(view.dtype, view.shape)
        kernel = Gather(inputs=(Operand.strided(name, view),), output=Operand.flat(target, dense))
        return cls(target, dense, Plan(launches=(kernel,), workspace={target: dense}))

    @property
    def operand(self) -> Operand:
        """The dense tensor's bytes, as a kernel's input."""
        return Operand.flat(self.name, self.tensor)
