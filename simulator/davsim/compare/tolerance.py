"""Holding an output against a reference value, by the criterion of upstream's own tests."""

import numpy as np

from davsim.model import Array, Bytes, DType, decode, unpack

from .pair import Pair
from .results import Distance

ABSOLUTE = RELATIVE = 1e-3
FAILING_SHARE = 1e-3
_FLOATS = {DType.FLOAT16, DType.BF16, DType.FLOAT, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2}


def distance(pair: Pair) -> Distance | None:
    """None where no tolerance applies: to integers, to other lengths or outside the view."""
    dtype = pair.dtype
    if dtype not in _FLOATS or pair.expected.size != pair.actual.size or pair.actual_dtype:
        return None
    if pair.differing != pair.counts.data:
        return None
    counted = pair.written.mask(pair.common)
    if (mask := pair.data_mask()) is not None:
        counted &= mask != 0
    counted = counted[:: dtype.bits // 8]
    expected, actual = unpack(pair.expected, dtype), unpack(pair.actual, dtype)
    differs = counted & (expected != actual)
    expected, actual, elements = expected[differs], actual[differs], int(counted.sum())
    with np.errstate(all="ignore"):
        golden, found = (decode(codes, dtype).astype(np.float64) for codes in (expected, actual))
        finite = np.isfinite(golden) & np.isfinite(found)
        error = np.abs(found - golden)
        passes = finite & (error <= ABSOLUTE + RELATIVE * np.abs(golden))
    passes |= np.isnan(golden) & np.isnan(found)
    steps = np.abs(_rank(expected, dtype) - _rank(actual, dtype))[finite]
    return Distance(
        elements=elements,
        differing=expected.size,
        failing=int(np.count_nonzero(~passes)),
        allowed=int(elements * FAILING_SHARE),
        max_ulp=int(steps.max()) if steps.size else None,
        max_absolute=float(error[finite].max()) if steps.size else None,
    )


def within_one_ulp(expected: Bytes, actual: Bytes, dtype: DType) -> bool:
    """Whether two storages hold, element for element, the same float or its neighbour."""
    if dtype not in _FLOATS or expected.size != actual.size:
        return bool(np.array_equal(expected, actual))
    codes = unpack(expected, dtype), unpack(actual, dtype)
    ours, theirs = (each[codes[0] != codes[1]] for each in codes)
    nan, other_nan = np.isnan(decode(ours, dtype)), np.isnan(decode(theirs, dtype))
    near = np.abs(_rank(ours, dtype) - _rank(theirs, dtype)) <= 1
    return bool(np.where(nan | other_nan, nan & other_nan, near).all())


def _rank(codes: Array, dtype: DType) -> Array:
    """Codes as integers that rise with their values, one apart for neighbours."""
    sign = 1 << (dtype.bits - 1)
    wide = codes.astype(np.int64)
    return np.where(wide & sign, sign - wide, wide)
