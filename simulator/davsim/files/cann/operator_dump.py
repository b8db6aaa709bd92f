"""CANN's operator and exception dumps: a length, a protobuf header, and the payloads."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from davsim.model import MAX_RANK, DType, Format, InputError, Shape

from ..record import Origin, Role, StoredTensor, TensorFile
from ..source import Source, known
from .kernel_json import kernel_beside, labelled
from .names import is_dump_name, names_a_fault, op_type_in, real_name
from .schema import DTYPES, SYNTHETIC, VERSION, argument_role, dump_data

_MAX_HEADER_BYTES = 4 << 20
_MAX_ENTRIES = 65_536
_VERSION_1, _VERSION_2, _NANO = b"\n\x031.0", b"\n\x03" + VERSION, b"\x5a" * 4
_ADDRESS_HINT = re.compile(rb"index:\s*(\d{1,9})\b[^\n]*\n[^\n]*?addr:\s*0x([0-9a-fA-F]{1,16})")


def recognises(source: Source) -> bool:
    head = source.head
    is_nano = head[8:12] == _NANO and 0 < int.from_bytes(head[:8], "little") <= source.size
    if head[8:13] == _VERSION_2 or head.startswith(_VERSION_1) or is_nano:
        return True
    return is_dump_name(real_name(source.path))


def read(source: Source) -> TensorFile:
    header, start = _header(source)
    name = real_name(source.path)
    after_fault = (
        names_a_fault(name)
        or "extra-info" in source.path.parts[-4:]
        or any(entry.input_type for entry in header.input)
    )
    entries = list(_entries(header, after_fault, name.startswith("Opdebug.")))
    absent = _listed_without_bytes(entries, source.size - start)
    tensors, damage = [], None
    for index, fields in enumerate(entries):
        load, size = None, fields["size"]
        if index in absent:
            fields |= {"null": True, "note": "a null tensor, listed without its bytes"}
        elif start + size > source.size:
            damage = damage or f"the file is cut short, from {fields['name']} on"
            fields["note"] = f"the file ends after {max(0, source.size - start):,} of its bytes"
        else:
            load = source.loader(start, size)
        start += 0 if index in absent else size
        tensors.append(StoredTensor(path=source.path, load=load, **fields))
    warnings = [f"{entries[index]['name']} is listed but has no bytes" for index in sorted(absent)]
    if start < source.size:
        warnings.append(f"{source.size - start:,} bytes follow the last payload and are ignored")
    origin = Origin(
        op_type=op_type_in(name),
        op_name=header.op_name.decode(errors="replace") or None,
        time=header.dump_time,
        after_fault=after_fault,
        synthetic=header.dfx_message == SYNTHETIC,
    )
    if after_fault:
        tensors = _with_hinted_addresses(tensors, header.dfx_message)
        kernel = None if origin.op_name else kernel_beside(source, header.dfx_message)
        if kernel:
            origin = replace(origin, kernel=kernel.name, tiling_keys=kernel.tiling_keys)
            tensors = labelled(tensors, kernel)
    return TensorFile(
        path=source.path,
        kind="exception dump" if after_fault else "operator dump",
        tensors=tuple(tensors),
        warnings=tuple(warnings),
        details={"version": VERSION.decode()}
        | ({"name": name} if name != source.path.name else {}),
        origin=origin,
        damage=damage,
    )


def _header(source: Source) -> tuple[Any, int]:
    from google.protobuf.message import DecodeError

    if source.head.startswith(_VERSION_1):
        raise InputError("this is a version 1 dump, which davsim does not read; use a newer CANN")
    if source.head[8:12] == _NANO:
        raise InputError("this is a dump of a Nano chip, not of an Ascend 950")
    if not source.size:
        raise InputError("the header is cut: the file is empty")
    length = int.from_bytes(source.header(0, 8), "little")
    try:
        header = dump_data().FromString(source.header(8, length, _MAX_HEADER_BYTES))
    except DecodeError:
        raise InputError("the dump's header is damaged") from None
    if header.version != VERSION:
        raise InputError(f"the dump's header is damaged: its version is {header.version!r:.40}")
    count = sum(map(len, (header.input, header.output, header.buffer, header.space)))
    if count > _MAX_ENTRIES:
        raise InputError(f"the header lists {count:,} tensors; the limit is {_MAX_ENTRIES:,}")
    return header, 8 + length


def _entries(header: Any, after_fault: bool, is_status: bool) -> Iterator[dict[str, Any]]:
    """The fields of each payload's record, in the order of the payloads."""
    seen: Counter[str] = Counter()

    def named(entry: Any, role: Role, word: str) -> dict[str, Any]:
        seen[word] += 1
        fields = {"name": f"{word}.{seen[word] - 1}", "role": role, "size": entry.size}
        return fields | {"arg_index": getattr(entry, "arg_index", None) if after_fault else None}

    for entry in header.input:
        role = argument_role(entry.input_type or 2)
        yield named(entry, *role) | _described(entry, after_fault)
    for entry in header.output:
        role = ("other", "status") if is_status else ("output", "output")
        yield named(entry, *role) | _described(entry, after_fault)
    yield from (named(entry, "buffer", "buffer") for entry in header.buffer)
    yield from (named(entry, "workspace", "workspace") for entry in header.space)


