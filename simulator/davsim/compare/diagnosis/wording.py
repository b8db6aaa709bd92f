"""Small pieces of wording that findings share."""

from collections.abc import Iterable
from itertools import groupby

from davsim.model import Bytes, listed

from ..pair import Pair


def spans(numbers: Iterable[int], most: int = 12) -> str:
    """`0-3, 7` for 0, 1, 2, 3 and 7."""
    grouped = groupby(enumerate(numbers), key=lambda item: item[1] - item[0])
    runs = [[number for _, number in run] for _, run in grouped]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return listed(parts, most)


def holding(fill: Bytes | int, pair: Pair) -> str:
    """What unwritten bytes hold."""
    if not isinstance(fill, int):
        return "the prior contents"
    return f"the byte {fill:#04x}" + " (the prior contents are unknown)" * (pair.prior is None)
