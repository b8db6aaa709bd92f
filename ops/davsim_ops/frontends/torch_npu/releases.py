"""Warnings for calls that davsim runs, and that a published `torch_npu` is known to refuse."""

from davsim import QuirkWarning

from .errors import warn

UNPUBLISHED_FLOW = (
    "unpublished-flow: no published torch_npu, up to 2.14.0, has the T-CG, A16INT8 or A16FP8HIF8 "
    "flow of npu_weight_quant_preprocess, and each refuses this call as an unsupported data flow. "
    "davsim follows op-plugin's main line; with a published torch_npu, prepare the weight with "
    "npu_format_cast"
)
NATIVE_FP4_WEIGHT = (
    "native-fp4-weight: in the A16 flows of npu_weight_quant_preprocess, torch_npu 2.14.0 refuses "
    "a weight of the dtype torch.float4_e2m1fn_x2; pass weight.view(torch.uint8)"
)
TORCH_FP4_DTYPE = (
    "torch-fp4-dtype: a dtype argument is torch.float4_e2m1fn_x2. A user of an Ascend 950 reports "
    "that torch_npu 2.10.0.post2 refuses it, at least in npu_dynamic_mx_quant; pass the constant "
    "torch_npu.float4_e2m1fn_x2"
)
CAST_OF_SLICE = (
    "cast-of-slice: the input has a storage offset. vllm-ascend reports that on a card "
    "npu_format_cast fails for such a slice, with an out-of-bounds storage error; cast a .clone() "
    "of the slice"
)
"""Each line that does this needs its own change, so Python shows this one once for each line."""

given: set[str] = set()
"""The warnings that this process has given."""


def warn_once(message: str) -> None:
    """Give one of the warnings above, unless this process has given it before."""
    if message not in given:
        warn(message, QuirkWarning)
        given.add(message)
