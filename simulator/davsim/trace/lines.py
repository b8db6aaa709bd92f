"""JSON Lines files whose first line names a format and its version."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import msgspec

from davsim.model import InputError

MAX_LINE_BYTES = 256 << 20
_HEADER_BYTES = 1 << 16


class _FirstLine(msgspec.Struct):
    format: str
    version: int


@dataclass(frozen=True)
class LineFormat:
    """A kind of JSON Lines file whose header has the keys `format` and `version`."""

    name: str
    version: int
    """The newest that can be read. Versions count from 1."""
    noun: str
    """What messages call such a file."""

    def recognises(self, path: Path) -> bool:
        """Whether the file begins with this format's header, of any version."""
        try:
            if not path.is_file():
                return False
            with _opened(path) as file:
                return self._version_in(file.readline(_HEADER_BYTES)) is not None
        except OSError:
            return False

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number. Raises for another format or version."""
        for index, (number, line) in enumerate(numbered_lines(path)):
            if index == 0:
                self._check_header(path, line)
            yield number, line

    def _check_header(self, path: Path, line: str) -> None:
        version = self._version_in(line)
        if version is None:
            raise InputError(f"{path} is not a {self.noun}: it does not begin with a header")
        if not 1 <= version <= self.version:
            raise InputError(
                f"{path} has {self.noun} format version {version}, and this davsim reads up to "
                f"version {self.version}; upgrade davsim"
            )

    def _version_in(self, line: str) -> int | None:
        try:
            header = msgspec.json.decode(line, type=_FirstLine)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None
        return header.version if header.format == self.name else None


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number from 1."""
    try:
        with _opened(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(f"{path}: a record may be at most {MAX_LINE_BYTES} bytes")
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _opened(path: Path) -> TextIO:
    """A byte that is not UTF-8 spoils only its own line, which then cannot be decoded as JSON."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape", newline="\n")
