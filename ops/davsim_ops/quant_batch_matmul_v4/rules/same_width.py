"""The rules of the modes whose x1 and x2 have one width: MXFP8, MXFP4, INT8 and INT4."""

from collections.abc import Callable
from dataclasses import replace

from davsim import SUCCESS, DType, Format, Shape, align
from davsim_ops.quant.checks import check
from davsim_ops.quant.operands import GROUP, HALVES

from .. import fixes
from ..arguments import Arguments
from ..modes import BLOCK, E4M3, E5M2, INT4_KG, INT8_GB, KG_GROUP, SCALE_OF, V5, WORDS, Groups
from .common import DIM_LIMIT, Check, labelled_nz, nd_inputs, null, of_rank, of_shape

_FLOAT, _INT32, _BF16 = DType.FLOAT, DType.INT32, DType.BF16
KG_K, KG_N = 1024, 256
_Allowed = Callable[[Arguments], tuple[DType, ...]]


def _dtype(name: str, requires: str, allowed: _Allowed, needs: str = "", gives: str = "") -> Check:
    """Make a rule on a tensor's dtype. Its fix is the first of the `allowed` ones."""
    return check(
        f"{name.lower()}-dtype", f"{name} {needs}", f"{name} is {requires}",
        lambda a: a[name].dtype in allowed(a),
        lambda a: f"{name} is {a[name].dtype}; here it must be {' or '.join(allowed(a))}",
        lambda a: fixes.retype(name, allowed(a)[0]),
        gives=gives or None,
    )  # fmt: skip


def _scale_dtype(requires: str, allowed: _Allowed) -> Check:
    rule = _dtype("x2Scale", requires, allowed, "out.half")
    return replace(rule, hint=lambda a: fixes.retype_scale(a, allowed(a)[0]))


def _one_of(name: str, *dtypes: DType, needs: str = "") -> Check:
    return _dtype(name, " or ".join(dtypes), lambda a: dtypes, needs)


def _halves(a: Arguments) -> tuple[DType, ...]:
    """The two 16-bit dtypes, with the one that suits the call first."""
    best = _BF16 if a.mode is INT8_GB else a.half
    return (best, *(each for each in HALVES if each is not best))


def _tc_scales(a: Arguments) -> tuple[DType, ...]:
    return (_FLOAT, _BF16, *WORDS) if a["out"].dtype is _BF16 else WORDS


def _tc_biases(a: Arguments) -> tuple[DType, ...]:
    return (_INT32,) if a["x2Scale"].dtype in WORDS else (_INT32, _FLOAT, _BF16)


def _kc_scales(a: Arguments) -> tuple[DType, ...]:
    return (_FLOAT, _BF16) if a["out"].dtype is _BF16 else (_FLOAT,)


def _ranks(name: str, low: int, high: int, requires: str) -> Check:
    """Make a first rule on a rank, which lets some wrong ones through."""
    return check(
        f"{name.lower()}-rank", name, f"{name} has rank {requires}",
        lambda a: low <= a[name].rank <= high,
        lambda a: f"{name} has shape {list(a.given[name].shape)}; it must have rank "
        f"{len(a.shapes[name])}",
        lambda a: fixes.reshape(a, name),
        gives=f"{name}.ranked",
    )  # fmt: skip


def _shape(name: str, sizes: str, also: Callable[[Arguments, Shape], bool], needs: str) -> Check:
    """Make a rule on a shape, which `also` lets some other shapes pass."""
    exact = of_shape(name, sizes, "")
    return check(
        exact.id, needs, exact.requires,
        lambda a: exact.holds(a) or also(a, a[name].shape),
        exact.message, lambda a: fixes.reshape(a, name),
    )  # fmt: skip


def _mx_shape(name: str, line: str, sizes: str) -> Check:
    def is_waived(a: Arguments, shape: Shape) -> bool:
        first, second, pair = shape
        wanted = a.shapes[name][:2]
        return pair == 2 and (
            (first == 1 and second in wanted) or (second == 1 and first in wanted)
        )

    waiver = f"; or one of its first two sizes is 1, and the other is {line} or ceil(K/64)"
    return _shape(name, f"{sizes}, {_EXCHANGED}{waiver}", is_waived, f"{name}.shape")


def lines_and_groups(a: Arguments, operand: str, shape: Shape) -> tuple[int, int]:
    """Read from a scale's shape its size along M or N, and then its size along K."""
    first, second = shape[:2]
    groups_first = a.transposed("x1") if operand == "x1" else not a.transposed("x2")
    return (second, first) if groups_first else (first, second)


