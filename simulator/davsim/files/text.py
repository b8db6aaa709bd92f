"""Text files in the encodings that editors and shells really write."""

import codecs
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from davsim.model import InputError

MAX_TEXT_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            too_long = path.stat().st_size > limit
            data = b"" if too_long else _read_up_to(file, limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if too_long or len(data) > limit:
        raise InputError(f"{path}: a text file may hold at most {limit} bytes")
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not {encoding.removesuffix('-sig').upper()} text; "
            "if this is a text file, save it as UTF-8"
        ) from None


def _read_up_to(file: BinaryIO, count: int) -> bytes:
    # One read(count) would reserve all of `count` first.
    blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
    return b"".join(islice(blocks, count // _BLOCK_BYTES + 1))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Our formats begin with an ASCII character, so a zero byte beside it means UTF-16.
    if data[:2].count(0) == 1:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"
