"""The rules of the two A8W4 modes."""

from typing import NamedTuple

from davsim import SUCCESS, DType, Format, align
from davsim_ops.quant.checks import check
from davsim_ops.quant.operands import GROUP, HALVES

from .. import fixes
from ..arguments import Arguments
from ..modes import E4M3, WORDS
from .common import (
    DIM_LIMIT,
    K_MATCH,
    NZ_FORMATS,
    NZ_NAMES,
    Check,
    labelled_nz,
    nd_inputs,
    null,
    of_rank,
    of_shape,
    positive,
)


def _dtype(id: str, name: str, dtypes: tuple[DType, ...], needs: str = "") -> Check:
    names = " or ".join(dtypes)

    def hint(a: Arguments) -> str:
        dtype = a.half if dtypes == HALVES else dtypes[0]
        return f"make {name} {dtype}{fixes.HOW_TO_MAKE.get(name, '')}"

    return check(
        id, f"{name} {needs}", f"{name} is {names}",
        lambda a: a[name].dtype in dtypes,
        lambda a: f"{name} is {a[name].dtype}; it must be {names}",
        hint,
    )  # fmt: skip


def _like_out(id: str, name: str) -> Check:
    return check(
        id, f"{name} out mode", f"{name} has out's dtype",
        lambda a: a[name].dtype is a["out"].dtype,
        lambda a: f"{name} is {a[name].dtype} and out is {a['out'].dtype}; they must be equal",
        lambda a: fixes.agree_with_out(a, name),
    )  # fmt: skip


def _flat_scales(a: Arguments) -> list[str]:
    """The scales that have a storage of rank 1, and do not fill it."""
    names = [name for name in ("x1Scale", "x2Scale") if name in a.given]
    flat = [name for name in names if len(a[name].storage_shape) == 1]
    return [name for name in flat if a[name].storage_numel != a[name].numel]


def _mislabelled(a: Arguments) -> list[str]:
    names = labelled_nz(a)
    if not a.nz and "yOffset" in a.given and a["yOffset"].format is not Format.ND:
        names.append("yOffset")
    return names


def is_one_row(storage: tuple[int, ...]) -> bool:
    """Whether a storage is [], [N] or [1, N], and not empty."""
    return 0 not in storage and (len(storage) < 2 or storage[:-1] == (1,))


def _y_offset_storage_fits(a: Arguments) -> bool:
    offset, scale = a["yOffset"], a.given.get("yScale")
    if not offset.empty or offset.storage_numel == 0:
        return True
    if scale is None:
        return False
    # An INT64 yScale is relabelled, and its view then is its storage.
    scale_storage = scale.shape if scale.dtype is DType.INT64 else scale.storage_shape
    return offset.storage_shape == scale_storage


