"""aclnnWeightQuantPreprocess: lays a quantised weight out for the matmul that will read it."""

from .api import Preprocessed, preprocess
from .chain import Choices
from .from_files import Inputs, case_from_files
from .op import WEIGHT_QUANT_PREPROCESS, entry_for
from .quantize import Quantized, quantize
from .registry import REGISTRY, DataFlowEntry, QuantDataFlow
from .shapes import check_weight, weight_case
from .y_scale import with_y_scale

__all__ = [
    "REGISTRY",
    "WEIGHT_QUANT_PREPROCESS",
    "Choices",
    "DataFlowEntry",
    "Inputs",
    "Preprocessed",
    "QuantDataFlow",
    "Quantized",
    "case_from_files",
    "check_weight",
    "entry_for",
    "preprocess",
    "quantize",
    "weight_case",
    "with_y_scale",
]
