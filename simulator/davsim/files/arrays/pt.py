"""PyTorch's .pt, without torch: a zip of one pickle and the raw storages."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from davsim.model import Bytes, Descriptor, DType, InputError, listed

from ..record import StoredTensor, TensorFile
from ..source import MAX_HEADER_BYTES, Source, checked_shape, items_of, known, leaves
from . import pickles, zips
from .pickles import Global, PickledCall
from .zips import MAX_EXPANDED_BYTES

_BEFORE_ZIP = bytes.fromhex("80028a0a6cfc9c46")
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
_WITH_ATTRIBUTES = ("_rebuild_from_type_v2", "_rebuild_parameter_with_state")
_HOLD_NO_DATA = ("torch.Size", "torch.device", "_codecs.encode")
"""Objects that are passed over without a word."""


class _Archive:
    """The members of a .pt file, by their names below its one folder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with zips.opened(source.path, "this .pt file") as archive:
            self.members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def member(self, name: str, limit: int = MAX_EXPANDED_BYTES) -> tuple[Callable[[], Bytes], int]:
        """A member's loader, and its size."""
        info = self.members.get(name)
        if info is None:
            raise InputError(f"its member {name} is missing")
        return zips.loader(self.source, info, limit), info.file_size

    def whole(self, name: str) -> bytes:
        """The bytes of a member that is no storage."""
        load, size = self.member(name, MAX_HEADER_BYTES)
        if size > MAX_HEADER_BYTES:
            raise InputError(f"{name} has {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
        return load().tobytes()


def recognises(source: Source) -> bool:
    return source.head.startswith((zips.SIGNATURE, _BEFORE_ZIP)) or source.path.suffix == ".pt"


def read(source: Source) -> TensorFile:
    if source.head.startswith(_BEFORE_ZIP):
        raise InputError(
            "this is PyTorch's old format; save it again with torch.save(torch.load(FILE), FILE)"
        )
    archive = _Archive(source)
    if "data.pkl" not in archive.members:
        raise InputError("this zip is neither a .pt file nor an .npz file; unpack it")
    if "byteorder" in archive.members and archive.whole("byteorder").startswith(b"big"):
        raise InputError("it was saved on a big-endian machine; save it again on this one")
    calls, objects = _search(pickles.parse(archive.whole("data.pkl")))
    tensors, unread = [], []
    for path, call in calls:
        name = path or source.path.stem
        plain = _unwrapped(call)
        if plain.function.endswith(_BUILDERS):
            tensors.append(_tensor(archive, name, plain))
        else:
            unread.append(f"{name} ({plain.function:.100})")
    if any(call.function.endswith(_WITH_ATTRIBUTES) for _, call in calls):
        objects.insert(0, "the attributes of tensors")
    damage = f"only dense tensors are read, so save a dense copy of {listed(unread)}"
    if unread and not tensors:
        raise InputError(damage)
    warning = f"passed over, and never run: {listed(objects)}"
    return TensorFile(
        path=source.path,
        kind="pt",
        tensors=tuple(tensors),
        warnings=(warning,) if objects else (),
        damage=damage if unread else None,
    )


def _search(root: Any) -> tuple[list[tuple[str, PickledCall]], list[str]]:
    """Return the calls that build tensors, each with its path, and the kinds of other objects.

    Those objects are searched too, so that a comparison misses no tensor in them.
    """
    searched: dict[PickledCall, str] = {}

    def parts(item: Any) -> Iterable[tuple[object, Any]]:
        if not isinstance(item, PickledCall):
            return items_of(item)
        if item in searched:  # Objects often refer to each other.
            return ()
        searched[item] = item.function[:100]
        return item.parts()

    calls = list(leaves(root, "", _builds_a_tensor, parts))
    return calls, sorted(set(searched.values()).difference(_HOLD_NO_DATA))


def _builds_a_tensor(item: Any) -> bool:
    if not isinstance(item, PickledCall):
        return False
    is_torchs = item.function.startswith("torch") and "._rebuild_" in item.function
    return is_torchs or item.function.endswith(_BUILDERS)


def _unwrapped(call: PickledCall) -> PickledCall:
    """The call that builds the data of a parameter, or of a tensor that has attributes."""
    match call.arguments:
        case (PickledCall() as data, *_) if "._rebuild_parameter" in call.function:
            call = data
    match call.arguments:
        case (Global(builder), _, tuple(arguments), _) if "._rebuild_from_type" in call.function:
            call = PickledCall(builder, arguments)
    return call


def _tensor(archive: _Archive, name: str, call: PickledCall) -> StoredTensor:
    match call.arguments:
        case (
            PickledCall("persistent_id", ("storage", Global(kind), str(key), *_)),
            int(offset),
            tuple(shape),
            tuple(strides),
            *rest,
        ):
            named = next((item.name for item in rest if isinstance(item, Global)), None)
            facts = next((item for item in rest[2:] if isinstance(item, dict)), {})
        case _:
            raise InputError(f"the pickle of {name} is damaged: it names no storage and view")
    stored_as = kind.rpartition(".")[2].removesuffix("Storage")
    dtype = known(DType, named) if named else _STORAGES.get(stored_as)
    if dtype is None or not dtype.bits:
        raise InputError(f"{name} is of type {named or kind!r:.100}, which has no device dtype")
    if facts.get("neg") is True or facts.get("conj") is True:
        raise InputError(f"{name} is a negated or conjugated view; save a clone of it")
    item = dtype if dtype.bits >= 8 else DType.UINT8
    view = Descriptor.of(item, checked_shape(shape), checked_shape(strides), offset)
    load, available = archive.member(f"data/{key}")
    size = item.nbytes(view.numel)
    if offset < 0 or item.nbytes(view.reach.stop) > available:
        raise InputError(f"{name} is {view}, which leaves its storage of {available:,} bytes")
    if size > max(available, MAX_EXPANDED_BYTES):
        raise InputError(f"{name} expands to {size:,} bytes; the limit is {MAX_EXPANDED_BYTES:,}")
    in_pairs = named is not None and named.endswith("x2")
    return StoredTensor(
        name=name,
        path=archive.source.path,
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
    """The axis along which a byte's two values are neighbours: the one that is contiguous."""
    is_transposed = not view.dense and view.strides[-2:-1] == (1,) and view.strides[-1] != 1
    return -2 if is_transposed else -1


def _device_format(facts: dict[Any, Any]) -> str | None:
    """A note if the tensor was NZ on the device. torch_npu says so in the keys of a dict."""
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
