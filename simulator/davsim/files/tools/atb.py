"""The .bin files of ATB: lines of `key=value`, then the bytes."""

from davsim.model import DType, Format, InputError, parse_shape

from ..record import Role, StoredTensor, TensorFile
from ..source import Source, checked_shape, known

_END = b"$End=1\n"
_ROLES: dict[str, Role] = {"intensor": "input", "outtensor": "output"}


def recognises(source: Source) -> bool:
    return source.head.startswith(b"$Version=")


def read(source: Source) -> TensorFile:
    text, end, _ = source.head.partition(_END)
    if not end:
        raise InputError("the header is cut: it has no $End line")
    lines = (line.partition("=") for line in text.decode(errors="replace").splitlines())
    keys = {key: value for key, _, value in lines}
    load, size = None, 0
    if "$Object.data" in keys:
        extent = parse_shape(keys["$Object.data"])
        if len(extent) != 2 or min(extent) < 0:
            raise InputError(
                f"$Object.data is {keys['$Object.data']!r:.80}, not an offset and length"
            )
        load, size = source.loader(len(text) + len(end) + extent[0], extent[1]), extent[1]
    stem = source.path.stem
    tensor = StoredTensor(
        name=stem,
        path=source.path,
        size=size,
        load=load,
        dtype=known(DType, keys.get("dtype")),
        format=known(Format, keys.get("format")) or Format.UNDEFINED,
        shape=checked_shape(parse_shape(keys["dims"])) if "dims" in keys else None,
        role=next((role for word, role in _ROLES.items() if stem.startswith(word)), "tensor"),
        note=None if load else f"it only refers to {keys.get('data', 'another file')}",
        stated={"data_ref": keys["data"]} if "data" in keys else None,
    )
    return TensorFile(path=source.path, kind="atb", tensors=(tensor,))
