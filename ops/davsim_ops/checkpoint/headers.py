"""Reads the headers of a checkpoint's files, and the JSON files beside them."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from davsim import InputError, StoredTensor, open_file, read_text

_INDEX = "*.safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")


@dataclass
class Headers:
    folder: Path
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each file that cannot be used, by its name."""
    warnings: list[str] = field(default_factory=list)

    def json(self, name: str) -> Mapping[str, Any]:
        """A JSON object beside the tensors. They can be judged without it."""
        path = self.folder / name
        try:
            found = json.loads(read_text(path)) if path.is_file() else {}
        except (ValueError, RecursionError) as error:
            self.warnings.append(f"{path} is ignored, as it cannot be read: {error}")
            return {}
        return found if isinstance(found, dict) else {}


def read_headers(path: Path) -> Headers:
    """Of one safetensors file, of the files that an index names, or of those in a folder."""
    if not path.exists():
        raise InputError(f"{path}: No such file or directory")
    headers = Headers(path if path.is_dir() else path.parent)
    if path.is_dir():
        listed = _files_in(headers, sorted(_visible(path.glob(_INDEX))))
    else:
        listed = _files_in(headers, [path.name]) if path.match(_INDEX) else {path.name: set()}
    if not listed:
        raise InputError(f"{path} holds no .safetensors file{_what_to_do(path)}")
    for name, promised in sorted(listed.items()):
        try:
            tensors = _tensors_of(headers.folder / name, promised)
        except InputError as error:
            headers.damaged[name] = str(error)
            continue
        for tensor in tensors:
            first = headers.tensors.setdefault(tensor.name, tensor)
            if tensor.name in promised:
                headers.tensors[tensor.name] = tensor
            elif first is not tensor and tensor.name not in listed.get(first.path.name, ()):
                raise InputError(
                    f"{tensor.name} is in both {first.path} and {name}, and no index says which "
                    "counts: name one file"
                )
    if len(headers.damaged) == len(listed):
        raise InputError(next(iter(headers.damaged.values())))
    return headers


def _what_to_do(folder: Path) -> str:
    """A download cache keeps a model two folders down, and an old model has only pickles."""
    for pattern in ("*/*.safetensors", "*/*/*.safetensors"):
        if below := min(folder.glob(pattern), default=None):
            return f"; did you mean {below.parent}?"
    if any(any(folder.glob(pattern)) for pattern in ("*.bin", "*.pt", "*.pth")):
        return ": save the model again as safetensors"
    return ""


def _visible(paths: Iterable[Path]) -> list[str]:
    return [path.name for path in paths if not path.name.startswith(".")]


def _files_in(headers: Headers, indexes: Iterable[str]) -> dict[str, set[str]]:
    """The files that should be there, each with the tensors that an index promises of it."""
    present = _visible(headers.folder.glob("*.safetensors"))
    listed: dict[str, set[str]] = {}
    for index in indexes:
        weight_map = headers.json(index).get("weight_map")
        for tensor, name in weight_map.items() if isinstance(weight_map, dict) else ():
            listed.setdefault(str(name), set()).add(tensor)
    for name in listed:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise InputError(f"{headers.folder}: its index names {name}, outside the folder")
    if not present or not listed.keys().isdisjoint(present):
        if others := sorted(set(present) - listed.keys()):
            headers.warnings.append(f"not in the index, so not read: {', '.join(others)}")
        return listed
    if listed:
        headers.warnings.append("the index names none of the files here, so it is ignored")
    series = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_NUMBERED.fullmatch, present) if m}
    # Most series count from 1. Those that count from 0 end on their total, or one before it.
    for stem, digits, rest, total in series:
        last = total - (f"{stem}{0:0{digits}}{rest}" in present)
        present += [f"{stem}{number:0{digits}}{rest}" for number in range(1, last + 1)]
    return {name: set() for name in present}


def _tensors_of(path: Path, promised: set[str]) -> tuple[StoredTensor, ...]:
    file = open_file(path)
    if file.kind != "safetensors":
        raise InputError(f"{path} is not a safetensors file (it reads as {file.kind})")
    if absent := promised.difference(tensor.name for tensor in file.tensors):
        raise InputError(f"{path} lacks {min(absent)}, which the index places in it")
    return file.tensors
