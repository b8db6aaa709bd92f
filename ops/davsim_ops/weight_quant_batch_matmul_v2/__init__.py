"""WeightQuantBatchMatmulV2, for 16-bit activations: its contract, and reference numerics."""

from .function import weight_quant_matmul
from .op import WEIGHT_QUANT_MATMUL_NZ, WEIGHT_QUANT_MATMUL_V2, WEIGHT_QUANT_MATMUL_V3

__all__ = [
    "WEIGHT_QUANT_MATMUL_NZ",
    "WEIGHT_QUANT_MATMUL_V2",
    "WEIGHT_QUANT_MATMUL_V3",
    "weight_quant_matmul",
]
