"""Sorts the files under a dump folder into the calls that wrote them."""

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
    """The kernels of an aclnn call, from its L0 files."""
    is_aclnn: bool = False
    from_view_offset: bool = False
    """aclnn copies each tensor from its view's offset, and not from the start of its storage."""
    is_converted: bool = False
    """Another tool wrote it, so its tensors go by their sizes, and it may have others too."""
    is_consumer: bool = False
    """Its outputs are really the inputs of a later call."""

    @property
    def is_kernel(self) -> bool:
        """Whether this is one kernel in a dump of CANN's, and not a call that launches kernels."""
        return not (self.is_aclnn or self.is_converted or self.kernels)

    def tensors(self, role: str) -> tuple[StoredTensor, ...]:
        """Return the tensors of one role, without null and empty ones, which few writers list."""
        every = (tensor for file in self.files for tensor in file.tensors)
        return tuple(each for each in every if each.role == role and each.size and not each.null)

    def sides(self, outputs: int = 1) -> tuple[Sequence[StoredTensor], Sequence[StoredTensor]]:
        """Return the inputs and the outputs.

        If no tensor is marked as an output, the last `outputs` unmarked tensors are the outputs.
        """
        unmarked, written = self.tensors("tensor"), self.tensors("output")
        cut = len(unmarked) if written else max(0, len(unmarked) - outputs)
        return self.tensors("input") + unmarked[:cut], written + unmarked[cut:]

    @property
    def sources(self) -> Sequence[StoredTensor]:
        """The inputs of a kernel, without the first if that is the kernel's own output."""
        inputs, outputs = self.sides()
        targets = [each.address for each in outputs if each.address]
        if len(inputs) > 1 and inputs[0].address in targets:
            return inputs[1:]
        return inputs

    def start_of(self, tensor: Descriptor) -> int:
        """Return the byte of a tensor's storage at which its payload begins."""
        offset = tensor.byte_offset if self.from_view_offset else 0
        return min(max(0, offset), tensor.nbytes)

    def as_consumer(self) -> "DumpedCall":
        """Return a framework's call with its inputs as outputs.

        It then stands for the call that made those inputs, which the framework did not dump.
        """
        taken = [replace(each, role="output") for each in self.tensors("input") if each.logical]
        file = replace(self.files[0], tensors=tuple(taken))
        return replace(self, files=(file,), is_consumer=True)

    @cached_property
    def input_digests(self) -> list[str]:
        """The SHA-256 of each input that has bytes, by which the call is paired.

        A single kernel gives only its last input. A call with no L2 inputs gives those of its first
        kernel.
        """
        inputs = self.sides()[0]
        if not inputs and self.kernels and self.is_aclnn:
            # All of them: a matmul's last input is a yScale, which many layers may share.
            return _digests(self.kernels[0].sources)
        if not inputs and self.kernels:
            return self.kernels[0].input_digests
        return _digests(inputs if self.is_aclnn or self.is_converted else inputs[-1:])

    @cached_property
    def output_digests(self) -> list[str]:
        """The SHA-256 of each output that has bytes."""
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
        """What the first file with an origin says about who wrote it, and when."""
        return next((file.origin for file in self.files if file.origin), Origin())

    @property
    def paths(self) -> list[Path]:
        """The paths of its files and its kernels' files, the unreadable ones included."""
        own = [each.path for each in self.files] + [each.path for each in self.unreadable]
        return own + [path for kernel in self.kernels for path in kernel.paths]

    @property
    def damage(self) -> list[str]:
        """What is wrong with the call's own files."""
        cut = [f"{file.path}: {file.damage}" for file in self.files if file.damage]
        return [each.message for each in self.unreadable] + cut


def _digests(tensors: Iterable[StoredTensor]) -> list[str]:
    """Hash each tensor that has bytes, without an allocator's padding."""
    loaded = (each.payload()[: each.used_size] for each in tensors if each.load)
    return [hashlib.sha256(data.data).hexdigest() for data in loaded]


def files_under(path: Path) -> Iterator[Path | Unreadable]:
    """Yield a file, or the files in a folder at any depth, in the order of their names.

    Hidden files are passed over. A link that leads out of the folder is `Unreadable`.
    """
    if not path.is_dir():
        yield path
        return
    pending = [path]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(folder) as listing:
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
    """Yield the `files_under` each path, and an `Unreadable` for each empty device folder."""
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
    """Group the files that may belong to one call, by their names alone."""
    groups: dict[tuple[Path, str], dict[Path, Path | Unreadable]] = {}
    for each in found:
        path = each.path if isinstance(each, Unreadable) else each
        match = _ACLNN_TYPE.match(real_name(path))
        call = match["call"] if match else path.name
        groups.setdefault((path.parent, call), {})[path] = each
    return [list(group.values()) for group in groups.values()]


class DumpTree(NamedTuple):
    """The files under a path, sorted into calls, other files and those that cannot be read."""

    calls: list[DumpedCall]
    others: list[TensorFile]
    """The files that belong to no call."""
    unreadable: list[Unreadable]


def read_tree(path: Path, *more: Path) -> DumpTree:
    """Read the headers of all files under some paths, and sort the files into calls.

    Files that are named one by one may form one call.
    """
    tree = DumpTree([], [], [])
    for group in group_by_call(dump_files_under(path, *more)):
        files = [try_open(each) for each in group]
        calls = calls_in(files)
        tree.calls.extend(calls)
        used = {each for call in calls for each in call.paths}
        tree.others.extend(f for f in files if isinstance(f, TensorFile) and f.path not in used)
        tree.unreadable.extend(file for file in files if isinstance(file, Unreadable))
    return tree


