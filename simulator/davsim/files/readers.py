"""Opens any file by its content. A new file type is one module and one row of `READERS`."""

import os
from pathlib import Path
from typing import Protocol

from davsim.model import InputError

from . import json_files
from .arrays import npy, npz, pt, raw, safetensors
from .cann import elf, operator_dump, statistics
from .record import StoredTensor, TensorFile
from .source import NEVER_IN_A_PATH, Source
from .tools import atb


class Reader(Protocol):
    """The two functions of a module that reads one file type."""

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source) -> TensorFile:
        """Reads headers only. Raises InputError, without the file's name."""


READERS: tuple[Reader, ...] = (
    elf,
    npz,
    pt,
    atb,
    statistics,
    npy,
    safetensors,
    json_files,
    operator_dump,
)
"""The first that recognises a file reads it. What none recognises is raw bytes."""


def open_file(path: str | Path) -> TensorFile:
    """The tensors that a file holds. No payload is read until it is asked for."""
    return _open_with(READERS, Path(path))


def open_raw(path: Path) -> StoredTensor:
    """A file as bare bytes, whatever they look like."""
    return _open_with((), path).tensor(None)


def _open_with(readers: tuple[Reader, ...], path: Path) -> TensorFile:
    try:
        source = Source.of(path)
        read = next((reader.read for reader in readers if reader.recognises(source)), raw.read)
        return read(source)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def open_tensor(spec: str | Path, base: Path | None = None) -> StoredTensor:
    """The tensor that `FILE` or `FILE:NAME` means. A relative path starts from `base`."""
    path, name = split_spec(spec, base)
    return open_file(path).tensor(name)


def split_spec(spec: str | Path, base: Path | None = None) -> tuple[Path, str | None]:
    """`FILE:NAME` as its two parts. Either may hold colons, so the file system decides."""
    text, folder = str(spec), base or Path()
    cuts = [len(text)] + [cut for cut in reversed(range(1, len(text))) if text[cut] == ":"]
    for cut in cuts:
        if NEVER_IN_A_PATH.search(text, 0, cut):
            continue
        path = folder / os.path.expanduser(text[:cut])  # noqa: PTH111
        # Unlike Path.exists, this takes a name that is too long for a path.
        if os.path.exists(path):  # noqa: PTH110
            return path, text[cut + 1 :] or None
    return folder / text[: cuts[-1]], None
