"""A reference output and the one found, as matrices of numbers, and how well the two fit."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from davsim.model import Array, DType, InputError, Layout, Shape, decode, encode
from davsim.runtime.error_bound import ErrorBound, Estimate

from .pair import Pair
from .results import Difference


class _Precision(NamedTuple):
    fraction_bits: int
    smallest_normal: float


PRECISIONS = {
    DType.FLOAT: _Precision(23, 2.0**-126),
    DType.FLOAT16: _Precision(10, 2.0**-14),
    DType.BF16: _Precision(7, 2.0**-126),
    DType.FLOAT8_E4M3FN: _Precision(3, 2.0**-6),
    DType.FLOAT8_E5M2: _Precision(2, 2.0**-14),
}


def unit_in_last_place(values: Array, dtype: DType) -> Array:
    """Return the distance from each value to the next one of `dtype`, away from zero."""
    fraction_bits, smallest_normal = PRECISIONS[dtype]
    _, exponent = np.frexp(np.fmax(np.abs(values), smallest_normal))
    return np.asarray(np.ldexp(1.0, exponent - 1 - fraction_bits))


def _numbers(codes: Array, dtype: DType) -> Array:
    """Decode to float64. The product quiets signalling NaNs, which would make NumPy warn."""
    with np.errstate(invalid="ignore"):
        return np.asarray(decode(codes, dtype).astype(np.float64, copy=False) * 1.0)


class Fit(NamedTuple):
    """The values found, held against one way to compute them. Each array is [row, column]."""

    reference: Array
    allowed: Array
    """How far each element may be from the reference."""
    ratio: Array
    """Each error over what is allowed. Infinite where only one side is a number."""

    @property
    def failing(self) -> Array:
        """True for each element that is outside its tolerance."""
        return np.asarray(self.ratio > 1)

    @property
    def failures(self) -> int:
        return int(np.count_nonzero(self.failing))


@dataclass(frozen=True)
class Values:
    """The elements of a pair. The last axis gives the columns, and all others the rows."""

    pair: Pair
    bound: ErrorBound | None

    @property
    def dtype(self) -> DType:
        """What the device rounds to. A file may hold the values in a wider dtype."""
        return self.bound.dtype if self.bound else self.pair.dtype

    @cached_property
    def _layout(self) -> Layout:
        return self.pair.layout or Layout.strided((self.pair.tensor.storage_numel,), (1,))

    @cached_property
    def shape(self) -> Shape:
        """The logical shape. The bound knows it even where a dump shows a flat storage."""
        if self.bound is None:
            return self._layout.shape
        if prod(self.bound.shape) != prod(self._layout.shape):
            raise InputError(
                f"{self.pair.source.name} is {self.pair.tensor}, "
                f"and its error bound is for the shape {list(self.bound.shape)}"
            )
        return self.bound.shape

    def _matrix(self, storage: Array) -> Array:
        columns = self.shape[-1] if self.shape else 1
        return self._layout.read(storage, self.pair.dtype).reshape(-1, columns)

    @cached_property
    def reference(self) -> Array:
        """The expected values."""
        return _numbers(self._matrix(self.pair.expected), self.pair.dtype)

    @cached_property
    def found(self) -> Array:
        """The actual values."""
        return _numbers(self._matrix(self.pair.actual), self.pair.dtype)

    @cached_property
    def counted(self) -> Array:
        """False for the elements that were never written."""
        holes = self.pair.source.unwritten.mask(self.pair.common)
        return np.asarray(self._matrix(holes.view(np.uint8)) == 0)

    @cached_property
    def differing(self) -> Array:
        """True for the written elements whose bits differ."""
        return np.asarray(self.counted & (self._matrix(self.pair.expected ^ self.pair.actual) != 0))

    @property
    def every_column(self) -> Array:
        return np.arange(self.found.shape[1])

    def describe(self, number: int) -> Difference:
        """Locate an element, counted in row-major order."""
        index = np.unravel_index(number, self._layout.shape)
        return self.pair.describe(self._layout.elements([index]))[0]

    def widening(self, reference: Array) -> Array:
        """Return what the user's `atol` and `rtol` allow on top of the bound."""
        with np.errstate(invalid="ignore"):  # Zero times an infinite reference.
            return np.asarray(self.pair.source.atol + self.pair.source.rtol * np.abs(reference))

    def fit(self, centre: Array, reference: Array, allowed: Array, columns: Array | slice) -> Fit:
        """Hold some columns to `centre`, plus or minus `allowed`. The reference itself passes."""
        found = self.found[:, columns]
        with np.errstate(all="ignore"):
            ratio = np.abs(found - centre) / (allowed + self.widening(centre))
        ratio[np.isnan(ratio)] = np.inf
        agrees = (found == reference) | (np.isnan(found) & np.isnan(reference))
        ratio[agrees | ~self.counted[:, columns]] = 0
        return Fit(reference, allowed, ratio)

    def fit_values(self, exact: Array, slack: Array, columns: Array | slice = slice(None)) -> Fit:
        """Hold some columns to unrounded values: one unit in the last place, plus `slack`."""
        reference = _numbers(encode(exact, self.dtype), self.dtype)
        # Where the rounding overflowed, a device whose sum was a little lower gives a number.
        centre = np.where(np.isfinite(reference), reference, exact)
        allowed = unit_in_last_place(centre, self.dtype) + np.where(np.isfinite(slack), slack, 0)
        return self.fit(centre, reference, allowed, columns)

    def fit_estimate(self, estimate: Estimate, columns: Array) -> Fit:
        """Hold some columns to one way of computing the output."""
        exact, slack = (part.reshape(-1, columns.size) for part in estimate(columns))
        return self.fit_values(exact, slack, columns)

    def fit_reference(self, bound: ErrorBound, columns: Array) -> Fit:
        """Hold every element to the expected bytes. Only `columns` are given their bound."""
        exact, slack = self.reference.copy(), np.zeros(self.reference.shape)
        if columns.size:
            values, bounds = (part.reshape(-1, columns.size) for part in bound.estimate(columns))
            slack[:, columns] = bounds
            known = exact[:, columns]  # Where it overflowed, the unrounded value says more.
            exact[:, columns] = np.where(np.isinf(known), values, known)
        return self.fit_values(exact, slack)