# fmt: off
NZ_X2_FORMAT: Check = check(
    "nz-x2-format", "x2", f"x2 is {NZ_NAMES}",
    lambda a: a["x2"].format in NZ_FORMATS,
    lambda a: f"x2 is {a['x2'].format}; it must be {NZ_NAMES}",
    fixes.nz_format, gives="x2.fractal",
)
NZ_X2_MATRIX: Check = check(
    "x2-rank", "x2", "x2 has rank 2 or more",
    lambda a: a["x2"].rank >= 2,
    lambda a: f"x2 has shape {list(a['x2'].shape)}; it must have rank 2",
    lambda a: fixes.reshape(a, "x2"), gives="x2.matrix",
)
CARRIER_SCALE_STORAGE: Check = check(
    "carrier-scale-storage", "carrier",
    "with a FLOAT x2, a scale whose storage has rank 1 fills that storage",
    lambda a: not _flat_scales(a),
    lambda a: "with a FLOAT x2, a scale must fill its flat storage: "
    + "; ".join(f"{name} is {a[name]}" for name in _flat_scales(a)),
    lambda a: " and ".join(f"give {n} the storage [{a[n].numel}]" for n in _flat_scales(a)),
)
GROUP_SIZE_MN: Check = check(
    "group-size-mn", "", "groupSize's M and N fields (bits 32-47 and 16-31) are both 0 or both 1",
    lambda a: a.groups.m == a.groups.n <= 1,
    lambda a: f"groupSize {a.group_size} has M = {a.groups.m} and N = {a.groups.n}; they must be "
    "both 0 or both 1",
    lambda a: f"set groupSize to {GROUP}",
)
GROUP_SIZE_K: Check = check(
    "group-size-k", "", f"groupSize's K field (bits 0-15) is {GROUP}; 0 is not inferred",
    lambda a: a.groups.k == GROUP,
    lambda a: f"the group size is {a.groups.k}; it must be {GROUP}",
    lambda a: f"set groupSize to {GROUP}, with a weight quantised in groups of {GROUP}",
)
V5_SCALE_MODE: Check = check(
    "scale-mode", "x1 x2Scale", "the mode is MX, or x1Scale is null and x1 is FLOAT8_E4M3FN",
    lambda a: a.mx or ("x1Scale" not in a.given and a["x1"].dtype is E4M3),
    fixes.no_mode, fixes.nearest_mode, gives="mode",
)
NZ_SCALE_MODE: Check = check(
    "scale-mode", "x2Scale", "the mode is T-CG or MX",
    lambda a: "mode" in a.known, fixes.no_mode, fixes.nearest_mode,
)
X2_TRANSPOSITION: Check = check(
    "x2-transposition", "x2 mode",
    "transposeX2 is false for T-CG on WeightNz, and otherwise true; transposed strides invert it",
    lambda a: a.transposed("x2") != a.k_major,
    lambda a: f"x2 counts as {'' if a.k_major else 'not '}transposed "
    f"({fixes.flag_state(a, 'x2')}); this form needs the opposite",
    lambda a: fixes.orient(a, "x2"),
)
TCG_YSCALE_REQUIRED: Check = check(
    "tcg-yscale-required", "mode", "yScale is not null",
    lambda a: "yScale" in a.given,
    lambda a: "yScale is null; T-CG needs one, even for a factor of 1",
    lambda a: fixes.reshape(a, "yScale") + f", in UINT64{fixes.HOW_TO_MAKE['yScale']}",
)
OUT_FORMAT: Check = check(
    "out-format", "out", "out is ND",
    lambda a: a["out"].format is Format.ND,
    lambda a: f"out is {a['out'].format}; it must be ND",
    lambda a: "pass out in ND",
)
MX_K_ALIGN: Check = check(
    "mx-k-align", "K", "K is a multiple of 8",
    lambda a: a.k % 8 == 0,
    lambda a: f"K = {a.k} is not a multiple of 8",
    lambda a: f"pad to {align(a.k, 8)}, with zeros in x1 and the weight",
)
TCG_K_ALIGN: Check = check(
    "tcg-k-align", "K mode", f"K is a multiple of {GROUP}, and above {GROUP}",
    lambda a: a.k % GROUP == 0 and a.k > GROUP,
    lambda a: f"K = {a.k} is not " + (f"a multiple of {GROUP}" if a.k > GROUP else "at least 64"),
    lambda a: f"pad to {max(align(a.k, GROUP), 2 * GROUP)}, with zeros in x1 and the weight",
)
NZ_N_ALIGN: Check = check(
    "nz-n-align", "x2.shape", "N is a multiple of 8",
    lambda a: a.n % 8 == 0,
    lambda a: f"N = {a.n} is not a multiple of 8",
    lambda a: f"pad to {align(a.n, 8)}, or pass the "
    + ("ND weight to V5" if a.mx else "weight transposed to V5"),
)
TILING_YSCALE_STORAGE: Check = check(
    "tiling-yscale-storage", "yScale.shape mode",
    "tiling: the storage of a UINT64 yScale is one row, and not empty",
    lambda a: a["yScale"].dtype is not DType.UINT64 or is_one_row(a["yScale"].storage_shape),
    lambda a: f"yScale has the storage {list(a['yScale'].storage_shape)}; tiling needs one row",
    lambda a: fixes.reshape(a, "yScale") + ", in a storage of its own", SUCCESS,
)
TILING_YOFFSET_STORAGE: Check = check(
    "tiling-yoffset-storage", "yOffset",
    "tiling: an empty yOffset has an empty storage, or yScale's storage shape",
    _y_offset_storage_fits,
    lambda a: f"yOffset is empty, but tiling sees its storage {list(a['yOffset'].storage_shape)}",
    lambda a: "pass null for yOffset", SUCCESS,
)
TILING_DIM_LIMIT: Check = check(
    "tiling-dim-limit", "x2.shape", f"tiling: K and N are at most {DIM_LIMIT}",
    lambda a: max(a.k2, a.n) <= DIM_LIMIT,
    lambda a: f"K = {a.k2} and N = {a.n}; tiling takes at most {DIM_LIMIT}",
    lambda a: f"split {'K' if a.k2 > DIM_LIMIT else 'N'} over several calls", SUCCESS,
)
# fmt: on

