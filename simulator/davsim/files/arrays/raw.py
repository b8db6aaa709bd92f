"""Bytes with no header, and what converters write into the names of such files."""

import re
from dataclasses import replace
from math import prod

from davsim.model import DType, Format, InputError

from ..record import Role, StoredTensor, TensorFile
from ..source import Source, known

_CONVERTED = re.compile(r"\.(input|output|space|workspace)\.\d+(?:\.|$)")
_MSACCUCMP_BIN = re.compile(
    r"\.(?:input|output)\.\d+\.(\d{1,18}(?:_\d{1,18}){0,24})\.(\w+)\.(\w+)$"
)
_ROLES: dict[str, Role] = {
    "input": "input",
    "output": "output",
    "space": "workspace",
    "workspace": "workspace",
}
_WIDENED_BY_MSACCUCMP = {
    DType.BF16: DType.FLOAT,
    DType.FLOAT8_E4M3FN: DType.DOUBLE,
    DType.FLOAT8_E5M2: DType.DOUBLE,
    DType.HIFLOAT8: DType.DOUBLE,
}


def read(source: Source) -> TensorFile:
    if not source.size:
        raise InputError("the file is empty")
    tensor = StoredTensor(
        name=source.path.stem,
        path=source.path,
        size=source.size,
        load=source.loader(0, source.size),
    )
    return TensorFile(path=source.path, kind="raw", tensors=(described_by_name(tensor),))


def described_by_name(tensor: StoredTensor) -> StoredTensor:
    """Adds what `msaccucmp convert` puts in a file's name, where the size bears it out."""
    if not (converted := _CONVERTED.search(tensor.path.stem)):
        return tensor
    tensor = replace(tensor, role=_ROLES[converted[1]])
    if not (named := _MSACCUCMP_BIN.search(tensor.path.stem)):
        return tensor
    shape = tuple(map(int, named[1].split("_")))
    dtype, format = known(DType, named[2]), known(Format, named[3])
    if dtype is None:
        return tensor
    if tensor.size == dtype.nbytes(prod(shape)):
        return replace(tensor, dtype=dtype, format=format, shape=shape)
    wide = _WIDENED_BY_MSACCUCMP.get(dtype)
    if wide is None or tensor.size != wide.nbytes(prod(shape)):
        return tensor
    note = f"{dtype} values, widened to {wide}"
    return replace(tensor, dtype=wide, widened_from=dtype, format=format, shape=shape, note=note)
