"""The product of two integer matrices: exact sums over groups along K, which are then scaled."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from davsim import Array, ceil_div, encode

from .mistakes import MISTAKES, AnyProduct, Changes, Mistake
from .product import FP32_ROUNDING, Activations, BlockedProduct
from .weights import Columns, Scales, Weight, cuts

ACCUMULATOR_OVERFLOW = "accumulator-overflow"
"""What `IntegerProduct.write` counts: the sums that INT32 cannot hold."""

_EXACT_DEPTH = 1024
"""So many products of two INT8 values sum to at most 2^24, so float32 is exact, and quick."""
_TILE_N = 256
_OTHER_ROUNDINGS = 4
"""Beside the additions of groups: a sum's conversion, its offset, its two scales and the bias."""


def _signed(codes: Array, bits: int) -> Array:
    """The values of INT8 or INT4 codes, as int8."""
    if bits == 8:
        return codes.view(np.int8)
    return np.asarray((codes * np.uint8(16)).view(np.int8) >> 4)


@dataclass(frozen=True)
class IntegerActivations(Activations):
    """x [M, K] in INT8 or INT4. Its `scales` hold values, one for each `group` terms of a row."""

    group: int = 1

    def integers(self, rows: slice | Array) -> Array:
        """Some rows of x, unscaled, as float32."""
        return _signed(self.codes[rows], self.dtype.bits).astype(np.float32)

    def factors(self, rows: slice | Array, terms: int | Array) -> Array | float:
        """The scales of some rows at some places along K, as [row, place]."""
        if self.scales is None:
            return 1.0
        groups = np.atleast_1d(terms) // self.group
        return np.asarray(self.scales.by_line[rows].take(groups, axis=1))

    def values(self, rows: slice | Array) -> Array:
        """Some rows of x, times their scales, as float64."""
        every = np.arange(self.codes.shape[1])
        return self.integers(rows).astype(np.float64) * self.factors(rows, every)


@dataclass(frozen=True, kw_only=True)
class IntegerWeight(Weight):
    """An INT8 or INT4 weight. Its `scales` hold values, one for each `group` by `width` block."""

    group: int
    width: int = 1
    offsets: Scales | None = None
    """Values that are subtracted from the weights, laid out as the scales are."""

    def integers(self, columns: Columns) -> Array:
        """Some columns of the weight, unscaled, as int8."""
        return _signed(self.packed.codes(columns), self.packed.bits)

    def by_group(self, table: Scales, columns: Columns) -> Array:
        """The scales or the offsets of some columns, as [group, column]."""
        lines = np.arange(self.packed.n)[columns] // self.width
        return np.ascontiguousarray(table.by_line[lines].T)

    def offsets_of(self, columns: Columns) -> Array | None:
        """The offsets of some columns, as [group, column], or None if there are none."""
        return None if self.offsets is None else self.by_group(self.offsets, columns)

    def tiles(
        self, columns: Columns, depth: int, counts: Counter[str] | None = None
    ) -> Iterator[tuple[slice, Array]]:
        integers, scales = self.integers(columns), self.by_group(self.scales, columns)
        offsets = self.offsets_of(columns)
        for group, k in enumerate(cuts(depth, self.group)):
            tile = integers[k].astype(np.float64)
            if offsets is not None:
                tile -= offsets[group]
            yield k, tile * scales[group]


