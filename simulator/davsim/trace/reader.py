"""Reads a trace folder. It needs no plugin, and follows no name out of the folder."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from davsim.model import Bytes, InputError, Soc

from .lines import LineFormat, numbered_lines
from .records import (
    CHUNKS_FOLDER,
    FORMAT,
    KERNEL_ERROR,
    RECORDS_FILE,
    VERSION,
    CallRecord,
    End,
    Ending,
    FaultRecord,
    Header,
    LaunchRecord,
    Record,
    Result,
    digest,
    seal_of,
    sealed,
)

MAX_RECORDS = 10_000_000

_TRACE = LineFormat(FORMAT, VERSION, "trace")
_decode = msgspec.json.Decoder(Record).decode


class DamagedTrace(InputError):
    """A record or a chunk is not as it was written."""


@dataclass(frozen=True)
class TracedCall:
    """A call, the launches that it made, and how it ended."""

    index: int
    record: CallRecord
    launches: tuple[LaunchRecord, ...]
    ending: Ending

    @property
    def result(self) -> Result | None:
        """The record of its outputs. None if it did not run."""
        return self.ending if isinstance(self.ending, Result) else None

    @property
    def verdict(self) -> str:
        """How the call ended: `ok`, `refused`, `fault`, `not-modelled`, or `error` in a kernel."""
        if isinstance(self.ending, Result):
            return "ok"
        if not isinstance(self.ending, FaultRecord):
            return "refused"
        return "error" if self.ending.message.startswith(KERNEL_ERROR) else self.ending.kind


@dataclass(frozen=True)
class Trace:
    """A trace that has been read: its records, and access to its chunks of bytes."""

    path: Path
    header: Header
    records: tuple[Record, ...]
    """Indexed by step. In a damaged trace, those before the damage."""
    damage: str | None = None
    """What is wrong with the record at step `len(records)`."""
    _verified: set[str] = field(default_factory=set, repr=False, compare=False)

    @property
    def soc(self) -> Soc:
        """The part that the run was made on."""
        return Soc.named(self.header.soc, self.header.vector_cores)

    @property
    def outcome(self) -> str | None:
        """How the run ended, such as `completed` or `crashed`. None without an end record."""
        last = self.records[-1]
        return last.outcome if isinstance(last, End) else None

    @cached_property
    def calls(self) -> tuple[TracedCall, ...]:
        """Each call that has an ending. Its place here is its number."""
        calls: list[TracedCall] = []
        started: CallRecord | None = None
        launches: list[LaunchRecord] = []
        for record in self.records:
            if isinstance(record, CallRecord):
                started, launches = record, []
            elif isinstance(record, LaunchRecord):
                launches.append(record)
            elif isinstance(record, Ending) and started:
                calls.append(TracedCall(len(calls), started, tuple(launches), record))
                started = None
        return tuple(calls)

    def call(self, number: int) -> TracedCall:
        """The call with this number, from 0."""
        if not 0 <= number < len(self.calls):
            raise InputError(
                f"{self.path} has no call {number}; it has {len(self.calls)}, numbered from 0"
            )
        return self.calls[number]

    def chunk(self, sha256: str) -> Bytes:
        """The bytes with this digest, mapped read-only and checked against it."""
        if self.header.digest_only:
            raise InputError(f"{self.path} is a digest-only trace: it holds no tensor bytes")
        path = self.path / CHUNKS_FOLDER / sha256
        if not _is_file_in(path, self.path):
            raise DamagedTrace(f"{self.path}: chunk {sha256} is missing")
        try:
            size = path.stat().st_size
            data = np.asarray(np.memmap(path, mode="r")) if size else np.empty(0, np.uint8)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        if sha256 not in self._verified and digest(data) != sha256:
            raise DamagedTrace(f"{self.path}: chunk {sha256} was changed")
        self._verified.add(sha256)
        return data


def is_trace(path: Path) -> bool:
    """Whether this is a trace folder, or the `trace.jsonl` in one."""
    try:
        _, first = next(numbered_lines(_records_file(_folder_of(path))), (0, ""))
    except InputError:
        return False
    return FORMAT in first  # A trace with a damaged header is still a trace.


def read_trace(path: Path | str, *, salvage: bool = False) -> Trace:
    """Read and check every record. With `salvage`, stop at damage and report it in the result."""
    folder = _folder_of(Path(path))
    file = _records_file(folder)
    if any(islice(_TRACE.lines(file), MAX_RECORDS, None)):
        raise InputError(f"{folder}: a trace holds at most {MAX_RECORDS} records")
    records: list[Record] = []
    damage: str | None = "the end record is missing"
    for step, (_, line) in enumerate(_TRACE.lines(file)):
        try:
            if damage is None:
                raise ValueError("it follows the end record")
            records.append(read_record(step, line))
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            damage = f"the record cannot be trusted: {error}"
            break
        if isinstance(records[-1], End):
            damage = None
    header = records[0] if records else None
    if not isinstance(header, Header) or (damage and not salvage):
        raise DamagedTrace(f"{folder} is damaged at step {len(records)}: {damage or 'no header'}")
    return Trace(folder, header, tuple(records), damage)


def read_record(step: int, line: bytes | str) -> Record:
    """The record on the line of a step. Raises `ValueError` if it cannot be trusted."""
    record: Record = _decode(line)
    if record.step != step:
        raise ValueError(f"it is that of step {record.step}, so one is missing or out of order")
    if sealed(record, step).seal != record.seal and _seal_as_written(line) != record.seal:
        raise ValueError("it was changed after it was written")
    if isinstance(record, LaunchRecord) and not record.writes:
        raise ValueError("it is a launch that writes nothing")
    return record


def as_read(record: Record) -> Record:
    """Return a record as a reader gets it back.

    An empty tuple is left out of a line only if it is `()` itself, and Python 3.10 has others.
    """
    copy: Record = _decode(msgspec.json.encode(record))
    return copy


def _seal_as_written(line: bytes | str) -> str:
    """Return the seal of a line's own keys. A stored trace may state a list that is empty."""
    fields = msgspec.json.decode(line)
    return seal_of({key: fields[key] for key in fields.keys() - {"seal", "label"}})


def _folder_of(path: Path) -> Path:
    return path.parent if path.name == RECORDS_FILE else path


def _is_file_in(path: Path, folder: Path) -> bool:
    return path.is_file() and path.resolve().is_relative_to(folder.resolve())


def _records_file(folder: Path) -> Path:
    path = folder / RECORDS_FILE
    try:
        if _is_file_in(path, folder):
            return path
        problem = f"it holds no {RECORDS_FILE}" if folder.exists() else "it does not exist"
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    raise InputError(f"{folder} is not a trace: {problem}")