X1_RANK, X2_RANK, OUT_RANK = of_rank("x1", 2), of_rank("x2", 2), of_rank("out", 2)
BIAS_RANK, YSCALE_RANK = of_rank("bias", 2), of_rank("yScale", 2)
YOFFSET_RANK = of_rank("yOffset", 1)
X1_DTYPE, OUT_DTYPE = _dtype("x1-dtype", "x1", (E4M3,)), _dtype("out-dtype", "out", HALVES)
FORMATS = (
    nd_inputs("no input but x2 is FRACTAL_NZ; on V5 an empty yOffset is ND", _mislabelled),
    OUT_FORMAT,
)
SIZES = (positive("M", "x1.shape"), positive("K", "K"), positive("N", "x2.shape"), K_MATCH)
YSCALE_SHAPE, BIAS_SHAPE = (of_shape(name, "[1, N]", "x2.shape") for name in ("yScale", "bias"))
OUT_SHAPE = of_shape("out", "[M, N]", "x1.shape x2.shape")


class Scaling(NamedTuple):
    """The rules in which T-CG and MX differ."""

    ranks: tuple[Check, ...]
    types: tuple[Check, ...]
    k_align: Check
    shapes: tuple[Check, ...]
    nz_tiling: tuple[Check, ...] = ()


_X1SCALE_RANK = of_rank("x1Scale", 3, "mode")
TCG = Scaling(
    ranks=(_X1SCALE_RANK, of_rank("x2Scale", 2, "mode")),
    types=(
        null("tcg-bias-null", "bias", "T-CG", "mode"),
        TCG_YSCALE_REQUIRED,
        _dtype("tcg-x2scale-dtype", "x2Scale", HALVES, "mode"),
        _like_out("tcg-x2scale-matches-out", "x2Scale"),
        _dtype("tcg-yscale-dtype", "yScale", WORDS, "mode"),
    ),
    k_align=TCG_K_ALIGN,
    shapes=(of_shape("x2Scale", "[N, K/32] on V5, and [K/32, N] on WeightNz", "x2.shape mode"),),
    nz_tiling=(TILING_YSCALE_STORAGE,),
)
MX = Scaling(
    ranks=(_X1SCALE_RANK, of_rank("x2Scale", 3, "mode")),
    types=(_like_out("mx-bias-dtype", "bias"), null("mx-yscale-null", "yScale", "MX")),
    k_align=MX_K_ALIGN,
    shapes=(
        of_shape("x1Scale", "[M, ceil(K/64), 2]", "x1.shape"),
        of_shape("x2Scale", "[N, ceil(K/64), 2]", "x2.shape"),
    ),
)
