"""The rules of the contract in upstream's order, each with its fix. The first failure decides."""

from davsim import PARAM_NULLPTR, Call, DType, Format
from davsim_ops.quant.checks import Check, Step, check, either, required, run_checks
from davsim_ops.quant.operands import GROUP, HALVES, counts_as_transposed

from . import fixes
from .arguments import (
    BIAS,
    E8M0,
    FP4,
    FP4_GROUPS,
    FP8,
    GROUP_SIZE,
    INNER_PRECISE,
    INT4,
    INT8,
    NZ,
    NZ_FORMATS,
    OFFSET,
    QUANT_PARAMS,
    SCALE,
    V2,
    V3,
    WEIGHT,
    WEIGHT_DTYPES,
    Arguments,
    X,
    Y,
    fractal_width,
)
from .rule_kinds import (
    A16Check,
    dtype_rule,
    even_rule,
    format_rule,
    layout_rule,
    like_weight_rule,
    not_transposed_rule,
    rank_rule,
    weight_format_rule,
)

_Step = Step[Arguments]

_INT8_NZ_LIMIT = 65535


def _quant_params(a: Arguments) -> list[str]:
    return [name for name in QUANT_PARAMS if name in a.given]


def _scale_mode(a: Arguments) -> tuple[bool, str]:
    """Whether the scale is of a kind that the weight takes, and which kinds those are."""
    dtype, count = a[WEIGHT].dtype, a[SCALE].numel
    if dtype is FP4:
        return a.group > 0, "an FP4 weight takes a scale per group"
    if dtype in FP8:
        holds = not a.group and a[SCALE].dtype is not E8M0 and count == a.n
        return holds, "an FP8 weight takes a 16-bit scale per channel"
    if a.fractal and dtype is INT8:
        return count > 1 and not a.group, "a fractal INT8 weight takes a scale per channel, N > 1"
    return not a.fractal or count > 1, "a fractal INT4 weight takes more than one scale"


def _has_a_kernel(a: Arguments) -> bool:
    if a[SCALE].dtype is E8M0:
        return a[WEIGHT].dtype is FP4
    return a[WEIGHT].dtype is not FP4 or a.fractal


def _scale_storage_fits(a: Arguments) -> bool:
    fitting = ((a.n,), (a.n, 1), (), (1,), (1, 1))
    return SCALE not in a.whole_storages or a[SCALE].storage_shape in fitting


def _offset_storage_fits(a: Arguments) -> bool:
    return OFFSET not in a.whole_storages or a[OFFSET].storage_shape == a[SCALE].storage_shape


def _c0_fits(a: Arguments) -> bool:
    """Whether tiling takes the weight's C0. It also takes 16 for INT8, which is not modelled."""
    return not a.fractal or a[WEIGHT].storage_shape[-1] in (16, fractal_width(a[WEIGHT].dtype))


