"""aclnnTransQuantParamV2 and V3: FLOAT factors to the 64-bit words that the fixpipe reads."""

from .kernel import quant_words
from .op import TRANS_QUANT_PARAM_V2, TRANS_QUANT_PARAM_V3, trans_quant_param

__all__ = ["TRANS_QUANT_PARAM_V2", "TRANS_QUANT_PARAM_V3", "quant_words", "trans_quant_param"]
