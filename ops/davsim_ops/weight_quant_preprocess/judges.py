"""A judge is a list of conditions, so that a near miss can say what differs."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from davsim import DType, Format

from .request import WEIGHT, Request


class Condition(NamedTuple):
    """One thing that a call must have for a flow to take it."""

    subject: str
    needed: str
    found: Callable[[Request], object]
    holds: Callable[[Request], bool]
    cost: int = 1
    """How much a miss counts when the nearest flow is sought."""
    dtypes: tuple[DType, ...] = ()
    """For a condition on a dtype, those that meet it."""

    def miss(self, request: Request) -> str:
        return f"{self.subject} is {self.found(request)}, and must be {self.needed}"


Judge = tuple[Condition, ...]
_DTypes = DType | str | Iterable[DType | str]

X_DTYPE, X_SCALE_DTYPE = "xDtype", "xScaleDtype"
WEIGHT_DTYPE, SCALE_DTYPE = "weight's dtype", "weightScale's dtype"


def dtypes_of(judge: Judge, subject: str) -> tuple[DType, ...]:
    """The dtypes that a judge names for one of the four subjects above."""
    return next((each.dtypes for each in judge if each.subject == subject), ())


def _dtype(subject: str, field: str, given: _DTypes, cost: int) -> Condition:
    allowed = tuple(map(DType.parse, [given] if isinstance(given, str) else given))
    of = attrgetter(field)
    return Condition(subject, " or ".join(allowed), of, lambda r: of(r) in allowed, cost, allowed)


def make_judge(
    x: _DTypes,
    weight: _DTypes,
    scale: _DTypes,
    *also: Condition,
    x_scale: DType | str = DType.UNDEFINED,
    rank: int = 2,
) -> Judge:
    """Make the judge of a data flow, which says whether the flow takes a call.

    `x`, `weight` and `scale` are each a dtype or several; an empty `scale` takes any. `also` are
    further conditions, such as `PER_GROUP` and `ROW_MAJOR`. `rank` is the weight's.
    """
    of_scale = [_dtype(SCALE_DTYPE, "scale.dtype", scale, cost=2)] if scale else []
    return (
        _dtype(X_DTYPE, "x_dtype", x, cost=3),
        _dtype(WEIGHT_DTYPE, "weight.dtype", weight, cost=4),
        *of_scale,
        _dtype(X_SCALE_DTYPE, "x_scale_dtype", (x_scale,), cost=2),
        Condition(
            "weight's rank", str(rank), lambda r: r.weight.rank, lambda r: r.weight.rank == rank
        ),
        *also,
    )


def _scale_shape(needed: str, holds: Callable[[Request], bool]) -> Condition:
    return Condition("weightScale's shape", needed, lambda r: list(r.scale.shape), holds)


def _layout(needed: str, holds: Callable[[Request], bool]) -> Condition:
    return Condition(
        "weight's layout",
        needed,
        lambda r: f"strides {list(r.weight.strides)} on shape {list(r.weight.shape)}",
        holds,
    )


PER_TENSOR = _scale_shape("per-tensor (one element)", lambda r: r.scale.numel == 1)
"""For a judge: the scale has one element."""
PER_CHANNEL = _scale_shape(
    "per-channel ([N] or [1, N], N > 1)",
    lambda r: r.scale.shape[:-1] in ((), (1,)) and r.scale.numel > 1,
)
"""For a judge: the scale is [N] or [1, N], with more than one element."""
PER_GROUP = _scale_shape(
    "per-group ([G, N], G > 1)", lambda r: r.scale.rank == 2 and r.scale.shape[0] > 1
)
"""For a judge: the scale is [G, N], with more than one group."""
RANK_2_SCALE = _scale_shape("of rank 2", lambda r: r.scale.rank == 2)

TRANSPOSED = _layout("transposed (strides [1, K])", lambda r: r.transposed)
"""For a judge: the weight's strides end in [1, K]."""
NOT_TRANSPOSED = _layout("not transposed", lambda r: not r.transposed)
ROW_MAJOR = _layout("row-major (strides [N, 1])", lambda r: r.row_major)
"""For a judge: the weight's strides end in [N, 1]."""

OUT_C0_16 = Condition(
    "outWeight's format",
    Format.FRACTAL_NZ_C0_16,
    lambda r: r.out_weight.format,
    # An outWeight that is still to be built will have it.
    lambda r: WEIGHT.target not in r or r.out_weight.format is Format.FRACTAL_NZ_C0_16,
)
