"""What a pass on this tensor could not have seen."""

import numpy as np

from davsim.model import FRACTAL_ROWS, Array, Shape, codes_at

from ..pair import Pair
from ..results import BlindSpot
from .subject import Subject

_PROBES = 512


def revealing_shape(pair: Pair) -> Shape:
    """Unaligned, not square, and three blocks each way: no layout fault hides or ties there."""
    subject = Subject.of(pair)
    c0 = subject.c0 or 32
    shape = (40, 2 * c0 + max(2, c0 // 4))
    return shape[::-1] if subject.turned else shape


def blind_spots(pair: Pair) -> tuple[BlindSpot, ...]:
    subject = Subject.of(pair)
    spots = [*(_of_shape(subject) if pair.layout else ()), *_of_data(subject)]
    return tuple(
        BlindSpot(tuple(faults.split()), reason) for holds, faults, reason in spots if holds
    )


def _of_shape(subject: Subject) -> list[tuple[bool, str, str]]:
    if not (c0 := subject.c0):
        line = subject.plain and subject.rank >= 2 and 1 in subject.shape[-2:] and subject.numel > 1
        faults = "source-transposed" + " scale-transposed" * subject.is_scale
        return [(line, faults, "one row or column is its own transpose")]
    (rows, columns), (k, n) = subject.shape[-2:], "NK" if subject.turned else "KN"
    whole_rows = rows % FRACTAL_ROWS == 0
    padded = not whole_rows or columns % c0 != 0
    prior = subject.pair.prior if padded else None
    return [
        (
            columns == c0 and whole_rows,
            "nd-not-converted converted-twice",
            f"{n} = C0 and {k} is a multiple of 16, so NZ equals ND",
        ),
        (
            rows <= FRACTAL_ROWS or columns <= c0,
            "blocks-swapped converted-in-chunks",
            "there is only one row or one column of fractals",
        ),
        (
            whole_rows or columns <= c0,
            "wrong-pitch",
            f"{k} is a multiple of 16" if whole_rows else "there is one column of fractals",
        ),
        (not padded, "padding-garbage", "there is no padding"),
        (
            prior is not None and not prior.any(),
            "padding-garbage",
            "the output held zeros before, so unwritten padding looks right",
        ),
    ]


def _of_data(subject: Subject) -> list[tuple[bool, str, str]]:
    """Judged on a sample, since a pass must stay fast."""
    pair, shape, random = subject.pair, subject.shape, np.random.default_rng(0)
    if subject.numel < 2:
        return []
    index = np.stack([random.integers(size, size=_PROBES) for size in shape], -1)

    def codes(at: Array) -> Array:
        return codes_at(pair.expected, subject.layout.elements(at), subject.dtype)

    own = codes(index)
    periodic = False
    for dim in range(max(0, len(shape) - 2), len(shape)):
        for period in (p for p in (16, 32, 64, 256) if 2 * p <= shape[dim]):
            first = index.copy()
            first[:, dim] %= period
            periodic |= bool((codes(first) == own).all())
    constant = bool((own == own[0]).all())
    faults = "blocks-permuted shifted" + " blocks-swapped" * bool(subject.c0)
    reason = (
        f"the data looks {'constant' if constant else 'periodic'}, which hides most reorderings"
    )
    return [(constant or periodic, faults, reason)]
