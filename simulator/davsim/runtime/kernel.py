"""A kernel says what moves where. The device does the checking and the recording."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from davsim.model import Array, Bytes, Descriptor, Finding, Ranges
from davsim.trace import Tiling

from .error_bound import ErrorBound


class Operand(NamedTuple):
    """The bytes `[start, stop)` of a tensor's storage, and how the kernel sees them."""

    tensor: str
    descriptor: Descriptor
    start: int
    stop: int

    @classmethod
    def flat(cls, tensor: str, descriptor: Descriptor, size: int | None = None) -> "Operand":
        """`size` bytes from the view's offset; by default as many as the view holds."""
        size = descriptor.dtype.nbytes(descriptor.numel) if size is None else size
        return cls(tensor, descriptor, descriptor.byte_offset, descriptor.byte_offset + size)

    @classmethod
    def strided(cls, tensor: str, descriptor: Descriptor) -> "Operand":
        """From the lowest to the highest byte that the view's strides reach."""
        reach, dtype = descriptor.reach, descriptor.dtype
        return cls(tensor, descriptor, reach.start * dtype.bits // 8, dtype.nbytes(reach.stop))

    @property
    def size(self) -> int:
        """The length of the range in bytes."""
        return self.stop - self.start

    def as_dense(self) -> "Operand":
        """The same bytes as a storage of the view's own shape, unless their format is private."""
        if self.descriptor.format.private:
            return self
        return self._replace(descriptor=self.descriptor.as_dense())


class Provenance(NamedTuple):
    """Which core and thread wrote some bytes, and from which source bytes.

    One entry for each byte asked about. A field is None where the model does not know.
    """

    written: Array
    """False in the gaps of a strided write, where the other fields mean nothing."""
    core: Array | None = None
    thread: Array | None = None
    source: Array | None = None
    """The byte of the first input's range that was copied here; -1 for padding."""


@dataclass(frozen=True, kw_only=True)
class Kernel(ABC):
    """One planned launch: a value, with no memory."""

    name: ClassVar[str]
    stands_for: ClassVar[tuple[str, ...]] = ()
    """The kernels among which a device picks for this work, by their names in a dump."""
    skips_in_place: ClassVar[bool] = False
    """Whether the host leaves the launch out when source and destination are one address."""
    output_is_input: ClassVar[bool] = False
    """Whether the device passes the output as the first input too, and so dumps it beforehand."""

    inputs: tuple[Operand, ...]
    output: Operand
    tiling: Tiling | None = None
    via: str | None = None
    """The host function that chose this kernel, when that is not the op itself."""
    quirks: tuple[Finding, ...] = ()
    """Those of the plan's quirks that go away if this launch is left out."""

    @abstractmethod
    def run(self, inputs: Sequence[Bytes], output: Bytes) -> Sequence[Finding] | None:
        """Write the output's range from the inputs' ranges. Return any warnings on the data."""

    def error_bound(self, inputs: Sequence[Bytes]) -> ErrorBound | None:
        """What a correct device may give for these inputs, if `run` gives a reference value.

        The result reads the inputs when it is used, so they must not change until then.
        """
        return None

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        """The inputs in the order, and with the descriptors, that an L0 dump shows."""
        return (self.output, *self.inputs) if self.output_is_input else self.inputs

    @property
    def dumped_output(self) -> Operand:
        """The output with the descriptor that an L0 dump shows."""
        return self.output

    @property
    def dump_name(self) -> str | None:
        """What an operator dump calls the kernel. None for work that leaves no L0 files."""
        return self.name

    @property
    def fills_output(self) -> bool:
        """Whether every byte of the output's range is written."""
        return True

    @property
    def tiling_offsets(self) -> Mapping[str, int]:
        """Where each field of `tiling` lies in the device's tiling data, as int64."""
        return {}

    def provenance(self, at: Array) -> Provenance:
        """Who wrote these bytes, counted from the start of the output's range."""
        return Provenance(np.ones(at.shape, bool))

    def races(self, source: Bytes, output: Bytes) -> bool:
        """Whether the result depends on timing, given that the two ranges overlap."""
        return True

    def carry(self, inputs: Sequence[Ranges], before: Ranges) -> Ranges:
        """The never-written bytes of the output afterwards, given those of each range now."""
        if any(inputs):
            return Ranges.span(0, self.output.size)
        if self.fills_output or not before:
            return Ranges()
        written = self.provenance(np.arange(self.output.size)).written
        return Ranges.from_mask(before.mask(self.output.size) & ~written)


@dataclass(frozen=True, kw_only=True)
class Mover(Kernel):
    """A kernel that only copies bytes and writes zeros."""

    def carry(self, inputs: Sequence[Ranges], before: Ranges) -> Ranges:
        if not any(inputs) and (self.fills_output or not before):
            return Ranges()
        # Moving a mask shows where the bytes under it go.
        pairs = zip((*inputs, before), (*self.inputs, self.output), strict=True)
        *sources, mask = (ranges.mask(operand.size).view(np.uint8) for ranges, operand in pairs)
        self.run(sources, mask)
        return Ranges.from_mask(mask)
