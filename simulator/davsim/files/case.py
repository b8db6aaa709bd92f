"""Case files: one call in a `.json` file, or one to a line in a `.jsonl` file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import shake_128
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from davsim.model import Bytes, DavsimError, Descriptor, InputError, Soc, name_key, respell
from davsim.model.names import spread_lists

from .readers import open_raw, open_tensor
from .record import StoredTensor
from .storage import storage_for
from .text import read_text

MAX_CASES = 1_000_000

_CASE_KEYS = ("id", "op", "tensors", "attrs", "expect", "quirks", "group")
_TENSOR_KEYS = {
    "dtype": (str, int),
    "shape": (list, str),
    "strides": (list, str),
    "offset": (int,),
    "format": (str, int),
    "storage_shape": (list, str),
    "c0_axis": (int,),
    "hex": (str,),
    "file": (str,),
}
_EXPECT_KEYS = {
    "status": (int,),
    "flow": (str,),
    "mode": (str,),
    "rule": (str,),
    "launched": (bool,),
    "tiling": (dict,),
    "sha256": (dict,),
    "hex": (str,),
    "exact": (bool,),
    "origin": (str,),
    "status_2026_08": (int,),
}
_JSON_NAMES = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_NOT_SPACE = re.compile(r"\S")


class TensorSpec(msgspec.Struct, frozen=True, gc=False):
    """A tensor of a case: its descriptor, and where its bytes come from."""

    descriptor: Descriptor
    content: Bytes | StoredTensor | None = None
    """None: generated from the case's id and the tensor's name."""

    def given_storage(self) -> Bytes | None:
        if isinstance(self.content, StoredTensor):
            return storage_for(self.content, self.descriptor)
        return self.content


@dataclass(frozen=True, kw_only=True)
class Case:
    """One call. Names are as the user spelt them; the op knows the proper ones.

    A list of tensors is spread out into `weight[0]`, `weight[1]`, ...
    """

    id: str
    op: str
    tensors: Mapping[str, TensorSpec | Literal["auto"] | None]
    attrs: Mapping[str, object]
    soc: Soc | None = None
    expect: Mapping[str, Any] | None = None
    quirks: tuple[str, ...] | None = None
    where: str = ""
    """The file and line, for messages."""
    group: str | None = None
    """The row that counts the case in the table of a kit. A suite gives the flow that it tests."""

    @property
    def descriptors(self) -> dict[str, Descriptor | Literal["auto"] | None]:
        return {
            name: spec.descriptor if isinstance(spec, TensorSpec) else spec
            for name, spec in self.tensors.items()
        }

    def generated(self, name: str, size: int) -> Bytes:
        """Generate the storage of a tensor for which the case gives no bytes."""
        seed = f"{self.id}/{name}".encode(errors="surrogatepass")
        return np.frombuffer(shake_128(seed).digest(size), np.uint8)


def read_cases(path: Path | str) -> list[Case]:
    """Read the cases of a `.json` or `.jsonl` file. Raises `InputError` if one is malformed."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder: give a case file, or for a trace use davsim replay")
    cases: list[Case] = []
    base, stem = path.parent, path.stem
    for line, value in _json_values(path):
        for each in value if isinstance(value, list) else [value]:
            _check_count(path, len(cases) + 1)
            default_id = f"{stem}-{len(cases) + 1}" if cases else stem
            cases.append(parse_case(each, base, default_id, f"{path}:{line}"))
    if not cases:
        raise InputError(f"{path} holds no cases")
    return cases


def parse_case(value: object, base: Path = Path(), id: str = "case", where: str = "case") -> Case:
    """Make a case from its JSON value. `base` is the folder of its `file`s."""
    try:
        case = respell(_typed("a case", value, dict), _CASE_KEYS, "key")
        attrs = dict(_typed("attrs", case.get("attrs") or {}, dict))
        soc, cores = (_pop(attrs, key) for key in ("soc", "vectorcores"))
        tensors = spread_lists(_typed("tensors", case.get("tensors"), dict))
        expect, quirks, group = map(case.get, ("expect", "quirks", "group"))
        return Case(
            id=str(_typed("id", case.get("id", id), str, int)),
            op=_typed("op", case.get("op"), str),
            tensors={n: _tensor(n, spec, base) for n, spec in tensors.items()},
            attrs=attrs,
            soc=None if soc is None and cores is None else _soc(soc, cores),
            expect=None if expect is None else _fields("expect", expect, _EXPECT_KEYS),
            quirks=None if quirks is None else tuple(map(str, _typed("quirks", quirks, list))),
            where=where,
            group=None if group is None else _typed("group", group, str),
        )
    except DavsimError as error:
        raise InputError(f"{where}: {error}") from None


