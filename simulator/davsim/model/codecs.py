"""Between the bits of an element (its code) and its value, and between codes and packed bytes."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from .arith import Array, Bytes
from .dtypes import DType
from .errors import InputError, NotModelled


@dataclass(frozen=True)
class _Minifloat:
    """A sign, a biased exponent and a mantissa, with subnormals."""

    mantissa_bits: int
    min_exponent: int
    largest: int
    overflow: int
    """The code of a value that rounds past `largest`: itself, infinity or NaN."""
    nan: int | None = None


_MINIFLOATS = {
    DType.FLOAT4_E2M1: _Minifloat(1, 0, largest=7, overflow=7),
    DType.FLOAT4_E1M2: _Minifloat(2, 0, largest=7, overflow=7),
    DType.FLOAT6_E3M2: _Minifloat(2, -2, largest=31, overflow=31),
    DType.FLOAT6_E2M3: _Minifloat(3, 0, largest=31, overflow=31),
    DType.FLOAT8_E4M3FN: _Minifloat(3, -6, largest=0x7E, overflow=0x7F, nan=0x7F),
    DType.FLOAT8_E5M2: _Minifloat(2, -14, largest=0x7B, overflow=0x7C, nan=0x7E),
    DType.BF16: _Minifloat(7, -126, largest=0x7F7F, overflow=0x7F80, nan=0x7FC0),
}

# HIFLOAT8 is tapered: (first code, exponent bits, mantissa bits) of each prefix.
_HIFLOAT8_FIELDS = ((0x60, 4, 1), (0x40, 3, 2), (0x20, 2, 3), (0x10, 1, 3), (0x08, 0, 3))
_HIFLOAT8_INFINITY, _HIFLOAT8_NAN = 0x6F, 0x80


def _hifloat8_magnitude(code: int) -> float:
    for first, exponent_bits, mantissa_bits in _HIFLOAT8_FIELDS:
        if code >= first:
            field, mantissa = divmod(code - first, 1 << mantissa_bits)
            top = (1 << exponent_bits) >> 1
            exponent = -field if field & top else top + field
            return 2.0**exponent * (1 + mantissa / 2.0**mantissa_bits)
    return 2.0 ** (code - 23) if code else 0.0


@cache
def value_table(dtype: DType) -> Array:
    """The float64 value of every code of a type that NumPy lacks."""
    codes = np.arange(1 << min(dtype.bits, 16))
    if dtype is DType.INT4:
        return (codes ^ 8) - 8.0
    if dtype is DType.FLOAT8_E8M0:
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    if dtype is DType.HIFLOAT8:
        magnitudes = np.array([_hifloat8_magnitude(code) for code in range(128)])
        magnitudes[_HIFLOAT8_INFINITY] = np.inf
        return np.concatenate([magnitudes, [np.nan], -magnitudes[1:]])
    form = _MINIFLOATS.get(dtype)
    if form is None:
        raise NotModelled(f"the values of {dtype} are not modelled")
    exponent, mantissa = np.divmod(codes[: codes.size // 2], 1 << form.mantissa_bits)
    leading_bit = np.where(exponent > 0, 1, 0)
    significand = leading_bit + mantissa / (1 << form.mantissa_bits)
    magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + form.min_exponent)
    magnitudes[form.largest + 1 :] = np.nan
    if form.overflow not in (form.largest, form.nan):
        magnitudes[form.overflow] = np.inf
    return np.concatenate([magnitudes, -magnitudes])


def decode(codes: ArrayLike, dtype: DType) -> Array:
    """The exact values of codes: in NumPy's own type where it has one, or else as float64."""
    bits = np.asarray(codes, dtype.code_type)
    if dtype.native is not None:
        return bits.view(dtype.native)
    if dtype is DType.COMPLEX32:
        real, imaginary = (decode(half, DType.FLOAT16) for half in (bits & 0xFFFF, bits >> 16))
        return np.stack([real, imaginary], -1).astype(np.float32).view(np.complex64)[..., 0]
    return np.asarray(value_table(dtype)[bits])


def encode(values: ArrayLike, dtype: DType) -> Array:
    """The codes nearest to values, rounded once. Integers must be in range."""
    numbers = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype is DType.INT4 or (dtype.native is not None and dtype.native.kind in "iu"):
            return _encode_integer(numbers, dtype)
        if dtype.native is not None:
            return numbers.astype(dtype.native).view(dtype.code_type)
        if numbers.dtype != np.float32:
            numbers = numbers.astype(np.float64)
        if dtype is DType.HIFLOAT8:
            codes = _encode_hifloat8(numbers)
        elif dtype is DType.FLOAT8_E8M0:
            codes = _encode_e8m0(numbers)
        elif dtype in _MINIFLOATS:
            codes = _encode_minifloat(numbers, dtype)
        else:
            raise NotModelled(f"the values of {dtype} are not modelled")
    return np.asarray(codes).astype(dtype.code_type)


