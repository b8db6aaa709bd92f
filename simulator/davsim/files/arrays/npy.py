"""NumPy's .npy. Its header is parsed here because NumPy refuses the types of ml_dtypes."""

import re
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from davsim.model import Bytes, DType, InputError, Shape, parse_shape

from ..record import StoredTensor, TensorFile
from ..source import Source, checked_shape, map_range
from .raw import described_by_name

_MAX_HEADER_BYTES = 1 << 16
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*['"]([<>|=]?)([biufcV])(\d{1,2})['"]""")
_ORDER = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(([\d\sL,]*)\)""")


def recognises(source: Source) -> bool:
    return source.head.startswith(b"\x93NUMPY") or source.path.suffix == ".npy"


def read(source: Source) -> TensorFile:
    if source.header(0, 8)[:6] != b"\x93NUMPY":
        raise InputError("this is not a .npy file; if it holds raw bytes, name it .bin")
    width = 2 if source.head[6] == 1 else 4
    length = int.from_bytes(source.header(8, width), "little")
    header = source.header(8 + width, length, _MAX_HEADER_BYTES).decode("latin-1")
    descr, order, sizes = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (order and sizes):
        raise InputError("the .npy header is damaged")
    if not descr or not int(descr[3]):
        raise InputError("the array holds objects, text or records, not numbers")
    shape, itemsize = checked_shape(parse_shape(sizes[1].replace("L", ""))), int(descr[3])
    start, size = 8 + width + length, prod(shape) * itemsize
    load = source.loader(start, size)
    dtype = _dtype(descr[2], itemsize)
    word = itemsize // 2 if descr[2] == "c" else itemsize
    swapped = word if descr[1] == ">" else 1
    if size and (order[1] == "True" or swapped > 1):
        columns_first = shape[::-1] if order[1] == "True" else (prod(shape),)
        load = partial(_normalised, source.path, start, columns_first, itemsize, swapped)
    tensor = StoredTensor(
        name=source.path.stem, path=source.path, size=size, load=load, dtype=dtype, shape=shape
    )
    extra = source.size - start - size
    return TensorFile(
        path=source.path,
        kind="npy",
        tensors=(described_by_name(tensor),),
        warnings=(f"{extra:,} bytes follow the array and are ignored",) if extra else (),
    )


def _dtype(kind: str, itemsize: int) -> DType | None:
    """ml_dtypes saves E5M2 as `f1`, and all its other types as nameless bytes."""
    if kind == "V":
        return None
    if (kind, itemsize) == ("f", 1):
        return DType.FLOAT8_E5M2
    try:
        return DType.of_array(np.dtype(f"{kind}{itemsize}"))
    except TypeError:
        raise InputError(f"{kind}{itemsize} is not a NumPy dtype") from None


def _normalised(path: Path, start: int, stored: Shape, itemsize: int, word: int) -> Bytes:
    """Row-major and little-endian: the axes are reversed, and so is each `word` of bytes."""
    items = map_range(path, start, prod(stored) * itemsize).view(f"V{itemsize}")
    rows = np.ascontiguousarray(items.reshape(stored).T).reshape(-1).view(np.uint8)
    return np.ascontiguousarray(rows.reshape(-1, word)[:, ::-1]).reshape(-1)
