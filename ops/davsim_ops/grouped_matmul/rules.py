"""The rules on the call as a whole, each with its fix. `order.py` puts them in order."""

from collections.abc import Callable

from davsim import PARAM_NULLPTR, Descriptor, DType, align, split_item
from davsim_ops.quant.operands import HALVES, has_transposed_strides

from .arguments import (
    ACTIVATION_INPUTS,
    ACTIVATION_OUTPUTS,
    ALIGN,
    BIAS,
    COUNTS,
    E8M0,
    GROUP_LIST,
    OFFSET,
    OUT,
    PAIRS,
    QUANT_LISTS,
    SCALE,
    TOTALS,
    WEIGHT,
    WEIGHT_NZ,
    WEIGHT_OFFSET,
    WEIGHT_SCALE,
    X_SCALE,
    Arguments,
    X,
    as_matrix,
)
from .rule_kinds import (
    GroupedCheck,
    absent_rule,
    attribute_rule,
    dtype_rule,
    pass_wanted,
    present_rule,
    rule,
    shape_rule,
)

MOST_GROUPS, MOST_WEIGHTS = 1024, 128
_ONE_OUTPUT = (2, 3)
"""The values of splitItem for which all groups write one tensor."""


def _null_required(a: Arguments) -> list[str]:
    lists = [each for each in (X, WEIGHT, OUT) if each not in a.lengths]
    return lists + [each for each in a.null_items if split_item(each)[0] in (X, WEIGHT, OUT)]


def _null_optional(a: Arguments) -> list[str]:
    return [each for each in a.null_items if split_item(each)[0] in QUANT_LISTS]


def _without_nulls(a: Arguments) -> str:
    fixes = {}
    for name in _null_optional(a):
        parameter = split_item(name)[0]
        is_needed = a.every(parameter) or parameter in (WEIGHT_SCALE, X_SCALE)
        if is_needed and a.mode and parameter in (BIAS, WEIGHT_SCALE, X_SCALE):
            fixes[name] = f"pass {name} as {a.wanted(parameter)}"
        else:
            fixes[parameter] = f"pass null for {parameter}"
    return " and ".join(fixes.values())


def _leaves_storage(view: Descriptor) -> bool:
    return min((view.offset, *view.strides)) < 0 or not view.in_bounds


def _outside(a: Arguments) -> list[str]:
    return [name for name in a.given if _leaves_storage(a.tested_view(name))]


def _move_inside(a: Arguments, name: str) -> str:
    view = a.tested_view(name)
    if min((view.offset, *view.strides)) < 0:
        return f"pass {name} as {Descriptor.of(view.dtype, a.given[name].shape)}"
    if view.format.is_nz and view.offset:
        return f"give {name} the offset 0 and give {name} the storage {_tiles(view)}"
    return f"give {name} the storage {_tiles(view) if view.format.is_nz else [view.reach.stop]}"


def _tiles(view: Descriptor) -> list[int]:
    """A fractal storage that holds a view, or a flat one if no fractal does."""
    if view.rank >= 2 and view.dtype.bits:
        tiled = view.as_nz(view.format, -2 if view.strides[-2] == 1 else -1)
        if tiled.in_bounds:
            return list(tiled.storage_shape)
    return [view.reach.stop]


def _misranked(a: Arguments) -> dict[str, Descriptor]:
    xs = {name: each for name, each in a.every(X).items() if not 2 <= each.rank <= 6}
    return xs | {name: each for name, each in a.every(WEIGHT).items() if each.rank < 2}


def _has_terms(a: Arguments) -> bool:
    """Whether K is above 0, or else M or N is 0."""
    xs, weights = a.every(X).values(), a.every(WEIGHT).values()
    return (
        all(each.shape[-1] for each in xs)
        or all(0 in each.shape[:-1] for each in xs)
        or not any(each.shape[-1] for each in weights)
    )


def _wrong_lengths(a: Arguments) -> dict[str, int]:
    """The length that each list of another length needs."""
    needed = {WEIGHT_SCALE: a.lengths[WEIGHT], BIAS: a.lengths[WEIGHT], X_SCALE: 1}
    return {
        name: length for name, length in needed.items() if a.lengths.get(name, length) != length
    }


def _with_lengths(lengths: dict[str, int]) -> str:
    return " and ".join(f"give {name} the length {length}" for name, length in lengths.items())


def _match_x_scale(a: Arguments) -> str:
    k = a.sizes.k
    if k % ALIGN == 0:
        return pass_wanted(a, X_SCALE)
    return f"pad K to {align(k, ALIGN)} with zeros, in x, the weights and both scales"


def _list_rank(a: Arguments) -> int:
    return 2 if a.attrs["groupListType"] == PAIRS else 1


def _pass_wanted_list(a: Arguments) -> str:
    experts = max(1, a.groups) if a.mode else 1
    shape = (experts, 2) if _list_rank(a) == 2 else (experts,)
    return f"pass {GROUP_LIST} as {Descriptor.of(DType.INT64, shape)}"