def _soc(name: object, cores: object) -> Soc:
    cap = None if cores is None else _typed("vectorCores", cores, int)
    return Soc.named(None if name is None else str(name), cap)


def _pop(attrs: dict[str, Any], key: str) -> object:
    found = [name for name in attrs if name_key(name) == key]
    return attrs.pop(found[0]) if found else None


def _typed(what: str, value: Any, *types: type) -> Any:
    if type(value) not in types:
        wanted = " or ".join(_JSON_NAMES[each] for each in types)
        found = "is missing" if value is None else f"is {json.dumps(value, default=repr):.60}"
        raise InputError(f"{what} {found}; it must be {wanted}")
    return value


def _fields(what: str, value: object, types: Mapping[str, tuple[type, ...]]) -> dict[str, Any]:
    fields = respell(_typed(what, value, dict), types, f"{what} key")
    for key, field in fields.items():
        if field is not None and type(field) not in types[key]:
            _typed(f"{what}.{key}", field, *types[key])
    return fields


def _tensor(name: str, value: object, base: Path) -> TensorSpec | Literal["auto"] | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    fields = {k: v for k, v in _fields(name, value, _TENSOR_KEYS).items() if v is not None}
    digits, file = fields.pop("hex", None), fields.pop("file", None)
    try:
        if digits is not None and file is not None:
            raise InputError("give hex or file, not both")
        stored = None if file is None else _open(file, base, fields)
        if stored and not {"dtype", "shape"} <= fields.keys():
            told = stored.descriptor(*map(fields.get, ("dtype", "shape", "format")))
            known = ("dtype", "shape", "format", "storage_shape", "c0_axis")
            fields = {key: getattr(told, key) for key in known} | fields
        for key in ("dtype", "shape"):
            if key not in fields:
                raise InputError(f"{key} is missing")
        descriptor = Descriptor.of(**fields)
        return TensorSpec(descriptor, stored if digits is None else _from_hex(digits, descriptor))
    except DavsimError as error:
        raise InputError(f"{name}: {error}") from None


def _open(file: str, base: Path, fields: Mapping[str, Any]) -> StoredTensor:
    """Open a tensor's file. A `.bin` of just the storage's size has no room for a header.

    So it is the storage, even if its bytes happen to begin as some file type does.
    """
    path = base / file
    # Unlike Path.is_file, this takes a name that is too long for a path.
    is_bin = path.suffix == ".bin" and os.path.isfile(path)  # noqa: PTH113
    is_described = {"dtype", "shape"} <= fields.keys()
    if is_bin and is_described and path.stat().st_size == Descriptor.of(**fields).nbytes:
        return open_raw(path)
    return open_tensor(file, base)


def _from_hex(digits: str, tensor: Descriptor) -> Bytes:
    try:
        data = bytes.fromhex(digits.strip().lower().removeprefix("0x"))
    except ValueError:
        raise InputError("hex must be pairs of hexadecimal digits") from None
    if len(data) != tensor.nbytes:
        raise InputError(f"hex holds {len(data)} bytes, but {tensor} needs {tensor.nbytes}")
    return np.frombuffer(data, np.uint8)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    value = dict(pairs)
    if len(value) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {repeated!r} is given twice")
    return value


def _check_count(path: Path, cases: int) -> None:
    if cases > MAX_CASES:
        raise InputError(f"{path}: a file holds at most {MAX_CASES} cases")


def _json_values(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each top-level value with its line, so that JSON and JSON Lines read alike."""
    # Files joined with `cat` keep each part's byte-order mark.
    text = read_text(path).replace("\n\ufeff", "\n")
    _check_count(path, text.count('"tensors"'))  # Each case has that key; parsing takes minutes.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, at = 1, 0, 0
    while True:
        start = _NOT_SPACE.search(text, at)
        if start is None:
            return
        at = start.start()
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            place = f"{path}:{error.lineno}:{error.colno}"
            raise InputError(f"{place}: this is not JSON: {error.msg}") from None
        except RecursionError:
            raise InputError(f"{path}:{line}: the JSON is nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}") from None
        yield line, value
