"""Reads the headers of a checkpoint's files, and the JSON files beside them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from davsim import InputError, StoredTensor, open_file
from davsim_ops.weight_quant_preprocess.tools.schemes import (
    CONFIG,
    Schemes,
    description_files,
    read_json,
    section,
)

from .config import Config

_INDEX = "*.safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")

FileState = tuple[int, ...]


@dataclass
class Headers:
    folder: Path
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    states: dict[Path, FileState] = field(default_factory=dict)
    """Each file as it was just before its header was read."""
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each file of tensors that cannot be used, by its name."""
    damaged_json: dict[str, str] = field(default_factory=dict)
    """The same for config.json and the descriptions. Without them a verdict may be wrong."""
    warnings: list[str] = field(default_factory=list)
    config: Config = field(default_factory=Config)
    schemes: Schemes = field(default_factory=Schemes)


def state_of(path: Path) -> FileState:
    """Numbers that change when a file is written to or replaced. A missing file has none."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed_files(states: Mapping[Path, FileState]) -> dict[str, str]:
    """A message for each file whose header no longer holds, by its name."""
    return {
        path.name: f"{path.name} changed during the run: run again"
        for path, state in states.items()
        if state_of(path) != state
    }


def read_headers(path: Path) -> Headers:
    """Read one safetensors file, the files that an index names, or those in a folder."""
    if not path.exists():
        raise InputError(f"{path}: No such file or directory")
    headers = Headers(path if path.is_dir() else path.parent)
    if path.is_dir():
        listed = _files_in(headers, sorted(_visible(path.glob(_INDEX))))
    elif path.match(_INDEX):
        listed = _files_in(headers, [path.name])
    else:
        listed = {path.name: set()}
    if not listed:
        raise InputError(f"{path} holds no .safetensors file{_what_to_do(path)}")
    for name, promised in sorted(listed.items()):
        state = state_of(headers.folder / name)
        try:
            tensors = _tensors_of(headers.folder / name, promised)
        except InputError as error:
            headers.damaged[name] = str(error)
            continue
        headers.states[headers.folder / name] = state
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
    config = _json(headers, headers.folder / CONFIG)
    # Mistral's and Meta's own checkpoints have their heads in params.json.
    headers.config = Config.of(config or _json(headers, headers.folder / "params.json"))
    descriptions = description_files(headers.folder, headers.states)
    headers.schemes = Schemes.of(config, *(_json(headers, each) for each in descriptions))
    return headers


def _json(headers: Headers, path: Path) -> Mapping[str, Any]:
    try:
        return read_json(path)
    except InputError as error:
        headers.damaged_json[path.name] = str(error)
        return {}


def _weight_map(headers: Headers, index: str) -> Mapping[str, Any]:
    """The file of each tensor. The files can be judged without it."""
    try:
        return section(read_json(headers.folder / index), "weight_map")
    except InputError as error:
        headers.warnings.append(f"the index is ignored: {error}")
        return {}


def _what_to_do(folder: Path) -> str:
    """Advise on a folder with no model. A download cache keeps one two folders down."""
    for pattern in ("*/*.safetensors", "*/*/*.safetensors"):
        below = min(folder.glob(pattern), default=None)
        if below:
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
        for tensor, name in _weight_map(headers, index).items():
            listed.setdefault(str(name), set()).add(tensor)
    for name in listed:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise InputError(f"{headers.folder}: its index names {name}, outside the folder")
    if not present or not listed.keys().isdisjoint(present):
        others = sorted(set(present) - listed.keys())
        if others:
            headers.warnings.append(f"not in the index, so not read: {', '.join(others)}")
        return listed
    if listed:
        headers.warnings.append("the index names none of the files here, so it is ignored")
    series = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_NUMBERED.fullmatch, present) if m}
    # Most series count from 1. Those that count from 0 end on their total, or one before it.
    for stem, digits, rest, total in series:
        counts_from_zero = f"{stem}{0:0{digits}}{rest}" in present
        last = total - 1 if counts_from_zero else total
        present += [f"{stem}{number:0{digits}}{rest}" for number in range(1, last + 1)]
    return {name: set() for name in present}


def _tensors_of(path: Path, promised: set[str]) -> tuple[StoredTensor, ...]:
    file = open_file(path)
    if file.kind != "safetensors":
        raise InputError(f"{path} is not a safetensors file (it reads as {file.kind})")
    absent = promised.difference(tensor.name for tensor in file.tensors)
    if absent:
        raise InputError(f"{path} lacks {min(absent)}, which the index places in it")
    return file.tensors
