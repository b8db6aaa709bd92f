"""The rule for a reference output: every element within its error bound."""

from typing import NamedTuple

import numpy as np

from davsim.model import Array, Bytes, DType, decode, encode, unpack
from davsim.runtime.error_bound import ErrorBound, Variant

from .expected import Golden
from .pair import Pair
from .results import Distance, Verdict
from .values import PRECISIONS, Fit, Values

# Upstream's criterion.
ABSOLUTE = RELATIVE = 1e-3
FAILING_SHARE = 1e-3

_UNLIKE = 0.25
"""An output is unlike its reference when an error reaches this share of the largest value."""
_TOO_WIDE = (
    "it is far from the reference, but the tolerance is wider than the values themselves, so that "
    "zeros would pass too; test with larger results, or with terms that cancel less"
)


class ToleranceCheck(NamedTuple):
    """The verdict on a reference output whose bytes differ, and what it rests on."""

    verdict: Verdict
    distance: Distance
    notes: tuple[str, ...]
    values: Values
    fit: Fit


def check_tolerance(pair: Pair, *, every_bound: bool = False) -> ToleranceCheck | None:
    """Hold each element of a reference output to its tolerance.

    Returns None if only the bytes can decide: for integers, another length or dtype, or
    differences outside the view. A column that agrees to one unit in the last place needs no
    bound; `every_bound` works it out all the same, for a picture.
    """
    if pair.dtype not in (*PRECISIONS, DType.DOUBLE) or pair.actual_dtype:
        return None
    if pair.expected.size != pair.actual.size or pair.differing != pair.counts.data:
        return None
    values = Values(pair, pair.source.bound() if pair.source.bound else None)
    if values.dtype not in PRECISIONS:
        return None
    behaviour = None
    if values.bound is not None:
        fit, behaviour = _fit_bound(values, values.bound, every_bound)
    elif isinstance(pair.source, Golden):
        fit = _fit_golden(values)
    else:
        fit = _fit_upstream(values, values.reference)
    distance = _distance(values, fit, behaviour)
    notes = (f"on this device, {behaviour.observation}",) if behaviour else ()
    if distance.failing > distance.allowed or distance.not_finite:
        return ToleranceCheck("different", distance, notes, values, fit)
    if _proves_nothing(values, fit):
        return ToleranceCheck("not_compared", distance, (_TOO_WIDE, *notes), values, fit)
    return ToleranceCheck("close", distance, notes, values, fit)


def _fit_upstream(values: Values, reference: Array) -> Fit:
    """Hold each element to upstream's absolute and relative tolerance."""
    return values.fit(reference, reference, ABSOLUTE + RELATIVE * np.abs(reference), slice(None))


def _fit_golden(values: Values) -> Fit:
    """Hold each element to the user's `rtol` and `atol` alone."""
    reference = values.reference
    fit = values.fit(reference, reference, np.zeros(reference.shape), slice(None))
    return fit._replace(allowed=values.widening(reference))


def _fit_bound(values: Values, bound: ErrorBound, every_bound: bool) -> tuple[Fit, Variant | None]:
    """Return the best fit among the things that a device may do, and which of them it is."""
    columns = values.every_column
    if not every_bound:
        within_an_ulp = values.fit_reference(bound, columns=np.empty(0, int))
        columns = np.flatnonzero(within_an_ulp.failing.any(axis=0))
    best = values.fit_reference(bound, columns)
    behaviours = iter(bound.behaviours())
    seen = next(behaviours, None)  # The first is the reference's own.
    for other in behaviours:
        if best.failures and _is_the_models_result(values, bound):
            fit = values.fit_estimate(other.estimate, values.every_column)
            if fit.failures < best.failures:
                best, seen = fit, other
    return best, seen


def _is_the_models_result(values: Values, bound: ErrorBound) -> bool:
    """Whether the expected bytes are right for the inputs. A trace may have recorded others.

    Another behaviour is computed from the inputs, so it would hide such a difference.
    """
    pair = values.pair
    itself = Values(Pair(pair.source, pair.expected, pair.expected), bound)
    return not itself.fit_estimate(bound.estimate, itself.every_column).failures


def _proves_nothing(values: Values, fit: Fit) -> bool:
    """Whether the output is far from the reference, and passes only as zeros would too."""
    numbers = values.counted & np.isfinite(fit.reference) & np.isfinite(values.found)
    reference = fit.reference[numbers]
    sizes = np.abs(reference)
    errors = np.abs(values.found[numbers] - reference) - values.widening(reference)
    if not sizes.any() or errors.max() < _UNLIKE * sizes.max():
        return False
    allowed = fit.allowed
    if values.bound is not None:
        allowed = np.fmax(allowed, values.fit_reference(values.bound, values.every_column).allowed)
    return bool((sizes <= allowed[numbers]).all())


def _distance(values: Values, fit: Fit, behaviour: Variant | None) -> Distance:
    """Measure how far the values found are from the reference."""
    differs = values.differing
    if behaviour is not None:
        differs = np.asarray(fit.ratio > 0)
    reference, found = fit.reference[differs], values.found[differs]
    finite = np.isfinite(reference) & np.isfinite(found)
    not_finite = int(np.count_nonzero(np.isfinite(reference) & ~finite))
    reference, found = reference[finite], found[finite]
    errors = np.abs(found - reference)
    relative = errors[reference != 0] / np.abs(reference[reference != 0])
    ranks = [_rank(encode(each, values.dtype), values.dtype) for each in (reference, found)]
    elements = int(np.count_nonzero(values.counted))
    upstream_allowed = int(elements * FAILING_SHARE)
    every_element_counts = values.bound is not None or isinstance(values.pair.source, Golden)
    return Distance(
        elements=elements,
        differing=int(np.count_nonzero(differs)),
        failing=fit.failures,
        allowed=0 if every_element_counts else upstream_allowed,
        max_ulp=int(np.abs(ranks[0] - ranks[1]).max()) if errors.size else None,
        max_absolute=float(errors.max()) if errors.size else None,
        max_relative=float(relative.max()) if relative.size else None,
        not_finite=not_finite,
        criterion="bound" if every_element_counts else "upstream",
        behaviour=behaviour.id if behaviour else None,
        upstream_failing=_count_upstream_failures(values, fit.reference),
        upstream_allowed=upstream_allowed,
    )


def _count_upstream_failures(values: Values, reference: Array) -> int:
    near = np.isclose(values.found, reference, RELATIVE, ABSOLUTE, equal_nan=True)
    return int(np.count_nonzero(values.counted & ~near))


def within_one_ulp(expected: Bytes, actual: Bytes, dtype: DType) -> bool:
    """Whether two storages hold, element for element, the same float or its neighbour."""
    if dtype not in PRECISIONS or expected.size != actual.size:
        return bool(np.array_equal(expected, actual))
    codes = unpack(expected, dtype), unpack(actual, dtype)
    ours, theirs = (each[codes[0] != codes[1]] for each in codes)
    nan, other_nan = np.isnan(decode(ours, dtype)), np.isnan(decode(theirs, dtype))
    near = np.abs(_rank(ours, dtype) - _rank(theirs, dtype)) <= 1
    return bool(np.where(nan | other_nan, nan & other_nan, near).all())


def _rank(codes: Array, dtype: DType) -> Array:
    """Map codes to integers that rise with their values, one apart for neighbours."""
    sign = 1 << (dtype.bits - 1)
    wide = codes.astype(np.int64)
    return np.where(wide & sign, sign - wide, wide)
