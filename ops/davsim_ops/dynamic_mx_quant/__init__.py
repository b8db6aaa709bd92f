"""aclnnDynamicMxQuant, V2 and V3: floats to FP8 or FP4, with one power of two for each block."""

from .function import dynamic_mx_quant
from .op import DYNAMIC_MX_QUANT, DYNAMIC_MX_QUANT_V2, DYNAMIC_MX_QUANT_V3

__all__ = ["DYNAMIC_MX_QUANT", "DYNAMIC_MX_QUANT_V2", "DYNAMIC_MX_QUANT_V3", "dynamic_mx_quant"]
