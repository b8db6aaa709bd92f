"""The rules of the A8W4 contract, each with its fix. `order.py` puts them in order."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from davsim import (
    PARAM_INVALID,
    PARAM_NULLPTR,
    SUCCESS,
    DType,
    Format,
    Rule,
    align,
    nz_storage_shape,
)
from davsim_ops.quant.operands import GROUP, HALVES

from . import fixes
from .arguments import C0, Arguments
from .modes import E4M3, UNKNOWN, V5, WEIGHT_NZ, WORDS

NZ_FORMATS = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_4, Format.FRACTAL_NZ_C0_32)
ND_INPUTS = ("x1", "x1Scale", "x2Scale", "yScale", "bias")
_NZ_NAMES = "FRACTAL_NZ, FRACTAL_NZ_C0_4 or FRACTAL_NZ_C0_32"
_DIM_LIMIT = 2**31 - 1

_Text = Callable[[Arguments], str]


@dataclass(frozen=True)
class Check(Rule[Arguments]):
    needs: frozenset[str] = frozenset()
    """What `Arguments.known` must hold for the rule to be judged."""
    gives: str | None = None
    """What is known once the rule has passed."""


def _check(
    id: str,
    needs: str,
    requires: str,
    holds: Callable[[Arguments], object],
    message: _Text,
    hint: _Text,
    status: int = PARAM_INVALID,
    gives: str | None = None,
) -> Check:
    return Check(id, requires, holds, message, status, hint, frozenset(needs.split()), gives)


def required(*names: str) -> Check:
    def missing(a: Arguments) -> str:
        return ", ".join(name for name in names if name not in a.given)

    return _check(
        "required-not-null", "", f"not null: {', '.join(names)}",
        lambda a: not missing(a),
        lambda a: f"null, but required: {missing(a)}",
        lambda a: f"pass {missing(a)}",
        PARAM_NULLPTR,
    )  # fmt: skip


def _null(
    id: str, name: str, form: str, needs: str = "", status: int = PARAM_INVALID, empty: bool = False
) -> Check:
    return _check(
        id, f"{name} {needs}", f"{form}: {name} is null" + " or empty" * empty,
        lambda a: empty and a[name].empty,
        lambda a: f"{name} is {a.given[name]}, but {form} takes no {name}",
        lambda a: f"pass null for {name}" + fixes.INSTEAD.get(name, ""),
        status,
    )  # fmt: skip


def offsets(status: int) -> tuple[Check, Check, Check]:
    return (
        _null("x1offset-absent", "x1Offset", "A8W4", status=status, empty=True),
        _null("x2offset-null", "x2Offset", "A8W4", status=status),
        _null("yoffset-absent", "yOffset", "A8W4", status=status, empty=True),
    )


def _rank(name: str, rank: int, form: str = "", needs: str = "") -> Check:
    return _check(
        f"{name.lower()}-rank", f"{name} {needs}", f"{form}{name} has rank {rank}",
        lambda a: a[name].rank == rank,
        lambda a: f"{name} has shape {list(a.given[name].shape)}; it must have rank {rank}",
        lambda a: fixes.reshape(a, name),
        gives=f"{name}.shape",
    )  # fmt: skip


def _shape(name: str, sizes: str, needs: str) -> Check:
    return _check(
        f"{name.lower()}-shape", f"{name}.shape {needs}", f"{name} is {sizes}",
        lambda a: a[name].shape == a.shapes[name],
        lambda a: f"{name} is {fixes.seen(a, name)}; it must be {list(a.shapes[name])}",
        lambda a: fixes.reshape(a, name),
    )  # fmt: skip


def _dtype(id: str, name: str, dtypes: tuple[DType, ...], form: str = "", needs: str = "") -> Check:
    names = " or ".join(dtypes)
    return _check(
        id, f"{name} {needs}", f"{form}{name} is {names}",
        lambda a: a[name].dtype in dtypes,
        lambda a: f"{name} is {a[name].dtype}; it must be {names}",
        lambda a: f"make {name} {a.half if dtypes == HALVES else dtypes[0]}"
        + fixes.HOW.get(name, ""),
    )  # fmt: skip


def _like_out(id: str, name: str, form: str, needs: str) -> Check:
    return _check(
        id, f"{name} out {needs}", f"{form}: {name} has out's dtype",
        lambda a: a[name].dtype is a["out"].dtype,
        lambda a: f"{name} is {a[name].dtype} and out is {a['out'].dtype}; they must be equal",
        lambda a: fixes.agree_with_out(a, name),
    )  # fmt: skip


def _positive(size: str, needs: str) -> Check:
    return _check(
        f"{size.lower()}-positive", needs, f"{size} is above 0",
        lambda a: getattr(a, size.lower()) > 0,
        lambda a: f"{size} = 0; A8W4 has no shortcut for empty tensors",
        lambda a: f"skip the call when {size} is 0",
    )  # fmt: skip


def _nz_numel(a: Arguments) -> int:
    return prod(nz_storage_shape(a["x2"].shape, C0))


def _flat_scales(a: Arguments) -> list[str]:
    scales = ((name, a[name]) for name in ("x1Scale", "x2Scale") if name in a.given)
    return [n for n, s in scales if len(s.storage_shape) == 1 and s.storage_numel != s.numel]


def _mislabelled(a: Arguments) -> list[str]:
    names = [name for name in ND_INPUTS if name in a.given and a[name].format is Format.FRACTAL_NZ]
    stray = not a.nz and "yOffset" in a.given and a["yOffset"].format is not Format.ND
    return names + ["yOffset"] * stray


def one_row(storage: tuple[int, ...]) -> bool:
    return 0 not in storage and (len(storage) < 2 or storage[:-1] == (1,))


def _y_storage(a: Arguments) -> tuple[int, ...] | None:
    if (scale := a.given.get("yScale")) is None:
        return None
    return scale.shape if scale.dtype is DType.INT64 else scale.storage_shape


# fmt: off
V5_X2_NOT_NZ = _check(
    "v5-x2-not-nz", "x2", f"x2 is not {_NZ_NAMES}",
    lambda a: a["x2"].format not in NZ_FORMATS,
    lambda a: f"x2 is {a['x2'].format}, and {V5} takes an ND weight",
    lambda a: f"call {WEIGHT_NZ}",
)
NZ_X2_FORMAT = _check(
    "nz-x2-format", "x2", f"x2 is {_NZ_NAMES}",
    lambda a: a["x2"].format in NZ_FORMATS,
    lambda a: f"x2 is {a['x2'].format}; it must be {_NZ_NAMES}",
    fixes.nz_format, gives="x2.fractal",
)
NZ_X2_MATRIX = _check(
    "x2-rank", "x2", "x2 has rank 2 or more",
    lambda a: a["x2"].rank >= 2,
    lambda a: f"x2 has shape {list(a['x2'].shape)}; it must have rank 2",
    lambda a: fixes.reshape(a, "x2"), gives="x2.matrix",
)
CARRIER_SCALE_STORAGE = _check(
    "carrier-scale-storage", "carrier",
    "with a FLOAT x2, a scale whose storage has rank 1 fills that storage",
    lambda a: not _flat_scales(a),
    lambda a: "with a FLOAT x2, a scale must fill its flat storage: "
    + "; ".join(f"{name} is {a[name]}" for name in _flat_scales(a)),
    lambda a: " and ".join(f"give {n} the storage [{a[n].numel}]" for n in _flat_scales(a)),
)
NZ_STORAGE_SIZE = _check(
    "nz-storage-size", "x2.matrix x2.fractal",
    "x2 [R, C] has as many storage elements as [ceil(C/32), ceil(R/16), 16, 32]",
    lambda a: a["x2"].storage_numel == _nz_numel(a),
    lambda a: f"x2's storage {list(a['x2'].storage_shape)} has {a['x2'].storage_numel} elements; "
    f"{fixes.seen(a, 'x2')} needs {_nz_numel(a)}",
    fixes.nz_storage,
)
GROUP_SIZE_MN = _check(
    "group-size-mn", "", "groupSize's M and N fields (bits 32-47 and 16-31) are both 0 or both 1",
    lambda a: a.group_m == a.group_n <= 1,
    lambda a: f"groupSize {a.group_size} has M = {a.group_m} and N = {a.group_n}; they must be "
    "both 0 or both 1",
    lambda a: f"set groupSize to {GROUP}",
)
GROUP_SIZE_K = _check(
    "group-size-k", "", f"groupSize's K field (bits 0-15) is {GROUP}; 0 is not inferred",
    lambda a: a.group_k == GROUP,
    lambda a: f"the group size is {a.group_k}; it must be {GROUP}",
    lambda a: f"set groupSize to {GROUP}, with a weight quantised in groups of {GROUP}",
)
V5_SCALE_MODE = _check(
    "scale-mode", "x1 x2Scale", "the mode is MX, or x1Scale is null and x1 is FLOAT8_E4M3FN",
    lambda a: a.mx or ("x1Scale" not in a.given and a["x1"].dtype is E4M3),
    fixes.no_mode, fixes.nearest_mode, gives="mode",
)
NZ_SCALE_MODE = _check(
    "scale-mode", "x2Scale", "the mode is T-CG or MX",
    lambda a: a.scales != UNKNOWN, fixes.no_mode, fixes.nearest_mode,
)
X1_NOT_TRANSPOSED = _check(
    "x1-not-transposed", "x1", "transposeX1 is false; transposed strides invert the flag",
    lambda a: not a.transposed("x1"),
    lambda a: f"x1 counts as transposed ({fixes.flag_state(a, 'x1')}); it must not",
    lambda a: fixes.orient(a, "x1"),
)
X2_TRANSPOSITION = _check(
    "x2-transposition", "x2 mode",
    "transposeX2 is false for T-CG on WeightNz, and otherwise true; transposed strides invert it",
    lambda a: a.transposed("x2") != a.k_major,
    lambda a: f"x2 counts as {'' if a.k_major else 'not '}transposed "
    f"({fixes.flag_state(a, 'x2')}); this form needs the opposite",
    lambda a: fixes.orient(a, "x2"),
)
TCG_YSCALE_REQUIRED = _check(
    "tcg-yscale-required", "tcg", "T-CG: yScale is not null",
    lambda a: "yScale" in a.given,
    lambda a: "yScale is null; T-CG needs one, even for a factor of 1",
    lambda a: fixes.reshape(a, "yScale") + f", in UINT64{fixes.HOW['yScale']}",
)
INPUT_FORMAT = _check(
    "input-format", "", "no input but x2 is FRACTAL_NZ; on V5 an empty yOffset is ND",
    lambda a: not _mislabelled(a),
    lambda a: "; ".join(f"{name} is {a[name].format}, not ND" for name in _mislabelled(a)),
    lambda a: " and ".join(f"pass {name} in ND" for name in _mislabelled(a)),
)
OUT_FORMAT = _check(
    "out-format", "out", "out is ND",
    lambda a: a["out"].format is Format.ND,
    lambda a: f"out is {a['out'].format}; it must be ND",
    lambda a: "pass out in ND",
)
K_MATCH = _check(
    "k-match", "x1.shape x2.shape", "x1 and x2 have the same K",
    lambda a: a.k == a.k2,
    lambda a: f"x1 has K = {a.k} and x2 has K = {a.k2}",
    fixes.match_k,
)
MX_K_ALIGN = _check(
    "mx-k-align", "K mx", "MX: K is a multiple of 8",
    lambda a: a.k % 8 == 0,
    lambda a: f"K = {a.k} is not a multiple of 8",
    lambda a: f"pad to {align(a.k, 8)}, with zeros in x1 and the weight",
)
TCG_K_ALIGN = _check(
    "tcg-k-align", "K tcg", f"T-CG: K is a multiple of {GROUP}, and above {GROUP}",
    lambda a: a.k % GROUP == 0 and a.k > GROUP,
    lambda a: f"K = {a.k} is not " + (f"a multiple of {GROUP}" if a.k > GROUP else "at least 64"),
    lambda a: f"pad to {max(align(a.k, GROUP), 2 * GROUP)}, with zeros in x1 and the weight",
)
NZ_N_ALIGN = _check(
    "nz-n-align", "x2.shape", "N is a multiple of 8",
    lambda a: a.n % 8 == 0,
    lambda a: f"N = {a.n} is not a multiple of 8",
    lambda a: f"pad to {align(a.n, 8)}, or pass the "
    + ("ND weight to V5" if a.mx else "weight transposed to V5"),
)
TILING_YSCALE_STORAGE = _check(
    "tiling-yscale-storage", "yScale.shape tcg",
    "tiling: the storage of a UINT64 yScale is one row, and not empty",
    lambda a: a["yScale"].dtype is not DType.UINT64 or one_row(a["yScale"].storage_shape),
    lambda a: f"yScale has the storage {list(a['yScale'].storage_shape)}; tiling needs one row",
    lambda a: fixes.reshape(a, "yScale") + ", in a storage of its own", SUCCESS,
)
TILING_YOFFSET_STORAGE = _check(
    "tiling-yoffset-storage", "yOffset",
    "tiling: an empty yOffset has an empty storage, or yScale's storage shape",
    lambda a: not (a["yOffset"].empty and a["yOffset"].storage_numel)
    or a["yOffset"].storage_shape == _y_storage(a),
    lambda a: f"yOffset is empty, but tiling sees its storage {list(a['yOffset'].storage_shape)}",
    lambda a: "pass null for yOffset", SUCCESS,
)
TILING_DIM_LIMIT = _check(
    "tiling-dim-limit", "x2.shape", f"tiling: K and N are at most {_DIM_LIMIT}",
    lambda a: max(a.k2, a.n) <= _DIM_LIMIT,
    lambda a: f"K = {a.k2} and N = {a.n}; tiling takes at most {_DIM_LIMIT}",
    lambda a: f"split {'K' if a.k2 > _DIM_LIMIT else 'N'} over several calls", SUCCESS,
)
# fmt: on

X1_RANK, X2_RANK, OUT_RANK = _rank("x1", 2), _rank("x2", 2), _rank("out", 2)
BIAS_RANK, YSCALE_RANK, YOFFSET_RANK = _rank("bias", 2), _rank("yScale", 2), _rank("yOffset", 1)
SCALE_RANKS = (
    _rank("x1Scale", 3, needs="mode"),
    _rank("x2Scale", 3, "MX: ", "mx"),
    _rank("x2Scale", 2, "T-CG: ", "tcg"),
)
X1_DTYPE, OUT_DTYPE = _dtype("x1-dtype", "x1", (E4M3,)), _dtype("out-dtype", "out", HALVES)
TYPES = (
    _like_out("mx-bias-dtype", "bias", "MX", "mx"),
    _null("mx-yscale-null", "yScale", "MX", "mx"),
    _null("tcg-bias-null", "bias", "T-CG", "tcg"),
    TCG_YSCALE_REQUIRED,
    _dtype("tcg-x2scale-dtype", "x2Scale", HALVES, "T-CG: ", "tcg"),
    _like_out("tcg-x2scale-matches-out", "x2Scale", "T-CG", "tcg"),
    _dtype("tcg-yscale-dtype", "yScale", WORDS, "T-CG: ", "tcg"),
    INPUT_FORMAT,
    OUT_FORMAT,
)
SIZES = (
    _positive("M", "x1.shape"),
    _positive("K", "K"),
    _positive("N", "x2.shape"),
    K_MATCH,
    MX_K_ALIGN,
    TCG_K_ALIGN,
)
SCALE_SHAPES = (
    _shape("x1Scale", "[M, ceil(K/64), 2]", "x1.shape mx"),
    _shape(
        "x2Scale",
        "[N, ceil(K/64), 2] for MX; for T-CG [N, K/32] on V5 and [K/32, N] on WeightNz",
        "x2.shape mode",
    ),
)
YSCALE_SHAPE, BIAS_SHAPE = (_shape(name, "[1, N]", "x2.shape") for name in ("yScale", "bias"))
OUT_SHAPE = _shape("out", "[M, N]", "x1.shape x2.shape")