class _DumpFile(NamedTuple):
    """One file of a dump, with what is needed to find its call."""

    time: int
    has_outputs: bool
    has_inputs: bool
    name: str
    file: TensorFile | Unreadable


def calls_in(files: Sequence[TensorFile | Unreadable]) -> list[DumpedCall]:
    """Return the calls of one group, in the order of their times. Other files are left out."""
    entries = [entry for entry in map(_dump_file, files) if entry]
    entries.sort(key=lambda entry: (entry.time, entry.has_outputs))
    # A file of statistics adds nothing beside the file that has the tensors.
    redundant = {f"{entry.name}.csv" for entry in entries}
    of_aclnn, of_single_kernels = [], []
    for entry in entries:
        if entry.name in redundant:
            continue
        after_fault = names_a_fault(entry.name) or _origin(entry).after_fault
        if _level(entry) and not after_fault:
            of_aclnn.append(entry)
        else:
            of_single_kernels.append(entry)
    calls = [_aclnn_call(run) for run in _split_runs(of_aclnn)]
    return calls + [_kernel_call([entry]) for entry in of_single_kernels]


def _dump_file(file: TensorFile | Unreadable) -> _DumpFile | None:
    """Describe a file if it is part of a dump, or may be. Return None for any other."""
    name = real_name(file.path)
    if isinstance(file, Unreadable):
        if os.path.isdir(file.path):  # noqa: PTH112 (it may hold calls of any op)
            return _DumpFile(0, False, False, "", file)
        is_dump = is_dump_name(name) or name.endswith(".core")
        return _DumpFile(time_in(name), False, False, name, file) if is_dump else None
    if file.origin is None or file.kind.startswith("kernel"):
        return None
    roles = {tensor.role for tensor in file.tensors}
    return _DumpFile(file.origin.time, "output" in roles, "input" in roles, name, file)


def _origin(entry: _DumpFile) -> Origin:
    """Return a file's origin, or an empty one if it has none or cannot be read."""
    known = entry.file.origin if isinstance(entry.file, TensorFile) else None
    return known or Origin()


def _level(entry: _DumpFile) -> str | None:
    """Return "2" for an aclnn call's L2 file, "0" for an L0 file, and None for any other."""
    match = _ACLNN_TYPE.match(entry.name)
    return match["level"] if match else None


def _split_runs(entries: list[_DumpFile]) -> list[list[_DumpFile]]:
    """Split the files that have one call's number into the runs of that call.

    A number repeats when a graph is replayed, or when two processes share a folder. A run has at
    most two L2 files: one of inputs, and then one of outputs.
    """
    if not entries:
        return []
    sides = [(e.has_inputs, e.has_outputs) for e in entries if _level(e) == "2"]
    if len(sides) <= 2 and len(set(sides)) == len(sides):
        return [entries]
    runs: list[list[_DumpFile]] = [[]]
    for entry in entries:
        l2_files = [each for each in runs[-1] if _level(each) == "2"]
        has_ended = len(l2_files) == 2 or any(each.has_outputs for each in l2_files)
        starts_a_run = _level(entry) == "2" and entry.has_inputs
        if has_ended or (l2_files and starts_a_run):
            runs.append([])
        runs[-1].append(entry)
    return runs


def _aclnn_call(entries: list[_DumpFile]) -> DumpedCall:
    """Make an aclnn call from the L2 and L0 files of one run."""
    match = _ACLNN_TYPE.match(entries[0].name)
    assert match is not None
    launches = _group_by_launch([each for each in entries if _level(each) == "0"])
    kernels = tuple(map(_kernel_call, launches))
    l2_files = [each for each in entries if _level(each) == "2"]
    label = entries[0].file.path.parent / match["call"]
    call = _make_call(match["op"], label, l2_files, from_view_offset=True)
    return replace(call, kernels=kernels, is_aclnn=True)


def _group_by_launch(entries: list[_DumpFile]) -> list[list[_DumpFile]]:
    """Group L0 files by launch: a file of outputs joins the latest launch that waits for it."""
    launches: list[list[_DumpFile]] = []
    for entry in entries:
        waiting = next((each for each in reversed(launches) if _waits_for(each, entry)), None)
        if waiting:
            waiting.append(entry)
        else:
            launches.append([entry])
    return launches


def _waits_for(launch: list[_DumpFile], entry: _DumpFile) -> bool:
    """Whether a launch has only its file of inputs, and `entry` can be its file of outputs."""
    if len(launch) != 1 or launch[0].has_outputs or entry.has_inputs:
        return False
    return _kernel_name(launch[0]) == _kernel_name(entry)


def _kernel_call(entries: list[_DumpFile]) -> DumpedCall:
    """Make the call of one kernel from its files."""
    first = entries[0]
    in_aclnn = bool(_level(first)) and not _origin(first).after_fault
    return _make_call(_kernel_name(first), entries[-1].file.path, entries, in_aclnn)


def _kernel_name(entry: _DumpFile) -> str | None:
    """Return the kernel's name, from the file's name or its header."""
    origin = _origin(entry)
    if _level(entry):
        return op_name_in(entry.name)
    if entry.name.endswith(".core"):
        return origin.kernel or entry.name.partition(".")[0]
    return origin.kernel or op_type_in(entry.name) or origin.op_name


def _make_call(
    name: str | None, label: Path, entries: list[_DumpFile], from_view_offset: bool
) -> DumpedCall:
    """Make a call that has these files as its own."""
    files = [entry.file for entry in entries]
    return DumpedCall(
        name=name,
        label=str(label),
        files=tuple(file for file in files if isinstance(file, TensorFile)),
        unreadable=tuple(file for file in files if isinstance(file, Unreadable)),
        from_view_offset=from_view_offset,
    )
