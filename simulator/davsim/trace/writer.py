"""Writes a trace folder."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec

from davsim.model import Bytes, InputError, Run
from davsim.model.ranges import MAX_RANGES

from .atomic import atomic_folder, check_folder, writing
from .lines import MAX_LINE_BYTES
from .reader import MAX_RECORDS, as_read, is_trace, read_record
from .records import (
    CHUNKS_FOLDER,
    RECORDS_FILE,
    End,
    HostWrite,
    Record,
    digest,
    sealed,
    states_of,
)

_OVERLAP_BYTES = 1 << 20
_CHUNK_NAME = re.compile("[0-9a-f]{64}")
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db"}


class Sink(Protocol):
    """Where a recorder puts what it sees."""

    def add(self, record: Record) -> None:
        """Take the next record."""

    def store(self, data: Bytes, sha256: str | None = None) -> str:
        """Keep these bytes, and return their digest. Pass it if it is known."""

    def finish(self, outcome: str) -> None:
        """End the trace with how the run ended, and keep it."""

    def discard(self) -> None:
        """End the trace, and keep nothing of it."""


class MemorySink:
    """Keeps the records, and of the bytes only their digests."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def add(self, record: Record) -> None:
        self.records.append(record)

    def store(self, data: Bytes, sha256: str | None = None) -> str:
        return sha256 or digest(data)

    def finish(self, outcome: str) -> None:
        return None

    def discard(self) -> None:
        self.records.clear()


class TraceWriter:
    """A sink whose folder appears only in `finish`. After one failed write it never does."""

    def __init__(self, path: Path, digest_only: bool = False) -> None:
        self.path, self._digest_only = path, digest_only
        self._steps = 0
        self._stored: set[str] = set()
        self._failure: InputError | None = None
        with ExitStack() as stack, writing(path):
            self._folder = stack.enter_context(atomic_folder(path, _holds_only_a_trace, "a trace"))
            self._lines = stack.enter_context((self._folder / RECORDS_FILE).open("xb"))
            self._stack = stack.pop_all()

    def add(self, record: Record) -> None:
        with self._guard():
            if self._steps >= MAX_RECORDS:
                raise InputError(f"{self.path}: a trace holds at most {MAX_RECORDS} records")
            self._lines.write(self._readable_line(record))
        self._steps += 1

    def _readable_line(self, record: Record) -> bytes:
        """The record's line. Raises if a reader would refuse it, so that no such trace appears."""
        try:
            line = msgspec.json.encode(sealed(as_read(record), self._steps)) + b"\n"
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"a record may be at most {MAX_LINE_BYTES:,} bytes")
            for runs in _never_written(record):
                if sum(count for _, _, count, _ in runs) > MAX_RANGES:
                    raise ValueError(f"a tensor has over {MAX_RANGES:,} never-written ranges")
            read_record(self._steps, line)
        except (msgspec.MsgspecError, ValueError, TypeError, OverflowError) as error:
            kind = record.__struct_config__.tag
            raise InputError(f"{self.path}: a trace cannot hold this {kind}: {error}") from None
        return line

    def store(self, data: Bytes, sha256: str | None = None) -> str:
        if self._digest_only or sha256 in self._stored:
            return sha256 or digest(data)
        draft = self._folder / CHUNKS_FOLDER / "draft"
        with self._guard():
            draft.parent.mkdir(exist_ok=True)
            if sha256 is None and data.size >= _OVERLAP_BYTES:
                with ThreadPoolExecutor(1) as pool:  # Hash while writing.
                    written = pool.submit(draft.write_bytes, data.data)
                    sha256 = digest(data)
                    written.result()
            else:
                draft.write_bytes(data.data)
            sha256 = sha256 or digest(data)
            draft.replace(draft.with_name(sha256))
        self._stored.add(sha256)
        return sha256

    def finish(self, outcome: str) -> None:
        with writing(self.path), self._stack:
            self.add(End(records=self._steps + 1, outcome=outcome))

    def discard(self) -> None:
        with suppress(InputError, OSError), self._stack:
            raise InputError("discarded")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        if self._failure:
            raise self._failure
        try:
            with writing(self.path):
                yield
        except InputError as error:
            self._failure = error
            raise


def _never_written(record: Record) -> list[tuple[Run, ...]]:
    if isinstance(record, HostWrite):
        return [record.unwritten]
    return [state.unwritten for state in states_of(record)]


def check_trace_folder(path: Path) -> None:
    """Raise unless a trace may be written at `path`."""
    check_folder(path, _holds_only_a_trace, "a trace")


def _holds_only_a_trace(folder: Path) -> bool:
    """Anything else in there is the user's, and replacing the folder would lose it."""
    names = {entry.name for entry in folder.iterdir()} - _DESKTOP_LITTER
    chunks = {entry.name for entry in (folder / CHUNKS_FOLDER).glob("*")} - _DESKTOP_LITTER
    ours = names <= {RECORDS_FILE, CHUNKS_FOLDER} and all(map(_CHUNK_NAME.fullmatch, chunks))
    return ours and is_trace(folder)