# fmt: off
_NULLS: tuple[_Step, ...] = (
    required(X, WEIGHT, SCALE, Y),
    check(
        "quant-params-null", "", f"{' and '.join(QUANT_PARAMS)} are null, and not just empty",
        lambda a: not _quant_params(a),
        lambda a: f"not null: {', '.join(_quant_params(a))}; this chip does not quantise y",
        lambda a: " and ".join(f"pass null for {name}" for name in _quant_params(a)),
        PARAM_NULLPTR,
    ),
)
_INNER_PRECISE: A16Check = check(
    "inner-precise", "", f"{INNER_PRECISE} is 0 or 1",
    lambda a: a.inner_precise in (0, 1),
    lambda a: f"{INNER_PRECISE} is {a.inner_precise}; it must be 0 or 1",
    lambda a: f"set {INNER_PRECISE} to 0",
)
_LAYOUTS: tuple[_Step, ...] = (
    layout_rule(X, may_be_transposed=True),
    layout_rule(WEIGHT, may_be_transposed=True),
    like_weight_rule(SCALE),
    like_weight_rule(OFFSET),
    layout_rule(Y, may_be_transposed=False),
    layout_rule(BIAS, may_be_transposed=False),
    check(
        "carrier-rank", WEIGHT, "a weight in INT32 or FLOAT words has rank 2",
        lambda a: not a.is_carrier or a[WEIGHT].rank == 2,
        lambda a: f"the weight is {a[WEIGHT]}; it must have rank 2",
        lambda a: fixes.as_matrix(a, WEIGHT), gives="weight.unpacked",
    ),
    Arguments.unpack,
)
_TYPES: tuple[_Step, ...] = (
    dtype_rule(X, HALVES, lambda a: f"make x {a.half}"),
    dtype_rule(WEIGHT, WEIGHT_DTYPES, fixes.weight_dtype),
    dtype_rule(SCALE, (*HALVES, E8M0), lambda a: f"make {SCALE} {a.half}"),
    check(
        "y-dtype", "y x.dtype", "y has x's dtype",
        lambda a: a[Y].dtype is a.half,
        lambda a: f"y is {a[Y].dtype} and x is {a.half}; they must be equal",
        lambda a: f"make y {a.half}",
    ),
    check(
        "nz-weight-dtype", WEIGHT, "a fractal weight is not FP8",
        lambda a: not (a.fractal and a[WEIGHT].dtype in FP8),
        lambda a: f"the weight is fractal, and {a[WEIGHT].dtype} is only read as ND",
        fixes.as_nd,
    ),
    rank_rule(X, 2),
    rank_rule(WEIGHT, 2, needs="weight.unpacked"),
    rank_rule(Y, 2),
    check(
        "offset-not-int32", OFFSET, f"{OFFSET} is not INT32",
        lambda a: a[OFFSET].dtype is not DType.INT32,
        lambda a: f"{OFFSET} is INT32, which this chip does not take",
        lambda a: f"make {OFFSET} {a.half}", gives=f"{OFFSET}.dtype",
    ),
    check(
        "scale-matches-x", f"{SCALE}.dtype x.dtype", f"{SCALE} has x's dtype, or is {E8M0}",
        lambda a: a[SCALE].dtype in (a.half, E8M0),
        lambda a: f"{SCALE} is {a[SCALE].dtype} and x is {a.half}; they must be equal",
        lambda a: f"make {SCALE} {a.half}",
    ),
    check(
        "offset-absent", f"{OFFSET} weight.dtype", "only INT4 and INT8 weights have an offset",
        lambda a: a[WEIGHT].dtype in (INT4, INT8),
        lambda a: f"{OFFSET} is {a[OFFSET]}, but a {a[WEIGHT].dtype} weight takes no offset",
        lambda a: f"pass null for {OFFSET}, and quantise the weight symmetrically",
    ),
    check(
        "offset-dtype", f"{OFFSET}.dtype {SCALE}.dtype", "the offset has the scale's dtype",
        lambda a: a[OFFSET].dtype is a[SCALE].dtype,
        lambda a: f"{OFFSET} is {a[OFFSET].dtype} and {SCALE} is {a[SCALE].dtype}; they must be "
        "equal",
        fixes.offset_dtype,
    ),
    check(
        "bias-dtype", f"{BIAS} x.dtype weight.dtype",
        "the bias has x's dtype; with BF16 x and an integer weight it may be FLOAT, and must be "
        "for fractal INT8",
        lambda a: a[BIAS].dtype in a.bias_dtypes,
        lambda a: f"{BIAS} is {a[BIAS].dtype}; with {a.half} x and this {a[WEIGHT].dtype} weight "
        f"it must be {either(a.bias_dtypes)}",
        lambda a: f"make {BIAS} {a.bias_dtypes[0]}",
    ),
    format_rule(X, only_nd=False),
    format_rule(SCALE, only_nd=True),
    format_rule(BIAS, only_nd=False),
    Arguments.relabel,
    rank_rule(BIAS, 1, 2),
    format_rule(OFFSET, only_nd=True),
    rank_rule(SCALE, 1, 2),
    rank_rule(OFFSET, 1, 2),
)
_SIZES: tuple[_Step, ...] = (
    check(
        "k-match", "x.shape weight.shape", "x and the weight have the same K",
        lambda a: a[X].shape[1] == a.k,
        lambda a: f"x has K = {a[X].shape[1]} and the weight has K = {a.k}",
        lambda a: f"pass x as dense {[a.m, a.k]}, or a weight with K = {a[X].shape[1]}",
    ),
    check(
        "sizes-positive", "weight.shape", "M, K and N are above 0",
        lambda a: min(a.m, a.k, a.n) > 0,
        lambda a: f"M = {a.m}, K = {a.k} and N = {a.n}; there is no shortcut for empty tensors",
        lambda a: "skip the call when a size is 0", gives="sizes",
    ),
    check(
        "int8-nz-size", "weight.shape", f"a fractal INT8 weight has K, N <= {_INT8_NZ_LIMIT}",
        lambda a: not (a.fractal and a[WEIGHT].dtype is INT8) or max(a.k, a.n) <= _INT8_NZ_LIMIT,
        lambda a: f"K = {a.k} and N = {a.n}; a fractal INT8 weight has at most {_INT8_NZ_LIMIT}",
        fixes.as_nd,
    ),
    even_rule("int4-even", INT4),
    not_transposed_rule("int4-nz-not-transposed", INT4),
    check(
        "y-shape", "y.shape x.shape weight.shape", "y is [M, N]",
        lambda a: a[Y].shape == (a.m, a.n),
        lambda a: f"y is {list(a[Y].shape)}; it must be {[a.m, a.n]}",
        lambda a: fixes.reshape(a, Y),
    ),
    check(
        "group-size", "weight.shape", f"{GROUP_SIZE} is 0, or a multiple of {GROUP} below K",
        lambda a: a.group == 0 or (a.group % GROUP == 0 and 0 < a.group < a.k),
        lambda a: f"the group size is {a.group}; it must be 0, or a multiple of {GROUP} below "
        f"K = {a.k}",
        fixes.group_size, gives="group",
    ),
    check(
        "scale-shape", f"{SCALE}.shape weight.shape",
        "the scale is [ceil(K/G), N] with a group size G, and else [1], [N], [1, 1] or [1, N]",
        lambda a: a.group < 0 or a[SCALE].shape in a.scale_shapes,
        lambda a: f"{SCALE} is {list(a[SCALE].shape)}; with a group size of {a.group} it must be "
        + either(map(list, a.scale_shapes)),
        fixes.scale_shape, gives=f"{SCALE}.fits",
    ),
    check(
        "offset-shape", f"{OFFSET}.shape {SCALE}.shape", "the offset has the scale's shape",
        lambda a: a[OFFSET].shape == a[SCALE].shape,
        lambda a: f"{OFFSET} is {list(a[OFFSET].shape)} and {SCALE} is {list(a[SCALE].shape)}; "
        "they must be equal",
        lambda a: fixes.reshape(a, OFFSET), gives=f"{OFFSET}.fits",
    ),
    check(
        "mx-group-size", f"{SCALE} weight.shape", f"MX has a group size of {GROUP}",
        lambda a: a[WEIGHT].dtype is not FP4 or a[SCALE].dtype is not E8M0 or a.group == GROUP,
        lambda a: f"the group size is {a.group}; with an {E8M0} scale it must be {GROUP}",
        fixes.group_size, gives="group.mx",
    ),
    check(
        "bias-shape", f"{BIAS}.shape weight.shape", "the bias is [N] or [1, N], or [0] for none",
        lambda a: a[BIAS].shape in ((a.n,), (1, a.n), (0,)),
        lambda a: f"{BIAS} is {list(a[BIAS].shape)}; it must be {[a.n]} or {[1, a.n]}",
        lambda a: fixes.reshape(a, BIAS),
    ),
    check(
        "scale-mode", f"{SCALE}.shape weight.shape weight.dtype",
        "FP4 is scaled per group; FP8 and fractal INT8 per channel; fractal INT4 not per tensor",
        lambda a: _scale_mode(a)[0],
        lambda a: f"{SCALE} is {a[SCALE].dtype} {list(a[SCALE].shape)} and the group size is "
        f"{a.group}, but {_scale_mode(a)[1]}",
        fixes.scale_mode,
    ),
    check(
        "x-not-transposed", "x.layout", "x is row-major; [1, K] must not have the strides [1, 1]",
        lambda a: a[X].contiguous and not counts_as_transposed(a[X]),
        lambda a: f"x is {list(a[X].shape)} with the strides {list(a[X].strides)}, which upstream "
        "does not take for row-major",
        lambda a: fixes.dense(a, X),
    ),
    Arguments.gather,
    check(
        "kernel-exists", f"{SCALE}.dtype weight.dtype weight.shape",
        f"an {E8M0} scale has an FP4 weight, and an FP4 weight with another scale is fractal",
        _has_a_kernel,
        lambda a: f"no kernel is built for {'a fractal' if a.fractal else 'an ND'} "
        f"{a[WEIGHT].dtype} weight with a {a[SCALE].dtype} scale",
        fixes.kernel,
    ),
)
_TILING: tuple[_Step, ...] = (
    check(
        "tiling-nz-storage", "sizes",
        "tiling: a fractal weight's storage has rank 4, and is not empty",
        lambda a: not a.fractal or (len(a[WEIGHT].storage_shape) == 4 and a[WEIGHT].storage_numel),
        lambda a: f"the fractal weight has the storage {list(a.given[WEIGHT].storage_shape)}; "
        "tiling needs 4 sizes above 0",
        fixes.fractal_storage, gives="weight.storage",
    ),
    even_rule("tiling-fp4-even", FP4),
    check(
        "tiling-scale-storage", f"{SCALE}.fits",
        "tiling: with a transposed weight, a scale of rank 1 has the storage [N], [N, 1] or [1]",
        _scale_storage_fits,
        lambda a: f"{SCALE} has the storage {list(a[SCALE].storage_shape)}, and with a transposed "
        f"weight tiling takes that for its shape; it must be {[a.n]}, {[a.n, 1]} or [1]",
        lambda a: f"{fixes.dense(a, SCALE)}, in a storage of its own", gives=f"{SCALE}.storage",
    ),
    check(
        "tiling-offset-storage", f"{OFFSET}.fits {SCALE}.storage",
        "tiling: with a transposed weight, an offset of rank 1 has the scale's storage shape",
        _offset_storage_fits,
        lambda a: f"{OFFSET} has the storage {list(a[OFFSET].storage_shape)} and {SCALE} has "
        f"{list(a[SCALE].storage_shape)}; with a transposed weight they must be equal",
        lambda a: f"{fixes.dense(a, OFFSET)} and {fixes.dense(a, SCALE)}, each in its own storage",
    ),
    not_transposed_rule("tiling-fp4-nz-not-transposed", FP4),
    check(
        "tiling-fp4-group-size", "group group.mx",
        f"tiling: an FP4 weight has a group size of {either(FP4_GROUPS)}",
        lambda a: a[WEIGHT].dtype is not FP4 or a.group in (0, *FP4_GROUPS),
        lambda a: f"the group size is {a.group}; for FP4 it must be {either(FP4_GROUPS)}",
        fixes.group_size,
    ),
    check(
        "tiling-nz-c0", "weight.storage weight.dtype",
        "tiling: a fractal weight's storage ends in 16, or 32 for INT8",
        _c0_fits,
        lambda a: f"the weight's storage {list(a.given[WEIGHT].storage_shape)} has C0 = "
        f"{a[WEIGHT].storage_shape[-1]}; it must be {fractal_width(a[WEIGHT].dtype)}",
        fixes.fractal_storage,
    ),
    Arguments.require_a_kernel,
)
# fmt: on

