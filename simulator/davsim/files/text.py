"""Text files in the encodings that editors and shells really write."""

import json
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from davsim.model import InputError

from .source import check_path

MAX_TEXT_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with or without a byte-order mark."""
    try:
        check_path(path)
        with path.open("rb") as file:
            too_long = path.stat().st_size > limit
            data = b"" if too_long else _read_up_to(file, limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if too_long or len(data) > limit:
        raise InputError(f"{path}: a text file may hold at most {limit} bytes")
    encoding = json.detect_encoding(data)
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
