"""Opens EXPECTED, which is a trace, a plugin's file, or any file or folder of tensors."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from davsim.compare import Expected, labels_agree
from davsim.files import (
    TENSOR_ROLES,
    DumpedCall,
    DumpTree,
    StoredTensor,
    TensorFile,
    open_file,
    read_tree,
    storage_for,
)
from davsim.model import Bytes, Descriptor, DType, Format, InputError, tensor_named
from davsim.trace import is_trace

from .call import state_of_call
from .expected import ExpectedCall, from_files, from_trace
from .history import History
from .plugin import Reference, Remarks, as_checked
from .sides import calls_of
from .verdict import CheckedCall, state_of, state_of_tree

_PROCESS = re.compile(r"proc\d+")  # msprobe names a folder after the process id.
_NOT_TENSORS = {".txt", ".log", ".md", ".jsonl", ".csv", ".cpp", ".h", ".sh", ".py", ".html"}


@dataclass(frozen=True, kw_only=True)
class Description:
    """What the user says about files that do not say it themselves."""

    dtype: str | None = None
    shape: Iterable[int] | str | None = None
    format: str | None = None
    c0_axis: int | None = None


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
    """An entry point in `davsim.references` is named after the file that it opens.

    It is loaded only for a folder with such a file, or for a file with the same suffix.
    """
    for entry in entry_points(group="davsim.references"):
        if path.suffix == Path(entry.name).suffix or os.path.isfile(path / entry.name):  # noqa: PTH113
            remarks = Remarks()
            if reference := entry.load()(path, description, remarks):
                return Opened(reference, as_checked(remarks))
    return None


def _files(path: Path, description: Description) -> Opened:
    contents = contents_of(path)
    tensors = contents.tensors

    def expected(name: str, partner: StoredTensor | None) -> Expected:
        name = tensor_named(name, tensors, path)
        return _expected(name, tensors[name], partner, description)

    def calls() -> list[ExpectedCall]:
        return [from_files(call, title, _as_it_stands) for title, call in contents.calls.items()]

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


def _expected(
    name: str, stored: StoredTensor, partner: StoredTensor | None, said: Description
) -> Expected:
    tensor = _described(stored, partner, said)
    load = stored.load and partial(_storage, stored, tensor)
    return Expected(name=name, descriptor=tensor, load=load, checksum=stored.digest)


def _as_it_stands(stored: StoredTensor) -> Expected:
    """A dumped tensor as its header describes it. One that is cut short is no reference."""
    expected = _expected(stored.name, stored, None, Description())
    return replace(expected, load=None) if stored.misshapen else expected


def _storage(stored: StoredTensor, tensor: Descriptor) -> Bytes:
    """A dump's payload is the storage, whatever its label, and may be longer than that."""
    dumped = stored.format is not None and not stored.logical and stored.widened_from is None
    if dumped and stored.size >= tensor.nbytes and tensor.format is stored.format:
        return stored.payload()[: tensor.nbytes]
    return storage_for(stored, tensor)


def contents_of(path: Path) -> Contents:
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
    """Those of no call, but for notes and for the files that an msprobe listing speaks for."""
    listings = {file.path.parent for file in tree.others if file.kind == "msprobe"}
    return [
        file
        for file in tree.others
        if file.path.suffix not in _NOT_TENSORS and file.path.parent.parent not in listings
    ]


def _titled(calls: Sequence[DumpedCall]) -> dict[str, DumpedCall]:
    """A dump's file names hold a time and task numbers, so calls go by device and order."""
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


def _described(stored: StoredTensor, partner: StoredTensor | None, said: Description) -> Descriptor:
    """The descriptor from the flags, the file and its partner, or else plain bytes."""
    dtype: DType | str | None = said.dtype or stored.widened_from or stored.dtype
    shape, format = said.shape, said.format
    if partner and partner.dtype and not said.dtype:
        if dtype is None and stored.size == partner.size:
            stored = replace(partner, path=stored.path, name=stored.name, load=stored.load)
            dtype = partner.dtype
        elif partner.dtype.native is None and _may_hold(stored, partner.dtype):
            dtype = partner.dtype
    unsaid = (said.dtype, shape, format) == (None, None, None)
    if unsaid and (dtype is None or not DType.parse(dtype).bits):
        return Descriptor.of(DType.UINT8, (stored.size,), format=stored.format or Format.ND)
    if dtype is not None and shape is None and stored.shape is None:
        if format is not None and Format.parse(format).private:
            raise InputError(f"{stored.label} does not record its shape: give --shape")
        shape = (stored.size * 8 // max(1, DType.parse(dtype).bits),)
    tensor = stored.descriptor(dtype, shape, format)
    if unsaid and stored.format is not None and tensor.nbytes > stored.size:
        return Descriptor.of(DType.UINT8, (stored.size,), format=stored.format)
    if format is None and partner and _is_storage_of(partner, tensor):
        tensor = partner.descriptor(tensor.dtype, tensor.shape)  # Values against a device's NZ.
        return _with_axis(tensor, said.c0_axis, True)
    return _with_axis(tensor, said.c0_axis, len(stored.shape or ()) >= 4)


def _may_hold(stored: StoredTensor, dtype: DType) -> bool:
    """Whether a file has another label only because NumPy lacks this dtype."""
    converted = stored.role != "tensor" and stored.format is None and not stored.logical
    return labels_agree(dtype, stored) or (
        converted and stored.dtype in (DType.FLOAT, DType.DOUBLE)
    )


def _is_storage_of(dumped: StoredTensor, values: Descriptor) -> bool:
    is_nz = dumped.format is not None and dumped.format.is_nz and not dumped.logical
    return is_nz and not values.format.private and len(dumped.shape or ()) == values.rank + 2


def _with_axis(tensor: Descriptor, axis: int | None, keep_storage: bool) -> Descriptor:
    """Only tags with a width in their name are used both ways round, so only they need asking."""
    known = tensor.c0_axis or tensor.shape == tensor.storage_shape
    axis = axis or (-1 if tensor.format is Format.FRACTAL_NZ and not known else None)
    if axis is None or not tensor.format.is_nz:
        return tensor
    return tensor.replace(c0_axis=axis) if keep_storage else tensor.as_nz(tensor.format, axis)
