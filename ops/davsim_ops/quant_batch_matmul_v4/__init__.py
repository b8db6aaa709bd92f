"""The quantised matmul with FP8, FP4 or integer operands: its contract, and reference numerics."""

from davsim_ops.quant.causes import Cause, container_cause, group_causes, with_causes
from davsim_ops.quant.checks import VERSION_DEPENDENT
from davsim_ops.quant.operands import CONTAINERS, GROUP, HALVES, restrided

from .function import quant_matmul
from .kernel import DATA_WARNINGS
from .numerics import weight_table
from .op import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ

__all__ = [
    "CONTAINERS",
    "DATA_WARNINGS",
    "GROUP",
    "HALVES",
    "QUANT_MATMUL_V5",
    "QUANT_MATMUL_WEIGHT_NZ",
    "VERSION_DEPENDENT",
    "Cause",
    "container_cause",
    "group_causes",
    "quant_matmul",
    "restrided",
    "weight_table",
    "with_causes",
]
