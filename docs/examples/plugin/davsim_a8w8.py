"""An example data flow that upstream does not have: an MXFP8 weight, converted to NZ."""

from davsim import Format, Rule
from davsim_ops.weight_quant_preprocess import (
    BIAS,
    ROW_MAJOR,
    SCALE,
    WEIGHT,
    Copy,
    DataFlowEntry,
    Request,
    ToFractal,
    make_judge,
    mx_matmul,
)

EVEN_N = Rule[Request](
    "weight-n-even",
    "N is even",
    holds=lambda call: call.n % 2 == 0,
    message=lambda call: f"N is {call.n}, and must be even",
    hint=lambda call: f"pad N to {call.n + 1}",
)

MX_A8W8 = DataFlowEntry(
    "MM_MX_A8W8",
    make_judge("FLOAT8_E4M3FN", "FLOAT8_E4M3FN", "FLOAT8_E8M0", ROW_MAJOR, x_scale="FLOAT8_E8M0"),
    checks=(EVEN_N,),
    processes=(ToFractal(WEIGHT, Format.FRACTAL_NZ), Copy(SCALE), Copy(BIAS)),
    consumer=mx_matmul,
)
