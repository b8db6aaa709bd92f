"""The data types, under their `aclDataType` names and numbers."""

from typing import Any

import numpy as np

from .errors import InputError
from .names import CannEnum


class DType(CannEnum):
    """The element types, by CANN's names.

    Each row: name, number, bits, the NumPy or ml_dtypes name, and other spellings.
    """

    bits: int
    numpy_name: str

    def __new__(
        cls, name: str, number: int = 0, bits: int = 0, numpy_name: str = "", aliases: str = ""
    ) -> "DType":
        member = str.__new__(cls, name)
        member._value_ = name
        member.number, member.bits, member.numpy_name = number, bits, numpy_name
        member.aliases = tuple(f"{numpy_name} {aliases}".split())
        return member

    UNDEFINED = "UNDEFINED", -1, 0, "", "none"
    FLOAT = "FLOAT", 0, 32, "float32", "fp32 f32"
    FLOAT16 = "FLOAT16", 1, 16, "float16", "fp16 f16 half"
    INT8 = "INT8", 2, 8, "int8", "i8 s8"
    INT32 = "INT32", 3, 32, "int32", "i32 s32"
    UINT8 = "UINT8", 4, 8, "uint8", "u8"
    INT16 = "INT16", 6, 16, "int16", "i16 s16"
    UINT16 = "UINT16", 7, 16, "uint16", "u16"
    UINT32 = "UINT32", 8, 32, "uint32", "u32"
    INT64 = "INT64", 9, 64, "int64", "i64 s64 long"
    UINT64 = "UINT64", 10, 64, "uint64", "u64"
    DOUBLE = "DOUBLE", 11, 64, "float64", "fp64 f64"
    BOOL = "BOOL", 12, 8, "bool"
    STRING = "STRING", 13
    COMPLEX64 = "COMPLEX64", 16, 64, "complex64", "c64"
    COMPLEX128 = "COMPLEX128", 17, 128, "complex128"
    BF16 = "BF16", 27, 16, "bfloat16"
    INT4 = "INT4", 29, 4, "int4", "i4 s4 quint4x2"
    UINT1 = "UINT1", 30, 1
    INT2 = "INT2", 31, 2
    UINT2 = "UINT2", 32, 2
    COMPLEX32 = "COMPLEX32", 33, 32
    HIFLOAT8 = "HIFLOAT8", 34, 8, "", "hif8"
    FLOAT8_E5M2 = "FLOAT8_E5M2", 35, 8, "float8_e5m2", "e5m2 fp8_e5m2 f8_e5m2"
    FLOAT8_E4M3FN = (
        "FLOAT8_E4M3FN",
        36,
        8,
        "float8_e4m3fn",
        "fp8 e4m3 e4m3fn fp8_e4m3 fp8_e4m3fn f8_e4m3",
    )
    FLOAT8_E8M0 = "FLOAT8_E8M0", 37, 8, "float8_e8m0fnu", "e8m0 fp8_e8m0 f8_e8m0 ue8m0"
    FLOAT6_E3M2 = "FLOAT6_E3M2", 38, 6, "float6_e3m2fn", "e3m2 f6_e3m2"
    FLOAT6_E2M3 = "FLOAT6_E2M3", 39, 6, "float6_e2m3fn", "e2m3 f6_e2m3"
    FLOAT4_E2M1 = (
        "FLOAT4_E2M1",
        40,
        4,
        "float4_e2m1fn",
        "fp4 f4 e2m1 fp4_e2m1 mxfp4 float4_e2m1fn_x2",
    )
    FLOAT4_E1M2 = "FLOAT4_E1M2", 41, 4, "", "e1m2 fp4_e1m2 float4_e1m2fn_x2"
    HIFLOAT4 = "HIFLOAT4", 42, 4, "", "hif4"

    def nbytes(self, elements: int) -> int:
        """The bytes that hold this many packed elements."""
        return (elements * self.bits + 7) // 8

    @property
    def native(self) -> np.dtype[Any] | None:
        """The dtype in NumPy itself, if it has one."""
        return np.dtype(self.numpy_name) if self.numpy_name in _NATIVE else None

    @property
    def code_type(self) -> np.dtype[Any]:
        """The unsigned type that holds the bits of one element, unpacked."""
        return np.dtype("V16" if self.bits == 128 else f"u{max(1, self.bits // 8)}")

    @classmethod
    def of_array(cls, dtype: np.dtype[Any]) -> "DType":
        """The dtype of a NumPy, ml_dtypes or en_dtypes array."""
        for member in cls:
            if dtype.name in (member.numpy_name, member.name.lower()):
                return member
        raise InputError(f"arrays of {dtype} have no device dtype")


_NATIVE = frozenset(
    {"bool", "complex64", "complex128", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
