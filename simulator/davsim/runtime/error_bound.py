"""How far a correct device may be from a reference output, and what a faulty one would give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from davsim.model import Array, DType, Shape

Estimate = Callable[[Array], tuple[Array, Array]]
"""Takes rising indices of the output's last axis. Gives two float64 arrays for those columns: the
values before their last rounding, and how far from each a correct device may be at that point."""


class Variant(NamedTuple):
    """Another way to compute a kernel's output from the same inputs."""

    id: str
    observation: str
    estimate: Estimate
    advice: str = ""


@dataclass(frozen=True, kw_only=True)
class ErrorBound:
    """The results that a correct device may give, for a kernel's output in its logical shape.

    Nothing is computed until it is asked for, as most outputs are settled by a few columns.
    """

    shape: Shape
    dtype: DType
    estimate: Estimate
    behaviours: Callable[[], Iterable[Variant]] = tuple
    """Where it is not known what a device does with these inputs: each thing that it may do,
    starting with the reference's own. An output passes if it fits one of them as a whole."""
    faults: Callable[[Array], Iterable[Variant]] = lambda found: ()
    """What known mistakes would give. One is named when it reproduces a wrong output. It takes
    the values found, so that a mistake can fit a number to them, such as the length of a tail."""
