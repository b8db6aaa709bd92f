"""Opens EXPECTED, which is a trace, a plugin's file, or any file or folder of tensors."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from davsim._entry_points import installed
from davsim.compare import Expected, TensorComparison
from davsim.compare.diagnosis.undo import undone
from davsim.files import (
    TENSOR_ROLES,
    DumpedCall,
    DumpTree,
    StoredTensor,
    TensorFile,
    open_file,
    read_tree,
)
from davsim.model import InputError, tensor_named
from davsim.trace import digest, is_trace

from .call import state_of_call
from .expected import Description, ExpectedCall, from_files, from_stored, from_trace
from .history import History
from .plugin import Match, Reference, Remarks, as_checked
from .sides.dump import calls_of
from .verdict import CheckedCall, state_of, state_of_tree

_PROCESS = re.compile(r"proc\d+")  # msprobe names a folder after the process id.
_NOT_TENSORS = {".txt", ".log", ".md", ".jsonl", ".csv", ".cpp", ".h", ".sh", ".py", ".html"}


class Contents(NamedTuple):
    """The tensors of a file or a folder, under names that do not change from run to run."""

    tensors: dict[str, StoredTensor]
    calls: dict[str, DumpedCall]
    """A folder's dumped calls, by what goes before the names of their tensors."""
    kind: str
    state: list[CheckedCall]
    """What reading them showed."""


class Opened(NamedTuple):
    reference: Reference
    state: Sequence[CheckedCall] = ()
    contents: Contents | None = None
    """None for a trace, and for a plugin's file."""


def open_reference(path: Path, description: Description) -> Opened:
    """Open the expected side as a trace, as a plugin's file, or else as tensor files."""
    return _trace(path) or _plugin(path, description) or _files(path, description)


def _trace(path: Path) -> Opened | None:
    if not is_trace(path):
        return None
    history = History(path)
    outputs = [tensor for tensor in history.tensors if tensor.is_output and tensor.call.result]
    reference = Reference(
        path=path,
        sizes={tensor.label: tensor.state.size for tensor in outputs},
        expected=lambda name, _: history.expected(history.find(name)),
        history=history,
        calls=partial(from_trace, history),
    )
    return Opened(reference)


def _plugin(path: Path, description: Description) -> Opened | None:
    """Let a plugin open the path.

    An entry point in `davsim.references` is named after the file that it opens. It is loaded only
    for a folder with such a file, or for a file with the same suffix.
    """
    for entry in installed("davsim.references").values():
        if path.suffix == Path(entry.name).suffix or os.path.isfile(path / entry.name):  # noqa: PTH113
            remarks = Remarks()
            reference = entry.load()(path, description, remarks)
            if reference:
                return Opened(reference, as_checked(remarks))
    return None


def with_right_bytes(found: Match | TensorComparison) -> Match | TensorComparison:
    """Get the bytes of a tensor that is known by its digest, by undoing a fault in the actual one.

    The fault can then be named. Where no fault gives the digest, nothing changes.
    """
    if not isinstance(found, Match) or not isinstance(found.actual, StoredTensor):
        return found
    expected, actual = found.expected, found.actual
    if expected.load or not actual.load or actual.used_size != expected.descriptor.nbytes:
        return found
    data = actual.payload()[: actual.used_size]
    if digest(data) == expected.sha256:
        return found
    for mended in undone(expected.name, expected.descriptor, data):
        if digest(mended) == expected.sha256:
            return found._replace(expected=replace(expected, load=mended.view))
    return found


def _files(path: Path, description: Description) -> Opened:
    contents = contents_of(path)
    tensors = contents.tensors

    def expected(name: str, partner: StoredTensor | None) -> Expected:
        name = tensor_named(name, tensors, path)
        return from_stored(name, tensors[name], partner, description)

    def calls() -> list[ExpectedCall]:
        return [from_files(call, title) for title, call in contents.calls.items()]

    inputs = {name for name, tensor in tensors.items() if tensor.role == "input"}
    has_more = path.is_dir() and len(inputs) < len(tensors)
    reference = Reference(
        path=path,
        sizes={name: tensor.size for name, tensor in tensors.items()},
        expected=expected,
        inputs=inputs if has_more else (),
        calls=calls if contents.calls else None,
    )
    return Opened(reference, contents.state, contents)


def contents_of(path: Path) -> Contents:
    """List the tensors of a file or a folder."""
    if path.is_dir():
        tree = read_tree(path)
        calls, files = _titled(calls_of(tree)), _tensor_files(tree)
        every = [*_by_path(path, files), *_by_call(calls)]
        state = [state_of_tree(tree), state_of(files), *map(state_of_call, calls.values())]
        kind = "folder"
    else:
        file = open_file(path)
        every = [(tensor.name, tensor) for tensor in _tensors_in(file)]
        calls, kind, state = {}, file.kind, [state_of([file])]
    if not every:
        raise InputError(f"{path} holds no tensors")
    found, seen = {}, Counter[str]()
    for name, tensor in every:
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = tensor
    return Contents(found, calls, kind, state)


def _tensors_in(file: TensorFile) -> list[StoredTensor]:
    return [tensor for tensor in file.tensors if tensor.role in TENSOR_ROLES]


def _tensor_files(tree: DumpTree) -> list[TensorFile]:
    """The tensor files that belong to no call, and that no msprobe listing speaks for."""
    listings = {file.path.parent for file in tree.others if file.kind == "msprobe"}
    return [
        file
        for file in tree.others
        if file.path.suffix not in _NOT_TENSORS and file.path.parent.parent not in listings
    ]


def _titled(calls: Sequence[DumpedCall]) -> dict[str, DumpedCall]:
    """Name calls by device and order. A dump's file names hold a time, and so change."""
    titled, seen = {}, Counter[str]()
    for call in sorted(calls, key=lambda call: (call.device, call.time)):
        name = call.name or "kernel"
        titled[f"{name}_{seen[name]}"] = call
        seen[name] += 1
    return titled


def _by_call(calls: dict[str, DumpedCall]) -> Iterator[tuple[str, StoredTensor]]:
    for title, call in calls.items():
        files = call.files or [file for kernel in call.kernels for file in kernel.files]
        yield from ((f"{title}/{each.name}", each) for file in files for each in _tensors_in(file))


def _by_path(folder: Path, files: Sequence[TensorFile]) -> Iterator[tuple[str, StoredTensor]]:
    for file in files:
        parts = file.path.parent.relative_to(folder).parts
        inside = Path(*(part for part in parts if not _PROCESS.fullmatch(part)))
        yield from (((inside / each.name).as_posix(), each) for each in _tensors_in(file))
