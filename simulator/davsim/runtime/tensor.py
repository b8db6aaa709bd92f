"""A tensor is an allocation, a byte offset and a descriptor. Tensors may alias."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from davsim.model import (
    Allocation,
    Array,
    Bytes,
    Descriptor,
    DType,
    Format,
    Layout,
    Ranges,
    Shape,
    to_numpy,
)

if TYPE_CHECKING:
    from .device import Device


@dataclass(frozen=True, eq=False)
class Tensor:
    """A descriptor bound to memory on a device. Several tensors may share that memory."""

    device: "Device"
    allocation: Allocation
    start: int
    """Where the storage begins in the allocation, in bytes."""
    descriptor: Descriptor

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.descriptor.dtype

    @property
    def shape(self) -> Shape:
        """The shape of the view, in elements."""
        return self.descriptor.shape

    @property
    def strides(self) -> Shape:
        """The strides of the view, in elements."""
        return self.descriptor.strides

    @property
    def format(self) -> Format:
        """The tag that says how the storage is laid out."""
        return self.descriptor.format

    @property
    def storage_shape(self) -> Shape:
        """The shape of the storage, in elements."""
        return self.descriptor.storage_shape

    @property
    def address(self) -> int:
        """Where the storage begins in GM."""
        return self.allocation.address + self.start

    @property
    def stop(self) -> int:
        """Where the storage ends. A C program can describe more than it allocated."""
        return min(self.start + self.descriptor.nbytes, max(self.start, self.allocation.size))

    @property
    def unwritten(self) -> Ranges:
        """The storage bytes that were never written."""
        return self.allocation.unwritten_in(self.start, self.stop)

    @property
    def T(self) -> "Tensor":
        """A view with the last two axes exchanged."""
        return self.view(self.descriptor.T)

    def view(self, descriptor: Descriptor) -> "Tensor":
        """The same memory under another descriptor."""
        return replace(self, descriptor=descriptor)

    def raw(self) -> Bytes:
        """The storage bytes: a read-only array, not a copy."""
        return self.allocation.read(self.start, self.stop)

    def codes(self) -> Array:
        """The bits of each logical element, as unsigned integers."""
        return Layout.of(self.descriptor).read(self.raw(), self.dtype).copy()

    def numpy(self) -> Array:
        """A copy of the logical values, in a NumPy or ml_dtypes dtype."""
        return to_numpy(self.codes(), self.dtype)

    def __repr__(self) -> str:
        return f"<Tensor {self.descriptor} at {self.address:#x}>"