def _described(entry: Any, after_fault: bool) -> dict[str, Any]:
    dtype, format = DTYPES.get(entry.data_type), known(Format, entry.format & 0xFF)
    dims, original = _dims(entry.shape), _dims(entry.original_shape)
    stated = {
        "dtype": dtype or (str(entry.data_type) if entry.data_type else DType.UNDEFINED),
        "format": format or str(entry.format & 0xFF),
        "shape": dims,
        "dtype_code": entry.data_type,
        "format_code": entry.format,
        "sub_format": entry.sub_format,
    }
    shape, note = _payload_shape(dims, dtype, entry.size)
    if format is None:
        # Whatever this layout is, it must not pass for ND.
        format, note = Format.UNDEFINED, f"format {entry.format & 0xFF} is unknown"
    return {
        "dtype": dtype,
        "format": None if after_fault and not (entry.data_type or entry.format) else format,
        "shape": shape,
        "misshapen": shape is None and min(dims, default=-1) >= 0,
        "original_shape": original if original and min(original) >= 0 else None,
        "address": entry.address or None,
        "note": note,
        "stated": stated,
    }


def _dims(shape: Any) -> Shape:
    if len(shape.dim) > MAX_RANK:
        raise InputError(f"a shape has {len(shape.dim)} dimensions; the limit is {MAX_RANK}")
    return tuple(shape.dim)


def _payload_shape(dims: Shape, dtype: DType | None, size: int) -> tuple[Shape | None, str | None]:
    """The shape that the payload can have, and a note where that is not simply the header's."""
    if min(dims, default=0) < 0:
        return None, f"shape {list(dims)} is dynamic: only the raw bytes are known"
    if dtype is None or not dtype.bits:
        return dims or None, None
    need = dtype.nbytes(prod(dims))
    if size == need:
        return dims, None
    if not dims:
        return (size * 8 // dtype.bits,), "the shape is unknown and taken as flat"
    if size > need:
        return dims, f"the last {size - need:,} bytes lie past the shape"
    return None, f"{dtype} {list(dims)} needs {need:,} bytes: only the raw bytes are known"


def _listed_without_bytes(entries: list[dict[str, Any]], available: int) -> set[int]:
    """The null tensors, if the file is short by exactly their sizes."""
    addresses = {i: fields["address"] for i, fields in enumerate(entries) if "address" in fields}
    null = {i for i, address in addresses.items() if not address and entries[i]["size"]}
    present = sum(fields["size"] for i, fields in enumerate(entries) if i not in null)
    return null if any(addresses.values()) and present == available else set()


def _with_hinted_addresses(tensors: list[StoredTensor], log: bytes) -> list[StoredTensor]:
    hints = {int(index): int(address, 16) for index, address in _ADDRESS_HINT.findall(log[:65536])}
    return [
        replace(tensor, address=tensor.address or hints.get(tensor.arg_index or 0))
        if tensor.arg_index is not None
        else tensor
        for tensor in tensors
    ]
