"""The kinds of rule that all modes have, and the rules that they share."""

from collections.abc import Callable
from math import prod

from davsim import (
    PARAM_INVALID,
    Format,
    nz_storage_shape,
)
from davsim_ops.quant import checks
from davsim_ops.quant.checks import check

from .. import fixes
from ..arguments import Arguments
from ..modes import V5, WEIGHT_NZ

NZ_FORMATS = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_4, Format.FRACTAL_NZ_C0_32)
NZ_NAMES = "FRACTAL_NZ, FRACTAL_NZ_C0_4 or FRACTAL_NZ_C0_32"
DIM_LIMIT = 2**31 - 1

Check = checks.Check[Arguments]


def null(
    id: str,
    name: str,
    form: str = "",
    needs: str = "",
    status: int = PARAM_INVALID,
    empty: bool = False,
) -> Check:
    """Make the rule that a tensor is null, or with `empty` that it is null or empty.

    The message names `form` as what takes no such tensor, or else the call's mode.
    """
    return check(
        id, f"{name} {needs}", f"{name} is null or empty" if empty else f"{name} is null",
        lambda a: empty and a[name].empty,
        lambda a: f"{name} is {a.given[name]}, but {form or fixes.family(a)} takes no {name}",
        lambda a: f"pass null for {name}" + fixes.instead_of(a, name),
        status,
    )  # fmt: skip


def of_rank(name: str, rank: int, needs: str = "") -> Check:
    """Make the rule that a tensor has a rank. Once it passes, `NAME.shape` is known."""
    return check(
        f"{name.lower()}-rank", f"{name} {needs}", f"{name} has rank {rank}",
        lambda a: a[name].rank == rank,
        lambda a: f"{name} has shape {list(a.given[name].shape)}; it must have rank {rank}",
        lambda a: fixes.reshape(a, name),
        gives=f"{name}.shape",
    )  # fmt: skip


def of_shape(name: str, sizes: str, needs: str) -> Check:
    """Make the rule that a tensor has its shape in `Arguments.shapes`. `sizes` spells it out."""
    return check(
        f"{name.lower()}-shape", f"{name}.shape {needs}", f"{name} is {sizes}",
        lambda a: a[name].shape == a.shapes[name],
        lambda a: f"{name} is {fixes.shape_as_checked(a, name)}; it must be {list(a.shapes[name])}",
        lambda a: fixes.reshape(a, name),
    )  # fmt: skip


def positive(size: str, needs: str, empty: str = "empty tensors") -> Check:
    """Make the rule that M, K or N is above 0."""
    return check(
        f"{size.lower()}-positive", needs, f"{size} is above 0",
        lambda a: getattr(a, size.lower()) > 0,
        lambda a: f"{size} = 0; {fixes.family(a)} has no shortcut for {empty}",
        lambda a: f"skip the call when {size} is 0",
    )  # fmt: skip


def _nz_numel(a: Arguments) -> int:
    return prod(nz_storage_shape(a["x2"].shape, a.c0))


def nd_inputs(requires: str, mislabelled: Callable[[Arguments], list[str]]) -> Check:
    """Make the rule on the inputs' formats. `mislabelled` lists those that break it."""
    return check(
        "input-format", "", requires,
        lambda a: not mislabelled(a),
        lambda a: "; ".join(f"{name} is {a[name].format}, not ND" for name in mislabelled(a)),
        lambda a: " and ".join(f"pass {name} in ND" for name in mislabelled(a)),
    )  # fmt: skip


def labelled_nz(a: Arguments) -> list[str]:
    """The inputs beside x2 that are FRACTAL_NZ. Upstream relabels every other format as ND."""
    return [name for name in a.nd_inputs if a[name].format is Format.FRACTAL_NZ]


def offsets(status: int) -> tuple[Check, Check, Check]:
    """Make the rules that x1Offset, x2Offset and yOffset are absent, with an entry's status."""
    return (
        null("x1offset-absent", "x1Offset", status=status, empty=True),
        null("x2offset-null", "x2Offset", status=status),
        null("yoffset-absent", "yOffset", status=status, empty=True),
    )


# fmt: off
V5_X2_NOT_NZ: Check = check(
    "v5-x2-not-nz", "x2", f"x2 is not {NZ_NAMES}",
    lambda a: a["x2"].format not in NZ_FORMATS,
    lambda a: f"x2 is {a['x2'].format}, and {V5} takes an ND weight",
    lambda a: f"call {WEIGHT_NZ}",
)
NZ_STORAGE_SIZE: Check = check(
    "nz-storage-size", "x2.matrix x2.fractal",
    "x2 [R, C] has as many storage elements as [ceil(C/C0), ceil(R/16), 16, C0], where C0 is "
    "64 in MX_A4W4 and otherwise 32",
    lambda a: a["x2"].storage_numel == _nz_numel(a),
    lambda a: f"x2's storage {list(a['x2'].storage_shape)} has {a['x2'].storage_numel} elements; "
    f"{fixes.shape_as_checked(a, 'x2')} needs {_nz_numel(a)}",
    fixes.nz_storage,
)
X1_NOT_TRANSPOSED: Check = check(
    "x1-not-transposed", "x1", "transposeX1 is false; transposed strides invert the flag",
    lambda a: not a.transposed("x1"),
    lambda a: f"x1 counts as transposed ({fixes.flag_state(a, 'x1')}); it must not",
    lambda a: fixes.orient(a, "x1"),
)
K_MATCH: Check = check(
    "k-match", "x1.shape x2.shape", "x1 and x2 have the same K",
    lambda a: a.k == a.k2,
    lambda a: f"x1 has K = {a.k} and x2 has K = {a.k2}",
    fixes.match_k,
)
# fmt: on
