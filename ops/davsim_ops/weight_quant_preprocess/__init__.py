"""aclnnWeightQuantPreprocess: lays a quantised weight out for the matmul that will read it."""

from .api import Preprocessed, preprocess
from .from_files import Inputs, case_from_files
from .op import WEIGHT_QUANT_PREPROCESS, entry_for
from .quantize import Quantized, quantize
from .registry import REGISTRY, DataFlowEntry, QuantDataFlow

__all__ = [
    "REGISTRY",
    "WEIGHT_QUANT_PREPROCESS",
    "DataFlowEntry",
    "Inputs",
    "Preprocessed",
    "QuantDataFlow",
    "Quantized",
    "case_from_files",
    "entry_for",
    "preprocess",
    "quantize",
]
