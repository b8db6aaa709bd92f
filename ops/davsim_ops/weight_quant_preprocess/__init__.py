"""aclnnWeightQuantPreprocess: lays a quantised weight out for the matmul that will read it."""

from .consumers.a8w4 import mx_matmul, tcg_matmul
from .consumers.a16 import a16_group_matmul, a16_matmul
from .consumers.choices import Choices
from .judges import PER_CHANNEL, PER_GROUP, PER_TENSOR, ROW_MAJOR, TRANSPOSED, make_judge
from .op import WEIGHT_QUANT_PREPROCESS, entry_for
from .processes import Copy, Process, ToFractal
from .registry import REGISTRY, DataFlowEntry, QuantDataFlow
from .request import BIAS, OFFSET, SCALE, WEIGHT, Request
from .rules import FOUR_BIT
from .tools.api import Preprocessed, preprocess
from .tools.from_files import Inputs, case_from_files
from .tools.quantize import Quantized, quantize
from .tools.shapes import check_weight, weight_case
from .tools.y_scale import with_y_scale

__all__ = [
    "BIAS",
    "FOUR_BIT",
    "OFFSET",
    "PER_CHANNEL",
    "PER_GROUP",
    "PER_TENSOR",
    "REGISTRY",
    "ROW_MAJOR",
    "SCALE",
    "TRANSPOSED",
    "WEIGHT",
    "WEIGHT_QUANT_PREPROCESS",
    "Choices",
    "Copy",
    "DataFlowEntry",
    "Inputs",
    "Preprocessed",
    "Process",
    "QuantDataFlow",
    "Quantized",
    "Request",
    "ToFractal",
    "a16_group_matmul",
    "a16_matmul",
    "case_from_files",
    "check_weight",
    "entry_for",
    "make_judge",
    "mx_matmul",
    "preprocess",
    "quantize",
    "tcg_matmul",
    "weight_case",
    "with_y_scale",
]
