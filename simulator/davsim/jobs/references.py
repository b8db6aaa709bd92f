"""Opens EXPECTED, which is a trace, a plugin's file, or any file or folder of tensors."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from davsim.compare import Expected, labels_agree
from davsim.crosscheck.history import History
from davsim.files import TENSOR_ROLES, StoredTensor, TensorFile, open_file, read_tree, storage_for
from davsim.model import Bytes, Descriptor, DType, Format, InputError, tensor_named
from davsim.trace import is_trace

from .sides import Description, Reference, Remarks

_PROCESS = re.compile(r"proc\d+")  # msprobe names a folder after the process id.
_NOT_TENSORS = {".txt", ".log", ".md", ".jsonl", ".csv", ".cpp", ".h", ".sh", ".py", ".html"}


def open_reference(path: Path, description: Description, remarks: Remarks) -> Reference:
    return _trace(path) or _plugin(path, description, remarks) or _files(path, description, remarks)


def _trace(path: Path) -> Reference | None:
    if not is_trace(path):
        return None
    history = History(path)
    outputs = [tensor for tensor in history.tensors if tensor.is_output and tensor.call.result]
    return Reference(
        path=path,
        sizes={tensor.label: tensor.state.size for tensor in outputs},
        expected=lambda name, _: history.expected(history.find(name)),
        history=history,
    )


def _plugin(path: Path, description: Description, remarks: Remarks) -> Reference | None:
    """An entry point in `davsim.references` is named after the file that it opens.

    It is loaded only for a folder with such a file, or for a file with the same suffix.
    """
    for entry in entry_points(group="davsim.references"):
        if path.suffix == Path(entry.name).suffix or os.path.isfile(path / entry.name):  # noqa: PTH113
            found: Reference | None = entry.load()(path, description, remarks)
            if found:
                return found
    return None


def _files(path: Path, description: Description, remarks: Remarks) -> Reference:
    tensors = tensors_in(path, remarks)

    def expected(name: str, partner: StoredTensor | None) -> Expected:
        name = tensor_named(name, tensors, path)
        stored = tensors[name]
        tensor = _described(stored, partner, description)
        load = stored.load and partial(_storage, stored, tensor)
        return Expected(name=name, descriptor=tensor, load=load, checksum=stored.digest)

    sizes = {name: tensor.size for name, tensor in tensors.items()}
    inputs = {name for name, tensor in tensors.items() if tensor.role == "input"}
    has_more = path.is_dir() and len(inputs) < len(tensors)
    return Reference(path=path, sizes=sizes, expected=expected, inputs=inputs if has_more else ())


def _storage(stored: StoredTensor, tensor: Descriptor) -> Bytes:
    """A dump's payload is the storage, whatever its label, and may be longer than that."""
    dumped = stored.format is not None and not stored.logical and stored.widened_from is None
    if dumped and stored.size >= tensor.nbytes and tensor.format is stored.format:
        return stored.payload()[: tensor.nbytes]
    return storage_for(stored, tensor)


def tensors_in(path: Path, remarks: Remarks) -> dict[str, StoredTensor]:
    """The tensors of a file or a folder, under names that do not change from run to run."""
    every = _in_folder(path, remarks) if path.is_dir() else _in_file(open_file(path), remarks)
    found, seen = {}, Counter[str]()
    for name, tensor in every:
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = tensor
    if not found:
        raise InputError(f"{path} holds no tensors")
    return found


def _in_file(file: TensorFile, remarks: Remarks) -> Iterator[tuple[str, StoredTensor]]:
    remarks.note(file)
    remarks.incomplete |= file.damage is not None
    return ((tensor.name, tensor) for tensor in file.tensors if tensor.role in TENSOR_ROLES)


def _in_folder(folder: Path, remarks: Remarks) -> Iterator[tuple[str, StoredTensor]]:
    remarks.note_tree(tree := read_tree(folder))
    (calls, others, _), seen = tree, Counter[str | None]()
    remarks.incomplete |= remarks.lost_tensors or any(call.unreadable for call in calls)
    listed = {file.path.parent for file in others if file.kind == "msprobe"}
    for file in others:
        if file.path.suffix not in _NOT_TENSORS and file.path.parent.parent not in listed:
            yield from _by_path(folder, file, list(_in_file(file, remarks)))
    # A dump's file names hold a time and task numbers, so calls go by device and order.
    runs = [run for call in calls for run in ([call] if call.files else call.kernels)]
    for call in sorted(runs, key=lambda call: (Path(call.label).parent, call.origin.time)):
        seen[call.name] += 1
        for file in call.files:
            for name, tensor in _in_file(file, remarks):
                yield f"{call.name or 'kernel'}_{seen[call.name] - 1}/{name}", tensor


def _by_path(
    folder: Path, file: TensorFile, tensors: Sequence[tuple[str, StoredTensor]]
) -> Iterator[tuple[str, StoredTensor]]:
    parts = file.path.parent.relative_to(folder).parts
    inside = Path(*(part for part in parts if not _PROCESS.fullmatch(part)))
    return (((inside / name).as_posix(), tensor) for name, tensor in tensors)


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
