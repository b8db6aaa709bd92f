"""From the files under a dump folder to the calls that wrote them."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from davsim.model import Descriptor, InputError, natural_key

from .cann.names import is_dump_name, names_a_fault, op_name_in, op_type_in, real_name, time_in
from .readers import open_file
from .record import Origin, StoredTensor, TensorFile
from .source import file_within

_ACLNN_TYPE = re.compile(r"(?P<call>(?P<op>[^.]+)_\d+)_L(?P<level>[02])\.")
_DEVICE_FOLDER = re.compile(r"\d{1,3}")


class Unreadable(NamedTuple):
    """A file or a folder that cannot be read, and why."""

    path: Path
    message: str


@dataclass(frozen=True, kw_only=True)
class DumpedCall:
    """One run of an op or a kernel, from however many files."""

    name: str | None
    """The aclnn op, or the kernel as the dump calls it. None where nothing names it."""
    label: str
    """The folder and the part of the file names that the call's files share."""
    files: tuple[TensorFile, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()
    kernels: tuple["DumpedCall", ...] = ()
    """Those of an aclnn call, from its L0 files."""
    is_aclnn: bool = False
    from_view_offset: bool = False
    """aclnn copies each tensor from its view's offset, and not from the start of its storage."""
    is_converted: bool = False
    """Another tool wrote it, so its tensors go by their sizes, and it may have others too."""
    is_consumer: bool = False
    """Its outputs are really the inputs of a later call."""

    def tensors(self, role: str) -> tuple[StoredTensor, ...]:
        """Without null and empty ones, which only some writers list."""
        every = (tensor for file in self.files for tensor in file.tensors)
        return tuple(each for each in every if each.role == role and each.size and not each.null)

    def sides(self, outputs: int = 1) -> tuple[Sequence[StoredTensor], Sequence[StoredTensor]]:
        """Inputs and outputs. Where no direction is marked, the last tensors are the outputs."""
        undirected, written = self.tensors("tensor"), self.tensors("output")
        cut = len(undirected) if written else max(0, len(undirected) - outputs)
        return self.tensors("input") + undirected[:cut], written + undirected[cut:]

    @property
    def sources(self) -> Sequence[StoredTensor]:
        """A kernel's inputs, without its output, which some are passed as their first input."""
        inputs, outputs = self.sides()
        targets = [each.address for each in outputs if each.address]
        return inputs[1:] if len(inputs) > 1 and inputs[0].address in targets else inputs

    def start_of(self, tensor: Descriptor) -> int:
        """The byte of a tensor's storage at which its payload begins."""
        offset = tensor.byte_offset if self.from_view_offset else 0
        return min(max(0, offset), tensor.nbytes)

    def as_consumer(self) -> "DumpedCall":
        """A framework's call with its inputs as outputs, in place of the call that made them."""
        taken = [replace(each, role="output") for each in self.tensors("input") if each.logical]
        file = replace(self.files[0], tensors=tuple(taken))
        return replace(self, files=(file,), is_consumer=True)

    @cached_property
    def input_digests(self) -> list[str]:
        """The SHA-256 of each input that has bytes. A kernel is known by its last input alone."""
        inputs = self.sides()[0]
        if not inputs and self.kernels and self.is_aclnn:
            # All of them: a matmul's last input is a yScale, which many layers may share.
            return _digests(self.kernels[0].sources)
        if not inputs and self.kernels:
            return self.kernels[0].input_digests
        return _digests(inputs if self.is_aclnn or self.is_converted else inputs[-1:])

    @cached_property
    def output_digests(self) -> list[str]:
        return _digests(self.sides()[1])

    @cached_property
    def device(self) -> Path:
        """The folder of its files, which CANN names after the device."""
        return Path(self.label).parent

    @property
    def time(self) -> int:
        """When its first file was written, in microseconds."""
        parts = (self, *self.kernels)
        stamps = [part.origin.time for part in parts if part.files]
        named = [time_in(real_name(each.path)) for part in parts for each in part.unreadable]
        return min(stamps + named, default=0)

    @property
    def origin(self) -> Origin:
        return next((file.origin for file in self.files if file.origin), Origin())

    @property
    def paths(self) -> list[Path]:
        own = [each.path for each in self.files] + [each.path for each in self.unreadable]
        return own + [path for kernel in self.kernels for path in kernel.paths]

    @property
    def damage(self) -> list[str]:
        """What is wrong with the call's own files."""
        cut = [f"{file.path}: {file.damage}" for file in self.files if file.damage]
        return [each.message for each in self.unreadable] + cut


def _digests(tensors: Iterable[StoredTensor]) -> list[str]:
    loaded = (each.payload()[: each.used_size] for each in tensors if each.load)
    return [hashlib.sha256(data.data).hexdigest() for data in loaded]


def files_under(path: Path) -> Iterator[Path | Unreadable]:
    """A file, or those in a folder at any depth, by name. No link is followed out of the folder."""
    if not path.is_dir():
        yield path
        return
    pending = [path]
    while pending:
        try:
            with os.scandir(folder := pending.pop()) as listing:
                entries = sorted(listing, key=lambda entry: natural_key(entry.name))
        except OSError as error:
            yield Unreadable(folder, f"{folder}: {error.strerror}")
            continue
        folders = []
        for entry in entries:
            found = folder / entry.name
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(found)
            elif not entry.is_symlink() or file_within(path, str(found.relative_to(path))):
                yield found
            elif not (os.path.isdir(found) and found.resolve().is_relative_to(path.resolve())):  # noqa: PTH112
                yield Unreadable(found, f"{found}: not followed: it links to no file in {path}")
        pending += reversed(folders)


def dump_files_under(*paths: Path) -> Iterator[Path | Unreadable]:
    """`files_under` each path, and each device's folder that has lost all of its files."""
    for path in paths:
        yield from files_under(path)
        for folder, inner, files in os.walk(path):
            if not inner and not files and _DEVICE_FOLDER.fullmatch(Path(folder).name):
                yield Unreadable(Path(folder), f"{folder}: this device's folder is empty")


def try_open(found: Path | Unreadable) -> TensorFile | Unreadable:
    """Open a file, or return the reason why it cannot be opened."""
    if isinstance(found, Unreadable):
        return found
    try:
        return open_file(found)
    except InputError as error:
        return Unreadable(found, str(error))


def group_by_call(found: Iterable[Path | Unreadable]) -> list[list[Path | Unreadable]]:
    """Files that may belong to one call, told by their names alone."""
    groups: dict[tuple[Path, str], dict[Path, Path | Unreadable]] = {}
    for each in found:
        path = each.path if isinstance(each, Unreadable) else each
        match = _ACLNN_TYPE.match(real_name(path))
        groups.setdefault((path.parent, match["call"] if match else path.name), {})[path] = each
    return [list(group.values()) for group in groups.values()]


class DumpTree(NamedTuple):
    """The files under a path, sorted into calls, other files and those that cannot be read."""

    calls: list[DumpedCall]
    others: list[TensorFile]
    """The files that belong to no call."""
    unreadable: list[Unreadable]


def read_tree(path: Path, *more: Path) -> DumpTree:
    """The headers of everything under some paths. Files named one by one may form one call."""
    tree = DumpTree([], [], [])
    for group in group_by_call(dump_files_under(path, *more)):
        files = [try_open(each) for each in group]
        tree.calls.extend(calls := calls_in(files))
        used = {each for call in calls for each in call.paths}
        tree.others.extend(f for f in files if isinstance(f, TensorFile) and f.path not in used)
        tree.unreadable.extend(file for file in files if isinstance(file, Unreadable))
    return tree


class _Entry(NamedTuple):
    time: int
    has_outputs: bool
    has_inputs: bool
    name: str
    file: TensorFile | Unreadable


def calls_in(files: Sequence[TensorFile | Unreadable]) -> list[DumpedCall]:
    """The calls of one group, in the order of their time stamps. Other files are left out."""
    entries = sorted(filter(None, map(_entry, files)), key=lambda entry: entry[:2])
    names = {entry.name for entry in entries}
    entries = [e for e in entries if not (e.name.endswith(".csv") and e.name[:-4] in names)]
    alone: list[_Entry] = []
    in_aclnn: list[_Entry] = []
    for entry in entries:
        after_fault = names_a_fault(entry.name) or _origin(entry).after_fault
        (in_aclnn if _level(entry) and not after_fault else alone).append(entry)
    return [_aclnn_call(run) for run in _runs(in_aclnn)] + [_kernel([entry]) for entry in alone]


def _entry(file: TensorFile | Unreadable) -> _Entry | None:
    name = real_name(file.path)
    if isinstance(file, Unreadable):
        if os.path.isdir(file.path):  # noqa: PTH112 (it may hold calls of any op)
            return _Entry(0, False, False, "", file)
        is_dump = is_dump_name(name) or name.endswith(".core")
        return _Entry(time_in(name), False, False, name, file) if is_dump else None
    if file.origin is None or file.kind.startswith("kernel"):
        return None
    roles = {tensor.role for tensor in file.tensors}
    return _Entry(file.origin.time, "output" in roles, "input" in roles, name, file)


def _origin(entry: _Entry) -> Origin:
    known = entry.file.origin if isinstance(entry.file, TensorFile) else None
    return known or Origin()


def _level(entry: _Entry) -> str | None:
    return match["level"] if (match := _ACLNN_TYPE.match(entry.name)) else None


def _runs(entries: list[_Entry]) -> list[list[_Entry]]:
    """A call's number repeats when a graph is replayed, or when two processes share a folder."""
    sides = [(e.has_inputs, e.has_outputs) for e in entries if _level(e) == "2"]
    if len(set(sides)) == len(sides) <= 2:
        return [entries] if entries else []
    runs: list[list[_Entry]] = [[]]
    for entry in entries:
        own = [each for each in runs[-1] if _level(each) == "2"]
        opens = _level(entry) == "2" and entry.has_inputs
        if len(own) == 2 or any(each.has_outputs for each in own) or (own and opens):
            runs.append([])
        runs[-1].append(entry)
    return runs


def _aclnn_call(entries: list[_Entry]) -> DumpedCall:
    launches: list[list[_Entry]] = []
    for entry in (each for each in entries if _level(each) == "0"):
        waiting = (
            launch
            for launch in reversed(launches)
            if len(launch) == 1 and not launch[0].has_outputs and not entry.has_inputs
            if _kernel_name(launch[0]) == _kernel_name(entry)
        )
        if launch := next(waiting, None):
            launch.append(entry)
        else:
            launches.append([entry])
    match = _ACLNN_TYPE.match(entries[0].name)
    assert match is not None
    kernels = tuple(map(_kernel, launches))
    own = [each for each in entries if _level(each) == "2"]
    call = _call(match["op"], entries[0].file.path.parent / match["call"], own, True)
    return replace(call, kernels=kernels, is_aclnn=True)


def _kernel(entries: list[_Entry]) -> DumpedCall:
    first = entries[0]
    in_aclnn = bool(_level(first)) and not _origin(first).after_fault
    return _call(_kernel_name(first), entries[-1].file.path, entries, in_aclnn)


def _kernel_name(entry: _Entry) -> str | None:
    origin = _origin(entry)
    if _level(entry):
        return op_name_in(entry.name)
    if entry.name.endswith(".core"):
        return origin.kernel or entry.name.partition(".")[0]
    return origin.kernel or op_type_in(entry.name) or origin.op_name


def _call(
    name: str | None, label: Path, entries: list[_Entry], from_view_offset: bool
) -> DumpedCall:
    files = [entry.file for entry in entries]
    return DumpedCall(
        name=name,
        label=str(label),
        files=tuple(file for file in files if isinstance(file, TensorFile)),
        unreadable=tuple(file for file in files if isinstance(file, Unreadable)),
        from_view_offset=from_view_offset,
    )