def _list_rule(
    id: str, needs: str, what: str, holds: Callable[[Arguments], object]
) -> GroupedCheck:
    return rule(
        id, f"{GROUP_LIST} {needs}", f"the group list has {what}", holds,
        lambda a: f"{GROUP_LIST} is {list(a[GROUP_LIST].shape)}; it must have {what}",
        _pass_wanted_list,
    )  # fmt: skip


def _known_group_type(a: Arguments, value: int) -> bool:
    if value == -1:
        return a.attrs["splitItem"] not in _ONE_OUTPUT
    return value == 0 or (value == 2 and not a.nz)


def _tuning_fits(a: Arguments) -> bool:
    config = a.attrs["tuningConfigOptional"]
    return not config or 0 <= config[0] <= a.sizes.m


def _fewer_groups(a: Arguments) -> str:
    if a.mode and a.groups <= MOST_GROUPS:
        return _pass_wanted_list(a)
    return f"split the experts among calls of at most {MOST_GROUPS}"


def _outside_message(a: Arguments) -> str:
    views = "; ".join(f"{name} is {a.given[name]}" for name in _outside(a)[:2])
    return f"{views}: a view must lie within its storage, with no negative stride or offset"


def _lengths_message(a: Arguments) -> str:
    return "; ".join(
        f"{name} has {a.lengths[name]} tensors, and must have {length}"
        for name, length in _wrong_lengths(a).items()
    )


def _view_as_matrices(a: Arguments) -> str:
    shapes = {name: list(as_matrix(each.shape)) for name, each in _misranked(a).items()}
    return " and ".join(f"view {name} as {shape}" for name, shape in shapes.items())


def _shapes(tensors: dict[str, Descriptor]) -> str:
    return ", ".join(f"{name} is {list(each.shape)}" for name, each in tensors.items())


# fmt: off
ENTRY: tuple[GroupedCheck, ...] = (
    rule(
        "required-not-null", "", "x, weight and out have tensors, and none of them is null",
        lambda a: not _null_required(a),
        lambda a: f"null or empty, but required: {', '.join(_null_required(a))}",
        lambda a: f"pass {', '.join(_null_required(a))}",
        PARAM_NULLPTR,
    ),
    rule(
        "view-in-storage", "required-not-null",
        "every view lies within its storage, and has no negative stride or offset",
        lambda a: not _outside(a),
        _outside_message,
        lambda a: " and ".join(_move_inside(a, name) for name in _outside(a)[:2]),
    ),
)

ATTRIBUTES: tuple[GroupedCheck, ...] = (
    attribute_rule(
        "group-type-known", "groupType", "",
        "0; or -1 with a splitItem of 0 or 1; or 2 on V5", _known_group_type, 0,
    ),
    _list_rule(
        "group-list-rank", "", "rank 1, or rank 2 with groupListType 2",
        lambda a: a[GROUP_LIST].rank == _list_rank(a),
    ),
    attribute_rule(
        "act-type-known", "actType", "", "0, 1, 2, 4 or 5", lambda _, n: n in (0, 1, 2, 4, 5), 0,
    ),
    attribute_rule(
        "group-list-type", "groupListType", "", "0 or 1; or 2 with groupType 0",
        lambda a, n: n in (TOTALS, COUNTS) or (n == PAIRS and a.attrs["groupType"] == 0), COUNTS,
    ),
    rule(
        "rank-range", "required-not-null", "x has rank 2 to 6, and each weight at least 2",
        lambda a: a.attrs["groupType"] == 2 or not _misranked(a),
        lambda a: f"{_shapes(_misranked(a))}; x needs rank 2, and a weight rank 2 or 3",
        _view_as_matrices,
    ),
    rule(
        "k-positive", "rank-range", "K is not 0, unless M or N is",
        lambda a: a.attrs["groupType"] == 2 or _has_terms(a),
        lambda a: f"{_shapes(a.every(X))}, so K is 0",
        lambda a: "skip the call, and fill out with the bias or with zeros",
    ),
    rule(
        "list-element-null", "", "no list of biases, scales or offsets holds a null tensor",
        lambda a: not _null_optional(a),
        lambda a: f"null inside a list: {', '.join(_null_optional(a))}",
        _without_nulls,
        PARAM_NULLPTR,
    ),
)

BIAS_DTYPE = dtype_rule("bias-dtype", BIAS, "out-dtype", "out's dtype", lambda a: (a[OUT].dtype,))
WEIGHT_TRANSPOSED = rule(
    "weight-transposed", "sizes", "a weight is the transposed view of a dense [N, K]",
    lambda a: has_transposed_strides(a[WEIGHT]),
    lambda a: f"{a.name(WEIGHT)} is {list(a[WEIGHT].shape)} with the strides "
    f"{list(a[WEIGHT].strides)}; it must be the transposed view of a dense [N, K]",
    lambda a: pass_wanted(a, WEIGHT),
)

