"""Makes the kinds of rule that apply to several tensors. `rules.py` puts them in order."""

from collections.abc import Callable

from davsim import DType, Format
from davsim_ops.quant.checks import Check, check, either
from davsim_ops.quant.operands import counts_as_transposed

from . import fixes
from .arguments import (
    BIAS,
    OFFSET,
    SCALE,
    WEIGHT,
    Arguments,
    X,
    Y,
    column_major,
)

A16Check = Check[Arguments]
_IDS = {X: "x", WEIGHT: "weight", SCALE: "scale", OFFSET: "offset", BIAS: "bias", Y: "y"}


def layout_rule(name: str, may_be_transposed: bool) -> A16Check:
    """Make the rule that a tensor has no gaps: it is row-major, or if allowed transposed."""
    needed = "row-major or transposed" if may_be_transposed else "row-major"
    return check(
        f"{_IDS[name]}-layout", name, f"{name} is {needed}, with no gaps",
        lambda a: a[name].contiguous or (may_be_transposed and counts_as_transposed(a[name])),
        lambda a: f"{name} is {a[name]}; it must be {needed}, with no gaps",
        lambda a: fixes.dense(a, name),
        gives=f"{name}.layout",
    )  # fmt: skip


def like_weight_rule(name: str) -> A16Check:
    """Make the rule that a scale or an offset is transposed exactly if the weight is."""

    def holds(a: Arguments) -> bool:
        if a[name].rank != 2 or a[name].shape == (1, 1):
            return True
        return column_major(a[name]) if a.transposed else a[name].contiguous

    def message(a: Arguments) -> str:
        found = f"{name} is {list(a[name].shape)} with the strides {list(a[name].strides)}"
        needed = "transposed" if a.transposed else "row-major"
        return f"{found}, and must be {needed} as the weight is, with no gaps"

    return check(
        f"{_IDS[name]}-layout", f"{name} weight",
        f"a matrix {name} has the strides [1, rows] if the weight is transposed, and else is "
        "row-major",
        holds,
        message,
        lambda a: fixes.like_the_weight(a, name),
    )  # fmt: skip


def dtype_rule(name: str, dtypes: tuple[DType, ...], hint: Callable[[Arguments], str]) -> A16Check:
    """Make the rule that a tensor has one of some dtypes. It gives `NAME.dtype`."""
    return check(
        f"{_IDS[name]}-dtype", name, f"{name} is {either(dtypes)}",
        lambda a: a[name].dtype in dtypes,
        lambda a: f"{name} is {a[name].dtype}; it must be {either(dtypes)}",
        hint, gives=f"{name}.dtype",
    )  # fmt: skip


def rank_rule(name: str, *ranks: int, needs: str = "") -> A16Check:
    """Make the rule that a tensor has one of some ranks. It gives `NAME.shape`."""
    fix = fixes.as_matrix if name in (X, WEIGHT) else fixes.reshape
    return check(
        f"{_IDS[name]}-rank", f"{name} {needs}", f"{name} has rank {either(ranks)}",
        lambda a: a[name].rank in ranks,
        lambda a: f"{name} has shape {list(a[name].shape)}; it must have rank {either(ranks)}",
        lambda a: fix(a, name),
        gives=f"{name}.shape",
    )  # fmt: skip


def format_rule(name: str, only_nd: bool) -> A16Check:
    """Make the rule that a tensor is ND, or without `only_nd` that it is not FRACTAL_NZ."""

    def holds(a: Arguments) -> bool:
        if only_nd:
            return a[name].format is Format.ND
        return a[name].format is not Format.FRACTAL_NZ

    return check(
        f"{_IDS[name]}-format", name, f"{name} is {'ND' if only_nd else 'not FRACTAL_NZ'}",
        holds,
        lambda a: f"{name} is {a[name].format}; it must be ND",
        lambda a: f"pass {name} in ND",
    )  # fmt: skip


def weight_format_rule(*formats: Format) -> A16Check:
    """Make the rule that the weight has one of an entry's formats."""
    return check(
        "weight-format", WEIGHT, f"the weight is {either(formats)}",
        lambda a: a[WEIGHT].format in formats,
        lambda a: f"the weight is {a[WEIGHT].format}, and {a.op} takes {either(formats)}",
        fixes.weight_format,
    )  # fmt: skip


def even_rule(id: str, dtype: DType) -> A16Check:
    """Make the rule that a weight of a 4-bit dtype is packed along an even size."""
    return check(
        id, "weight.shape", f"{dtype} is packed along an even size: K if transposed, or else N",
        lambda a: a[WEIGHT].dtype is not dtype or a.stored_shape[1] % 2 == 0,
        lambda a: f"the weight, with the strides {list(a[WEIGHT].strides)}, is packed along "
        f"{'K' if a.transposed else 'N'} = {a.stored_shape[1]}, which is odd",
        fixes.even,
    )  # fmt: skip


def not_transposed_rule(id: str, dtype: DType) -> A16Check:
    """Make the rule that a fractal weight of a dtype is not transposed."""
    return check(
        id, "weight.shape", f"a fractal {dtype} weight is not transposed",
        lambda a: not (a.fractal and a[WEIGHT].dtype is dtype and a.transposed),
        lambda a: f"the fractal weight has the transposed strides {list(a.given[WEIGHT].strides)}",
        fixes.as_fractal,
    )  # fmt: skip