_START: dict[str, tuple[_Step, ...]] = {
    V2: (*_NULLS, weight_format_rule(Format.ND), *_LAYOUTS),
    V3: (*_NULLS, weight_format_rule(Format.ND), _INNER_PRECISE, *_LAYOUTS),
    NZ: (*_NULLS, weight_format_rule(*NZ_FORMATS), *_LAYOUTS),
}
ORDER = {op: (*start, *_TYPES, *_SIZES, *_TILING) for op, start in _START.items()}
"""For each entry, the rules and the steps between them."""

SIZE_RULES = ("k-match", "y-shape", "scale-shape")
"""The rules that hold the tensors' sizes against each other."""
_RANKS_AND_SIZES = tuple(
    step
    for step in (*_TYPES, *_SIZES)
    if isinstance(step, Check) and (step.id.endswith("-rank") or step.id in SIZE_RULES)
)


def check_arguments(call: Call) -> Arguments:
    """Normalise a call, and find each rule that it breaks."""
    return run_checks(ORDER[call.op], Arguments(call))


def sizes_agree(call: Call) -> bool:
    """Whether a call passes `SIZE_RULES`, whatever else it breaks."""
    trial = run_checks(_START[call.op] + _RANKS_AND_SIZES, Arguments(call), worded=False)
    return trial.broken.isdisjoint(SIZE_RULES)
