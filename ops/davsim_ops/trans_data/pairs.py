"""The dtype and format pairs that upstream registers a kernel for."""

from davsim import DType, Format

_NZ, _C0_2, _C0_4 = Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_2, Format.FRACTAL_NZ_C0_4
_C0_16, _C0_32 = Format.FRACTAL_NZ_C0_16, Format.FRACTAL_NZ_C0_32

TO_NZ = {
    DType.FLOAT4_E2M1: (_NZ, _C0_16, _C0_32),
    DType.FLOAT4_E1M2: (_NZ,),
    DType.INT4: (_C0_16,),
    DType.INT8: (_NZ,),
    DType.UINT8: (_NZ,),
    DType.FLOAT8_E4M3FN: (_NZ,),
    DType.HIFLOAT8: (_NZ,),
    DType.INT16: (_NZ,),
    DType.UINT16: (_NZ,),
    DType.FLOAT16: (_NZ,),
    DType.BF16: (_NZ,),
    DType.FLOAT: (_NZ, _C0_16, _C0_32),
    DType.INT32: (_C0_16,),
    DType.UINT32: (_C0_16,),
}

FROM_NZ = {
    DType.FLOAT4_E2M1: (_NZ, _C0_32),
    DType.INT8: (_NZ, _C0_16, _C0_32),
    DType.UINT8: (_NZ, _C0_16, _C0_32),
    DType.FLOAT8_E4M3FN: (_NZ,),
    DType.FLOAT16: (_NZ,),
    DType.BF16: (_NZ,),
    DType.FLOAT: (_NZ, _C0_2, _C0_4, _C0_16, _C0_32),
    DType.INT32: (_NZ, _C0_2, _C0_4, _C0_16, _C0_32),
}
"""For each dtype, the NZ formats that upstream has a kernel to convert to ND."""
