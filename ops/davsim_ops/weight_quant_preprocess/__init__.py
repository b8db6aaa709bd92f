"""aclnnWeightQuantPreprocess: lays a quantised weight out for the matmul that will read it."""

from .consumers.choices import Choices
from .op import WEIGHT_QUANT_PREPROCESS, entry_for
from .registry import REGISTRY, DataFlowEntry, QuantDataFlow
from .tools.api import Preprocessed, preprocess
from .tools.from_files import Inputs, case_from_files
from .tools.quantize import Quantized, quantize
from .tools.shapes import check_weight, weight_case
from .tools.y_scale import with_y_scale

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