def _scale_sizes(a: Arguments) -> Groups:
    """What upstream divides M, N and K by, to infer the fields of groupSize."""
    m, k = lines_and_groups(a, "x1", a["x1Scale"].shape)
    n, _ = lines_and_groups(a, "x2", a["x2Scale"].shape)
    if not a.mx:
        return Groups(m, n, k)
    sizes = a["x2Scale"].shape[:2]
    if sizes in ((1, a.n), (a.n, 1)) or (a.n == 1 and 1 in sizes):
        n = a.n
    return Groups(m, n, 2 * k)


def _can_infer(a: Arguments) -> bool:
    return not a.mx or a["x1Scale"].rank == a["x2Scale"].rank == 3


def _not_inferred(a: Arguments) -> list[tuple[str, int, int]]:
    """The axis, its size and the scale's size, wherever a field cannot be inferred."""
    if not _can_infer(a):
        return []
    rows = zip("MNK", (a.m, a.n, a.k), _scale_sizes(a), a.given_groups, strict=True)
    return [
        (axis, size, scales)
        for axis, size, scales, field in rows
        if scales == 0 or (field == 0 and size % scales)
    ]


def infer_groups(a: Arguments) -> None:
    """Fill in the fields that are 0. A quotient of more than 16 bits spills into the next."""
    if "inferable" in a.known and _can_infer(a):
        rows = zip((a.m, a.n, a.k), _scale_sizes(a), a.given_groups, strict=True)
        inferred = Groups(*(field or size // scales for size, scales, field in rows))
        a.groups = Groups.unpacked(inferred.packed)
        a.known.add("groups")


def _why_not_inferred(a: Arguments) -> str:
    axis, size, scales = _not_inferred(a)[0]
    name = "x2Scale" if axis == "N" else "x1Scale"
    found = f"{name} {fixes.shape_as_checked(a, name)} has {scales} scales along {axis} = {size}"
    return f"{found}, so groupSize's {axis} field cannot be inferred"


def _make_inferable(a: Arguments) -> str:
    if a.k == 0:
        return "skip the call when K is 0"
    empty = [name for name in SCALE_OF.values() if a[name].empty]
    changes = [f"pass {name} as dense {list(a.shapes[name])}" for name in empty]
    if any(scales for _, _, scales in _not_inferred(a)):
        changes.append(fixes.set_group_size(a))
    return " and ".join(changes)


def _group_size(requires: str, holds: Callable[[Arguments], bool], needs: str = "") -> Check:
    def message(a: Arguments) -> str:
        text = f"groupSize {a.group_size} has (M, N, K) = {tuple(a.given_groups)}"
        if a.groups != a.given_groups:
            text += f", which the scales' shapes complete to {tuple(a.groups)}"
        return f"{text}; it must be {requires}"

    requirement = f"groupSize's fields (M, N, K) are {requires}"
    return check("group-size", needs, requirement, holds, message, fixes.set_group_size)


def _cast_again(a: Arguments) -> str:
    x2 = a["x2"]
    if not x2.format.is_nz:
        return f"call {V5}, or cast x2 to {Format.FRACTAL_NZ}"
    if x2.format.c0(x2.dtype) == a.c0:
        return f"label x2 {Format.FRACTAL_NZ}: its fractals already have C0 = {a.c0}"
    return (
        f"cast again, from the ND weight to {Format.FRACTAL_NZ}: this mode needs C0 = {a.c0}, so "
        "a new label would pass and be misread"
    )


def _in_e5m2(a: Arguments) -> list[str]:
    return [name for name in SCALE_OF if a[name].dtype is E5M2]


def _odd_rows(a: Arguments) -> dict[str, int]:
    """By axis, the odd sizes along which FP4 values are packed."""
    axes = ("M" if a.flags.x1 else "K", "K" if a.flags.x2 else "N")
    sizes = zip(axes, (a["x1"].shape[-1], a["x2"].shape[-1]), strict=True)
    return {axis: size for axis, size in sizes if size % 2}


def _mislabelled(a: Arguments) -> list[str]:
    names = labelled_nz(a)
    if a.mode is INT4_KG and a["x2Offset"].format is not Format.ND:
        names.append("x2Offset")
    return names


def _not_nd(a: Arguments) -> list[str]:
    names = (name for name in ("out", "yOffset") if name in a.given)
    return [name for name in names if a[name].format is not Format.ND]


def _too_long(a: Arguments) -> list[str]:
    return [axis for axis, size in zip("MKN", (a.m, a.k, a.n), strict=True) if size > DIM_LIMIT]


def _aligned(id: str, axis: str, size: Callable[[Arguments], int], step: int) -> Check:
    return check(
        id, "", f"{axis} is a multiple of {step}",
        lambda a: size(a) % step == 0,
        lambda a: f"{axis} = {size(a)} is not a multiple of {step}",
        lambda a: f"pad to {align(size(a), step)}, with zeros",
    )  # fmt: skip


_EXCHANGED = "with the first two sizes exchanged if its operand's flag is true"

# fmt: off
NZ_X2_FORMAT: Check = check(
    "nz-x2-format", "", "x2 is FRACTAL_NZ itself, with no C0 in its name",
    lambda a: a["x2"].format is Format.FRACTAL_NZ,
    lambda a: f"x2 is {a['x2'].format}; it must be {Format.FRACTAL_NZ}",
    _cast_again, gives="x2.fractal",
)
NZ_SIZE_NOT_ONE: Check = check(
    "nz-size-not-one", "", "neither size of x2 is 1",
    lambda a: 1 not in a["x2"].shape,
    lambda a: f"x2 is {list(a['x2'].shape)}; a fractal weight has no size of 1",
    lambda a: f"call {V5} with the ND weight",
)
NZ_OPERAND_DTYPE: Check = check(
    "nz-operand-dtype", "", f"neither x1 nor x2 is {E5M2}",
    lambda a: not _in_e5m2(a),
    lambda a: f"{E5M2} is given for {' and '.join(_in_e5m2(a))}, and only {V5} takes it",
    lambda a: " and ".join(f"make {name} {E4M3}" for name in _in_e5m2(a))
    + f", or call {V5} with the ND weight",
)
GROUP_SIZE_INFER: Check = check(
    "group-size-infer", "",
    "a field of groupSize that is 0 can be inferred: the scale's size on that axis divides M, N or "
    "K; and no such size is 0",
    lambda a: not _not_inferred(a), _why_not_inferred, _make_inferable, gives="inferable",
)
X2_TRANSPOSITION: Check = check(
    "x2-transposition", "", "transposeX2 is true; transposed strides invert the flag",
    lambda a: a.transposed("x2"),
    lambda a: f"x2 counts as not transposed ({fixes.flag_state(a, 'x2')}); it must be stored as "
    "[N, K]",
    lambda a: fixes.orient(a, "x2"),
)
FP4_INNER_EVEN: Check = check(
    "fp4-inner-even", "", "the last size of x1, and that of x2, is even",
    lambda a: not _odd_rows(a),
    lambda a: "two FP4 values share a byte, and the packed size is odd: "
    + ", ".join(f"{axis} = {size}" for axis, size in _odd_rows(a).items()),
    lambda a: " and ".join(f"pad {axis} to {size + 1}" for axis, size in _odd_rows(a).items())
    + ", with zeros",
)
FP4_K_MIN: Check = check(
    "fp4-k-min", "", "K is above 2",
    lambda a: a.k > 2,
    lambda a: f"K = {a.k}; it must be above 2",
    lambda a: "pad K to 4, with zeros",
)
TILING_DIM_LIMIT: Check = check(
    "tiling-dim-limit", "", f"tiling: M, K and N are at most {DIM_LIMIT}",
    lambda a: not _too_long(a),
    lambda a: f"M = {a.m}, K = {a.k} and N = {a.n}; tiling takes at most {DIM_LIMIT}",
    lambda a: f"split {' and '.join(_too_long(a))} over several calls", SUCCESS,
)
TILING_GROUP_SIZE: Check = check(
    "tiling-group-size", "x2Scale.shape",
    "tiling: groupSize's N field is given, or x2Scale has N at the place of N",
    lambda a: a.given_groups.n or lines_and_groups(a, "x2", a["x2Scale"].shape)[0] == a.n,
    lambda a: f"groupSize's N field is 0, and tiling cannot infer 1 from the x2Scale "
    f"{fixes.shape_as_checked(a, 'x2Scale')}",
    lambda a: fixes.reshape(a, "x2Scale"), SUCCESS,
)
TILING_X1SCALE_SHAPE: Check = check(
    "tiling-x1scale-shape", "x1Scale.shape", "tiling: x1Scale has its shape, with no waiver",
    lambda a: a["x1Scale"].shape == a.shapes["x1Scale"],
    lambda a: f"x1Scale is {fixes.shape_as_checked(a, 'x1Scale')}; "
    f"tiling needs {list(a.shapes['x1Scale'])}",
    lambda a: fixes.reshape(a, "x1Scale"), SUCCESS,
)
TILING_OUT_DTYPE: Check = check(
    "tiling-out-dtype", "out", "tiling: out is BF16",
    lambda a: a["out"].dtype is _BF16,
    lambda a: f"out is {a['out'].dtype}; tiling needs {_BF16}",
    lambda a: f"make out {_BF16}", SUCCESS,
)
TILING_OUT_FORMAT: Check = check(
    "tiling-out-format", "", "tiling: out is ND, and so is an empty yOffset",
    lambda a: not _not_nd(a),
    lambda a: "; ".join(f"{name} is {a[name].format}" for name in _not_nd(a))
    + ", so the call goes to a kernel whose tiling refuses it",
    lambda a: " and ".join(f"pass {name} in ND" for name in _not_nd(a)), SUCCESS,
)
# fmt: on

OUT_RANK = _ranks("out", 2, 6, "2 to 6")
NZ_MX_X2SCALE_RANK = _ranks("x2Scale", 3, 7, "3 to 7")
OUT_HALF = _dtype("out", "FLOAT16 or BF16", _halves, gives="out.half")
FLOAT_BIAS = _one_of("bias", _FLOAT)
X2_OFFSET_NULL = null("x2offset-null", "x2Offset")
INPUT_FORMAT = nd_inputs("no input but x2 is FRACTAL_NZ, and an x2Offset is ND", _mislabelled)
BIAS = (of_rank("bias", 1), of_shape("bias", "[N]", ""))
OUT_SHAPE = _shape(
    "out", "[M, N] or [M, 1, N]", lambda a, shape: shape == (a.m, 1, a.n), "out.ranked"
)

_MX_OUT = _dtype("out", "FLOAT16, BF16 or FLOAT", lambda a: (*_halves(a), _FLOAT))
MX_TYPES = (
    check(
        _MX_OUT.id, "out", "out is not INT32",
        lambda a: a["out"].dtype is not _INT32,
        _MX_OUT.message, lambda a: fixes.retype("out", a.half),
    ),
    FLOAT_BIAS, _MX_OUT, X2_OFFSET_NULL,
)  # fmt: skip
MX_RANKS = (
    *(_ranks(name, 3, DIM_LIMIT, "3 or more") for name in SCALE_OF.values()),
    *(of_rank(name, 3) for name in SCALE_OF.values()),
)
MX_GROUP_SIZE = _group_size(f"(1, 1, {GROUP})", lambda a: a.groups == a.mode.groups, "groups")
MX_SHAPES = (
    _mx_shape("x1Scale", "M", "[M, ceil(K/64), 2]"),
    _mx_shape("x2Scale", "N", "[ceil(K/64), N, 2]"),
)

TC_TYPES = (
    _scale_dtype("UINT64 or INT64; for a BF16 out also FLOAT or BF16", _tc_scales),
    _dtype("bias", "INT32; beside a float x2Scale also FLOAT or BF16", _tc_biases, "out.half"),
    X2_OFFSET_NULL,
    OUT_HALF,
)
KC_TYPES = (
    OUT_HALF,
    _one_of("x1Scale", _FLOAT),
    X2_OFFSET_NULL,
    _scale_dtype("FLOAT; for a BF16 out also BF16", _kc_scales),
    _dtype(
        "bias", "INT32, FLOAT or of out's dtype", lambda a: (_FLOAT, _INT32, a.half), "out.half"
    ),
)
NO_GROUP_SIZE = _group_size("0, in all 64 bits", lambda a: a.group_size == 0)
X1SCALE_VECTOR, X2SCALE_VECTOR = of_rank("x1Scale", 1), of_rank("x2Scale", 1)
PER_ROW = of_shape("x1Scale", "[M]", "")
PER_COLUMN = _shape("x2Scale", "[N] or [1]", lambda a, shape: shape == (1,), "x2Scale.shape")

GB_GROUP_SIZE = _group_size(
    f"(1, {BLOCK}, {BLOCK}) or ({BLOCK}, {BLOCK}, {BLOCK})",
    lambda a: a.groups in ((1, BLOCK, BLOCK), (BLOCK, BLOCK, BLOCK)),
    "groups",
)
GB_SHAPES = (
    of_shape("x1Scale", f"[ceil(M / groupSize's M), ceil(K/{BLOCK})], {_EXCHANGED}", ""),
    of_shape("x2Scale", f"[ceil(K/{BLOCK}), ceil(N/{BLOCK})], {_EXCHANGED}", ""),
)

KG_SHAPES = (
    null("kg-bias-null", "bias"),
    _aligned("kg-k-align", "K", lambda a: a.k2, KG_K),
    _aligned("kg-n-align", "N", lambda a: a.n, KG_N),
    _group_size(f"(any, any, {KG_GROUP})", lambda a: a.groups.k == KG_GROUP),
    of_shape("x1Scale", "[M, 1]", ""),
    of_shape("x2Scale", f"[K/{KG_GROUP}, N]", ""),
    of_shape("x2Offset", f"[K/{KG_GROUP}, N]", ""),
)
