"""What a trace, a dump, an ELF file or a tensor file holds."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from davsim.crosscheck.history import History, TracedTensor
from davsim.files import Origin, StoredTensor, TensorFile, Unreadable, files_under, open_file
from davsim.model import DavsimError, Shape
from davsim.trace import RECORDS_FILE, TracedCall, is_trace, read_trace

from .exit_status import ExitStatus, Judged


class InspectedTensor(msgspec.Struct, frozen=True, kw_only=True):
    """One tensor of an inspected file.

    dtype, format and shape are the file's own words, also where it has no real ones to give.
    """

    name: str
    role: str
    dtype: str | None
    format: str | None
    shape: Shape | None
    size: int
    sha256: str | None
    """Of the payload as stored. None where the file holds no bytes."""
    address: int | None = None
    note: str | None = None
    details: dict[str, object] = {}


class Placement(NamedTuple):
    """Where a tensor lies in GM."""

    name: str
    address: int
    size: int


class Inspected(Judged, frozen=True, kw_only=True):
    """What one file or trace holds, or why it cannot be read."""

    path: str
    kind: str | None
    """None for a file that cannot be read at all."""
    tensors: tuple[InspectedTensor, ...] = ()
    details: dict[str, object] = msgspec.field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    error: str | None = None
    synthetic: bool = False

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.UNJUDGED if self.error else ExitStatus.FINE


def inspect(path: Path | str, *, digests: bool = True) -> Inspected:
    """List what one file or trace holds. Without `digests`, no payload is read."""
    path = Path(path)
    if (path.name == RECORDS_FILE or path.is_dir()) and is_trace(path):
        return _trace(path)
    return _file(open_file(path), digests)


def inspect_all(found: Iterable[Path | Unreadable], *, digests: bool = True) -> Iterator[Inspected]:
    """Inspect each file. One that cannot be read gets an `error`, and stops no other."""
    for each in found:
        if isinstance(each, Unreadable):
            yield Inspected(path=str(each.path), kind=None, error=each.message)
            continue
        try:
            yield inspect(each, digests=digests)
        except DavsimError as error:
            yield Inspected(path=str(each), kind=None, error=str(error))


def inspectable(paths: Iterable[Path | str]) -> list[Path | Unreadable]:
    """The files and traces under some paths. A trace counts as one."""
    found: list[Path | Unreadable] = []
    for path in map(Path, paths):
        files = list(files_under(path))
        records = (each for each in files if isinstance(each, Path) and each.name == RECORDS_FILE)
        traces = {each.parent for each in records if is_trace(each)}
        for each in files:
            if isinstance(each, Unreadable) or not traces or traces.isdisjoint(each.parents[:2]):
                found.append(each)
            elif each.name == RECORDS_FILE:
                found.append(each.parent)
    return found


def _file(file: TensorFile, digests: bool) -> Inspected:
    origin = file.origin or Origin()
    facts = {
        "op_type": origin.op_type,
        "op_name": origin.op_name,
        "kernel": origin.kernel,
        "dump_time": origin.time,
        "tiling_keys": origin.tiling_keys,
    }
    return Inspected(
        path=str(file.path),
        kind=file.kind,
        tensors=tuple(_stored(tensor, digests) for tensor in file.tensors),
        details={key: value for key, value in facts.items() if value} | dict(file.details),
        warnings=file.warnings,
        error=file.damage and f"{file.path}: {file.damage}",
        synthetic=origin.synthetic,
    )


def _stored(tensor: StoredTensor, digests: bool) -> InspectedTensor:
    details = {
        "original_shape": tensor.original_shape,
        "element_shape": tensor.element_shape if tensor.packed_axis else None,
        "widened_from": tensor.widened_from,
        "arg_index": tensor.arg_index,
        **(tensor.stated or {}),
    }
    dtype, format, shape = (details.pop(key, None) for key in ("dtype", "format", "shape"))
    return InspectedTensor(
        name=tensor.name,
        role=tensor.role,
        dtype=_text(tensor.dtype or dtype),
        format=_text(tensor.format if tensor.format and tensor.format.number >= 0 else format),
        shape=shape if isinstance(shape, tuple) else tensor.shape,
        size=tensor.size,
        sha256=tensor.sha256() if digests else None,
        address=tensor.address,
        note=tensor.note,
        details={key: value for key, value in details.items() if value is not None},
    )


def _text(name: object) -> str | None:
    return None if name is None else str(name)


def _trace(path: Path) -> Inspected:
    history = History(trace := read_trace(path, salvage=True))
    header, steps = trace.header, len(trace.records)
    return Inspected(
        path=str(trace.path),
        kind="trace",
        tensors=tuple(_traced(history, tensor) for tensor in history.tensors),
        details={
            "version": header.version,
            "soc": header.soc,
            "vector_cores": header.vector_cores,
            "digest_only": header.digest_only,
            "steps": steps,
            "outcome": trace.outcome,
            "calls": [_call(call) for call in trace.calls],
        },
        error=trace.damage and f"{trace.path} is damaged at step {steps}: {trace.damage}",
    )


def _traced(history: History, tensor: TracedTensor) -> InspectedTensor:
    view = tensor.descriptor
    return InspectedTensor(
        name=tensor.label,
        role="output" if tensor.is_output else "input",
        dtype=str(view.dtype),
        format=str(view.format),
        shape=view.shape,
        size=view.nbytes,
        sha256=tensor.state.sha256,
        address=history.address(tensor),
        details={
            "strides": view.strides,
            "offset": view.offset,
            "storage_shape": view.storage_shape,
            "c0_axis": view.c0_axis,
        },
    )


def _call(call: TracedCall) -> dict[str, object]:
    record = call.record
    return {
        "step": record.step,
        "op": record.op,
        "flow": record.flow,
        "attrs": record.attrs,
        "quirks": [quirk.rule for quirk in record.quirks],
        "launches": [
            {"step": each.step, "kernel": each.kernel, "via": each.via, "tiling": each.tiling}
            for each in call.launches
        ],
        "problem": getattr(call.ending, "message", None),
    }
