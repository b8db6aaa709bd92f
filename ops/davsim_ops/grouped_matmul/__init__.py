"""GroupedMatmul for MX A8W4, stacked and listed: its contract, and reference numerics."""

from .function import grouped_matmul
from .op import GROUPED_MATMUL_V5, GROUPED_MATMUL_WEIGHT_NZ

__all__ = ["GROUPED_MATMUL_V5", "GROUPED_MATMUL_WEIGHT_NZ", "grouped_matmul"]
