"""The rules on each weight with its scale and its bias, and those of shape inference and tiling."""

from collections.abc import Callable
from dataclasses import replace

from davsim import FRACTAL_ROWS, INNER_NULLPTR, Descriptor, Format, align

from .arguments import (
    ALIGN,
    BIAS,
    E8M0,
    GROUP_LIST,
    OUT,
    WEIGHT,
    WEIGHT_SCALE,
    X_SCALE,
    Arguments,
    X,
    as_matrix,
)
from .rule_kinds import GroupedCheck, dtype_rule, pass_wanted, rule, shape_rule
from .rules import BIAS_DTYPE, WEIGHT_TRANSPOSED

_Test = Callable[[Arguments], object]


def _not_private(id: str, parameter: str) -> GroupedCheck:
    return rule(
        id, parameter, f"the format of {parameter} is not private",
        lambda a: not a[parameter].format.private,
        lambda a: f"{a.name(parameter)} is {a[parameter].format}; it must not be tiled",
        lambda a: f"pass {a.name(parameter)} in ND",
    )  # fmt: skip


def _matrix(id: str, parameter: str) -> GroupedCheck:
    return rule(
        id, f"{parameter} sizes", f"{parameter} has rank 2",
        lambda a: a[parameter].rank == 2,
        lambda a: f"{a.name(parameter)} is {list(a[parameter].shape)}; it must have rank 2",
        lambda a: f"view {a.name(parameter)} as {list(as_matrix(a[parameter].shape))}",
    )  # fmt: skip


def _stack_of(a: Arguments) -> tuple[int, ...]:
    """The sizes before a bias's N, or before a scale's three."""
    return a[WEIGHT].shape[:1] if a.stacked else ()


def _like_weight(id: str, parameter: str, shape: str, holds: _Test) -> GroupedCheck:
    """A rule on a bias or a scale. Its fix has the experts of this weight."""

    def wanted(a: Arguments) -> Descriptor:
        return a.wanted(parameter, experts=a[WEIGHT].shape[0])

    return rule(
        id, f"{parameter} weight-rank", f"{parameter} is {shape}", holds,
        lambda a: f"{a.name(parameter)} is {list(a[parameter].shape)}; it must be "
        f"{list(wanted(a).shape)}",
        lambda a: f"pass {a.name(parameter)} as {wanted(a)}",
    )  # fmt: skip


def _all_alike(a: Arguments, axis: int) -> bool:
    """Whether the weights agree in a size. If they do not, it is a weight that needs the fix."""
    return len({each.shape[axis] for each in a.every(WEIGHT).values()}) == 1


def _match_k(a: Arguments) -> str:
    if not _all_alike(a, -2):
        return pass_wanted(a, WEIGHT)
    return f"{pass_wanted(a, X, k=a[WEIGHT].shape[-2])}, or {pass_wanted(a, WEIGHT)}"


def _scale_fits(a: Arguments) -> bool:
    scale, stack = a[WEIGHT_SCALE], _stack_of(a)
    if scale.rank != len(stack) + 3:
        return False
    return scale.shape[:-3] == stack and scale.shape[-2] == a.sizes.n


def _stored_otherwise(
    a: Arguments, fits: Callable[[tuple[int, ...]], bool]
) -> dict[str, Descriptor]:
    return {name: each for name, each in a.every(WEIGHT).items() if not fits(each.storage_shape)}


def _misranked(a: Arguments) -> dict[str, Descriptor]:
    return _stored_otherwise(a, lambda storage: len(storage) == (5 if a.stacked else 4))


def _misblocked(a: Arguments) -> dict[str, Descriptor]:
    """The weights whose storage has the wrong number of fractals. A stack is tested on N only."""
    _, k, n, _, stacked = a.sizes
    if stacked:
        return _stored_otherwise(a, lambda s: FRACTAL_ROWS * s[2] == n)
    return _stored_otherwise(a, lambda s: (s[0] * s[3], s[1] * s[2]) == (k, n))


def _storage_message(a: Arguments, weights: dict[str, Descriptor]) -> str:
    name = next(iter(weights))
    needed = list(a.wanted(WEIGHT).storage_shape)
    return f"{name} has the storage {list(weights[name].storage_shape)}; it must have {needed}"


def _cast_again(a: Arguments, weights: dict[str, Descriptor]) -> str:
    """Advise the well-formed tensor for the first of some weights."""
    return f"pass {next(iter(weights))} as {a.wanted(WEIGHT)}"


def _several_stacks(a: Arguments) -> bool:
    return a.stacked and a.lengths[WEIGHT] > 1


def _storage_rank_message(a: Arguments) -> str:
    if _several_stacks(a):
        return f"weight has {a.lengths[WEIGHT]} stacks; it must have 1"
    return _storage_message(a, _misranked(a))


def _storage_rank_fix(a: Arguments) -> str:
    if _several_stacks(a):
        return f"join the stacks: give {WEIGHT} the length 1"
    return _cast_again(a, _misranked(a))


def _match_n(a: Arguments) -> str:
    if _all_alike(a, -1):
        return pass_wanted(a, OUT)
    return pass_wanted(a, WEIGHT, n=a[OUT].shape[1])


def _cover_k(a: Arguments) -> str:
    if a.sizes.k == 0:
        return "skip the call, as K is 0"
    return pass_wanted(a, WEIGHT_SCALE, experts=a[WEIGHT].shape[0])


def _stored_groups(a: Arguments) -> int:
    return a[WEIGHT].storage_shape[0] if a.stacked else a.groups


