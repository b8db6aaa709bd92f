"""The one form that every reader gives, whatever the file type."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Literal, NamedTuple

from davsim.model import (
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    Format,
    InputError,
    Shape,
    c0_axis_of,
    listed,
    parse_shape,
    tensor_named,
)

Role = Literal["input", "output", "tensor", "tiling", "workspace", "buffer", "other"]
"""`tensor` is a tensor of unknown direction; `other` is memory such as a stack or a log."""
TENSOR_ROLES: tuple[Role, ...] = ("input", "output", "tensor")
"""The roles of the payloads that are tensors, as opposed to tiling data and the like."""


class Digest(NamedTuple):
    """A checksum of the logical tensor in row-major order."""

    kind: Literal["crc32", "xor"]
    value: int


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """One payload of a file. A field is None where the file does not say."""

    name: str
    path: Path
    size: int
    """The payload's length in bytes."""
    load: Callable[[], Bytes] | None
    """Maps the payload as stored, read-only. None when the file holds no bytes for it."""
    dtype: DType | None = None
    format: Format | None = None
    shape: Shape | None = None
    """The shape of the payload: the storage shape in a dump."""
    role: Role = "tensor"
    logical: bool = False
    """The file's writer turns NZ back into ND, so the payload says nothing about a layout."""
    strided: bool = False
    """The file records a view that is not row-major. `load` resolves the strides."""
    packed_axis: int | None = None
    """The axis along which `shape` counts pairs of 4-bit values, as PyTorch does."""
    widened_from: DType | None = None
    """The dtype on the device, where a converter stored the values in a wider one."""
    original_shape: Shape | None = None
    address: int | None = None
    arg_index: int | None = None
    digest: Digest | None = None
    note: str | None = None
    """Why there are no bytes, or what else is odd about this payload."""
    null: bool = False
    """A null pointer that a dump lists all the same."""
    misshapen: bool = False
    """The payload is too short for the dtype and shape in its header."""
    placeholder: Callable[[], Bytes] | None = None
    """Maps the zeros that a file holds for memory which its writer could not read."""
    stated: Mapping[str, object] | None = None
    """Header fields as the file spells them, for `inspect`."""

    @property
    def label(self) -> str:
        """The file and the name, for messages."""
        return str(self.path) if self.name == self.path.stem else f"{self.path}:{self.name}"

    @property
    def element_shape(self) -> Shape | None:
        """The shape with each 4-bit value counted as one element."""
        if self.shape is None or self.packed_axis is None:
            return self.shape
        sizes = list(self.shape or (1,))
        sizes[self.packed_axis] *= 2
        return tuple(sizes)

    @property
    def used_size(self) -> int:
        """The bytes that the shape covers. A dump of a padded allocation has more."""
        shape = self.element_shape
        if self.dtype is None or shape is None or not self.dtype.bits:
            return self.size
        return min(self.size, self.dtype.nbytes(prod(shape)))

    def payload(self) -> Bytes:
        """The bytes as stored, or an error that says why there are none."""
        if self.load is None:
            raise InputError(f"{self.label} holds no bytes: {self.note or 'none were saved'}")
        return self.load()

    def sha256(self) -> str | None:
        """The digest of the payload, or of its placeholder. None if there is neither."""
        load = self.load or self.placeholder
        return None if load is None else hashlib.sha256(load().data).hexdigest()

    def descriptor(
        self,
        dtype: DType | str | None = None,
        shape: Iterable[int] | str | None = None,
        format: Format | str | None = None,
    ) -> Descriptor:
        """What the file says, completed or overridden by the arguments.

        With an NZ format, `shape` is the logical one. Without it the view is the storage itself.
        """
        kind = (self.widened_from or self.dtype) if dtype is None else DType.parse(dtype)
        stored = None if kind is None else self._shape_as(kind)
        view = stored if shape is None else parse_shape(shape)
        if kind is None or view is None:
            known = {"dtype": kind, "shape": self.shape if shape is None else shape}
            missing = [what for what, value in known.items() if value is None]
            raise InputError(
                f"{self.label} does not record its {' or '.join(missing)}: "
                f"give {' and '.join(f'--{what}' for what in missing)}"
            )
        tag = (self.format or Format.ND) if format is None else Format.parse(format)
        plain = Descriptor.of(kind, view, format=tag)
        if not tag.is_nz:
            return plain
        if stored is None or len(stored) < 4:
            if (kind, tag, view[2:]) == (DType.FLOAT8_E8M0, Format.FRACTAL_NZ_C0_2, (2,)):
                groups, columns, _ = view  # An MX scale has fractals of its own.
                return plain.replace(storage_shape=(-(-columns // 16), groups, 16, 2))
            is_storage = len(view) >= 4 and view[-2:] == (16, tag.c0(kind))
            return plain if is_storage else plain.as_nz(tag)
        if shape is None and self.original_shape:
            view = self.original_shape
        tensor = Descriptor.of(kind, view, format=tag, storage_shape=stored)
        try:
            return tensor.replace(c0_axis=c0_axis_of(tensor))
        except DavsimError:
            return tensor

    def _shape_as(self, dtype: DType) -> Shape | None:
        """The file's shape in elements of `dtype`: integers may each carry several 4-bit codes."""
        shape = self.element_shape
        if not shape or not prod(shape) or dtype.bits != 4:
            return shape
        if self.dtype is DType.INT32 or (self.dtype is DType.UINT8 and self._looks_packed()):
            return (*shape[:-1], shape[-1] * self.dtype.bits // 4)
        return shape

    def _looks_packed(self) -> bool:
        return self.load is None or bool(self.load().max(initial=0) > 15)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The op or kernel that a dump or a kernel's file belongs to."""

    op_type: str | None = None
    op_name: str | None = None
    kernel: str | None = None
    """The name of the kernel's binary."""
    time: int = 0
    """Microseconds since 1970."""
    after_fault: bool = False
    synthetic: bool = False
    """davsim wrote the file, so it is no evidence about a device."""
    tiling_keys: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TensorFile:
    """An opened file of any known type: its tensors, and what else it says."""

    path: Path
    kind: str
    tensors: tuple[StoredTensor, ...]
    warnings: tuple[str, ...] = ()
    details: Mapping[str, object] = field(default_factory=dict)
    """What else the file says, as plain JSON values."""
    origin: Origin | None = None
    damage: str | None = None
    """What is wrong with a file of which a part could still be read."""

    def tensor(self, name: str | None = None) -> StoredTensor:
        """The tensor of this name; with no name, the only one."""
        names = [tensor.name for tensor in self.tensors]
        if not names:
            reasons = "".join(f"; {each}" for each in (self.damage, *self.warnings) if each)
            raise InputError(f"{self.path} ({self.kind}) holds no tensors{reasons}")
        if name is None:
            if len(names) == 1:
                return self.tensors[0]
            raise InputError(
                f"{self.path} holds {len(names)} tensors; "
                f"pick one with FILE:NAME: {listed(names, 8)}"
            )
        return self.tensors[names.index(tensor_named(name, names, self.path))]
