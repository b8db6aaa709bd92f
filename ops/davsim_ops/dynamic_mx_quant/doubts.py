"""Tests whether a differing output may be right for an argument that the dump lacks.

Each test looks for what that argument would do to the bytes, so a stray change is still a mismatch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np

from davsim import (
    Array,
    Bytes,
    Descriptor,
    Doubt,
    Layout,
    StoredTensor,
    ceil_div,
    unpack,
)
from davsim_ops.quant.views import divisors, strided_views, view_advice

from .numerics import BLOCK, E8M0, NAN_SCALE, PAIR, Recipe
from .rules import SCALE, X, Y

_CORNER = (slice(1), slice(PAIR), slice(PAIR))
"""A corner of [outer, K, inner] that is enough to rule out most guesses at the shape."""


@dataclass(frozen=True, kw_only=True)
class Unknowns:
    """The arguments that a dump leaves open in one call.

    `rebuild` makes it, and asks it for a `Doubt` about each of them.
    """

    storage: StoredTensor
    """The dumped storage of x."""
    views: Sequence[Descriptor]
    """The views that x can have had, the likeliest first."""
    recipes: Sequence[Recipe]
    limits: Sequence[str]
    """The attributes that are not modelled unless they are 0, and that change only the scales."""
    axis: bool
    block_size: bool
    transposition: bool
    """These three are true where the dump and the user leave that open."""
    strides: bool
    """Whether the dump has a sign of a strided x, which can then have any view."""
    _explained: dict[str, Array] = field(default_factory=dict)
    """By unknown, the y that it explained. y is judged first, and the scales must go with it."""

    def of_whole_call(self) -> Iterator[dict[str, Doubt]]:
        """Yield, for each unknown, its doubts about y and the scales of the first reading."""
        x = self.views[0]
        tests = []
        if self.axis:
            reason = "the blocks lie as along another axis, which is not modelled"
            tests.append((f"{reason}; if not, add --given axis=-1", self._is_along_other_axis))
        if self.block_size and BLOCK < x.shape[-1] <= PAIR:
            reason = "each row is one block, as for a larger blocksize, which is not modelled"
            tests.append((f"{reason}; if not, add --given blocksize=32", self._is_one_block))
        if self.limits:
            flags = " ".join(f"--given {name}=0" for name in self.limits)
            reason = f"the scales are as for another {' or '.join(self.limits)}"
            tests.append(
                (f"{reason}, which is not modelled; if not, add {flags}", self._is_rescaled)
            )
        if self.strides:
            tests.append((f"x may have another view; {view_advice(X)}", self._is_of_other_view))
        elif self.transposition and strided_views(x):
            tests.append((f"it is as for a transposed x; {view_advice(X)}", self._is_transposed))
        for reason, test in tests:
            yield {name: Doubt(reason, explanation=partial(test, name)) for name in (Y, SCALE)}

    def of_rounding(self, view: Descriptor, recipe: Recipe) -> dict[str, Doubt]:
        """The doubt about negative values that underflow, if the recipe rounds them down."""
        if recipe.round_mode != "floor":
            return {}

        def is_zero_there(expected: Bytes, actual: Bytes) -> bool:
            x = self._x(view)
            wanted, found = (unpack(each, recipe.target) for each in (expected, actual))
            differing = np.flatnonzero(wanted != found)
            is_minus_zero = found[differing] == 1 << (recipe.target.bits - 1)
            is_undecided = np.isin(differing, recipe.undecided(x, recipe.scales(x)))
            return bool((is_minus_zero & is_undecided).all())

        reason = "negative values that underflow gave -0 under 'floor', which is not modelled"
        return {Y: Doubt(reason, explanation=is_zero_there)}

    def _x(self, view: Descriptor) -> Array:
        codes = Layout.of(view).read(self.storage.payload(), view.dtype)
        return codes.reshape(-1, view.shape[-1])

    def _codes(self, name: str, data: Bytes, rows: Array) -> Array:
        """An output's codes, as a matrix with the rows of x."""
        if name == Y:
            dtype, count = self.recipes[0].target, rows.size
        else:
            dtype, count = E8M0, len(rows) * 2 * ceil_div(rows.shape[1], PAIR)
        codes = unpack(data, dtype)
        return codes[:count].reshape(len(rows), -1)

    def _is_along_other_axis(self, name: str, expected: Bytes, actual: Bytes) -> bool:
        x = self._x(self.views[0])
        found = self._codes(name, actual, x)
        for outer, k, inner in _other_axes(x.size, len(x) * ceil_div(x.shape[1], PAIR)):
            cube = x.reshape(outer, k, inner)
            output = found.reshape(outer, -1, inner, 1 if name == Y else 2)
            for recipe in self.recipes:
                corner = _along_middle_axis(name, cube[_CORNER], recipe)
                if not np.array_equal(corner, output[tuple(map(slice, corner.shape))]):
                    continue
                if np.array_equal(_along_middle_axis(name, cube, recipe), output):
                    return True
        return False

    def _is_one_block(self, name: str, expected: Bytes, actual: Bytes) -> bool:
        x = self._x(self.views[0])
        for recipe in self.recipes:
            largest = recipe.scales(x).max(axis=1, keepdims=True)
            if name == Y:
                wanted = recipe.values(x, largest.repeat(2, 1))
            else:
                wanted = np.pad(largest, ((0, 0), (0, 1)))
            if np.array_equal(wanted, self._codes(name, actual, x)):
                return True
        return False

    def _is_rescaled(self, name: str, expected: Bytes, actual: Bytes) -> bool:
        """Whether several blocks have another scale, and y is right for the scales that it has."""
        x = self._x(self.views[0])
        found = self._codes(name, actual, x)
        if name == Y:
            if any(_fits_other_scales(x, found, recipe) for recipe in self.recipes):
                self._explained["limits"] = found
            return "limits" in self._explained
        y = self._explained.get("limits")
        return y is not None and any(np.array_equal(r.values(x, found), y) for r in self.recipes)

    def _is_transposed(self, name: str, expected: Bytes, actual: Bytes) -> bool:
        pairs = self._outputs(name, actual, strided_views(self.views[0]))
        return any(np.array_equal(wanted, found) for wanted, found in pairs)

    def _is_of_other_view(self, name: str, expected: Bytes, actual: Bytes) -> bool:
        """Whether y is far from every reading. The scales of unrelated blocks can be alike."""
        if name == Y:
            for wanted, found in self._outputs(Y, actual, self.views):
                if np.count_nonzero(wanted != found) <= max(2, found.size // 4):
                    return False
            self._explained["strides"] = found
        return "strides" in self._explained

    def _outputs(
        self, name: str, actual: Bytes, views: Sequence[Descriptor]
    ) -> Iterator[tuple[Array, Array]]:
        """For each view and each recipe, the codes that an output should have, and those it has."""
        for view, recipe in product(views, self.recipes):
            x = self._x(view)
            scales = recipe.scales(x)
            wanted = recipe.values(x, scales) if name == Y else scales
            yield wanted, self._codes(name, actual, x)


def _other_axes(values: int, pairs: int) -> Iterator[tuple[int, int, int]]:
    """Each [outer, K, inner] with so many values, and so many pairs of scales along K."""
    sizes = divisors(values)
    lengths = [k for k in sizes if values // k * ceil_div(k, PAIR) == pairs]
    if PAIR in lengths:  # Its multiples give the same bytes.
        lengths = [PAIR]
    for k, inner in product(lengths, sizes[1:]):
        if values % (k * inner) == 0:
            yield values // (k * inner), k, inner


def _along_middle_axis(name: str, cube: Array, recipe: Recipe) -> Array:
    """y as [outer, K, inner, 1], or the scales as [outer, pairs, inner, 2]."""
    outer, k, inner = cube.shape
    x = np.ascontiguousarray(cube.transpose(0, 2, 1)).reshape(-1, k)
    scales = recipe.scales(x)
    if name == Y:
        return recipe.values(x, scales).reshape(outer, inner, -1, 1).transpose(0, 2, 1, 3)
    return scales.reshape(outer, inner, -1, 2).transpose(0, 2, 1, 3)


def _fits_other_scales(x: Array, y: Array, recipe: Recipe) -> bool:
    """Whether several blocks of y differ, and each is exactly its x under some other scale."""
    is_other = recipe.values(x, recipe.scales(x)) != y
    differing = np.logical_or.reduceat(is_other, np.arange(0, x.shape[1], BLOCK), 1)
    if np.count_nonzero(differing) < 2:
        return False
    padding = ((0, 0), (0, -x.shape[1] % BLOCK))
    x, y = (np.pad(each, padding).reshape(-1, BLOCK)[differing.ravel()] for each in (x, y))
    usual = recipe.scales(x).astype(np.int64)
    for step in sorted(range(-NAN_SCALE, NAN_SCALE), key=abs):
        if not _has_a_scale(x[:1], y[:1], recipe):  # So a wrong y costs little.
            return False
        left = (recipe.values(x, np.clip(usual + step, 0, NAN_SCALE - 1)) != y).any(axis=1)
        if not left.any():
            return True
        x, y, usual = x[left], y[left], usual[left]
    return False


def _has_a_scale(x: Array, y: Array, recipe: Recipe) -> bool:
    """Whether any scale turns one block of x into this y."""
    scales = np.arange(NAN_SCALE)[:, None]
    return bool((recipe.values(x.repeat(NAN_SCALE, 0), scales) == y).all(axis=1).any())
