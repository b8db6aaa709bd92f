"""Faults in how far apart rows, or columns of fractals, were put."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from davsim.model import Axis, Layout, align, ceil_div, row_major

from ..subject import Subject
from .layout import matrices
from .registry import Guess, last_resort, layout
from .search import displacements, leading_true
from .views import fitted_views, has_only_longer_rows

_ALIGNMENTS = (2, 8, 16, 32, 64, 128, 256, 512, 1024)


@layout("wrong-pitch", "Space fractal columns by K rounded up to 16, and ND rows by their stride.")
def wrong_pitch(subject: Subject) -> Iterator[Guess]:
    return _pitches(subject, overlapping=False)


@last_resort("wrong-pitch")
def pitch_that_loses_data(subject: Subject) -> Iterator[Guess]:
    """Runs overlap, or the last ones lie past the end. What is left fits other kinds too."""
    for guess in _pitches(subject, overlapping=True):
        if _ends_cleanly(subject, guess):
            yield guess
    if not subject.plain:
        return
    for view, predicted in fitted_views(subject):
        if has_only_longer_rows(view):
            pitch, needed = view.axes[-2].stride, subject.shape[-1]
            seen = f"Rows lie {pitch} elements apart; {needed} is needed."
            yield Guess(predicted, seen, {"found": pitch, "needed": needed})


def _ends_cleanly(subject: Subject, guess: Guess) -> bool:
    """Whether only the end of the last run follows the runs. Other data means another fault."""
    prior, actual, end = subject.pair.prior, subject.actual, guess.predicted.size
    *_, down, across = subject.layout.axes
    step = subject.dtype.nbytes(across.stride if subject.c0 else down.stride)
    kept = subject.dtype.nbytes(guess.details["found"] * (subject.c0 or 1))
    last = np.arange(max(0, subject.storage.size - step + kept), subject.storage.size)
    last = last[: max(0, actual.size - end)]
    if last.size:
        agrees = subject.storage.at(last) == actual[end : end + last.size]
        end += leading_true(agrees)
    as_before = prior is not None and np.array_equal(prior[end:], actual[end:])
    return as_before or not (actual[end:] != actual[-1]).any()


def _pitches(subject: Subject, overlapping: bool) -> Iterator[Guess]:
    """Yield the tensor at other pitches: shorter than a run if `overlapping`, and else longer.

    A run is a column of fractals, `length` rows of `unit` elements each, or else an ND row.
    """
    if subject.rank < 2 or (subject.pair.tensor.format.private and not subject.c0):
        return
    *_, down, across = subject.layout.axes
    c0 = subject.c0
    if c0:
        unit, length, runs, step = c0, down.size, ceil_div(across.size, c0), across.stride
    else:
        unit, length, runs, step = 1, across.size, down.size, down.stride
    needed, bits = step // unit, subject.dtype.bits
    if runs * prod(subject.shape[:-2]) < 2 or step <= 0:
        return
    pitches = {length, *(align(length, size) for size in _ALIGNMENTS), length // 16 * 16}
    pitches.add(subject.actual.size * 8 // bits // unit // runs // prod(subject.shape[:-2]))
    for moved in displacements(subject, step * bits // 8, reach=step * bits // 2 + 4096):
        pitches.add((step + moved * 4 // bits) // unit)
    for pitch in sorted(p for p in pitches - {needed} if length / 2 <= p <= 4 * length + 1024):
        if overlapping != (pitch < length):
            continue
        if subject.dtype.nbytes(pitch * unit) >= subject.actual.size:
            continue  # Only the first run would be in sight, and it shows no pitch.
        kept = min(length, pitch)
        if c0:
            axes = (Axis(kept, unit), Axis(across.size, pitch * unit, unit, 1))
            seen = f"Fractal columns lie {pitch} rows apart; {needed} is needed."
        else:
            axes = (Axis(runs, pitch), Axis(kept, 1))
            seen = f"Rows lie {pitch} elements apart; {needed} is needed."
        write, elements = matrices(subject, *axes, runs * pitch * unit)
        read = Layout.strided(write.shape, row_major(subject.shape))
        details = {"found": pitch, "needed": needed}
        yield Guess(subject.moved(((read, write),), elements), seen, details)
        prior = subject.pair.prior
        if not (c0 or subject.plain) and prior is not None:  # A view, in storage that stays.
            start, whole = subject.layout.offset, subject.pair.tensor.storage_numel
            if start + elements - (pitch - kept) <= whole:
                moves = ((read, replace(write, offset=start)),)
                yield Guess(subject.moved(moves, whole, prior), seen, details)
        if subject.rank > 2 and c0 and pitch < needed:  # Each matrix may still start in its place.
            write = Layout((*subject.layout.axes[:-2], *axes))
            whole = subject.pair.tensor.storage_numel
            yield Guess(subject.moved(((read, write),), whole), seen, details)
