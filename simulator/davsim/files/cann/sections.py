"""The sections and functions of an ELF file, as pyelftools finds them."""

import struct
from io import BytesIO
from typing import Any, NamedTuple

from davsim.model import InputError

from ..source import Source

_MAX_ENTRIES = 100_000
_SYMBOL_BYTES = 24
_USER_TYPES = 0x8000_0000


class Section(NamedTuple):
    """One section, and where it lies in the file."""

    name: str
    kind: int | None
    """The type, counted from the first that ELF leaves to vendors. None for a standard type."""
    start: int
    size: int


class Elf(NamedTuple):
    """What davsim uses of an ELF file."""

    sections: list[Section]
    functions: list[str]
    """The global ones."""

    @classmethod
    def parse(cls, source: Source) -> "Elf":
        """Read the tables of sections and symbols. Raises `InputError` if they are damaged."""
        from elftools.elf.elffile import ELFFile

        if source.head[:4] != b"\x7fELF":
            raise InputError("this is no ELF file")
        table, entry_size, count = struct.unpack("<40xQ10xHH2x", source.header(0, 64))
        if table + entry_size * count > source.size:
            raise InputError(
                "the file is cut short: its section table lies at the end, "
                "so nothing in it can be located"
            )
        in_memory = len(source.head) == source.size
        try:
            with BytesIO(source.head) if in_memory else source.path.open("rb") as file:
                elf: Any = ELFFile(file)
                _check_count(elf.num_sections(), "sections")
                found = list(elf.iter_sections())
                functions = [name for section in found for name in _functions(section)]
        except InputError:
            raise
        except Exception as error:  # pyelftools lets many kinds through on a damaged file.
            raise InputError(f"the ELF file is damaged: {error!s:.100}") from None
        sections = [
            Section(s.name, _kind(s["sh_type"]), s["sh_offset"], s["sh_size"]) for s in found
        ]
        return cls(sections, functions)


def _kind(sh_type: int | str) -> int | None:
    return sh_type - _USER_TYPES if isinstance(sh_type, int) else None


def _functions(section: Any) -> list[str]:
    if section["sh_type"] != "SHT_SYMTAB" or section["sh_entsize"] != _SYMBOL_BYTES:
        return []
    _check_count(section.num_symbols(), "symbols")
    return [
        symbol.name
        for symbol in section.iter_symbols()
        if (symbol["st_info"]["bind"], symbol["st_info"]["type"]) == ("STB_GLOBAL", "STT_FUNC")
    ]


def _check_count(count: int, what: str) -> None:
    if count > _MAX_ENTRIES:
        raise InputError(f"it lists {count:,} {what}; the limit is {_MAX_ENTRIES:,}")
