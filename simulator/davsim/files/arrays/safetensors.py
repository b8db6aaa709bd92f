"""safetensors. The library's NumPy loader has no F4 or FP8, so the byte ranges are mapped here."""

from math import prod

import msgspec

from davsim.model import DType, InputError

from ..record import StoredTensor, TensorFile
from ..source import Source, checked_shape, known


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_ENTRY = msgspec.json.Decoder(_HeaderEntry)


def recognises(source: Source) -> bool:
    opens_json = source.head[4:9] == b"\0\0\0\0{" and source.head[9:10] in b'"} \t\r\n'
    return opens_json or source.path.suffix == ".safetensors"


def read(source: Source) -> TensorFile:
    if source.head.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer, not the tensors: run `git lfs pull`")
    start = 8 + int.from_bytes(source.header(0, 8), "little")
    try:
        entries = msgspec.json.decode(source.header(8, start - 8), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(entries.pop("__metadata__", b"null"))
        tensors = tuple(
            _tensor(source, start, name, _ENTRY.decode(entry)) for name, entry in entries.items()
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the safetensors header is damaged: {error}") from None
    details = {"metadata": metadata} if metadata else {}
    return TensorFile(path=source.path, kind="safetensors", tensors=tensors, details=details)


def _tensor(source: Source, start: int, name: str, entry: _HeaderEntry) -> StoredTensor:
    begin, end = entry.data_offsets
    dtype, shape = known(DType, entry.dtype), checked_shape(entry.shape)
    if not 0 <= begin <= end or (dtype and dtype.nbytes(prod(shape)) != end - begin):
        raise InputError(f"{name} is {entry.dtype} {list(shape)} but lies at {begin} to {end}")
    return StoredTensor(
        name=name,
        path=source.path,
        size=end - begin,
        load=source.loader(start + begin, end - begin),
        dtype=dtype,
        shape=shape,
        note=None if dtype else f"dtype {entry.dtype} has no device dtype",
    )
