"""The output folder. Each finished weight leaves a receipt, until the manifest has them all."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

import msgspec

from davsim import Bytes, InputError, atomic_file, check_folder, open_file, safe_name, writing

from .losses import Losses
from .manifest import MANIFEST_FILE, ManifestWeight, is_manifest

_RECEIPTS, _TENSORS, _LOCK = ".resume", "tensors", "lock"


class Prepared(msgspec.Struct, frozen=True):
    """A line of the manifest, and what each of its stored weights has lost."""

    weight: ManifestWeight
    losses: dict[str, Losses] = {}


class _Receipt(msgspec.Struct):
    stamp: str
    """Stands for all that the result depends on."""
    prepared: Prepared


@dataclass(frozen=True)
class Store:
    folder: Path
    has_earlier: bool
    """The folder has a manifest. That and its tensors stay as they are until this run ends."""

    @property
    def manifest(self) -> Path:
        return self.folder / MANIFEST_FILE

    def require_shared(self) -> None:
        if not (self.folder / _RECEIPTS).is_dir():
            raise InputError(f"a worker cannot see {self.folder}: it must be on shared storage")

    def finished(self, name: str, stamp: str) -> Prepared | None:
        """What an earlier run made of a weight, if its receipt and its saved bytes still hold."""
        with suppress(OSError, msgspec.MsgspecError, ValueError):
            receipt = msgspec.json.decode(self._receipt(name).read_bytes(), type=_Receipt)
            if receipt.stamp == stamp and self._is_saved(receipt.prepared.weight):
                return receipt.prepared
        return None

    def keep(self, prepared: Prepared, stamp: str, tensors: Mapping[str, Bytes]) -> None:
        """Save a weight's tensors, and then its receipt."""
        weight = prepared.weight
        if weight.file and not self._is_saved(weight):
            with _replacing(self._place_for(weight.file)) as file:
                _write_safetensors(file, tensors)
        with _replacing(self._receipt(weight.name)) as file:
            file.write(msgspec.json.encode(_Receipt(stamp, prepared)))

    def publish(self, files: Iterable[str]) -> None:
        """Put new tensors in the place of the earlier ones, just before the manifest follows."""
        with writing(self.folder):
            for file in files if self.has_earlier else ():
                waiting = self._place_for(file)
                if waiting.exists():
                    self.manifest.unlink(missing_ok=True)
                    (self.folder / _TENSORS).mkdir(exist_ok=True)
                    waiting.replace(self.folder / file)

    def tidy(self, files: Collection[str]) -> None:
        """After a complete run, remove its receipts and what earlier runs left."""
        wanted = {self.folder / file for file in files}
        tensors = self.folder / _TENSORS
        with writing(self.folder):
            for path in tensors.glob("*"):
                if path.suffix in (".safetensors", ".partial") and path not in wanted:
                    path.unlink(missing_ok=True)
            for draft in self.folder.glob(".davsim-*.partial"):
                draft.unlink(missing_ok=True)
            with suppress(OSError):
                tensors.rmdir()
            lock = self.folder / _RECEIPTS / _LOCK
            shutil.rmtree(lock.parent / _TENSORS, ignore_errors=True)
            with suppress(OSError):
                # The lock goes last: from then on the folder may be another run's.
                for path in sorted(lock.parent.iterdir(), key=lambda path: path == lock):
                    path.unlink()
                lock.parent.rmdir()

    def _place_for(self, file: str) -> Path:
        return self.folder / _RECEIPTS / file if self.has_earlier else self.folder / file

    def _is_saved(self, weight: ManifestWeight) -> bool:
        """Whether the weight's file is there already, byte for byte."""
        if weight.file is None:
            return True
        path = self._place_for(weight.file)
        try:
            tensors = open_file(path if path.exists() else self.folder / weight.file).tensors
            return {tensor.name: tensor.sha256() for tensor in tensors} == weight.sha256
        except InputError:
            return False

    def _receipt(self, name: str) -> Path:
        return self.folder / _RECEIPTS / sha256(name.encode()).hexdigest()


@contextmanager
def open_store(folder: Path, sources: Iterable[Path]) -> Iterator[Store]:
    """Take a folder for one run. The system frees its lock when the process ends in any way."""
    check_folder(folder, _is_ours, "the output of `davsim checkpoint`")
    real = folder.resolve()
    if any(source.resolve().is_relative_to(real) for source in sources):
        raise InputError(f"{folder} holds the checkpoint itself: write to another folder")
    lock = real / _RECEIPTS / _LOCK
    own = (lock, lock.parent, lock.parent / _TENSORS, real / _TENSORS, real / MANIFEST_FILE)
    if any(path.is_symlink() for path in own):
        raise InputError(f"{folder} holds links in place of its own files; it is left as it is")
    with writing(folder):
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    with file:
        with writing(folder):
            if not _takes_lock(file, lock):
                raise InputError(
                    f"another run is writing to {folder}: wait, or name another folder"
                )
        yield Store(real, has_earlier=is_manifest(real))


def _takes_lock(file: BinaryIO, path: Path) -> bool:
    if os.name != "posix":
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # Its holder removes it.
    except (BlockingIOError, FileNotFoundError):
        return False


def tensor_file(name: str) -> str:
    return f"{_TENSORS}/{safe_name(name)}.safetensors"


def _replacing(path: Path) -> AbstractContextManager[BinaryIO]:
    if path.is_symlink():  # It could lead out of the folder.
        with writing(path):
            path.unlink()
    return atomic_file(path)


def _write_safetensors(file: BinaryIO, tensors: Mapping[str, Bytes]) -> None:
    """Write flat U8, which every loader takes. The library would first copy them all into one."""
    header, end = {}, 0
    for name, data in tensors.items():
        header[name] = {"dtype": "U8", "shape": data.shape, "data_offsets": (end, end + data.size)}
        end += data.size
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(data.data for data in tensors.values())


def _is_ours(folder: Path) -> bool:
    return (folder / _RECEIPTS).is_dir() or is_manifest(folder)
