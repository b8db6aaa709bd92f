"""Ascend ELF files: core dumps and kernel objects."""

from davsim.model import InputError

from ..record import TensorFile
from ..source import Source
from . import core_dump, kernel_object
from .sections import Elf

_ASCEND, _CORE = 0x1029, 4


def recognises(source: Source) -> bool:
    return source.head.startswith(b"\x7fELF\x02\x01") or source.path.suffix == ".core"


def read(source: Source) -> TensorFile:
    header = source.header(0, 64)
    kind, machine = (int.from_bytes(header[at : at + 2], "little") for at in (16, 18))
    if machine != _ASCEND:
        raise InputError(
            f"this is no Ascend ELF file: its machine is {machine:#x}, not {_ASCEND:#x}"
        )
    return (core_dump.read if kind == _CORE else kernel_object.read)(source, Elf.parse(source))
