"""A candidate case, what it would show, and the choice of few candidates that show it all."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from davsim import FRACTAL_ROWS, Call

TAIL_IN_K, TAIL_IN_N = "a tail in K", "a tail in N"

_WIDEST_C0 = 64


class Feature(NamedTuple):
    """One thing that a case tests, such as `TransData 21000` under `row-major weight`."""

    topic: str
    name: str


@dataclass(frozen=True, eq=False)
class Candidate:
    """A call that may become a case."""

    call: Call
    label: str
    """The end of the case's id."""
    features: tuple[Feature, ...] = ()

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.call.tensors.values())


def edges(k: int, n: int) -> list[str]:
    """Name the ways in which a weight [K, N] meets the edges of its fractals."""
    holds = {
        "aligned": k % _WIDEST_C0 == 0 and n % _WIDEST_C0 == 0,
        "ragged": min(k, n) > _WIDEST_C0 and k % FRACTAL_ROWS != 0 and n % FRACTAL_ROWS != 0,
        TAIL_IN_K: k > _WIDEST_C0 and k % _WIDEST_C0 != 0,
        TAIL_IN_N: n > _WIDEST_C0 and n % (_WIDEST_C0 // 2) != 0,
        "odd K": k % 2 == 1,
        "odd N": n % 2 == 1,
        "one fractal": max(k, n) <= FRACTAL_ROWS,
    }
    return [name for name in holds if holds[name]]


def features_of(candidates: Iterable[Candidate]) -> set[Feature]:
    """Collect what some candidates test together."""
    return {feature for each in candidates for feature in each.features}


def fewest(candidates: Sequence[Candidate], known: Set[Feature]) -> list[Candidate]:
    """Choose few candidates that have all the features of the others, apart from the `known`.

    Each step takes the one with the most new features, and of those the smallest.
    """
    by_size = sorted(candidates, key=lambda each: each.size)
    missing = features_of(candidates) - known
    chosen: list[Candidate] = []
    while missing:
        best = max(by_size, key=lambda each: len(missing.intersection(each.features)))
        chosen.append(best)
        missing -= set(best.features)
    for each in tuple(chosen):  # The later ones may have made it needless.
        others = [other for other in chosen if other is not each]
        if set(each.features) <= features_of(others) | known:
            chosen = others
    return chosen
