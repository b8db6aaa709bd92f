"""Which files are logs, and their lines."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from davsim.model import InputError, natural_key

from ..calls import Unreadable, files_under
from ..cann.names import is_dump_name, real_name

STANDARD_INPUT = Path("-")
MAX_LINE_CHARS = 1 << 20
"""A longer line is read in parts. CANN's own have at most 1,023 bytes."""

_BLOCK_CHARS = 1 << 16
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_COMPRESSED_LOG = re.compile(r"\.log\b.*\.(gz|bz2|xz|zst|zip)$")
_PLOG_NAME = re.compile(r"plog-\d+_\d+\.log")
_CASE_FILE = re.compile(r'\s*(\[\s*)?\{.*"tensors"\s*:', re.DOTALL | re.IGNORECASE)
# Each begins with plain text, which `re` searches for quickly.
_MARKS = tuple(
    re.compile(pattern)
    for pattern in (
        r"\] [A-Z]+\(\d+,[^\n]{0,80}\):\d{4}-",
        r"call aclnn\w+ failed",
        r"the current working operator name is ",
        r"EZ\d{4}\)?: ",
        r" EXEC_NPU_CMD",
    )
)


def is_log(path: Path) -> bool:
    """Whether a file holds a line of CANN's or of torch_npu's, anywhere, and is no case file.

    A pipe cannot be read twice, so only standard input is taken for a log unseen.
    """
    if path == STANDARD_INPUT:
        return True
    if not path.is_file():
        return False
    if _PLOG_NAME.fullmatch(path.name):
        return True
    if _COMPRESSED_LOG.search(path.name):  # In a folder, its refusals must not go unseen.
        raise InputError(f"{path} is a compressed log: unpack it first")
    with _opened(path) as text:
        head = _block(text)
        if _CASE_FILE.match(head):
            return False
        is_binary = "\0" in head and ".log" not in path.suffixes
        rest = () if is_binary else iter(partial(_block, text), "")
        return any(mark.search(block) for block in chain([head], rest) for mark in _MARKS)


def _block(text: IO[str]) -> str:
    """Read whole lines, so that no mark is cut in two."""
    return _plain(text.read(_BLOCK_CHARS) + text.readline(MAX_LINE_CHARS))


def _plain(text: str) -> str:
    """Remove the colours of a terminal, and the no-break spaces of text copied from a web page."""
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return text.replace("\xa0", " ")


def survey(folder: Path) -> tuple[bool, list[Path]]:
    """Return whether a folder holds files of a dump, and the logs in it."""
    has_dump, logs = False, []
    for found in files_under(folder):
        if isinstance(found, Unreadable):
            if ".log" in found.path.suffixes:  # Its refusals must not go unseen.
                raise InputError(found.message)
        elif is_dump_name(real_name(found)):
            has_dump = True
        elif is_log(found):
            logs.append(found)
    return has_dump, logs


def in_reading_order(paths: Iterable[Path]) -> list[Path]:
    """Put each process's plog files first, oldest first, and then the rest as given.

    A call may go on in the next plog file, and an exception follows the call that raised it.
    """
    distinct = list(dict.fromkeys(paths))
    plogs = [path for path in distinct if _PLOG_NAME.fullmatch(path.name)]
    plogs.sort(key=lambda path: (path.parent, natural_key(path.name)))
    return list(dict.fromkeys([*plogs, *distinct]))


def lines_of(path: Path) -> Iterator[str]:
    """Read the lines of a file or of standard input. Bytes that are not text are replaced."""
    with _opened(path) as text:
        yield from map(_plain, iter(partial(text.readline, MAX_LINE_CHARS), ""))


def name_of(path: Path) -> str:
    """What messages call a log."""
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    try:
        is_ours = path != STANDARD_INPUT
        if not is_ours and sys.stdin is None:
            raise InputError("standard input is closed")
        with open(path if is_ours else sys.stdin.fileno(), "rb", closefd=is_ours) as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            yield io.TextIOWrapper(file, encoding, errors="replace")
    except OSError as error:
        raise InputError(f"{name_of(path)}: {error.strerror}") from None
