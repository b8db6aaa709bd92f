"""A compiled kernel: its variants, their tiling keys and their arguments. The code is not read."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from davsim.model import InputError

from ..record import Origin, TensorFile
from ..source import Source
from .kernel_json import tiling_key_in
from .schema import argument_role
from .sections import Elf

_MAX_META_BYTES = 1 << 20
_CORE_TYPE, _CORE_RATIO, _ARGUMENTS, _VECTOR_STYLE, _TILING_KEY = 1, 3, 4, 12, 14
_ARGUMENT, _KEY_UNUSED, _DYNAMIC = 5, 0x80, 2**64 - 1
_CORES = {1: "AI Core", 2: "cube", 3: "vector"} | dict.fromkeys(range(4, 8), "mixed")
_STYLES = {1: "scalar", 2: "SIMD", 3: "SIMT", 4: "SIMD and SIMT"}


def read(source: Source, elf: Elf) -> TensorFile:
    sections = {section.name: section for section in elf.sections}
    variants = []
    for symbol in dict.fromkeys(elf.functions):
        variant: dict[str, Any] = {"symbol": symbol, "tiling_key": tiling_key_in(symbol)}
        section = sections.get(f".ascend.meta.{symbol}")
        if section:
            try:
                variant |= _meta(source.header(section.start, section.size, _MAX_META_BYTES))
            except struct.error:
                raise InputError(f"section {section.name!r:.100} is damaged") from None
        variants.append(variant)
    keys = dict.fromkeys(v["tiling_key"] for v in variants if v["tiling_key"] is not None)
    name = re.sub(r"(_\d+)?(_mix_ai[cv])?$", "", elf.functions[0][:1000]) if variants else None
    return TensorFile(
        path=source.path,
        kind="kernel object",
        tensors=(),
        details={"variants": variants},
        origin=Origin(kernel=name, tiling_keys=tuple(keys)),
    )


def _meta(data: bytes) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for kind, value in _records(data, "<HH", 1):
        number = int.from_bytes(value[:4], "little")
        if kind == _CORE_TYPE:
            facts["core"] = _CORES.get(number, number)
        elif kind == _CORE_RATIO:
            facts["core_ratio"] = list(struct.unpack_from("<HH", value))
        elif kind == _VECTOR_STYLE:
            facts["vector_style"] = _STYLES.get(number, number)
        elif kind == _TILING_KEY and not number & _KEY_UNUSED:
            (facts["tiling_key"],) = struct.unpack_from("<4xQ", value)
        elif kind == _ARGUMENTS:
            found = _records(value, ">HH", 8)
            facts["arguments"] = [_argument(words) for kind, words in found if kind == _ARGUMENT]
    return facts


def _argument(data: bytes) -> dict[str, Any]:
    (first,), rest = struct.unpack_from(">Q", data), struct.iter_unpack(">Q", data[8:])
    size, *shape = [word for (word,) in rest] or [_DYNAMIC]
    return {
        "role": argument_role(first & 0xFFFF)[1],
        "size": None if size == _DYNAMIC else size,
        "shape": shape[1 : 1 + shape[0]] if shape and size != _DYNAMIC else None,
    }


def _records(data: bytes, header: str, unit: int) -> Iterator[tuple[int, bytes]]:
    """Runs of a type, a length in units, and a value."""
    at = 0
    while at + 4 <= len(data):
        kind, length = struct.unpack_from(header, data, at)
        (value,) = struct.unpack_from(f"{length * unit}s", data, at + 4)
        yield kind, value
        at += 4 + len(value)
