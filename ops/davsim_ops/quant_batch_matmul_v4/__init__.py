"""QuantBatchMatmulV4 for FP8 activations and FP4 weights: its contract, and reference numerics."""

from .function import quant_matmul
from .op import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ

__all__ = ["QUANT_MATMUL_V5", "QUANT_MATMUL_WEIGHT_NZ", "quant_matmul"]
