"""Which quantisation a call asks for, by its dtypes."""

from collections.abc import Mapping
from typing import NamedTuple

from davsim import Descriptor, DType
from davsim_ops.quant.operands import HALVES

V5, WEIGHT_NZ = "aclnnQuantMatmulV5", "aclnnQuantMatmulWeightNz"
TCG, MX, UNKNOWN, OTHER = "A8W4_TCG", "A8W4_MX", "A8W4_UNKNOWN", "OTHER"

E4M3, E8M0, FP4 = DType.FLOAT8_E4M3FN, DType.FLOAT8_E8M0, DType.FLOAT4_E2M1
WORDS = (DType.UINT64, DType.INT64)
_FP8 = (E4M3, DType.FLOAT8_E5M2)


def in_family(x1: DType, x2: DType, nz: bool) -> bool:
    return (x1 in _FP8 and x2 is FP4) or (nz and x1 is E4M3 and x2 is DType.FLOAT)


def mode_of_scales(tensors: Mapping[str, Descriptor]) -> str:
    x1_scale, x2_scale = (
        tensors[name].dtype if name in tensors else None for name in ("x1Scale", "x2Scale")
    )
    if x1_scale is None and x2_scale in HALVES:
        return TCG
    return MX if x1_scale is E8M0 and x2_scale is E8M0 else UNKNOWN


def mode_of(tensors: Mapping[str, Descriptor], nz: bool) -> str | None:
    if not tensors.keys() >= {"x1", "x2", "x2Scale"}:
        return None
    known = in_family(tensors["x1"].dtype, tensors["x2"].dtype, nz)
    return mode_of_scales(tensors) if known else OTHER


class _Other(NamedTuple):
    name: str
    x1: tuple[DType, ...]
    x2: tuple[DType, ...]
    x1_scale: DType | None
    grouped: bool = False


_PLAIN = (DType.INT8, *_FP8, DType.HIFLOAT8, DType.INT4)
_INT4 = (DType.INT4,)
_OTHERS = (
    _Other("integer A8W4", (DType.INT8,), (DType.INT4, DType.INT32), DType.FLOAT),
    _Other("MX full", _FP8, _FP8, E8M0, grouped=True),
    _Other("MX full", (FP4,), (FP4,), E8M0, grouped=True),
    _Other("K-G", _INT4, _INT4, DType.FLOAT, grouped=True),
    _Other("{x1}-B", _PLAIN, _PLAIN, DType.FLOAT, grouped=True),
    _Other("T-{x2} static", _PLAIN, _PLAIN, None),
    _Other("{x1}-{x2}", _PLAIN, _PLAIN, DType.FLOAT),
)


def name_other(tensors: Mapping[str, Descriptor], group_m: int) -> str:
    """The documents' name for a call outside the A8W4 family."""
    x1, x2, x2_scale = tensors["x1"], tensors["x2"], tensors["x2Scale"]
    x1_scale = tensors.get("x1Scale")
    grouped = x1_scale is not None and x1_scale.rank > 1
    left, right = "K", "T" if x2_scale.numel == 1 else "C"
    if grouped:
        left = "B" if group_m > 1 else "G"
    elif x1_scale and x1_scale.numel == 1 and x1.dtype not in (DType.INT8, DType.INT4):
        left, right = "T", f"{right} dynamic"
    scaled = (x1_scale.dtype if x1_scale else None, grouped)
    for each in _OTHERS:
        if x1.dtype in each.x1 and x2.dtype in each.x2 and scaled == (each.x1_scale, each.grouped):
            return each.name.format(x1=left, x2=right)
    return "an undocumented mode"
