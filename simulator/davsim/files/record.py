"""The one form that every reader gives, whatever the file type."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from davsim.model import Bytes, DType, Format, Shape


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


@dataclass(frozen=True, kw_only=True)
class TensorFile:
    path: Path
    kind: str
    tensors: tuple[StoredTensor, ...]
    warnings: tuple[str, ...] = ()
