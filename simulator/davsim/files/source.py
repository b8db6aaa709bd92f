"""Reading parts of an untrusted file: every length is held against the file first."""

import json
import mmap
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from davsim.model import MAX_RANK, Bytes, DType, Format, InputError, Shape

MAX_HEADER_BYTES = 100 << 20
_MAX_JSON_BYTES = 512 << 20
_MAX_DEPTH, _MAX_ITEMS = 64, 1_000_000
_HEAD_BYTES = 4096
_WORTH_MAPPING_BYTES = 1 << 18  # A mapping holds a file descriptor, and those are few.
NEVER_IN_A_PATH = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
"""NUL, and the surrogates other than those by which Python spells bytes that are not UTF-8."""

_Named = TypeVar("_Named", DType, Format)


class Source(NamedTuple):
    """A file about to be read. `head` is enough to recognise it, and is all of a small one."""

    path: Path
    size: int
    head: bytes

    @classmethod
    def of(cls, path: Path) -> "Source":
        """Read a file's size and head. Raises for a folder, a pipe or a device."""
        check_path(path)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise InputError(f"this is {kind}, where a file is needed")
        with path.open("rb", buffering=0) as file:
            return cls(path, status.st_size, file.read(_HEAD_BYTES))

    def text(self, length: int = _HEAD_BYTES) -> str:
        """The first bytes as text, to recognise a text file by."""
        return self.head[:length].decode(json.detect_encoding(self.head), "replace")

    def header(self, start: int, length: int, limit: int = MAX_HEADER_BYTES) -> bytes:
        """Bytes that describe payloads, as opposed to being one."""
        if start + length > self.size:
            raise InputError(
                f"the header is cut: it ends at byte {start + length:,}, "
                f"but the file has {self.size:,}"
            )
        if length > limit:
            raise InputError(f"the header has {length:,} bytes; the limit is {limit:,}")
        if start + length <= len(self.head):
            return self.head[start : start + length]
        return map_range(self.path, start, length).tobytes()

    def require(self, start: int, length: int) -> None:
        """Raise unless the file holds a payload of this extent."""
        if min(start, length) < 0 or start + length > self.size:
            raise InputError(
                f"the file is cut: a payload ends at byte {start + length:,}, "
                f"but the file has {self.size:,}"
            )

    def loader(self, start: int, length: int) -> Callable[[], Bytes]:
        """A function that maps a payload."""
        self.require(start, length)
        return partial(map_range, self.path, start, length)


def check_path(path: Path) -> None:
    """Raise for a name that no file can have. Names in JSON and in pickles can be any text."""
    found = NEVER_IN_A_PATH.search(str(path))
    if found:
        raise InputError(f"a path cannot hold the character U+{ord(found[0]):04X}")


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


def known(table: type[_Named], spelling: object) -> _Named | None:
    """The dtype or format that a header names, or None: the bytes are of use without it."""
    member = _parsed(table, str(spelling)[:100])
    return member if isinstance(member, table) and member.number >= 0 else None


@lru_cache(maxsize=256)
def _parsed(table: type[DType] | type[Format], spelling: str) -> DType | Format | None:
    try:
        return table.parse(spelling)
    except InputError:
        return None


def file_within(folder: Path, name: str) -> Path | None:
    """The file that another file names, unless it is missing or lies outside the folder."""
    try:
        path = folder / name
        return path if path.is_file() and path.resolve().is_relative_to(folder.resolve()) else None
    except (OSError, ValueError):
        return None


def load_json(source: Source) -> Any:
    """Parse a whole file as JSON."""
    return parse_json(source.header(0, source.size, _MAX_JSON_BYTES))


def parse_json(text: bytes) -> Any:
    """Parse JSON with the standard library, which takes the NaN and Infinity of msprobe."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the JSON is damaged or cut short: {error}") from None


def items_of(item: Any) -> Iterable[tuple[object, Any]]:
    """What a dict, a list or a tuple holds, each with its key or its position."""
    if isinstance(item, dict):
        return item.items()
    return enumerate(item) if isinstance(item, list | tuple) else ()


def leaves(
    root: Any,
    name: str,
    is_leaf: Callable[[Any], bool],
    parts: Callable[[Any], Iterable[tuple[object, Any]]] = items_of,
) -> Iterator[tuple[str, Any]]:
    """The leaves of nested containers in order, each with its dotted path."""
    pending, budget = [(name, root, 0)], _MAX_ITEMS
    while pending:
        name, item, depth = pending.pop()
        if is_leaf(item):
            yield name, item
            continue
        children = list(islice(parts(item), budget + 1))
        budget -= len(children)
        if budget < 0 or (children and depth > _MAX_DEPTH):
            raise InputError(
                f"its contents pass the limit of {_MAX_DEPTH} levels or {_MAX_ITEMS:,} items"
            )
        prefix = f"{name}." if name else ""
        pending += [(f"{prefix}{key}"[:1000], child, depth + 1) for key, child in children[::-1]]
