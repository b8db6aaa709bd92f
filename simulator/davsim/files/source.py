"""Reading parts of an untrusted file: every length is held against the file first."""

import mmap
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.model import MAX_RANK, Bytes, InputError, Shape

MAX_HEADER_BYTES = 100 << 20
"""The longest header or JSON part of any file type."""
_WORTH_MAPPING_BYTES = 1 << 18  # A mapping holds a file descriptor, and those are few.


class Source(NamedTuple):
    """A file about to be read. `head` is enough to recognise it, and is all of a small one."""

    path: Path
    size: int
    head: bytes

    def header(self, start: int, length: int) -> bytes:
        """Bytes that describe payloads, as opposed to being one."""
        if start + length > self.size:
            raise InputError(
                f"the header is cut: it ends at byte {start + length:,}, "
                f"but the file has {self.size:,}"
            )
        if length > MAX_HEADER_BYTES:
            raise InputError(f"the header has {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
        if start + length <= len(self.head):
            return self.head[start : start + length]
        return map_range(self.path, start, length).tobytes()

    def loader(self, start: int, length: int) -> Callable[[], Bytes]:
        if min(start, length) < 0 or start + length > self.size:
            raise InputError(
                f"the file is cut: a payload ends at byte {start + length:,}, "
                f"but the file has {self.size:,}"
            )
        return partial(map_range, self.path, start, length)


def map_range(path: Path, start: int, length: int) -> Bytes:
    """A read-only array over part of a file. The mapping lasts as long as the array."""
    try:
        with path.open("rb", buffering=0) as file:
            if length < _WORTH_MAPPING_BYTES:
                file.seek(start)
                return np.frombuffer(file.read(length), np.uint8, length)
            lead = start % mmap.ALLOCATIONGRANULARITY
            mapping = mmap.mmap(
                file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=start - lead
            )
            return np.frombuffer(mapping, np.uint8, length, lead)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{path} became shorter while it was being read") from None


def checked_shape(sizes: object) -> Shape:
    """A shape from a header."""
    if not isinstance(sizes, Iterable) or isinstance(sizes, str | dict):
        raise InputError(f"{sizes!r:.80} is not a shape")
    shape = tuple(sizes)
    if len(shape) > MAX_RANK:
        raise InputError(f"a shape has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise InputError(f"{list(shape)!r:.80} is not a shape")
    return shape
