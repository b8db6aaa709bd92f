"""The values of logged arguments, as CANN prints them."""

import re
from functools import lru_cache
from typing import NamedTuple

from davsim.model import Descriptor, DType, Format, InputError, Shape

UNNAMED_DTYPE = "Unknown aclDataType"
_NAMED = (
    "undefined float32 float16 bfloat16 int8 hifloat8 float8_e5m2 float8_e4m3fn float8_e8m0 "
    "float4_e2m1"
)
UNNAMED_DTYPES = sorted(
    set(DType) - {DType.parse(name) for name in _NAMED.split()},
    key=lambda dtype: (dtype is not DType.INT4, dtype.number),
)
"""What `UNNAMED_DTYPE` may stand for, the likeliest first."""

NULL = "nullptr"
_NAME = re.compile(r", (\w+): ")
_SIZES = r"\[((?:-?\d{1,20}(?:, ?-?\d{1,20})*)?)\]"
_FIELDS = re.compile(
    rf"view_shape = {_SIZES}, view_strides = {_SIZES}, view_offset = (-?\d{{1,20}}), "
    rf"view_format = [\w:]+, storage_shape = {_SIZES}, storage_format = (\w+)(?::\d+)?, "
    r"ori_shape = \[[-\d, ]*\], ori_format = [\w:]+, data_type = (\w+)"
)
_ITEM = re.compile(r"(?:nullptr|aclTensor\(([^()]*), device_ptr = (\w+|\(nil\))\))(?:, (?=.)|$)")
_ADDED_TENSOR = re.compile(
    rf"dtype=(\w+), format=(\w+), placement=\w+, addr=(\S+), shape={_SIZES}, strides={_SIZES}, "
    r"offset=(-?\d{1,20})\."
)
_ADDED_ATTRIBUTE = re.compile(r"dtype=\w+, value=(.*), attrLen=\d+, addr=\S+\.")


class LoggedTensor(NamedTuple):
    """A tensor as a log prints it."""

    descriptor: Descriptor
    pointer: str
    """The address of the view's first element, as printed."""


def named_values(pieces: list[str]) -> dict[str, str]:
    """Split a list at its names. A list of tensors has commas of its own, and no brackets."""
    before, *parts = _NAME.split(", " + "".join(pieces))
    names, values = parts[::2], [value.rstrip(", ") for value in parts[1::2]]
    if before.strip(", ") or len(set(names)) < len(names):
        raise InputError("lines of its arguments are lost or repeated")
    return dict(zip(names, values, strict=True))


def tensors_in(text: str) -> list[LoggedTensor | None]:
    """Read one tensor, or a list of them. None is a null pointer."""
    tensors: list[LoggedTensor | None] = []
    at = 0
    while at < len(text):
        item = _ITEM.match(text, at)
        if item is None:
            raise InputError(f"this is not a tensor: {text[at:]:.80}")
        tensors.append(LoggedTensor(_descriptor(item[1]), item[2]) if item[2] else None)
        at = item.end()
    return tensors


@lru_cache(maxsize=1024)
def _descriptor(text: str) -> Descriptor:
    fields = _FIELDS.fullmatch(text)
    if fields is None:
        raise InputError(f"this is not a tensor: {text:.80}")
    shape, strides, offset, storage, format, dtype = fields.groups()
    view = (_sizes(shape), _sizes(strides), int(offset))
    return Descriptor(_dtype(dtype), *view, Format.parse(format), _sizes(storage))


@lru_cache(maxsize=64)
def _dtype(name: str) -> DType:
    return DType.parse(name)


def _sizes(text: str) -> Shape:
    return tuple(map(int, text.split(","))) if text else ()


def added_tensor(text: str) -> LoggedTensor | None:
    """Read a generated entry's tensor. It has no storage shape, so it gets one that fits."""
    if text == f"addr={NULL}.":
        return None
    fields = _ADDED_TENSOR.fullmatch(text)
    if fields is None:
        raise InputError(f"this is not a tensor: {text:.80}")
    dtype, format, pointer, shape, strides, offset = fields.groups()
    tensor = Descriptor.of(dtype, _sizes(shape), _sizes(strides) or None, int(offset), format)
    if not tensor.in_bounds:
        tensor = tensor.replace(storage_shape=(max(0, tensor.reach.stop),))
    return LoggedTensor(tensor, pointer)


def added_attribute(text: str) -> str:
    """Read the value of a generated entry's attribute."""
    fields = _ADDED_ATTRIBUTE.fullmatch(text)
    if fields is None:
        raise InputError(f"this is not an attribute: {text:.80}")
    return fields[1]
