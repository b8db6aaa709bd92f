"""Output that appears whole or not at all: it is built under a hidden name, then renamed."""

import os
import platform
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from davsim.model import Array, InputError

_HOST = sha256(platform.node().encode()).hexdigest()[:8]
_DRAFT = re.compile(rf"\.davsim-{_HOST}-(\d+)-[0-9a-f]+\.partial")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|%]|^[. ]|[. ]$')
_MAX_NAME_BYTES = 200
_KEPT_LETTERS = _MAX_NAME_BYTES // 4


def safe_name(text: str) -> str:
    """One path component for any text. Different texts give different names."""
    name = _UNSAFE.sub(lambda unsafe: f"%{ord(unsafe[0]):02X}", text) or "%"
    encoded = name.encode()
    if len(encoded) <= _MAX_NAME_BYTES:
        return name
    head = encoded[: _MAX_NAME_BYTES - 17].decode(errors="ignore")
    return f"{head}%{sha256(encoded).hexdigest()[:16]}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into an error that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends without an error."""
    with writing(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:  # A pipe or /dev/null must stay what it is.
                yield stream
            return
        with _draft_of(path.resolve()) as draft:
            with draft.open("xb") as file:
                yield file
            draft.replace(path.resolve())


def save_array(path: Path, array: Array) -> None:
    """A `.npy` file, or under any other name the bare bytes."""
    data = np.asarray(array, order="C")
    # np.save writes past the file object, and can miss a full disk.
    with atomic_file(path) as file:
        if path.suffix.lower() == ".npy":
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(data))
        file.write(data.reshape(-1).view(np.uint8).data)


@contextmanager
def atomic_folder(
    path: Path, replaceable: Callable[[Path], bool] = lambda _: False, kind: str = "empty"
) -> Iterator[Path]:
    """A folder that becomes `path` when the block ends without an error.

    An existing folder must be empty or `replaceable`; `kind` says what that means.
    """
    check_folder(path, replaceable, kind)
    target = path.resolve()
    with _draft_of(target) as draft:
        with writing(path):
            draft.mkdir()
        try:
            yield draft
        except InputError as error:
            error.args = (str(error).replace(str(draft), str(path)),)  # The user knows no draft.
            raise
        check_folder(path, replaceable, kind)
        with writing(path):
            _replace_folder(target, draft)


def _replace_folder(target: Path, draft: Path) -> None:
    """Put `draft` at `target`. It takes two renames, and the old folder outlives both.

    Between them the old one has a visible name that no later run clears away, in case of a kill.
    """
    old = target.with_name(f"{target.name[:_KEPT_LETTERS]}.old-{secrets.token_hex(4)}")
    try:
        if target.exists():
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        _remove(old)


def check_folder(path: Path, replaceable: Callable[[Path], bool], kind: str) -> None:
    """Raise unless `atomic_folder` may put a folder at `path`."""
    with writing(path):
        may_replace = path.is_dir() and (not any(path.iterdir()) or replaceable(path))
        if path.exists() and not may_replace:
            raise InputError(f"{path} exists and is not {kind}; it is left as it is")
        if path.resolve() == Path.cwd():
            raise InputError(f"{path} is the working directory; name a folder inside it")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    _sweep(path.parent, os.getpid())
    draft = path.with_name(f".davsim-{_HOST}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield draft
    finally:
        _remove(draft)


@lru_cache(maxsize=64)
def _sweep(folder: Path, _process: int) -> None:
    """Remove the drafts that killed processes of this host left; once per folder and process."""
    if os.name != "posix":
        return
    for entry in folder.glob(".davsim-*.partial"):
        draft = _DRAFT.fullmatch(entry.name)
        if draft:
            try:
                os.kill(int(draft[1]), 0)
            except ProcessLookupError:
                _remove(entry)
            except (PermissionError, OverflowError):
                continue


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
