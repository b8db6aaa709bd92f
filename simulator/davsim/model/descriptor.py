"""What a tensor looks like, apart from any memory: the fields of an aclTensor."""

import operator
import re
from collections.abc import Iterable
from math import prod
from typing import Any

import msgspec

from .arith import Shape, row_major, swap_last
from .dtypes import DType
from .errors import InputError
from .formats import Format, nz_storage_shape

MAX_RANK = 25
"""The most axes that an aclTensor can hold. Most ops stop at 8."""
_TIMES, _COMMA = re.compile(r"[xX*\u00d7]"), re.compile(r"\s*[,\uff0c]\s*|\s+")
_GROUP_MARK = re.compile(r"[,_\uff0c]")
_IN_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,_\uff0c]\d{3})+")
_COMMA_AS_IN_THOUSANDS = re.compile(r"(?<!\d)\d{1,3}[,\uff0c]\d{3}(?!\d)")
_COMMA_THEN_ZERO = re.compile(r"[,\uff0c]0\d\d")
_INT64 = range(-(2**63), 2**63)
_OTHER_AXIS = {None: None, -1: -2, -2: -1}


class Descriptor(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A dtype, a view and a storage, all counted in elements. A 4-bit value is one element."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    format: Format
    storage_shape: Shape
    c0_axis: int | None = None
    """The axis of an NZ view that C0 runs along: -1 or -2. The tag alone does not say."""

    def __post_init__(self) -> None:
        if max(len(self.shape), len(self.storage_shape)) > MAX_RANK:
            raise InputError(f"a tensor has at most {MAX_RANK} dimensions")
        if len(self.strides) != len(self.shape):
            raise InputError(
                f"shape {list(self.shape)} needs {len(self.shape)} strides, "
                f"not {list(self.strides)}"
            )
        sizes = self.shape + self.storage_shape
        if sizes and min(sizes) < 0:
            raise InputError(
                f"sizes cannot be negative: shape {list(self.shape)}, "
                f"storage {list(self.storage_shape)}"
            )
        numbers = (*sizes, *self.strides, self.offset)
        if min(numbers) < _INT64.start or max(numbers) >= _INT64.stop:
            raise InputError("sizes, strides and the offset must fit in 64 bits")
        if self.c0_axis not in (None, -1, -2):
            raise InputError(f"c0_axis is -1 or -2, not {self.c0_axis}")

    @classmethod
    def of(
        cls,
        dtype: DType | str | int,
        shape: Iterable[int],
        strides: Iterable[int] | None = None,
        offset: int = 0,
        format: Format | str | int = Format.ND,
        storage_shape: Iterable[int] | None = None,
        c0_axis: int | None = None,
    ) -> "Descriptor":
        """A descriptor that is row-major, ND and as large as its view unless told otherwise."""
        sizes = parse_shape(shape)
        return cls(
            DType.parse(dtype),
            sizes,
            row_major(sizes) if strides is None else parse_shape(strides),
            operator.index(offset),
            Format.parse(format),
            sizes if storage_shape is None else parse_shape(storage_shape),
            c0_axis,
        )

    def replace(self, **fields: Any) -> "Descriptor":
        """A copy with some fields changed."""
        return msgspec.structs.replace(self, **fields)

    def as_dense(self, shape: Shape | None = None) -> "Descriptor":
        """A row-major view from the same offset, with a storage shape of its own size."""
        sizes = self.shape if shape is None else shape
        return self.replace(shape=sizes, strides=row_major(sizes), storage_shape=sizes)

    def as_nz(self, format: Format, c0_axis: int = -1) -> "Descriptor":
        """The same view in a fresh NZ storage, with C0 along the given axis."""
        stored = self.shape if c0_axis == -1 else swap_last(self.shape)
        storage_shape = nz_storage_shape(stored, format.c0(self.dtype))
        return self.replace(format=format, storage_shape=storage_shape, offset=0, c0_axis=c0_axis)

    @property
    def T(self) -> "Descriptor":
        """The view with its last two axes exchanged. No byte moves."""
        if self.rank < 2:
            return self
        axis = _OTHER_AXIS[self.c0_axis]
        return self.replace(
            shape=swap_last(self.shape), strides=swap_last(self.strides), c0_axis=axis
        )

    @property
    def rank(self) -> int:
        """The number of axes of the view."""
        return len(self.shape)

    @property
    def numel(self) -> int:
        """The number of elements in the view."""
        return prod(self.shape)

    @property
    def empty(self) -> bool:
        """Whether the view has no elements."""
        return 0 in self.shape

    @property
    def storage_numel(self) -> int:
        """The number of elements in the storage."""
        return prod(self.storage_shape)

    @property
    def nbytes(self) -> int:
        """The size of the whole storage."""
        return self.dtype.nbytes(self.storage_numel)

    @property
    def byte_offset(self) -> int:
        """Where a kernel starts. As upstream, an odd 4-bit offset is rounded down."""
        return self.offset * self.dtype.bits // 8

    @property
    def dense(self) -> bool:
        """Whether the strides are row-major, dims of size 1 apart."""
        pitch = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if stride != pitch and size != 1:
                return self.empty
            pitch *= size
        return True

    @property
    def contiguous(self) -> bool:
        """Whether upstream takes it as contiguous: it is dense, or in a private format."""
        return self.format.private or self.dense

    @property
    def permuted_dense(self) -> bool:
        """Whether the view is dense for some order of its dims."""
        pitch = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != pitch:
                return False
            pitch *= size
        return True

    @property
    def reach(self) -> range:
        """From the lowest to the highest storage element that the strides address."""
        if self.empty:
            return range(0)
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(step for step in steps if step < 0), sum(s for s in steps if s > 0)
        return range(self.offset + low, self.offset + high + 1)

    @property
    def in_bounds(self) -> bool:
        """Whether the view lies within the storage."""
        reach = self.reach
        return reach.start >= 0 and reach.stop <= self.storage_numel

    def __str__(self) -> str:
        parts = [f"{self.dtype} {list(self.shape)}"]
        if self.strides != row_major(self.shape):
            parts.append(f"strides {list(self.strides)}")
        if self.offset:
            parts.append(f"offset {self.offset}")
        if self.format is not Format.ND:
            parts.append(str(self.format))
        if self.storage_shape != self.shape:
            parts.append(f"storage {list(self.storage_shape)}")
        return " ".join(parts)


def whole_number(value: Any) -> int:
    """An integer, also when it was saved as `32.0`, `"32"`, `"0x20"` or `"7,168"`."""
    if isinstance(value, str):
        return _number_in(value.strip())
    if isinstance(value, bool):
        raise TypeError(value)
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def _number_in(text: str) -> int:
    mark = _GROUP_MARK.search(text)
    if "x" in text.lower() and "," not in text:
        digits, base = text, 16
    elif _IN_THOUSANDS.fullmatch(text):
        digits, base = _GROUP_MARK.sub("", text), 10
    elif mark:
        raise InputError(
            f"{text!r:.80} is not one number: {mark[0]!r} may only mark thousands, as in 7,168"
        )
    else:
        digits, base = text, 10
    try:
        return int(digits, base)
    except ValueError:
        raise InputError(f"{text!r:.80} is not a decimal or 0x number") from None


def parse_shape(sizes: Iterable[int] | str) -> Shape:
    """Integers from a sequence, or from text such as `64x40`, `64, 40` or `[64 40]`."""
    items = _split_sizes(sizes) if isinstance(sizes, str) else sizes
    try:
        return tuple([size if type(size) is int else whole_number(size) for size in items])
    except (TypeError, ValueError):
        raise InputError(f"{sizes!r:.80} is not a list of whole numbers, such as 64x40") from None


def _split_sizes(text: str) -> list[str]:
    """Commas separate the sizes. Text in which one may mark thousands is refused."""
    inner = text.strip().removeprefix("torch.Size").strip("[](), ")
    if not inner:
        return []
    other_separator = _TIMES.search(inner) or " " in inner  # `7,168x512` or `7,168, 512`
    leading_zero = _COMMA_THEN_ZERO.search(inner)  # `4,096`
    if _COMMA_AS_IN_THOUSANDS.search(inner) and (other_separator or leading_zero):
        raise InputError(
            f"a comma in {text!r:.80} may separate sizes or mark thousands; write the sizes "
            "with no thousands marks and one kind of separator, such as 7168x2048"
        )
    return (_TIMES if _TIMES.search(inner) else _COMMA).split(inner)
