"""When an array of one dtype stands for a tensor of another: as its bits, or as its values."""

from typing import Literal

import numpy as np

from .arith import Array
from .codecs import decode, encode
from .dtypes import DType
from .errors import InputError

ArrayOrigin = Literal["array", "file", "dump", "result"]
"""Where an array comes from: `device.tensor`, an input file, a device, or a saved result."""

_ANY = set(DType)
_NOT_IN_NUMPY = {dtype for dtype in DType if dtype.native is None}
_FOUR_BIT = {dtype for dtype in DType if dtype.bits == 4}
_EIGHT_BIT_FLOATS = {dtype for dtype in _NOT_IN_NUMPY if dtype.bits == 8}
_HALF_FLOATS = {DType.FLOAT16, DType.BF16}
_BYTES = {DType.UINT8, DType.INT8}
_INT16S = {DType.UINT16, DType.INT16}
_INT32S = {DType.UINT32, DType.INT32}

# Each row: an origin, some carrier types, and the dtypes whose bits those hold.
# With any other dtype, they hold values.
_CARRIERS: tuple[tuple[ArrayOrigin, set[DType], set[DType]], ...] = (
    ("array", {DType.UINT8}, _ANY),
    ("array", {DType.UINT16}, _HALF_FLOATS),
    ("array", {DType.INT8, DType.INT16}, set()),  # A program means signed integers as numbers.
    ("file", {DType.UINT8}, _ANY - _BYTES - {DType.BOOL}),
    ("file", {DType.INT8}, _EIGHT_BIT_FLOATS),
    ("file", _INT16S, _HALF_FLOATS),
    ("file", _INT32S, {DType.COMPLEX32}),
    ("file", _BYTES | _INT16S | _INT32S, _FOUR_BIT),
    # CANN's own containers. They hold for a saved result too.
    ("dump", _BYTES | {DType.INT32, DType.FLOAT}, _FOUR_BIT),
    ("dump", _BYTES, {DType.FLOAT8_E8M0, DType.HIFLOAT8}),
    # In a result, another dtype is a finding, unless NumPy has no name for the right one.
    ("result", _BYTES, _NOT_IN_NUMPY),
    ("result", _INT16S, {DType.BF16}),
)

_BLOCK_ELEMENTS = 1 << 20


def carries(carrier: DType, dtype: DType, origin: ArrayOrigin) -> bool:
    """Whether items of type `carrier` are taken as the bits of `dtype`, and not as its values."""
    return any(
        origin == row_origin and carrier in carriers and dtype in carried
        for row_origin, carriers, carried in _CARRIERS
    )


def narrow_exactly(
    codes: Array, found: DType, dtype: DType, nan_saved_as: float | None = None
) -> Array:
    """The flat codes of `dtype` with the values of these codes of `found`.

    Raises `InputError` for the first value that would be rounded. A value of the magnitude
    `nan_saved_as` is taken as a NaN.
    """
    codes = codes.reshape(-1)
    narrow = np.empty(codes.size, dtype.code_type)
    for start in range(0, codes.size, _BLOCK_ELEMENTS):
        block = slice(start, start + _BLOCK_ELEMENTS)
        values = decode(codes[block], found)
        if nan_saved_as is not None:
            values = np.where(np.abs(values) == nan_saved_as, np.copysign(np.nan, values), values)
        narrow[block] = encode(values if "COMPLEX" in dtype.name else values.real, dtype)
        exact = _same_values(decode(narrow[block], dtype), values)
        if not exact.all():
            at = int(np.argmin(exact))
            raise InputError(
                f"element {start + at:,} is {values[at]} ({found}), which {dtype} cannot hold "
                "exactly; values are never rounded, so convert or quantise them first"
            )
    return narrow


def _same_values(back: Array, values: Array) -> Array:
    with np.errstate(all="ignore"):
        # NumPy compares a 64-bit integer with a float as two floats, so compare in its type too.
        in_own_type = back.real.astype(values.real.dtype) == values.real
    return np.asarray(((back == values) & in_own_type) | (np.isnan(back) & np.isnan(values)))
