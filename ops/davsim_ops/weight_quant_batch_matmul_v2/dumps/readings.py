"""The calls that a dump leaves open. It has no strides and no attributes, and omits null tensors.

Every call that has the dumped sizes is tried. The contract rules most of them out, and the shapes
in the dump rule out more.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from davsim import (
    CannotRebuild,
    Descriptor,
    Evidence,
    Format,
    Op,
    Shape,
    StoredTensor,
    nz_storage_shape,
    row_major,
    unpack,
)
from davsim_ops.quant.operands import VALUES_PER_WORD
from davsim_ops.quant.views import (
    Named,
    divisors,
    element_count,
    given_shape,
    has_given_view,
    view_of,
    view_read_by_kernel,
    without_given,
)

from ..arguments import (
    BIAS,
    CARRIERS,
    GROUP_SIZE,
    NZ,
    OFFSET,
    SCALE,
    WEIGHT,
    Arguments,
    X,
    Y,
    fractal_width,
    group_sizes,
)
from ..rules import check_arguments

_OPTIONAL: dict[int, list[tuple[str, ...]]] = {
    3: [()],
    4: [(OFFSET,), (BIAS,)],
    5: [(OFFSET, BIAS)],
}
"""For each number of dumped inputs, which optional ones they may be."""


class Sizes(NamedTuple):
    """The sizes of a product of [M, K] by [K, N]."""

    m: int
    k: int
    n: int


class Reading(NamedTuple):
    """One call that the contract accepts, and that fits the dump."""

    arguments: Arguments
    passed: Named
    """Empty without L2 files."""
    filled: Named
    """The inputs whose bytes are taken from the kernel's files."""


