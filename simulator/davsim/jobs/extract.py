"""Takes one tensor out of a trace, a dump folder or any tensor file."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from davsim.crosscheck.history import History
from davsim.crosscheck.runs.dumps import named_in
from davsim.files import StoredTensor, open_file, storage_for
from davsim.model import Bytes, Descriptor, InputError, Layout, widen
from davsim.trace import is_trace, save_array

from .replay import replay


class Extracted(msgspec.Struct, frozen=True):
    """The file that `extract` wrote, and the tensor in it."""

    path: str
    name: str
    descriptor: Descriptor | None
    logical: bool
    """Whether the file has the view's values, and not the storage's bytes."""


def extract(
    source: Path | str,
    name: str | None,
    output: Path | str,
    *,
    step: int | None = None,
    dtype: str | None = None,
    shape: Iterable[int] | str | None = None,
    format: str | None = None,
    c0_axis: int | None = None,
) -> Extracted:
    """Write the logical values to a `.npy` file, or the storage bytes to a file of any other name.

    Values that NumPy has no dtype for are widened exactly. `step` takes a trace's tensor as it was
    at that step. The last four arguments supply what a file does not record.
    """
    source, output = Path(source), Path(output)
    logical = output.suffix.lower() == ".npy"
    described = (dtype, shape, format) != (None, None, None)
    tensor: Descriptor | None = None
    if output.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{output} would change {source}; write it somewhere else")
    if is_trace(source):
        if described:
            raise InputError(
                "a trace describes its tensors: leave out --dtype, --shape and --format"
            )
        name, tensor, storage = _from_trace(source, name, step)
    elif step is not None:
        raise InputError(f"--step needs a trace, and {source} is not one")
    else:
        name, stored = _stored(source, name)
        storage = stored.payload()
        if logical or described:
            tensor = stored.descriptor(dtype, shape, format)
            storage = storage_for(stored, tensor)
    if tensor and c0_axis:
        tensor = tensor.replace(c0_axis=c0_axis)
    if tensor and logical:
        _require_logical_shape(tensor)
        save_array(output, widen(Layout.of(tensor).read(storage, tensor.dtype), tensor.dtype))
    else:
        save_array(output, storage)
    return Extracted(str(output), name, tensor, logical)


def _stored(source: Path, name: str | None) -> tuple[str, StoredTensor]:
    """A tensor of a file, or of a call in a dump folder, and what to call it."""
    if source.is_dir():
        call, bare = named_in(source, name)
        return f"{call.number}:{bare}", call.tensor(bare)
    stored = open_file(source).tensor(name)
    return stored.name, stored


def _require_logical_shape(tensor: Descriptor) -> None:
    if tensor.format.is_nz and tensor.shape == tensor.storage_shape:
        raise InputError(
            f"the file has only the storage shape of {tensor}: give the logical one with --shape, "
            "or extract the bytes to a .bin file"
        )


def _from_trace(source: Path, name: str | None, step: int | None) -> tuple[str, Descriptor, Bytes]:
    history = History(source)
    tensor = history.find(name or "")
    if step is None:
        return tensor.label, tensor.descriptor, history.storage(tensor)
    replayed = replay(history.trace, until=step)
    if not replayed.result.equal:
        raise InputError(f"{source} does not replay up to step {step}: {replayed.result.message}")
    if tensor.label not in replayed.tensors:
        raise InputError(f"{tensor.label} is not in GM at step {step}")
    return tensor.label, tensor.descriptor, replayed.tensors[tensor.label].raw()
