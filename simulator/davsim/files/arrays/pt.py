"""PyTorch's .pt, without torch: a zip of one pickle and the raw storages."""

import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from davsim.model import Bytes, Descriptor, DType, InputError

from ..record import StoredTensor, TensorFile
from ..source import MAX_HEADER_BYTES, Source, checked_shape, known, leaves
from . import pickles
from .pickles import Global, PickledCall

_BEFORE_ZIP = bytes.fromhex("80028a0a6cfc9c46")
_MAX_EXPANDED_BYTES = 1 << 30
"""Of a broadcast view or a compressed storage, neither of which the file's size bounds."""
_STORAGES = {
    "Float": DType.FLOAT,
    "Double": DType.DOUBLE,
    "Half": DType.FLOAT16,
    "BFloat16": DType.BF16,
    "Char": DType.INT8,
    "Byte": DType.UINT8,
    "Short": DType.INT16,
    "Int": DType.INT32,
    "Long": DType.INT64,
    "Bool": DType.BOOL,
    "ComplexFloat": DType.COMPLEX64,
    "ComplexDouble": DType.COMPLEX128,
    "Untyped": DType.UINT8,
}
_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_npu_tensor")
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(ValueError, EOFError, OSError, RuntimeError, OverflowError),
)


def recognises(source: Source) -> bool:
    return source.head.startswith((b"PK\x03\x04", _BEFORE_ZIP)) or source.path.suffix == ".pt"


def read(source: Source) -> TensorFile:
    if source.head.startswith(_BEFORE_ZIP):
        raise InputError(
            "this is PyTorch's old format; save it again with torch.save(torch.load(FILE), FILE)"
        )
    try:
        with zipfile.ZipFile(source.path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except _ZIP_ERRORS as error:
        raise InputError(f"this .pt file is damaged or cut short ({error})") from None
    if "data.pkl" not in members:
        raise InputError("this zip is no .pt file; unpack it, or save each array as .npy")

    def member(name: str, limit: int = _MAX_EXPANDED_BYTES) -> tuple[Callable[[], Bytes], int]:
        if (info := members.get(name)) is None:
            raise InputError(f"its member {name} is missing")
        return _loader(source, info, limit), info.file_size

    if "byteorder" in members and member("byteorder")[0]()[:3].tobytes() == b"big":
        raise InputError("it was saved on a big-endian machine; save it again on this one")
    load, size = member("data.pkl", MAX_HEADER_BYTES)
    if size > MAX_HEADER_BYTES:
        raise InputError(f"its pickle has {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    found = leaves(pickles.parse(load().tobytes()), "", lambda item: isinstance(item, PickledCall))
    tensors = (_tensor(source, name or source.path.stem, call, member) for name, call in found)
    return TensorFile(path=source.path, kind="pt", tensors=tuple(filter(None, tensors)))


def _loader(source: Source, info: zipfile.ZipInfo, limit: int) -> Callable[[], Bytes]:
    if info.compress_type == zipfile.ZIP_STORED and info.header_offset >= 0:
        lengths = struct.unpack("<26xHH", source.header(info.header_offset, 30))
        return source.loader(info.header_offset + 30 + sum(lengths), info.file_size)
    if info.file_size > limit:
        raise InputError(
            f"{info.filename} expands to {info.file_size:,} bytes, and the limit is {limit:,}; "
            "save the file again with torch.save"
        )
    if info.compress_type != zipfile.ZIP_DEFLATED:
        raise InputError(f"{info.filename} is compressed; save the file again with torch.save")

    def inflate() -> Bytes:
        try:
            with zipfile.ZipFile(source.path) as archive:
                return np.frombuffer(archive.read(info), np.uint8, info.file_size)
        except _ZIP_ERRORS as error:
            raise InputError(f"{source.path}: {error}") from None

    return inflate


def _tensor(
    source: Source,
    name: str,
    call: PickledCall,
    member: Callable[[str], tuple[Callable[[], Bytes], int]],
) -> StoredTensor | None:
    match call:
        case PickledCall(function, (PickledCall() as inner, *_)) if (
            "._rebuild_parameter" in function
        ):
            call = inner
    match call:
        case PickledCall("torch.Size" | "torch.device" | "_codecs.encode"):
            return None
        case PickledCall(
            function,
            (
                PickledCall("persistent_id", ("storage", Global(kind), str(key), *_)),
                int(offset),
                tuple(shape),
                tuple(strides),
                *rest,
            ),
        ) if function.endswith(_BUILDERS):
            named = next((item.name for item in rest if isinstance(item, Global)), None)
            facts = next((item for item in rest[2:] if isinstance(item, dict)), {})
        case _:
            raise InputError(
                f"its pickle calls {call.function!r:.100}, which builds no plain tensor; "
                "davsim runs no pickled code, so save only tensors, or lists and dicts of them"
            )
    stored_as = kind.rpartition(".")[2].removesuffix("Storage")
    dtype = known(DType, named) if named else _STORAGES.get(stored_as)
    if dtype is None or not dtype.bits:
        raise InputError(f"{name} is of type {named or kind!r:.100}, which has no device dtype")
    if facts.get("neg") is True or facts.get("conj") is True:
        raise InputError(f"{name} is a negated or conjugated view; save a clone of it")
    item = dtype if dtype.bits >= 8 else DType.UINT8
    view = Descriptor.of(item, checked_shape(shape), checked_shape(strides), offset)
    load, available = member(f"data/{key}")
    size = item.nbytes(view.numel)
    if offset < 0 or item.nbytes(view.reach.stop) > available:
        raise InputError(f"{name} is {view}, which leaves its storage of {available:,} bytes")
    if size > max(available, _MAX_EXPANDED_BYTES):
        raise InputError(f"{name} expands to {size:,} bytes; the limit is {_MAX_EXPANDED_BYTES:,}")
    in_pairs = named is not None and named.endswith("x2")
    return StoredTensor(
        name=name,
        path=source.path,
        size=size,
        load=partial(_row_major, load, view),
        dtype=dtype if in_pairs else item,
        shape=view.shape,
        logical=True,
        strided=not view.dense,
        packed_axis=_packed_axis(view) if in_pairs else None,
        note=_device_format(facts),
        stated={"strides": view.strides, "offset": offset},
    )


def _packed_axis(view: Descriptor) -> int:
    """The two values in a byte are neighbours in memory, whichever axis that is in the view."""
    return -2 if not view.dense and view.strides[-2:-1] == (1,) and view.strides[-1] != 1 else -1


def _device_format(facts: dict[Any, Any]) -> str | None:
    """torch_npu keeps its facts in the keys of a dict."""
    formats = [key.partition("/")[2] for key in map(str, facts) if key.startswith("npu_format_/")]
    return f"{formats[0]} on the device, saved as ND" if formats and "NZ" in formats[0] else None


def _row_major(load: Callable[[], Bytes], view: Descriptor) -> Bytes:
    width = view.dtype.bits // 8
    if view.empty:
        return np.empty(0, np.uint8)
    reached = load()[view.reach.start * width : view.reach.stop * width]
    if view.dense:
        return reached
    moving = [dim for dim in zip(view.shape, view.strides, strict=True) if dim[0] > 1]
    sizes, strides = [size for size, _ in moving], [stride * width for _, stride in moving]
    items = as_strided(reached.view(view.dtype.code_type), sizes, strides)
    return np.ascontiguousarray(items).reshape(-1).view(np.uint8)