@dataclass(frozen=True, kw_only=True)
class IntegerProduct(BlockedProduct[IntegerWeight]):
    """A product of integer matrices, summed exactly in groups and then scaled.

    Only the scaling rounds, so the error bound does not grow with the length of a group.
    """

    x: IntegerActivations
    bias_is_scaled: bool = False
    """Whether the bias is added to the integer sum, as an INT32 one is, and not at the end."""

    def write(self, result: Array) -> Counter[str]:
        counts: Counter[str] = Counter()
        with np.errstate(all="ignore"):
            for rows in self._row_blocks():
                x = self.x.integers(rows)
                for columns in cuts(self.shape[1], _TILE_N):
                    terms = (term for term, _ in self._terms(x, rows, columns, counts))
                    total = next(terms)  # A sum that began with 0 would lose the sign of a -0.
                    for term in terms:
                        total += term
                    result[rows, columns] = encode(self.finish(total, columns), self.dtype)
        return counts

    def estimate(self, columns: Array) -> tuple[Array, Array]:
        total, magnitude = np.zeros((2, self.shape[0], len(columns)))
        with np.errstate(all="ignore"):
            for rows in self._row_blocks():
                x = self.x.integers(rows)
                for part in cuts(len(columns), _TILE_N):
                    for term, of_offset in self._terms(x, rows, columns[part], None):
                        total[rows, part] += term
                        # FP32 rounds the sum and its offset before they cancel.
                        magnitude[rows, part] += np.abs(term) + 2 * np.abs(of_offset)
            roundings = ceil_div(self.depth, self.weight.group) + _OTHER_ROUNDINGS
            slack = roundings * FP32_ROUNDING * self._with_bias(magnitude, columns)
            return self.finish(total, columns), slack

    def finish(self, total: Array, columns: Columns) -> Array:
        return total if self.bias_is_scaled else super().finish(total, columns)

    def scaled_bias(self) -> Array | float:
        """What a bias that is scaled adds to each output."""
        if self.bias is None or not self.bias_is_scaled:
            return 0.0
        every = slice(None)
        with np.errstate(all="ignore"):
            scales = self.weight.by_group(self.weight.scales, every)[0]
            return np.asarray(self.bias * scales * self.x.factors(every, 0))

    def _with_bias(self, magnitude: Array, columns: Array) -> Array:
        if self.bias is None or self.bias_is_scaled:
            return magnitude
        return np.asarray(magnitude + np.abs(self.bias[columns]))

    def _terms(
        self, x: Array, rows: slice, columns: Columns, counts: Counter[str] | None
    ) -> Iterator[tuple[Array, Array | float]]:
        """Yield each group's scaled sum, and how much of that is due to the offsets."""
        weight = self.weight
        integers, scales = weight.integers(columns), weight.by_group(weight.scales, columns)
        offsets = weight.offsets_of(columns)
        is_one_group = weight.group >= weight.packed.k
        for group, k in enumerate(cuts(self.depth, weight.group)):
            sums = _exact_product(x[:, k], integers[k])
            if self.bias is not None and self.bias_is_scaled and group == 0:
                sums += self.bias[columns]
            if counts is not None and is_one_group:
                counts[ACCUMULATOR_OVERFLOW] += _count_outside_int32(sums)
            row_factors = self.x.factors(rows, k.start)
            of_offset: Array | float = 0.0
            if offsets is not None:
                taken = x[:, k].sum(axis=1, keepdims=True, dtype=np.float64) * offsets[group]
                sums -= taken
                if counts is None:
                    of_offset = taken * scales[group] * row_factors
            sums *= scales[group]
            sums *= row_factors
            yield sums, of_offset


def _exact_product(x: Array, integers: Array) -> Array:
    """The integer product of two matrices, as float64."""
    parts = (x[:, k] @ integers[k].astype(np.float32) for k in cuts(len(integers), _EXACT_DEPTH))
    sums: Array = next(parts).astype(np.float64)
    for part in parts:
        sums += part
    return sums


def _count_outside_int32(sums: Array) -> int:
    limits = np.iinfo(np.int32)
    return int(np.count_nonzero((sums < limits.min) | (sums > limits.max)))


def _x_scale_dropped(product: AnyProduct, _: Array) -> Changes:
    if product.x.scales is not None:
        without = replace(product, x=replace(product.x, scales=None))
        yield "The sums were not multiplied by the scales of x.", without


def _weight_scale_dropped(product: AnyProduct, _: Array) -> Changes:
    scales = product.weight.scales
    weight = replace(product.weight, scales=replace(scales, stored=np.ones_like(scales.stored)))
    yield "The sums were not multiplied by the weight's scales.", replace(product, weight=weight)


def _bias_misplaced(product: AnyProduct, _: Array) -> Changes:
    if isinstance(product, IntegerProduct) and product.bias is not None:
        when = "after" if product.bias_is_scaled else "before"
        moved = replace(product, bias_is_scaled=not product.bias_is_scaled)
        yield f"The bias was added {when} the scales were applied.", moved


def _offset_missing(product: AnyProduct, _: Array) -> Changes:
    if product.weight.offsets is not None:
        weight = replace(product.weight, offsets=None)
        yield "The offsets were not applied.", replace(product, weight=weight)


def _offset_negated(product: AnyProduct, _: Array) -> Changes:
    offsets = product.weight.offsets
    if offsets is not None:
        weight = replace(product.weight, offsets=replace(offsets, stored=-offsets.stored))
        yield "The offsets were added, and not subtracted.", replace(product, weight=weight)


INTEGER_MISTAKES = (
    *MISTAKES,
    Mistake("x1scale-dropped", _x_scale_dropped, "Check that x1Scale reaches the kernel."),
    Mistake("x2scale-dropped", _weight_scale_dropped, "Check that x2Scale reaches the kernel."),
    Mistake(
        "bias-misplaced",
        _bias_misplaced,
        "An INT32 bias is added to the integer sum, and a float bias to the scaled one.",
    ),
    Mistake("offset-missing", _offset_missing, "Check that x2Offset reaches the kernel."),
    Mistake("offset-sign-wrong", _offset_negated, "The weight is (w - offset) * scale."),
)
"""The mistakes that an `IntegerProduct` can make."""
