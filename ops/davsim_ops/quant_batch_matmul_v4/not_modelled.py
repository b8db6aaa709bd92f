"""Says what a call outside the modelled modes is, in the words of upstream's documents."""

from collections.abc import Mapping
from typing import NamedTuple

from davsim import Descriptor, DType

from .modes import E8M0, FP4, FP8, V5


class _Documented(NamedTuple):
    name: str
    x1: tuple[DType, ...]
    x2: tuple[DType, ...]
    x1_scale: DType | None
    grouped: bool = False


_INT4 = (DType.INT4, DType.INT32)
"""An INT32 word carries eight INT4 values."""
_PLAIN = (DType.INT8, *FP8, DType.HIFLOAT8, *_INT4)
_DOCUMENTED = (
    _Documented("integer A8W4", (DType.INT8,), _INT4, DType.FLOAT),
    _Documented("integer A8W4", (DType.INT8,), _INT4, DType.FLOAT, grouped=True),
    _Documented("MX full", FP8, FP8, E8M0, grouped=True),
    _Documented("MX full", (FP4,), (FP4,), E8M0, grouped=True),
    _Documented("K-G", _INT4, _INT4, DType.FLOAT, grouped=True),
    _Documented("{x1}-B", _PLAIN, _PLAIN, DType.FLOAT, grouped=True),
    _Documented("T-{x2} static", _PLAIN, _PLAIN, None),
    _Documented("{x1}-{x2}", _PLAIN, _PLAIN, DType.FLOAT),
)
_MX_SCALES = f"x1Scale and x2Scale in {E8M0}"
_MODELLED = (
    (FP8, f"MX_A8W8, with {_MX_SCALES}"),
    ((FP4,), f"MX_A4W4, with {_MX_SCALES}; upstream refuses any other scales"),
    (
        (DType.INT8,),
        "INT8_TC, with no x1Scale and a 16-bit out; INT8_KC, with scales of rank 1; and on "
        f"{V5} INT8_GB, with FLOAT scales of rank 2",
    ),
    (
        _INT4,
        f"INT4_KG on {V5}, with INT4 operands, FLOAT scales and a FLOAT16 x2Offset, all of rank 2",
    ),
)


def why_not_modelled(tensors: Mapping[str, Descriptor], group_m: int) -> str:
    """Name a call of the mode OTHER, and the modelled modes that are nearest to it."""
    x1, x2 = tensors["x1"], tensors["x2"]
    text = f"{x1.dtype} by {x2.dtype} {_documented_as(tensors, group_m)}; "
    if (x1.rank, x2.rank) != (2, 2):
        return text + f"only matrices are modelled, and x1 and x2 have rank {x1.rank} and {x2.rank}"
    for dtypes, modes in _MODELLED:
        if x1.dtype in dtypes and x2.dtype in dtypes:
            return text + f"that is not modelled. For these operands davsim models {modes}"
    return text + "that is not modelled"


def _documented_as(tensors: Mapping[str, Descriptor], group_m: int) -> str:
    """Say which of the modes in upstream's documents a call is, as the end of a sentence."""
    x1, x2, x2_scale = tensors["x1"], tensors["x2"], tensors["x2Scale"]
    x1_scale = tensors.get("x1Scale")
    grouped = x1_scale is not None and x1_scale.rank > 1
    # Scales are per tensor (T), per token (K), per channel (C), per group (G) or per block (B).
    left = "K"
    right = "T" if x2_scale.numel == 1 else "C"
    if grouped:
        left = "B" if group_m > 1 else "G"
    elif x1_scale and x1_scale.numel == 1 and x1.dtype not in (DType.INT8, *_INT4):
        left, right = "T", f"{right} dynamic"
    scaled = (x1_scale.dtype if x1_scale else None, grouped)
    of_pair = [each for each in _DOCUMENTED if x1.dtype in each.x1 and x2.dtype in each.x2]
    for each in of_pair:
        if scaled == (each.x1_scale, each.grouped):
            return "is " + each.name.format(x1=left, x2=right)
    if of_pair:
        return f"is a documented pair, but not with the x1Scale {x1_scale or 'null'}"
    return "is an undocumented mode"
