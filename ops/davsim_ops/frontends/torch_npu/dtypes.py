"""The three spellings of a dtype argument: torch's dtype, its number, and `torch_npu`'s number."""

import torch

from davsim import DType

from . import releases
from .errors import require

ACL_BASE = 256
"""`torch_npu` names a type by this plus its aclDataType."""

VALUES_PER_WORD = 8
"""The 4-bit values in an int32 or float32 carrier."""

_TORCH_FP4 = 45

# Each row: the name in torch and in torch_npu, torch's ScalarType number, and the ACL type.
_TYPES = (
    ("uint8", 0, DType.UINT8),
    ("int8", 1, DType.INT8),
    ("int16", 2, DType.INT16),
    ("int32", 3, DType.INT32),
    ("int64", 4, DType.INT64),
    ("float16", 5, DType.FLOAT16),
    ("float32", 6, DType.FLOAT),
    ("float64", 7, DType.DOUBLE),
    ("complex32", 8, DType.COMPLEX32),
    ("complex64", 9, DType.COMPLEX64),
    ("complex128", 10, DType.COMPLEX128),
    ("bool", 11, DType.BOOL),
    ("bfloat16", 15, DType.BF16),
    ("float8_e5m2", 23, DType.FLOAT8_E5M2),
    ("float8_e4m3fn", 24, DType.FLOAT8_E4M3FN),
    ("uint16", 27, DType.UINT16),
    ("uint32", 28, DType.UINT32),
    ("uint64", 29, DType.UINT64),
    ("float8_e8m0fnu", 44, DType.FLOAT8_E8M0),
    ("float4_e2m1fn_x2", _TORCH_FP4, DType.FLOAT4_E2M1),
    ("float4_e1m2fn_x2", None, DType.FLOAT4_E1M2),
    ("float6_e3m2", None, DType.FLOAT6_E3M2),
    ("float6_e2m3", None, DType.FLOAT6_E2M3),
    ("hifloat8", None, DType.HIFLOAT8),
    ("int4", None, DType.INT4),
    ("uint1", None, DType.UINT1),
    ("string", None, DType.STRING),
)

CONSTANTS = {name: ACL_BASE + dtype.number for name, _, dtype in _TYPES}
"""What `torch_npu` exports."""

_BY_NUMBER = {number: dtype for _, number, dtype in _TYPES if number is not None} | {
    ACL_BASE + dtype.number: dtype for dtype in DType if dtype is not DType.UNDEFINED
}
_IN_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, number, dtype in _TYPES if number is not None
}
_BY_TORCH_DTYPE = {theirs: ours for ours, theirs in _IN_TORCH.items()}


def named_dtype(name: str, number: int | None) -> DType:
    """Return the type that a dtype argument names. An absent one is UNDEFINED."""
    if number is None:
        return DType.UNDEFINED
    require(
        number in _BY_NUMBER,
        f"{name} is {number}, which names no ACL type; for INT4 pass torch_npu.int4",
    )
    if number == _TORCH_FP4:
        releases.warn_once(releases.TORCH_FP4_DTYPE)
    return _BY_NUMBER[number]


def element_dtype(name: str, tensor: torch.Tensor, named: DType = DType.UNDEFINED) -> DType:
    """Return the type of a tensor's values: the one that an argument names, or else its own."""
    if named is DType.UNDEFINED:
        require(tensor.dtype in _BY_TORCH_DTYPE, f"{name} is {tensor.dtype}, which has no ACL type")
        return _BY_TORCH_DTYPE[tensor.dtype]
    size = 1 if named.bits == 4 else named.bits // 8
    require(
        tensor.itemsize == size,
        f"{name} is {tensor.dtype}, whose item size is {tensor.itemsize}; its dtype argument is "
        f"{named}, which needs an item size of {size}",
    )
    return named


def carrier_of(dtype: DType) -> torch.dtype:
    """Return the torch dtype that holds this type."""
    return _IN_TORCH.get(dtype, torch.uint8)
