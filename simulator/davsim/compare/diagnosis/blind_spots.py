"""What a pass on this tensor could not have seen."""

from collections.abc import Iterator

import numpy as np

from davsim.model import FRACTAL_ROWS, Array, Shape, codes_at

from ..pair import Pair
from ..results import BlindSpot
from .subject import Subject

_PROBES = 512
_PERIODS = (16, 32, 64, 256)


def revealing_shape(pair: Pair) -> Shape:
    """Return a shape at which no layout fault hides or ties: unaligned, three blocks each way."""
    subject = Subject.of(pair)
    c0 = subject.c0 or 32
    shape = (40, 2 * c0 + max(2, c0 // 4))
    return shape[::-1] if subject.turned else shape


def blind_spots(pair: Pair) -> tuple[BlindSpot, ...]:
    """List the fault kinds that would have left these bytes as they are, with the reasons."""
    subject = Subject.of(pair)
    spots: list[BlindSpot] = []
    if pair.layout is not None:
        spots += _of_fractals(subject, subject.c0) if subject.c0 else _of_nd(subject)
    return (*spots, *_of_data(subject))


def _of_nd(subject: Subject) -> Iterator[BlindSpot]:
    if subject.plain and subject.rank >= 2 and 1 in subject.shape[-2:] and subject.numel > 1:
        faults = ["source-transposed"]
        if subject.is_scale:
            faults.append("scale-transposed")
        yield BlindSpot(tuple(faults), "one row or column is its own transpose")


def _of_fractals(subject: Subject, c0: int) -> Iterator[BlindSpot]:
    rows, columns = subject.shape[-2:]
    k, n = ("N", "K") if subject.turned else ("K", "N")
    whole_rows = rows % FRACTAL_ROWS == 0
    if whole_rows and columns == c0:
        reason = f"{n} = C0 and {k} is a multiple of 16, so NZ equals ND"
        yield BlindSpot(("nd-not-converted", "converted-twice"), reason)
    if rows <= FRACTAL_ROWS or columns <= c0:
        reason = "there is only one row or one column of fractals"
        yield BlindSpot(("blocks-swapped", "converted-in-chunks"), reason)
    if whole_rows:
        yield BlindSpot(("wrong-pitch",), f"{k} is a multiple of 16")
    elif columns <= c0:
        yield BlindSpot(("wrong-pitch",), "there is one column of fractals")
    if whole_rows and columns % c0 == 0:
        yield BlindSpot(("padding-garbage",), "there is no padding")
    elif subject.pair.prior is not None and not subject.pair.prior.any():
        reason = "the output held zeros before, so unwritten padding looks right"
        yield BlindSpot(("padding-garbage",), reason)


def _of_data(subject: Subject) -> Iterator[BlindSpot]:
    """Look for constant or periodic data. Only a sample is read, since a pass must stay fast."""
    pair, shape, random = subject.pair, subject.shape, np.random.default_rng(0)
    if subject.numel < 2:
        return
    index = np.stack([random.integers(size, size=_PROBES) for size in shape], -1)

    def codes(at: Array) -> Array:
        return codes_at(pair.expected, subject.layout.elements(at), subject.dtype)

    own = codes(index)
    periodic = False
    for dim in range(max(0, len(shape) - 2), len(shape)):
        for period in _PERIODS:
            if 2 * period <= shape[dim]:
                first = index.copy()
                first[:, dim] %= period
                periodic |= bool((codes(first) == own).all())
    constant = bool((own == own[0]).all())
    if constant or periodic:
        faults = ["blocks-permuted", "shifted"]
        if subject.c0:
            faults.append("blocks-swapped")
        looks = "constant" if constant else "periodic"
        yield BlindSpot(tuple(faults), f"the data looks {looks}, which hides most reorderings")
