"""What a trace, a dump, an ELF file or a tensor file holds."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeGuard

import msgspec

from davsim.crosscheck.history import History, TracedTensor
from davsim.crosscheck.names import CallId, op_named, op_of
from davsim.crosscheck.runs.dumps import in_order
from davsim.crosscheck.runs.filters import (
    DUMPED_VERDICTS,
    TRACED_VERDICTS,
    CallFilter,
    Choices,
    Row,
)
from davsim.files import (
    DumpedCall,
    Origin,
    StoredTensor,
    TensorFile,
    Unreadable,
    calls_in,
    files_under,
    group_by_call,
    open_file,
    try_open,
)
from davsim.model import DavsimError, InputError, Shape
from davsim.trace import RECORDS_FILE, TracedCall, is_trace, read_trace

from .exit_status import ExitStatus, Judged
from .verify import verify

_FEW_FILES, _MOST_FILES = 16, 100
_LOCK_NAME = re.compile(r"[._-]lock$", re.IGNORECASE)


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
    call: int | None = None
    """For a file of a dump, the number of its modelled call among all that were inspected."""

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.UNJUDGED if self.error else ExitStatus.FINE


def inspect(
    path: Path | str,
    *,
    digests: bool = True,
    op: Choices = None,
    call: Choices = None,
    verdict: Choices = None,
) -> Inspected:
    """List what a file, a trace or a dump folder holds. Without `digests`, no payload is read.

    A trace and a dump have their calls under `details["calls"]`. Of those, `op` keeps the ones
    with a part of a name, `call` those with some numbers, and `verdict` those that ended one way.
    """
    path, wanted = Path(path), CallFilter.of(op, call, verdict)
    if _is_trace_folder(path):
        return _trace(path, wanted)
    if path.is_dir():
        dump = _Dump.of([try_open(each) for each in files_under(path)], wanted)
        if dump.listing:
            return msgspec.structs.replace(dump.listing, path=str(path))
    if wanted:
        raise InputError(f"{path} is no trace and no dump folder, so it has no calls to filter")
    return _file(open_file(path), digests)


def inspect_all(
    found: Iterable[Path | Unreadable],
    *,
    digests: bool = True,
    wanted: CallFilter | None = None,
    list_calls: bool = False,
    fold_calls: bool = False,
    fold_others: bool = False,
) -> Iterator[Inspected]:
    """Inspect each file. One that cannot be read gets an `error`, and stops no other.

    `list_calls` adds a result that lists the dumped calls. Where there are many files,
    `fold_calls` leaves out those of the calls, and `fold_others` only counts most of the rest.
    A damaged file is never left out.
    """
    wanted = wanted or CallFilter()
    opened = [each if _is_trace_folder(each) else try_open(each) for each in found]
    files = [each for each in opened if not isinstance(each, Path)]
    dump = _Dump.of(files, wanted)
    are_plain_files = all(isinstance(each, TensorFile) for each in opened)
    if wanted and dump.listing is None and are_plain_files:
        raise InputError("there is no trace and no dumped call here, so there is nothing to filter")
    hidden = {file.path for file in files} - dump.kept.keys() if wanted else set()
    if fold_calls and len(dump.paths - hidden) > _FEW_FILES:
        hidden |= dump.paths
    listing = dump.listing if list_calls and (len(files) > 1 or wanted) else None
    if listing and hidden:  # It stands for the files, so it comes first.
        yield listing
    shown, left_out = 0, Counter[str]()
    for each in opened:
        if isinstance(each, Path):
            yield _readable(each, partial(_trace, each, wanted))
        elif isinstance(each, Unreadable):
            yield Inspected(path=str(each.path), kind=None, error=each.message)
        elif not each.damage and each.path in hidden:
            continue
        elif not each.damage and fold_others and shown >= _MOST_FILES:
            left_out[each.kind] += 1
        else:
            shown += 1
            yield _readable(each.path, partial(_file, each, digests, dump.kept.get(each.path)))
    if left_out:
        yield Inspected(path="", kind="more files", details=dict(left_out))
    if listing and not hidden:
        yield listing


def _is_trace_folder(found: Path | Unreadable) -> TypeGuard[Path]:
    if isinstance(found, Unreadable):
        return False
    return (found.name == RECORDS_FILE or found.is_dir()) and is_trace(found)


def _readable(path: Path, read: Callable[[], Inspected]) -> Inspected:
    try:
        return read()
    except DavsimError as error:
        return Inspected(path=str(path), kind=None, error=str(error))


def inspectable(paths: Iterable[Path | str]) -> list[Path | Unreadable]:
    """The files and traces under some paths. A trace counts as one."""
    found: list[Path | Unreadable] = []
    for path in map(Path, paths):
        files = [each for each in files_under(path) if each == path or not _is_lock(each)]
        records = (each for each in files if isinstance(each, Path) and each.name == RECORDS_FILE)
        traces = {each.parent for each in records if is_trace(each)}
        for each in files:
            if isinstance(each, Unreadable) or not traces or traces.isdisjoint(each.parents[:2]):
                found.append(each)
            elif each.name == RECORDS_FILE:
                found.append(each.parent)
    return found


def _is_lock(found: Path | Unreadable) -> bool:
    """Whether this is one of the empty files with which compilers lock a kernel cache."""
    if isinstance(found, Unreadable) or not _LOCK_NAME.search(found.name):
        return False
    try:
        return found.stat().st_size == 0
    except OSError:  # Its compiler has finished meanwhile.
        return True


class _Dump(NamedTuple):
    """The dumped calls among some files."""

    listing: Inspected | None
    """None if there is no dumped call, modelled or not."""
    paths: set[Path]
    """The files of all of them."""
    kept: dict[Path, int]
    """For each file of a modelled call that the filter keeps, that call's number."""

    @classmethod
    def of(cls, files: Sequence[TensorFile | Unreadable], wanted: CallFilter) -> "_Dump":
        by_path = {file.path: file for file in files}
        dump = []
        for group in group_by_call(by_path):
            dump += calls_in([by_path[path] for path in group if isinstance(path, Path)])
        paths = {path for call in dump for path in call.paths}
        if not any(call.name or call.files for call in dump):
            return cls(None, set(), {})
        wanted.require_verdicts("dump", DUMPED_VERDICTS)
        calls = in_order(dump)
        verdicts = _verdicts(paths) if wanted.verdicts else {}
        rows = [_dumped_row(number, call, verdicts) for number, call in enumerate(calls)]
        rows = list(filter(wanted.keeps, rows))
        unknown = (call for call in dump if call.name and not op_named(call.name))
        others = Counter(op_of(call) for call in unknown if not call.origin.after_fault)
        listing = Inspected(
            path=_common_folder(dump),
            kind="dump",
            details={"calls": rows, "call_count": len(calls), "not_modelled": dict(others)},
            synthetic=any(part.origin.synthetic for call in dump for part in (call, *call.kernels)),
        )
        kept = {path: row["call"] for row in rows for path in calls[row["call"]].paths}
        return cls(listing, paths, kept)


