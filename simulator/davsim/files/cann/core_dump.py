"""The core dump of a faulted kernel: its GM regions, as they stood after the fault."""

import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from davsim.model import MAX_RANK, InputError

from ..record import TENSOR_ROLES, Origin, StoredTensor, TensorFile
from ..source import Source, checked_shape, parse_json
from . import kernel_json, kernel_object
from .schema import argument_role
from .sections import Elf

_REGION, _ON_CHIP, _DEVICE, _REGION_TABLE = 1, 2, 4, 5
_HOST_BINARY, _FILE_BINARY, _KERNEL_JSON, _KERNEL_NAME = 7, 8, 9, 10
_ROW = struct.Struct(f"<QQIH2xI4x{MAX_RANK}Q")
_DEVICE_ROW = struct.Struct("<4QII")
_ARGUMENT_BLOCK, _UNREADABLE = 101, 1 << 63
_CHIPS = {15: "Ascend 950", 5: "A2 or A3"}


def read(source: Source, elf: Elf) -> TensorFile:
    def content(kind: int) -> bytes:
        section = next((section for section in elf.sections if section.kind == kind), None)
        return source.header(section.start, section.size) if section else b""

    tensors = list(_regions(source, elf, content(_REGION_TABLE)))
    name = content(_KERNEL_NAME)[4:4096].rstrip(b"\0").decode(errors="replace")
    kernel = None
    with suppress(InputError):
        kernel = kernel_json.parse(parse_json(content(_KERNEL_JSON).rstrip(b"\0")))
    details: dict[str, object] = {}
    device = content(_DEVICE)
    if len(device) >= _DEVICE_ROW.size:
        *bitmaps, device_id, chip = _DEVICE_ROW.unpack_from(device)
        details = {
            "device_id": device_id,
            "chip_type": chip,
            "chip": _CHIPS.get(chip),
            "stalled_cube_cores": _set_bits(*bitmaps[:2]),
            "stalled_vector_cores": _set_bits(*bitmaps[2:]),
        }
    details["on_chip_bytes"] = sum(s.size for s in elf.sections if s.kind == _ON_CHIP)
    origin = Origin(
        kernel=name or (kernel.name if kernel else None),
        after_fault=True,
        tiling_keys=_keys(source, content(_FILE_BINARY) or content(_HOST_BINARY))
        or (kernel.tiling_keys if kernel else ()),
    )
    return TensorFile(
        path=source.path,
        kind="core dump",
        tensors=tuple(kernel_json.labelled(tensors, kernel) if kernel else tensors),
        details=details,
        origin=origin,
    )


def _regions(source: Source, elf: Elf, table: bytes) -> Iterator[StoredTensor]:
    rows = list(_ROW.iter_unpack(table[: len(table) - len(table) % _ROW.size]))
    regions = {i: section for i, section in enumerate(elf.sections) if section.kind == _REGION}
    pointers: list[int] = []
    for _, size, index, code, *_ in rows:
        if code == _ARGUMENT_BLOCK and index in regions and size < _UNREADABLE:
            block = source.header(regions[index].start, min(regions[index].size, 4096) // 8 * 8)
            pointers = [pointer for (pointer,) in struct.iter_unpack("<Q", block)]
    seen: Counter[str] = Counter()
    for address, flagged_size, index, code, rank, *dims in rows:
        (role, word), size = argument_role(code), flagged_size % _UNREADABLE
        section, readable = regions.get(index), flagged_size < _UNREADABLE
        load = source.loader(section.start, size) if section and section.size >= size else None
        shape = checked_shape(dims[:rank]) if role in TENSOR_ROLES else ()
        lack = "its section is missing" if readable else "this memory could not be read"
        yield StoredTensor(
            name=f"{word}.{seen[word]}",
            path=source.path,
            size=size,
            load=load if readable else None,
            placeholder=load,
            shape=shape or None,
            role=role,
            address=address,
            arg_index=pointers.index(address) if address in pointers else None,
            note=None if load and readable else lack,
            stated={"shape": shape, "type": code, "valid": readable},
        )
        seen[word] += 1


def _keys(source: Source, binary: bytes) -> tuple[int, ...]:
    inner = Source(source.path, len(binary), binary)
    try:
        origin = kernel_object.read(inner, Elf.parse(inner)).origin
    except InputError:
        return ()
    return origin.tiling_keys if origin else ()


def _set_bits(low: int, high: int) -> list[int]:
    return [bit for bit in range(128) if (low | high << 64) >> bit & 1]
