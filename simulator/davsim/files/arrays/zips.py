"""The members of a zip file, which is what .pt and .npz files are."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from davsim.model import Bytes, InputError

from ..source import Source

SIGNATURE = b"PK\x03\x04"
MAX_EXPANDED_BYTES = 1 << 30
"""Of a compressed member or a broadcast view, neither of which the file's size bounds."""

_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes each member. It ends with the lengths of the name and of the extra fields."""
_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(ValueError, EOFError, OSError, RuntimeError, OverflowError),
)


def first_name(source: Source) -> bytes:
    """The name of the first member, or nothing if the file is no zip."""
    if not source.head.startswith(SIGNATURE) or len(source.head) < _LOCAL_HEADER.size:
        return b""
    length, _ = _LOCAL_HEADER.unpack_from(source.head)
    return source.head[_LOCAL_HEADER.size :][:length]


@contextmanager
def opened(path: Path, what: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip. Damage that shows while it is open is an `InputError` about `what`."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except _ERRORS as error:
        raise InputError(f"{what} is damaged or cut short ({error})") from None


def loader(
    source: Source, member: zipfile.ZipInfo, limit: int = MAX_EXPANDED_BYTES
) -> Callable[[], Bytes]:
    """A function that maps a stored member, or expands a compressed one of up to `limit` bytes."""
    if member.compress_type == zipfile.ZIP_STORED and member.header_offset >= 0:
        lengths = _LOCAL_HEADER.unpack(source.header(member.header_offset, _LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return source.loader(start, member.file_size)
    advice = "save the file again without compression, with torch.save or np.savez"
    if member.file_size > limit:
        raise InputError(
            f"{member.filename} expands to {member.file_size:,} bytes, and the limit is "
            f"{limit:,}; {advice}"
        )
    if member.compress_type != zipfile.ZIP_DEFLATED:
        raise InputError(f"{member.filename} is compressed in an unusual way; {advice}")
    return partial(_expanded, source.path, member)


def _expanded(path: Path, member: zipfile.ZipInfo) -> Bytes:
    with opened(path, str(path)) as archive, archive.open(member) as file:
        return np.frombuffer(file.read(member.file_size), np.uint8, member.file_size)