def _common_folder(dump: Sequence[DumpedCall]) -> str:
    folders = {call.device for call in dump}
    if len({folder.is_absolute() for folder in folders}) > 1:
        folders = {folder.absolute() for folder in folders}
    return os.path.commonpath(folders) or "."


def _verdicts(paths: Iterable[Path]) -> dict[CallId, str]:
    """What `verify` says of each call. Files that cannot be read leave theirs skipped."""
    result = verify(sorted(path for path in paths if path.is_file()))
    return {CallId(call.path, call.time): call.verdict for call in result.calls}


def _dumped_row(number: int, call: DumpedCall, verdicts: Mapping[CallId, str]) -> Row:
    found = [verdicts.get(CallId.of(part)) for part in (call, *call.kernels)]
    verdict = "mismatch" if "mismatch" in found else found[0] or "skipped"
    outputs = [each for part in (call, *call.kernels[-1:]) for each in part.sides()[1]]
    return {
        "call": number,
        "op": op_of(call),
        "verdict": verdict if verdicts else None,
        "path": call.label,
        "output": _brief(outputs[0].dtype, outputs[0].shape) if outputs else None,
    }


def _brief(dtype: object, shape: Shape | None) -> str:
    """A tensor in a few letters, such as `BF16 4x128`."""
    return f"{dtype or '?'} {'x'.join(map(str, shape or ()))}".strip()


def _file(file: TensorFile, digests: bool, call: int | None = None) -> Inspected:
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
        call=call,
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


def _trace(path: Path, wanted: CallFilter) -> Inspected:
    wanted.require_verdicts("trace", TRACED_VERDICTS)
    trace = read_trace(path, salvage=True)
    history, header, steps = History(trace), trace.header, len(trace.records)
    rows = list(filter(wanted.keeps, map(_traced_row, trace.calls)))
    tensors = [each for row in rows for each in history.tensors_of(trace.calls[row["call"]])]
    return Inspected(
        path=str(trace.path),
        kind="trace",
        tensors=tuple(_traced(history, tensor) for tensor in tensors),
        details={
            "version": header.version,
            "soc": header.soc,
            "vector_cores": header.vector_cores,
            "digest_only": header.digest_only,
            "steps": steps,
            "outcome": trace.outcome,
            "calls": rows,
            "call_count": len(trace.calls),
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


def _traced_row(call: TracedCall) -> Row:
    record = call.record
    outputs = [state.descriptor for state in record.outputs.values()]
    return {
        "call": call.index,
        "label": record.label,
        "verdict": call.verdict,
        "rule": getattr(call.ending, "rule", None),
        "mode": record.mode,
        "output": _brief(outputs[0].dtype, outputs[0].shape) if outputs else None,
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