MODE: tuple[GroupedCheck, ...] = (
    absent_rule("unused-null", *ACTIVATION_INPUTS, *ACTIVATION_OUTPUTS),
    attribute_rule("act-type-none", "actType", "act-type-known", "0", lambda _, n: n == 0, 0),
    attribute_rule("group-type-m", "groupType", "group-type-known", "0", lambda _, n: n == 0, 0),
    rule(
        "single-x-out", "required-not-null", "x and out have one tensor each",
        lambda a: a.lengths[X] == a.lengths[OUT] == 1,
        lambda a: f"x has {a.lengths[X]} tensors and out {a.lengths[OUT]}; each must have 1",
        lambda a: f"join the groups' rows: {_with_lengths({X: 1, OUT: 1})}",
    ),
    rule(
        "entry-weight-nz", "required-not-null", f"the entry is {WEIGHT_NZ}",
        lambda a: a.nz,
        lambda a: f"{a.op} does not take MX A8W4",
        lambda a: f"call {WEIGHT_NZ}, with a fractal weight",
    ),
    present_rule("group-list-required", GROUP_LIST, "the rows of each expert"),
    attribute_rule("split-item", "splitItem", "", "2 or 3", lambda _, n: n in _ONE_OUTPUT, 3),
    present_rule("weight-scale-required", WEIGHT_SCALE, "the weight's scales"),
    absent_rule("antiquant-offset-null", WEIGHT_OFFSET),
    absent_rule("scale-null", SCALE),
    absent_rule("offset-null", OFFSET),
    present_rule("x-scale-required", X_SCALE, "the scales of x"),
    rule(
        "list-lengths", "required-not-null",
        "there is one weight scale and one bias for each weight, and one x scale",
        lambda a: not _wrong_lengths(a),
        _lengths_message,
        lambda a: _with_lengths(_wrong_lengths(a)),
    ),
    dtype_rule(
        "out-dtype", OUT, "", "the dtype FLOAT16 or BF16", lambda a: (a.half, *HALVES),
    ),
    dtype_rule("x-scale-dtype", X_SCALE, "", f"the dtype {E8M0}", lambda _: (E8M0,)),
    BIAS_DTYPE,
    rule(
        "x-not-transposed", "sizes", "x is not a transposed view",
        lambda a: not has_transposed_strides(a[X]) or a[X].shape[-2:] == (1, 1),
        lambda a: f"x[0] has the strides {list(a[X].strides)}, which are those of a transpose",
        lambda a: pass_wanted(a, X),
    ),
    WEIGHT_TRANSPOSED,
    shape_rule(
        "x-scale-rank", X_SCALE, "", "the x scale has rank 3", lambda a: a[X_SCALE].rank == 3,
    ),
    shape_rule(
        "x-scale-rows", X_SCALE, "x-scale-rank", "the x scale has M rows",
        lambda a: a[X_SCALE].shape[0] == a.sizes.m,
    ),
    rule(
        "x-scale-groups", "x-scale-rank", f"K is {ALIGN} times the x scale's second size",
        lambda a: ALIGN * a[X_SCALE].shape[1] == a.sizes.k,
        lambda a: f"K is {a.sizes.k}, and the x scale {list(a[X_SCALE].shape)} covers "
        f"{ALIGN * a[X_SCALE].shape[1]}; they must be equal, so K is a multiple of {ALIGN}",
        _match_x_scale,
    ),
)

GROUPS: tuple[GroupedCheck, ...] = (
    _list_rule(
        "group-list-not-empty", "group-list-rank", "at least one entry",
        lambda a: a[GROUP_LIST].shape[0],
    ),
    _list_rule(
        "group-list-pairs", "group-list-rank", "two columns, if groupListType is 2",
        lambda a: a[GROUP_LIST].shape[1:] in ((), (2,)),
    ),
    rule(
        "group-list-limit", "group-list-rank", f"the group list has at most {MOST_GROUPS} entries",
        lambda a: a[GROUP_LIST].shape[0] <= MOST_GROUPS,
        lambda a: f"{GROUP_LIST} has {a[GROUP_LIST].shape[0]} entries; the most is {MOST_GROUPS}",
        _fewer_groups,
    ),
    _list_rule(
        "group-list-length", "group-list-not-empty sizes", "one entry for each expert",
        lambda a: a.groups in (1, a[GROUP_LIST].shape[0]),
    ),
    dtype_rule("group-list-dtype", GROUP_LIST, "", "the dtype INT64", lambda _: (DType.INT64,)),
    rule(
        "weight-list-limit", WEIGHT, f"there are at most {MOST_WEIGHTS} weights",
        lambda a: a.lengths[WEIGHT] <= MOST_WEIGHTS,
        lambda a: f"weight has {a.lengths[WEIGHT]} tensors; the most is {MOST_WEIGHTS}",
        lambda a: f"stack the weights as one [E, K, N], which may have {MOST_GROUPS} experts",
    ),
    rule(
        "tuning-config", "sizes", "the first value of tuningConfigOptional, if any, is 0 to M",
        _tuning_fits,
        lambda a: f"tuningConfigOptional starts with {a.attrs['tuningConfigOptional'][0]}; the "
        f"rows expected of each expert must be 0 to M = {a.sizes.m}",
        lambda a: "set tuningConfigOptional to []",
    ),
)
# fmt: on