def _x_scale_pair(holds: _Test) -> GroupedCheck:
    requires = "the x scale's last size is 2"
    return shape_rule("tiling-x-scale-pair", X_SCALE, "x-scale-rank", requires, holds)


# fmt: off
EACH_WEIGHT: tuple[GroupedCheck, ...] = (
    dtype_rule(
        "weight-dtype", WEIGHT, "", "the first weight's dtype", lambda a: (a.first(WEIGHT).dtype,),
    ),
    _not_private("x-format", X),
    _not_private("out-format", OUT),
    rule(
        "weight-format", "sizes", "a weight's format is private",
        lambda a: a[WEIGHT].format.private,
        lambda a: f"{a.name(WEIGHT)} is {a[WEIGHT].format}; it must be {Format.FRACTAL_NZ_C0_32}",
        lambda a: pass_wanted(a, WEIGHT),
    ),
    _matrix("x-rank", X),
    shape_rule(
        "weight-rank", WEIGHT, "", "a weight has rank 2 or 3", lambda a: a[WEIGHT].rank <= 3,
    ),
    _matrix("out-rank", OUT),
    WEIGHT_TRANSPOSED,
    shape_rule(
        "out-rows", OUT, "x-rank out-rank", "out has M rows",
        lambda a: a[OUT].shape[0] == a.sizes.m,
    ),
    rule(
        "k-match", "x-rank weight-rank", "x and the weight have the same K",
        lambda a: a[WEIGHT].shape[-2] == a.sizes.k,
        lambda a: f"{a.name(WEIGHT)} has K = {a[WEIGHT].shape[-2]}, and x has {a.sizes.k}",
        _match_k,
    ),
    rule(
        "out-columns", "out-rank", "out has the weight's N columns",
        lambda a: a[OUT].shape[1] == a.sizes.n,
        lambda a: f"{a.name(WEIGHT)} has N = {a.sizes.n}, and out has {a[OUT].shape[1]} columns",
        _match_n,
    ),
    rule(
        "n-align", "sizes", f"N is a multiple of {ALIGN}",
        lambda a: a.sizes.n % ALIGN == 0,
        lambda a: f"N is {a.sizes.n}; it must be a multiple of {ALIGN}",
        lambda a: f"pad N to {align(a.sizes.n, ALIGN)}, in the weights, their scales, the bias "
        "and out",
    ),
    BIAS_DTYPE,
    _like_weight(
        "bias-shape", BIAS, "[E, N] if stacked, and [N] if listed",
        lambda a: a[BIAS].shape == (*_stack_of(a), a.sizes.n),
    ),
    dtype_rule("weight-scale-dtype", WEIGHT_SCALE, "", f"the dtype {E8M0}", lambda _: (E8M0,)),
    _like_weight(
        "weight-scale-shape", WEIGHT_SCALE, "[E, *, N, *] if stacked, and [*, N, *] if listed",
        _scale_fits,
    ),
    rule(
        "weight-scale-groups", "weight-scale-shape k-match whole-pairs",
        f"K is not 0, and is {ALIGN} times the weight scale's size before N",
        lambda a: 0 < ALIGN * a[WEIGHT_SCALE].shape[-3] == a.sizes.k,
        lambda a: f"{a.name(WEIGHT_SCALE)} is {list(a[WEIGHT_SCALE].shape)}, and so covers K = "
        f"{ALIGN * a[WEIGHT_SCALE].shape[-3]}; it must cover K = {a.sizes.k}, and more than 0",
        _cover_k,
    ),
)

_INNER: tuple[GroupedCheck, ...] = (
    shape_rule(
        "infer-group-count", GROUP_LIST, "group-list-length",
        "the group list of a stack has one entry for each expert",
        lambda a: not a.stacked or a[GROUP_LIST].shape[0] == a.groups,
    ),
    _x_scale_pair(lambda a: not a.stacked or a[X_SCALE].shape[2]),
    rule(
        "tiling-weight-rank", "weight-format weight-rank",
        "there is one stack with a storage of rank 5, or each storage has rank 4",
        lambda a: not (_several_stacks(a) or _misranked(a)),
        _storage_rank_message,
        _storage_rank_fix,
    ),
    rule(
        "tiling-group-count", "infer-group-count tiling-weight-rank",
        "the weights' storage has as many experts as the group list has entries",
        lambda a: a[GROUP_LIST].shape[0] == _stored_groups(a),
        lambda a: f"{GROUP_LIST} has {a[GROUP_LIST].shape[0]} entries, and the weights' storage "
        f"holds {_stored_groups(a)}",
        lambda a: pass_wanted(a, WEIGHT if a.stacked else GROUP_LIST),
    ),
    rule(
        "tiling-weight-blocks", "tiling-weight-rank weight-transposed k-match n-align whole-pairs",
        f"a stack's storage has N / {FRACTAL_ROWS} fractals along N; a listed one fits K and N",
        lambda a: not _misblocked(a),
        lambda a: _storage_message(a, _misblocked(a)),
        lambda a: _cast_again(a, _misblocked(a)),
    ),
    _x_scale_pair(lambda a: a[X_SCALE].shape[2] == 2),
    rule(
        "copy-out-format", "x-format out-format", "x is ND, or has out's format",
        lambda a: a[X].format in (Format.ND, a[OUT].format),
        lambda a: f"x[0] is {a[X].format} and out[0] is {a[OUT].format}; the result takes x's "
        "format, and cannot be copied into another",
        lambda a: "pass x[0] in ND",
    ),
)
# fmt: on

INNER = tuple(replace(each, status=INNER_NULLPTR) for each in _INNER)
"""The rules of shape inference, tiling and the last copy. They all fail with one status."""
