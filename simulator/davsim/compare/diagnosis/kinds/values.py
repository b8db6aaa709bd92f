"""Faults that change values, or what the bits are taken to mean."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from davsim.model import Array, Bytes, DType, Layout, ceil_div, decode, encode, listed, pack, unpack

from ..lazy_bytes import LazyBytes, Mapped, Moved, Stored
from ..subject import Subject
from .registry import Guess, values
from .search import leading_true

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


def _recoded(subject: Subject, dtype: DType, recode: Callable[[Array, Array], Array]) -> LazyBytes:
    """Turn each code into one of `dtype`. `recode` also sees the code found in its place."""
    own = subject.dtype
    count = 2 if 4 in (own.bits, dtype.bits) else 1
    found = subject.actual[: subject.actual.size - subject.actual.size % dtype.nbytes(count)]
    units = found.reshape(-1, dtype.nbytes(count))

    def convert(rows: Bytes, numbers: Array | slice) -> Bytes:
        with np.errstate(all="ignore"):
            return pack(recode(unpack(rows, own), unpack(units[numbers], dtype)), dtype)

    return Mapped(subject.storage, convert, own.nbytes(count), dtype.nbytes(count))


def _fits(subject: Subject, dtype: DType) -> bool:
    """Whether the actual length is that of the tensor in `dtype`."""
    return subject.actual.size * subject.dtype.bits == subject.storage.size * dtype.bits


def _cast(numbers: Array, dtype: DType, truncate: bool) -> Array:
    codes = encode(np.nan_to_num(numbers) if dtype.bits == 4 else numbers, dtype)
    if truncate:  # Codes rise with magnitude, so the one below is the neighbour toward zero.
        not_larger = np.abs(decode(codes, dtype)) <= np.abs(numbers)
        codes = np.where(not_larger | np.isnan(numbers), codes, codes - 1)
    return np.asarray(codes, dtype.code_type)


def _converted(
    codes: Array, found: Array, own: DType, other: DType, truncate: bool, back: bool
) -> Array:
    """Cast codes to `other`, and `back` if asked. Any NaN that was found passes for a NaN."""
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
    for other, truncate, back in product((*_FLOATS, DType.DOUBLE), (False, True), (False, True)):
        loses_bits = own in _FLOATS and other.bits <= own.bits
        if other is own or ((truncate or back) and not loses_bits):
            continue
        if (truncate and other is DType.HIFLOAT8) or (back and label is not None):
            continue
        result = own if back else other
        if not _fits(subject, result) or label not in (None, result):
            continue
        rounding = "truncation" if truncate else "round to nearest even"
        target = f"{other} and back" if back else str(other)
        recode = partial(_converted, own=own, other=other, truncate=truncate, back=back)
        yield Guess(
            _recoded(subject, result, recode),
            f"The {own} values were cast to {target}, by {rounding}.",
            {"dtype": other, "rounding": rounding, "and_back": back},
        )


@values(
    "scale-cast-by-value",
    "An E8M0 byte b stands for 2^(b - 127). Reinterpret it between E8M0 and 8-bit integers; do not "
    "cast it.",
)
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
    yield from _codes_as_numbers(subject)


def _codes_as_numbers(subject: Subject) -> Iterator[Guess]:
    """The other way round: an E8M0 code, held in an integer, was taken for the scale itself."""
    dtype = subject.dtype

    def widened(codes: Array, _: Array) -> Array:
        return encode(np.log2(decode(codes, dtype), dtype=np.float64) + 127, dtype)

    def rounded(codes: Array, found: Array) -> Array:
        exponents = np.log2(np.maximum(codes, 1), dtype=np.float64) + 127
        # Casts to E8M0 differ in the way that they round.
        return np.where(np.abs(found - exponents) < 1, found, np.rint(exponents).astype(np.uint8))

    if not (subject.is_scale and _fits(subject, dtype)):
        return
    if dtype in (DType.BF16, DType.FLOAT16, DType.FLOAT):
        yield Guess(
            _recoded(subject, dtype, widened),
            f"The E8M0 codes were cast to {dtype} as numbers: 120 stands where 2^-7 is needed.",
        )
    if dtype is DType.FLOAT8_E8M0:
        yield Guess(
            _recoded(subject, dtype, rounded),
            "The codes were cast to E8M0 as numbers: 2^7 stands where 120, for 2^-7, is needed.",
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
    pair, size, actual = subject.pair, subject.storage.size, subject.actual
    layout, dtype = pair.layout, subject.dtype
    if not subject.may_be_scale or subject.c0 or max(size, actual.size) > _LARGEST_SCALE_BYTES:
        return
    has_gaps = pair.gaps == "outside" and subject.numel != pair.tensor.storage_numel
    if layout is None or subject.rank < 2 or has_gaps:
        return
    paired = subject.rank >= 3 and layout.shape[-1] == 2
    group_axis = -3 if paired else -2
    other = _regrouped(layout, group_axis, actual.size, size)
    if other is None or layout.shape[group_axis + 1] * dtype.bits < 16:
        return
    wanted = _group_rows(layout.read(pair.expected, dtype), paired)
    found = _group_rows(other.read(actual, dtype), paired)
    groups = wanted.shape[1]
    origins = np.array([_origins(*matrices) for matrices in zip(wanted, found, strict=True)])
    # Groups that were never reached may follow, if they hold one repeated byte.
    used = leading_true(origins.min(axis=0) >= 0)
    rest = pack(found[:, used:], dtype)
    if not used or (rest != rest[:1]).any():
        return
    kept = origins[:, :used]
    # Other kinds name whole rows of memory that moved, and a longer tail that is missing.
    by_rows = subject.plain and not subject.turned
    if by_rows and used == groups:
        own = np.array([_origins(matrix, matrix) for matrix in wanted])
        if all(set(ours) == set(theirs) for ours, theirs in zip(own, kept, strict=True)):
            return
    in_order = bool((kept == np.arange(used)).all())
    lacks_the_last = used == groups - 1 or (paired and used == groups - 2)
    if in_order and not lacks_the_last and (by_rows or used == groups or rest.size):
        return
    distinct = np.unique(kept[0]).size
    order = listed(kept[0], 8)
    yield Guess(
        Moved(Stored(actual), dtype, ((other, other),), actual.size),
        f"{groups} groups are needed; the {used} rows found are groups {order}. {distinct} groups "
        f"imply a group size of up to {ceil_div(100 * groups, distinct)}% of the expected one.",
        {"needed": groups, "found": used, "distinct": distinct},
    )


def _regrouped(layout: Layout, dim: int, size: int, old_size: int) -> Layout | None:
    """Return the layout with as many groups, along `dim`, as make a storage of another size."""
    axes, own = list(layout.axes), layout.axes[dim]
    count, rest = divmod(own.size * size, old_size)
    if rest or not count or (own.size == 1 and count > 1 and len(axes) > 2):
        return None
    for place, axis in enumerate(axes):
        if axis.stride >= own.stride * own.size:
            axes[place] = axis._replace(stride=axis.stride // own.size * count)
    axes[dim] = own._replace(size=count)
    other = Layout(tuple(axes))
    return other if other.nested else None


def _group_rows(codes: Array, paired: bool) -> Array:
    """Return the codes as [matrix, group, column]. An MX scale has two groups on its last axis."""
    groups = codes.shape[-2]
    if paired:
        groups, codes = 2 * codes.shape[-3], codes.swapaxes(-1, -2)
    return np.ascontiguousarray(codes.reshape(-1, groups, codes.shape[-1]))


def _origins(wanted: Array, found: Array) -> list[int]:
    """Return, for each row found, the first wanted row with the same codes, or else -1."""
    numbers: dict[bytes, int] = {}
    for number, row in enumerate(wanted):
        numbers.setdefault(row.tobytes(), number)
    return [numbers.get(row.tobytes(), -1) for row in found]
