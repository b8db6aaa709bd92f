"""A strided view that was read as dense, where no trace says what its strides were."""

from collections.abc import Iterator
from itertools import islice, product
from math import prod

import numpy as np

from davsim.model import Array, Layout, row_major

from ..lazy_bytes import LazyBytes, Moved, Stored
from ..subject import Subject, dense
from .registry import Guess, last_resort

_FARTHEST = 1 << 17
"""The largest stride or offset that is searched for, in elements."""
_LINE_ELEMENTS = 24
_MOST_MATCHES = 3
_MOST_VIEWS = 8
_FEWEST_RUNS = 4
_PROBES = 1024
_EVIDENCE_BYTES = 24
"""The differing bytes that a fitted view must put right, since its gaps may hold anything."""
_MOST_AGREEMENT = 0.6
_LEAST_SHARE = 1 / 16
"""The view's elements must make up this share of the actual ones."""


@last_resort("strides-ignored")
def strides_from_the_data(subject: Subject) -> Iterator[Guess]:
    """The actual elements are the memory of a view that holds the expected ones."""
    for view, predicted in fitted_views(subject):
        strides = [axis.stride for axis in view.axes]
        if subject.turned:
            strides[-2], strides[-1] = strides[-1], strides[-2]
        seen = f"The values lie as in a view with strides {strides}"
        if view.offset:
            seen += f" and offset {view.offset}"
        seen += ", whose memory was read as dense. Its gaps may hold anything."
        yield Guess(predicted, seen, {"strides": strides, "offset": view.offset})


def has_only_longer_rows(view: Layout) -> bool:
    """Whether a view is row-major from the start of its storage, but for a gap after each row."""
    if len(view.axes) < 2 or view.offset:
        return False
    padded = (*view.shape[:-1], view.axes[-2].stride)
    return view == Layout.strided(view.shape, row_major(padded))


def fitted_views(subject: Subject) -> Iterator[tuple[Layout, LazyBytes]]:
    """Yield each view by which the expected values lie in the actual ones, with its storage."""
    pair = subject.pair
    same_size = subject.actual.size == pair.expected.size
    if subject.repacked or not (same_size or subject.plain):
        return
    count = subject.actual.size * 8 // subject.dtype.bits if subject.plain else subject.numel
    if count < subject.numel or pair.differing < _EVIDENCE_BYTES:
        return
    for view in islice(_likely_views(subject, count), _MOST_VIEWS):
        if has_only_longer_rows(view) and not same_size:
            continue  # A longer storage was written with that pitch, and not read as dense.
        part = _part_within(view, count)
        if part is None or not _is_borne_out(subject, part, count):
            continue
        moves = ((Layout.strided(part.shape, row_major(subject.shape)), part),)
        if subject.plain:
            yield view, Moved(subject.source, subject.dtype, moves, pair.actual.size, pair.actual)
            continue
        to_rows = ((subject.layout, dense(subject.shape)),)
        found = Moved(Stored(pair.actual), subject.dtype, to_rows, subject.source.size).build()
        memory = Moved(subject.source, subject.dtype, moves, found.size, found)
        yield view, subject.reread(memory, dense(subject.shape))


def _likely_views(subject: Subject, count: int) -> Iterator[Layout]:
    """Yield the views that put the first line of values along each axis in its place."""
    shape, numbers = subject.shape, np.arange(min(count, _FARTHEST))
    lines = [
        subject.expected_codes(np.arange(min(size, _LINE_ELEMENTS)) * stride)
        for size, stride in zip(shape, row_major(shape), strict=True)
    ]
    firsts = np.flatnonzero(subject.actual_codes(numbers) == lines[0][0])
    offsets = {0, *firsts[:_MOST_MATCHES].tolist()}
    for line in lines:  # Where many elements equal the first, a whole line in one run tells more.
        runs = firsts[_matches(subject, line, firsts, np.ones_like(firsts), count)]
        offsets.update(runs[:1].tolist())
    for offset in sorted(offsets.intersection(firsts.tolist())):
        steps = numbers[1 : count - offset]
        choices = []
        for line in lines:
            fitting = steps[_matches(subject, line[1:], offset + steps, steps, count)]
            # An axis that shows no stride may be the outermost, with its second index out of sight.
            choices.append([*fitting[: _MOST_MATCHES if line.size > 1 else 0].tolist(), 0])
        for strides in islice(product(*choices), 1 << 8):
            view = _completed(Layout.strided(shape, strides, offset))
            if view is not None and view.nested and view != dense(shape, offset):
                yield view