@dataclass(frozen=True)
class Reader:
    """Finds the readings of one dumped call."""

    op: Op
    evidence: Evidence
    kernel: Sequence[StoredTensor] = ()
    """The inputs and then the output of the kernel, if it is dumped."""

    @property
    def _passed(self) -> Sequence[StoredTensor]:
        return (*self.evidence.inputs, *self.evidence.outputs) if self.evidence.inputs else ()

    def readings(self) -> list[Reading]:
        """List every accepted call that fits the dump, the likeliest first."""
        number = len(self._passed or self.kernel) - 1
        if number not in _OPTIONAL or len(self.evidence.outputs) > 1:
            raise CannotRebuild(
                f"the dump lists {number + 1} tensors, and a call has 3 to 5 inputs and 1 output"
            )
        found = [
            reading
            for optional in _OPTIONAL[number]
            for reading in self._with_names((X, WEIGHT, SCALE, *optional, Y))
        ]
        # `--given biasOptional.shape=N` says which one a lone optional tensor is.
        given_names = {name for name in (OFFSET, BIAS) if has_given_view(self.evidence, name)}
        return [each for each in found if given_names <= each.arguments.given.keys()] or found

    def _with_names(self, names: Sequence[str]) -> Iterator[Reading]:
        """Yield the readings in which the dumped tensors are these parameters, in this order."""
        passed = dict(zip(names, self._passed, strict=False))
        read = dict(zip(names, self.kernel, strict=False))
        if read and OFFSET in read and read[OFFSET].shape != read[SCALE].shape:
            return
        source = read or passed
        for sizes, transposed in product(self._sizes(source), (False, True)):
            rows, rest = divmod(self._count(source, SCALE), sizes.n)
            if rest and self._count(source, SCALE) > 1:
                continue
            shapes = _shapes(sizes, rows, transposed)
            with suppress(_NoSuchView):
                views, filled = self._views(passed, read, shapes, transposed)
                for group in self._groups(sizes.k, rows):
                    a = check_arguments(self.op.bind(views, {GROUP_SIZE: group}))
                    accepted = not (a.violations or a.not_modelled) and a.transposed == transposed
                    if accepted and all(self._fits(a, *each) for each in source.items()):
                        yield Reading(a, passed, filled)

    def _groups(self, k: int, rows: int) -> Sequence[int | str]:
        if GROUP_SIZE in self.evidence.given:
            return [self.evidence.given[GROUP_SIZE]]
        return group_sizes(k, rows) if rows > 1 else [0]

    def _given_shape(self, name: str) -> Shape | None:
        """The shape that the user gave. It is ignored if the kernel's files show the sizes."""
        return None if self.kernel else given_shape(self.evidence, name)

    def _count(self, source: Named, name: str) -> int:
        shape = self._given_shape(name)
        return element_count(source[name]) if shape is None else prod(shape)

    def _sizes(self, source: Named) -> Iterator[Sizes]:
        x, y = self._count(source, X), self._count(source, Y)
        if x == 0 or y == 0:
            return
        for m in divisors(gcd(x, y)):
            yield Sizes(m, x // m, y // m)

    def _views(
        self, passed: Named, read: Named, shapes: Mapping[str, Shape], transposed: bool
    ) -> tuple[dict[str, Descriptor], Named]:
        """Find each tensor's view, and the inputs whose bytes must come from the kernel's files."""
        views: dict[str, Descriptor] = {}
        filled = {}
        for name in passed or read:
            shape = shapes[name]
            if name == OFFSET and SCALE not in filled:
                shape = views[SCALE].shape
            is_transposed = transposed and name in (WEIGHT, SCALE, OFFSET)
            view = None
            if passed and read and len(shape) == 1 and not has_given_view(self.evidence, name):
                view = self._gathered(name, shape, passed[name], read[name])
            elif passed:
                view = self._view(self.evidence, name, passed[name], shape, is_transposed)
            if view is None:
                view = self._view(
                    without_given(self.evidence), name, read[name], shape, is_transposed
                )
                filled[name] = read[name]
            views[name] = view
        filled.pop(Y, None)
        return views, filled

    def _gathered(
        self, name: str, shape: Shape, passed: StoredTensor, read: StoredTensor
    ) -> Descriptor | None:
        """The view of a vector that may have been copied first. None if it cannot be told."""
        try:
            view = view_read_by_kernel(self.evidence, name, shape, passed, read)
        except CannotRebuild:
            raise _NoSuchView from None
        view = view or _with_any_stride(self.evidence.describe(passed, name), passed, read)
        # A strided bias passed its check under a format that the call has since replaced.
        return None if view and name == BIAS and not view.dense else view

    def _view(
        self, evidence: Evidence, name: str, stored: StoredTensor, shape: Shape, is_transposed: bool
    ) -> Descriptor:
        if name == WEIGHT and stored.dtype in CARRIERS:
            k, n = shape
            shape = (k // VALUES_PER_WORD, n) if is_transposed else (k, n // VALUES_PER_WORD)
        shape = given_shape(evidence, name) or shape
        strides = row_major(shape[::-1])[::-1] if is_transposed else row_major(shape)
        given = {f"{name}.strides": ",".join(map(str, strides)), **evidence.given}
        try:
            view = view_of(replace(evidence, given=given), stored, name, shape)
        except CannotRebuild:
            raise _NoSuchView from None
        if name == WEIGHT and self.op.name == NZ and view.format is Format.ND:
            # The call made it ND. It does that to every weight in this format.
            return view.replace(format=Format.FRACTAL_NZ_C0_2)
        return view

    def _fits(self, a: Arguments, name: str, stored: StoredTensor) -> bool:
        """Whether the dumped shape is one that this call would have left."""
        if self._given_shape(name) is not None:
            return True
        shape = stored.shape or ()
        if name == WEIGHT and a.fractal:
            return self._fits_fractal(a, stored)
        view = a[name] if self.kernel else a.given[name]
        if element_count(stored) != view.numel:
            return False
        matrix = (1, *view.shape)[-2:]
        in_memory = matrix[::-1] if a.transposed and name in (WEIGHT, SCALE, OFFSET) else matrix
        if len(shape) != 2:
            return True
        if self.kernel:
            return shape == in_memory
        # A caller states a storage flat, as its view, or in the order of memory.
        return 1 in shape or shape in (matrix, in_memory)

    def _fits_fractal(self, a: Arguments, stored: StoredTensor) -> bool:
        if self.kernel and len(stored.original_shape or ()) == 2:
            return stored.original_shape == a.stored_shape
        storage = a[WEIGHT].storage_shape
        transposed_storage = nz_storage_shape(a.stored_shape[::-1], fractal_width(a[WEIGHT].dtype))
        return storage == a.fractal_storage or (bool(self.kernel) and storage != transposed_storage)


class _NoSuchView(Exception):
    """A reading needs a view that the dumped storage cannot hold."""


def _with_any_stride(
    storage: Descriptor, passed: StoredTensor, read: StoredTensor
) -> Descriptor | None:
    """The vector in a storage that gives the values which the kernel read, if there is one."""
    codes, wanted = (unpack(each.payload(), storage.dtype) for each in (passed, read))
    size = element_count(read)
    if size < 2 or wanted.size < size:
        return None
    steps = np.arange(size)
    for stride in np.flatnonzero(codes == wanted[1]).tolist():
        view = storage.replace(shape=(size,), strides=(stride,))
        if view.in_bounds and np.array_equal(codes[steps * stride], wanted[:size]):
            return view
    return None


def _shapes(sizes: Sizes, rows: int, transposed: bool) -> dict[str, Shape]:
    """The shape of each view, for a scale with this many rows.

    One row is a vector, which may have been gathered. Beside a transposed weight it is a matrix,
    because the storage of a vector would then decide its shape.
    """
    m, k, n = sizes
    scale: Shape = (rows, n) if rows else (1, 1)
    if rows <= 1 and not transposed:
        scale = scale[1:]
    return {X: (m, k), WEIGHT: (k, n), SCALE: scale, OFFSET: scale, BIAS: (n,), Y: (m, n)}
