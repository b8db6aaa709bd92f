"""NumPy's .npy. Its header is parsed here because NumPy refuses the types of ml_dtypes."""

import re
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.model import Bytes, DType, InputError, Shape, parse_shape

from ..record import StoredTensor, TensorFile
from ..source import Source, checked_shape
from .raw import described_by_name

MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
MAX_DATA_START = 12 + _MAX_HEADER_BYTES

_DESCR = re.compile(r"""['"]descr['"]\s*:\s*['"]([<>|=]?)([biufcV])(\d{1,2})['"]""")
_ORDER = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(([\d\sL,]*)\)""")


class ArrayHeader(NamedTuple):
    """What a .npy header says about the bytes that follow it."""

    start: int
    shape: Shape
    dtype: DType | None
    itemsize: int
    column_major: bool
    swapped_bytes: int
    """The length of a big-endian number. 1 in a little-endian array."""

    @property
    def size(self) -> int:
        """The array's length in bytes."""
        return prod(self.shape) * self.itemsize

    def tensor(self, name: str, path: Path, load_file: Callable[[], Bytes]) -> StoredTensor:
        """The array as a tensor. `load_file` gives the whole .npy file."""
        load = partial(self._row_major, load_file)
        return StoredTensor(
            name=name, path=path, size=self.size, load=load, dtype=self.dtype, shape=self.shape
        )

    def _row_major(self, load_file: Callable[[], Bytes]) -> Bytes:
        """The array's bytes, row-major and little-endian."""
        data = load_file()[self.start : self.start + self.size]
        if self.size and self.column_major:
            items = data.view(f"V{self.itemsize}").reshape(self.shape[::-1])
            data = np.ascontiguousarray(items.T).reshape(-1).view(np.uint8)
        if self.swapped_bytes > 1:
            data = np.ascontiguousarray(data.reshape(-1, self.swapped_bytes)[:, ::-1]).reshape(-1)
        return data


def recognises(source: Source) -> bool:
    return source.head.startswith(MAGIC) or source.path.suffix == ".npy"


def read(source: Source) -> TensorFile:
    array = parse_header(source)
    if array is None:
        raise InputError("the array holds objects, text or records, not numbers")
    end = array.start + array.size
    tensor = array.tensor(source.path.stem, source.path, source.loader(0, end))
    extra = source.size - end
    return TensorFile(
        path=source.path,
        kind="npy",
        tensors=(described_by_name(tensor),),
        warnings=(f"{extra:,} bytes follow the array and are ignored",) if extra else (),
    )


def parse_header(source: Source) -> ArrayHeader | None:
    """Read the header, and hold it against the file. None if the array does not hold numbers."""
    if not source.header(0, 8).startswith(MAGIC):
        raise InputError("this is not a .npy file; if it holds raw bytes, name it .bin")
    width = 2 if source.head[6] == 1 else 4
    length = int.from_bytes(source.header(8, width), "little")
    header = source.header(8 + width, length, _MAX_HEADER_BYTES).decode("latin-1")
    descr, order, sizes = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (order and sizes):
        raise InputError("the .npy header is damaged")
    if not descr or not int(descr[3]):
        return None
    byte_order, kind, itemsize = descr[1], descr[2], int(descr[3])
    shape = checked_shape(parse_shape(sizes[1].replace("L", "")))
    number_bytes = itemsize // 2 if kind == "c" else itemsize
    array = ArrayHeader(
        start=8 + width + length,
        shape=shape,
        dtype=_dtype(kind, itemsize),
        itemsize=itemsize,
        column_major=order[1] == "True",
        swapped_bytes=number_bytes if byte_order == ">" else 1,
    )
    source.require(array.start, array.size)
    return array


def _dtype(kind: str, itemsize: int) -> DType | None:
    """The dtype that a header names. ml_dtypes saves E5M2 as `f1`, and its others as nameless."""
    if kind == "V":
        return None
    if (kind, itemsize) == ("f", 1):
        return DType.FLOAT8_E5M2
    try:
        return DType.of_array(np.dtype(f"{kind}{itemsize}"))
    except TypeError:
        raise InputError(f"{kind}{itemsize} is not a NumPy dtype") from None