def _matches(subject: Subject, line: Array, starts: Array, steps: Array, count: int) -> Array:
    """Find which of some (start, step) pairs lead through the values of `line`, while in range."""
    kept = np.arange(starts.size)
    for index, code in enumerate(line):
        places = starts[kept] + index * steps[kept]
        agrees = places >= count
        agrees[~agrees] = subject.actual_codes(places[~agrees]) == code
        kept = kept[agrees]
        if not kept.size:
            break
    return kept


def _completed(view: Layout) -> Layout | None:
    """Give each axis without a stride a row-major one. Only a batch axis may be so unknown."""
    axes = list(view.axes)
    for dim in reversed(range(len(axes))):
        if axes[dim].stride:
            continue
        if axes[dim].size > 1 and dim >= len(axes) - 2:
            return None
        inner = max((axis.stride * axis.size for axis in axes[dim + 1 :]), default=1)
        axes[dim] = axes[dim]._replace(stride=inner)
    return Layout(tuple(axes), view.offset)


def _part_within(view: Layout, count: int) -> Layout | None:
    """Cut a view's outermost axis, so that it reaches no further than `count` elements."""
    axes = list(view.axes)
    outer = max(range(len(axes)), key=lambda dim: (axes[dim].size > 1, axes[dim].stride))
    size, stride = axes[outer].size, axes[outer].stride
    beyond = int(view.elements(np.subtract(view.shape, 1))) - (count - 1)
    size = min(size, size + -beyond // stride)
    # Two or three runs that lie at a regular distance may just be blocks in another order.
    run = prod(view.shape) // axes[outer].size
    runs_have_gaps = any(axis.stride * axis.size > run for axis in axes[:outer] + axes[outer + 1 :])
    if size < (1 if runs_have_gaps else min(_FEWEST_RUNS, axes[outer].size)):
        return None
    axes[outer] = axes[outer]._replace(size=size)
    return Layout(tuple(axes), view.offset)


def _is_borne_out(subject: Subject, part: Layout, count: int) -> bool:
    """Whether a sample of the elements fits the view, and fits it better than chance would."""
    if prod(part.shape) < _LEAST_SHARE * count:
        return False
    places = np.arange(min(subject.numel, _PROBES))
    if subject.numel > _PROBES:
        places = np.random.default_rng(0).integers(subject.numel, size=_PROBES)
    index, in_view = part.indices(places)
    found = subject.actual_codes(places)
    moved = subject.expected_codes(index[in_view] @ np.array(row_major(subject.shape)))
    if (moved != found[in_view]).any():
        return False
    is_right = found == subject.expected_codes(places)
    put_right = found[in_view & ~is_right]
    if subject.dtype.nbytes(put_right.size) < _EVIDENCE_BYTES:
        return False
    if _agreement_by_chance(put_right) > _MOST_AGREEMENT:
        return False  # Blank memory fits any view of blank values.
    # Gaps that hold their expected values show that the rest was not read with other strides.
    halfway = (1 + _agreement_by_chance(found)) / 2
    return bool(is_right[~in_view].sum() <= halfway * np.count_nonzero(~in_view))


def _agreement_by_chance(codes: Array) -> float:
    """Return how often two of these codes, taken at random, are equal."""
    _, counts = np.unique(codes, return_counts=True)
    return float(((counts / codes.size) ** 2).sum())
