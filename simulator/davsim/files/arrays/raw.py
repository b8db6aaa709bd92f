"""Bytes with no header, and what converters write into the names of such files."""

import re
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import NamedTuple

from davsim.model import Descriptor, DType, Format, InputError, parse_shape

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


class View(NamedTuple):
    """The strides and the offset of a view, in elements, for a file that holds its storage."""

    strides: Iterable[int] | str | None = None
    offset: int = 0

    @property
    def is_given(self) -> bool:
        """Whether it says anything: by default a file is dense, from its first byte."""
        return self.strides is not None or self.offset != 0

    def on(self, stored: StoredTensor, dense: Descriptor) -> Descriptor:
        """Describe the whole payload as the storage of this view, with `dense`'s dtype and shape.

        Raises `InputError` for a fractal format, and for a view that leaves the payload.
        """
        dtype = dense.dtype
        if dense.format.private:
            raise InputError(f"--strides and --offset describe an ND view, and not {dense.format}")
        elements = stored.size * 8 // max(1, dtype.bits)
        if dtype.nbytes(elements) != stored.size:
            raise InputError(f"{stored.label} has {stored.size:,} bytes: no whole {dtype} elements")
        strides = None if self.strides is None else parse_shape(self.strides)
        view = Descriptor.of(dtype, dense.shape, strides, self.offset, dense.format, (elements,))
        if view.in_bounds:
            return view
        message = (
            f"{stored.label} holds {elements:,} {dtype} elements, but the view with strides "
            f"{list(view.strides)} and offset {view.offset} reaches elements "
            f"{view.reach.start:,} to {view.reach.stop - 1:,}"
        )
        if elements == view.numel:
            message += "; if it holds just the view's values, leave out --strides and --offset"
        raise InputError(message)


def read(source: Source) -> TensorFile:
    """Read a whole file as one payload."""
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
    converted = _CONVERTED.search(tensor.path.stem)
    if not converted:
        return tensor
    tensor = replace(tensor, role=_ROLES[converted[1]])
    named = _MSACCUCMP_BIN.search(tensor.path.stem)
    if not named:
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