def _encode_integer(numbers: Array, dtype: DType) -> Array:
    limits = None if dtype.native is None else np.iinfo(dtype.native)
    low, high = (-8, 7) if limits is None else (limits.min, limits.max)
    whole = numbers if numbers.dtype.kind in "iub" else np.rint(numbers.astype(np.float64))
    if whole.size and not low <= whole.min().item() <= whole.max().item() <= high:
        raise InputError(f"{dtype} holds {low} to {high}, not {whole.min()} to {whole.max()}")
    codes = np.asarray(whole.astype(dtype.native or np.int8)).view(dtype.code_type)
    return np.asarray(codes & 15) if limits is None else codes


def _encode_minifloat(numbers: Array, dtype: DType) -> Array:
    form = _MINIFLOATS[dtype]
    is_nan = np.isnan(numbers)
    if form.nan is None and is_nan.any():
        raise InputError(f"{dtype} has no NaN")
    magnitude = np.fmin(np.abs(numbers), np.finfo(numbers.dtype).max)
    exponent = np.frexp(np.maximum(magnitude, 2.0**form.min_exponent))[1] - 1
    steps = np.rint(np.ldexp(magnitude, form.mantissa_bits - exponent)).astype(np.int32)
    codes = np.minimum(
        ((exponent - form.min_exponent) << form.mantissa_bits) + steps, form.overflow
    )
    sign = np.signbit(numbers).astype(np.int32) << (dtype.bits - 1)
    return np.asarray(np.where(is_nan, form.nan or 0, codes) | sign)


def _encode_e8m0(numbers: Array) -> Array:
    fraction, exponent = np.frexp(numbers)
    nearest = np.where(fraction >= 0.75, exponent, exponent - 1)
    codes = np.clip(nearest + 127, 0, 255)
    return np.where((numbers > 0) & np.isfinite(numbers), codes, 255)


def _encode_hifloat8(numbers: Array) -> Array:
    # Infinity rounds as the number that its fields spell. Ties go away from zero.
    magnitudes = np.array([_hifloat8_magnitude(code) for code in range(128)])
    rising = np.argsort(magnitudes)
    midpoints = (magnitudes[rising[:-1]] + magnitudes[rising[1:]]) / 2
    codes = rising[np.searchsorted(midpoints, np.abs(numbers), side="right")]
    signed = np.where((numbers < 0) & (codes > 0), codes | 0x80, codes)
    return np.where(np.isnan(numbers), _HIFLOAT8_NAN, signed)


def to_numpy(codes: Array, dtype: DType) -> Array:
    """Codes as an array of NumPy's or ml_dtypes' type; as float32 where neither has one."""
    if dtype.native is None and dtype.numpy_name:
        import ml_dtypes  # On first use: it takes a second to load.

        return np.asarray(codes.view(getattr(ml_dtypes, dtype.numpy_name)))
    return widen(codes, dtype)


def widen(codes: Array, dtype: DType) -> Array:
    """The exact values of codes in a small type that plain NumPy can save and load."""
    if dtype.native is not None or dtype is DType.COMPLEX32:
        return decode(codes, dtype)
    table = value_table(dtype).astype(np.int8 if dtype is DType.INT4 else np.float32)
    return np.asarray(table[codes])


def pack(codes: Array, dtype: DType) -> Bytes:
    """The storage bytes of codes in row-major order. An odd 4-bit count ends in a zero nibble."""
    _require_known_packing(dtype)
    flat = np.ascontiguousarray(codes, dtype.code_type).reshape(-1).view(np.uint8)
    if dtype.bits != 4:
        return flat
    if flat.size % 2:
        flat = np.append(flat, np.uint8(0))
    pairs: Array = flat.view("<u2") & 0x0F0F
    pairs *= 0x0110  # Now both nibbles are in the high byte.
    pairs >>= 8
    return pairs.astype(np.uint8)


def unpack(storage: Bytes, dtype: DType) -> Array:
    """One code per element of the storage, flat. The even element is the low nibble."""
    _require_known_packing(dtype)
    flat = np.ascontiguousarray(storage).reshape(-1)
    if dtype.bits != 4:
        return flat[: flat.size - flat.size % (dtype.bits // 8)].view(dtype.code_type)
    pairs = flat.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def codes_at(storage: Bytes, elements: Array, dtype: DType) -> Array:
    """The codes of some storage elements, without unpacking the rest."""
    if dtype.bits == 4:
        return np.asarray(storage[elements >> 1] >> ((elements & 1) * 4).astype(np.uint8) & 15)
    return np.asarray(unpack(storage, dtype)[elements])


def _require_known_packing(dtype: DType) -> None:
    if not dtype.bits or (dtype.bits != 4 and dtype.bits % 8):
        raise NotModelled(f"how {dtype} is packed into bytes is not modelled")
