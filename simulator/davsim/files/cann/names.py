"""What the name of a dump file says. The op type is recorded nowhere else."""

import re
from functools import lru_cache
from pathlib import Path

from davsim.model import InputError

from ..source import file_within
from ..text import read_text

_DUMP_NAME = re.compile(r"[^.]+\..*\.\d+\.(?P<time>\d{16,17})(?:\.4(?:\.\d+){3})?(?:\.csv)?")
_MAPPING_ROW = re.compile(r'[ "]*(\d+(?:\.csv)?)[ "]*[,;\t](.+)')
_LOCAL_TIME_DIGITS = 17


def real_name(path: Path) -> str:
    """The file's name, or the one in mapping.csv where that was too long for the file system."""
    number = path.name.removesuffix(".csv")
    mapping = file_within(path.parent, "mapping.csv") if number.isdecimal() else None
    if mapping is None:
        return path.name
    status = mapping.stat()
    names = _mapping(mapping.absolute(), status.st_mtime_ns, status.st_size)
    return names.get(path.name) or names.get(number) or path.name


def is_dump_name(name: str) -> bool:
    """Whether a file is named as CANN names its dumps."""
    return _DUMP_NAME.fullmatch(name) is not None


def op_type_in(name: str) -> str | None:
    """The op type in a dump's name. None for a renamed file, and for a brief exception dump."""
    op_type, *rest = name.split(".")
    return op_type if len(rest) > 1 and op_type != "exception_info" else None


def op_name_in(name: str) -> str | None:
    """The op's own name, which follows its type."""
    return name.split(".")[1] if op_type_in(name) else None


def time_in(name: str) -> int:
    """The time stamp in a dump's name, or 0."""
    match = _DUMP_NAME.fullmatch(name)
    return int(match["time"]) if match else 0


def names_a_fault(name: str) -> bool:
    """Whether the name is an exception dump's. Those are stamped with the local time."""
    return name.startswith("exception_info.") or len(str(time_in(name))) == _LOCAL_TIME_DIGITS


def dump_file_name(op_type: str, op_name: str, task: int, stream: int, time: int) -> str:
    """Name a dump file as CANN does. Characters that are unsafe in a name become `_`."""
    words = (re.sub(r"[^\w-]", "_", word)[:100] for word in (op_type, op_name))
    return ".".join([*words, str(task), str(stream), str(time)])


@lru_cache(maxsize=16)
def _mapping(path: Path, *version: int) -> dict[str, str]:
    try:
        rows = [_MAPPING_ROW.match(line[:4096]) for line in read_text(path).splitlines()]
    except InputError:
        return {}
    return {row[1]: row[2].strip(' \t",;') for row in rows if row}
