"""Faults that change values, or what the bits are taken to mean."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np

from davsim.model import Array, Bytes, DType, ceil_div, decode, encode, pack, unpack

from ..streams import Mapped, Stored, Stream
from ..subject import Subject
from .kinds import Guess, values

_FLOATS = (
    DType.FLOAT,
    DType.FLOAT16,
    DType.BF16,
    DType.FLOAT8_E4M3FN,
    DType.FLOAT8_E5M2,
    DType.HIFLOAT8,
    DType.FLOAT4_E2M1,
    DType.FLOAT4_E1M2,
)
_LARGEST_SCALE_BYTES = 1 << 26


def _recoded(subject: Subject, dtype: DType, recode: Callable[[Array, Array], Array]) -> Stream:
    """Each code turned into one of `dtype`, given the code that was found in its place."""
    own = subject.dtype
    count = 2 if 4 in (own.bits, dtype.bits) else 1
    found = subject.actual[: subject.actual.size - subject.actual.size % dtype.nbytes(count)]
    units = found.reshape(-1, dtype.nbytes(count))

    def convert(rows: Bytes, numbers: Array | slice) -> Bytes:
        with np.errstate(all="ignore"):
            return pack(recode(unpack(rows, own), unpack(units[numbers], dtype)), dtype)

    return Mapped(subject.storage, convert, own.nbytes(count), dtype.nbytes(count))


def _fits(subject: Subject, dtype: DType) -> bool:
    return subject.actual.size * subject.dtype.bits == subject.storage.size * dtype.bits


def _cast(numbers: Array, dtype: DType, truncate: bool) -> Array:
    codes = encode(np.nan_to_num(numbers) if dtype.bits == 4 else numbers, dtype)
    if truncate:  # Codes rise with magnitude, so the one below is the neighbour toward zero.
        codes = codes - ~(np.abs(decode(codes, dtype)) <= np.abs(numbers)) * ~np.isnan(numbers)
    return np.asarray(codes, dtype.code_type)


def _converted(
    codes: Array, found: Array, own: DType, other: DType, truncate: bool, back: bool
) -> Array:
    result, dtype = _cast(decode(codes, own), other, truncate), other
    if back:
        result, dtype = _cast(decode(result, other), own, False), own
    any_nan = np.isnan(decode(result, dtype)) & np.isnan(decode(found, dtype))
    return np.where(any_nan, found, result)


@values("dtype-converted", "The values were cast where the bytes should have been copied.")
def dtype_converted(subject: Subject) -> Iterator[Guess]:
    own, label = subject.dtype, subject.pair.actual_dtype
    if own not in (*_FLOATS, DType.INT4, DType.INT8):
        return
    for other in (dtype for dtype in (*_FLOATS, DType.DOUBLE) if dtype is not own):
        narrower = other.bits <= own.bits and own in _FLOATS
        for truncate in (False, True) if narrower and other is not DType.HIFLOAT8 else (False,):
            rounding = "truncation" if truncate else "round to nearest even"
            for back in (False, True) if narrower and label is None else (False,):
                result = own if back else other
                if _fits(subject, result) and label in (None, result):
                    recode = partial(_converted, own=own, other=other, truncate=truncate, back=back)
                    yield Guess(
                        _recoded(subject, result, recode),
                        f"The {own} values were cast to {other}{' and back' * back}, "
                        f"by {rounding}.",
                        {"dtype": other, "rounding": rounding, "and_back": back},
                    )


@values("scale-cast-by-value", "Reinterpret the E8M0 bytes as 8-bit integers; do not cast them.")
def scale_cast_by_value(subject: Subject) -> Iterator[Guess]:
    def recode(codes: Array, found: Array) -> Array:
        whole = np.floor(np.minimum(2.0 ** (codes - 127.0), 255)).astype(np.uint8)
        # Past the integer's range a cast may saturate or wrap.
        return np.where((codes >= 134) & np.isin(found, (0, 127, 128, 255)), found, whole)

    if subject.dtype is DType.FLOAT8_E8M0 and _fits(subject, DType.UINT8):
        yield Guess(
            _recoded(subject, DType.UINT8, recode),
            "Each scale became the integer part of its value, so all those below 1 are 0.",
        )


@values("equal-values", "The copy went through arithmetic: numerically equal, not bit-exact.")
def equal_values(subject: Subject) -> Iterator[Guess]:
    def recode(codes: Array, found: Array) -> Array:
        left, right = decode(codes, subject.dtype), decode(found, subject.dtype)
        return np.where((left == right) | (np.isnan(left) & np.isnan(right)), found, codes)

    if subject.dtype in (*_FLOATS, DType.DOUBLE) and _fits(subject, subject.dtype):
        yield Guess(
            _recoded(subject, subject.dtype, recode),
            "The codes differ only between +0 and -0, or between NaNs.",
        )


@values(
    "scale-groups-wrong",
    "A scale needs ceil(K / group size) groups. Check the group size and the shard borders.",
)
def scale_groups_wrong(subject: Subject) -> Iterator[Guess]:
    shape, size = subject.shape, subject.storage.size
    if not (subject.may_be_scale and subject.plain and subject.rank >= 2):
        return
    if max(size, subject.actual.size) > _LARGEST_SCALE_BYTES:
        return
    paired = subject.rank >= 3 and shape[-1] == 2
    groups = shape[-2 - paired]
    width, count = size // prod(shape[: -1 - paired]), prod(shape[: -2 - paired])
    found, rest = divmod(subject.actual.size, width * count)
    if rest or not found or width < 2:
        return
    rows, wanted = subject.pair.expected.reshape(-1, width), subject.actual.reshape(-1, width)
    numbers = {row.tobytes(): number for number, row in reversed(list(enumerate(rows)))}
    origins = [numbers.get(row.tobytes(), -1) for row in wanted]
    reordered = found == groups and len(set(origins)) == len(numbers)
    cut_short = origins == list(range(len(origins))) and found != groups - 1
    if min(origins) < 0 or reordered or cut_short:
        return
    used = len(set(origins[:found]))
    listed = ", ".join(map(str, origins[:8])) + ", ..." * (len(origins) > 8)
    yield Guess(
        Stored(rows[origins].reshape(-1)),
        f"{groups} groups are needed; the {found} rows found are groups {listed}. {used} groups "
        f"imply a group size of up to {ceil_div(100 * groups, used)}% of the expected one.",
        {"needed": groups, "found": found, "distinct": used},
    )
