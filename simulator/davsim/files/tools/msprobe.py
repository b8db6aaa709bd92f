"""msprobe's dump.json: logical tensors by call, each with a checksum, a saved file, or neither."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from davsim.model import DType, InputError

from ..arrays import npy, pt
from ..record import Digest, Role, StoredTensor, TensorFile
from ..source import Source, checked_shape, file_within, known, leaves

_PARTS: dict[str, tuple[str, Role]] = {
    "input_args": ("input", "input"),
    "input": ("input", "input"),
    "input_kwargs": ("input", "input"),
    "output": ("output", "output"),
    "parameters": ("parameters", "input"),
}
_NO_BYTES = 'set msprobe\'s "task" to "tensor" for the bytes'
_NOTHING = f'statistics only; {_NO_BYTES}, or "summary_mode" to "md5" for a checksum'


def read(path: Path, document: Any) -> TensorFile | None:
    if not isinstance(document, dict) or "task" not in document:
        return None
    calls = document.get("data")
    if not isinstance(calls, dict):
        return None
    tensors = tuple(
        _tensor(path, call, *found)
        for call, parts in calls.items()
        for found in _items(call, parts)
    )
    facts = {key: str(document[key]) for key in ("task", "level", "framework") if key in document}
    return TensorFile(
        path=path, kind="msprobe", tensors=tensors, details=facts | {"calls": len(calls)}
    )


def _items(call: str, parts: Any) -> Iterator[tuple[str, Role, dict[str, Any]]]:
    if not isinstance(parts, dict):
        return
    for part, value in parts.items():
        word, role = _PARTS.get(part, (part, "tensor"))
        for name, item in leaves(value, f"{call}.{word}", _is_tensor):
            yield name, role, item


def _is_tensor(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("dtype"), str) and "shape" in item


def _tensor(path: Path, call: str, name: str, role: Role, item: dict[str, Any]) -> StoredTensor:
    dtype, shape = known(DType, item["dtype"]), checked_shape(item["shape"])
    digest, data_name = _digest(item.get("md5")), item.get("data_name")
    saved = isinstance(data_name, str) and data_name.endswith((".pt", ".npy"))
    in_pairs = dtype is not None and item["dtype"].endswith("x2")
    values = 2 * prod(shape) if in_pairs else prod(shape)
    listed = StoredTensor(
        name=str(data_name).rpartition(".")[0] if saved else name,
        path=path,
        size=dtype.nbytes(values) if dtype else 0,
        load=None,
        dtype=dtype,
        shape=shape,
        role=role,
        logical=True,
        packed_axis=-1 if in_pairs else None,
        digest=digest,
        note=f"a checksum only; {_NO_BYTES}" if digest else _NOTHING,
        stated={"call": call, "md5": item["md5"] if digest else None},
    )
    return _with_file(listed, f"dump_tensor_data/{data_name}") if saved else listed


def _with_file(listed: StoredTensor, name: str) -> StoredTensor:
    """Add the bytes from the file beside the JSON. `dump_data_dir` is another machine's path."""
    path = file_within(listed.path.parent, name)
    if path is None:
        return replace(listed, note=f"{name} is missing (msprobe saves no FRACTAL_NZ tensor)")
    try:
        saved = (pt.read if path.suffix == ".pt" else npy.read)(Source.of(path)).tensor()
    except (InputError, OSError) as error:
        return replace(listed, note=f"{name}: {error}")
    return replace(
        saved,
        name=listed.name,
        path=listed.path,
        role=listed.role,
        logical=True,
        widened_from=listed.dtype if listed.dtype is not saved.dtype else None,
        digest=listed.digest,
        stated=listed.stated,
    )


def _digest(text: object) -> Digest | None:
    """The checksum under the key `md5`, which is a CRC-32 or an XOR and never an MD5."""
    if isinstance(text, str) and re.fullmatch(r"0x[0-9a-fA-F]{16}|[0-9a-fA-F]{8}", text):
        return Digest("xor" if text.startswith("0x") else "crc32", int(text, 16))
    return None
