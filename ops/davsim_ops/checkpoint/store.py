"""The output folder. Each finished weight leaves a receipt, until the manifest has them all."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

import msgspec

from davsim import Bytes, InputError, atomic_file, check_folder, open_file, safe_name, writing

from .manifest import MANIFEST_FILE, ManifestWeight, is_manifest

_RECEIPTS, _TENSORS = ".resume", "tensors"


class _Receipt(msgspec.Struct):
    stamp: str
    """Stands for all that the result depends on."""
    file_size: int | None
    weight: ManifestWeight


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def begin(cls, folder: Path, sources: Iterable[Path]) -> "Store":
        """A manifest describes a whole run, so there is none while one is under way."""
        check_folder(folder, _is_ours, "the output of `davsim checkpoint`")
        store = cls(folder.resolve())
        if any(source.resolve().is_relative_to(store.folder) for source in sources):
            raise InputError(f"{folder} holds the checkpoint itself: write to another folder")
        if any((folder / name).is_symlink() for name in (_RECEIPTS, _TENSORS, MANIFEST_FILE)):
            raise InputError(f"{folder} holds links in place of its own files; it is left as it is")
        with writing(folder):
            (folder / _RECEIPTS).mkdir(parents=True, exist_ok=True)
            store.manifest.unlink(missing_ok=True)
        return store

    @property
    def manifest(self) -> Path:
        return self.folder / MANIFEST_FILE

    def require_shared(self) -> None:
        if not (self.folder / _RECEIPTS).is_dir():
            raise InputError(f"a worker cannot see {self.folder}: it must be on shared storage")

    def finished(self, name: str, stamp: str) -> ManifestWeight | None:
        """What an earlier run made of this weight, if that still stands."""
        with suppress(OSError, msgspec.MsgspecError, ValueError):
            receipt = msgspec.json.decode(self._receipt(name).read_bytes(), type=_Receipt)
            if receipt.stamp == stamp and receipt.file_size == self._size(receipt.weight):
                return receipt.weight
        return None

    def keep(self, weight: ManifestWeight, stamp: str, outputs: Mapping[str, Bytes]) -> None:
        if weight.file and not _holds(path := self.folder / weight.file, weight):
            self._forget(weight.name)  # Its stamp must never vouch for the new file.
            with self._replacing(path) as file:
                _write_safetensors(file, outputs)
        with self._replacing(self._receipt(weight.name)) as file:
            file.write(msgspec.json.encode(_Receipt(stamp, self._size(weight), weight)))

    def end(self, files: Iterable[str], complete: bool) -> None:
        """Remove what earlier runs left. An incomplete run keeps all for the next."""
        if not complete:
            return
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
            shutil.rmtree(self.folder / _RECEIPTS, ignore_errors=True)

    def _forget(self, name: str) -> None:
        with writing(self.folder):
            self._receipt(name).unlink(missing_ok=True)

    def _replacing(self, path: Path) -> AbstractContextManager[BinaryIO]:
        if path.is_symlink():  # It could lead out of the folder.
            with writing(path):
                path.unlink()
        return atomic_file(path)

    def _receipt(self, name: str) -> Path:
        return self.folder / _RECEIPTS / sha256(name.encode()).hexdigest()

    def _size(self, weight: ManifestWeight) -> int | None:
        return (self.folder / weight.file).stat().st_size if weight.file else None


def tensor_file(name: str) -> str:
    return f"{_TENSORS}/{safe_name(name)}.safetensors"


def _write_safetensors(file: BinaryIO, tensors: Mapping[str, Bytes]) -> None:
    """As flat U8, which every loader takes. The library would first copy them all into one."""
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


def _holds(path: Path, weight: ManifestWeight) -> bool:
    """Whether the file is there already, byte for byte."""
    try:
        found = {tensor.name: tensor.sha256() for tensor in open_file(path).tensors}
    except InputError:
        return False
    return found == weight.sha256
