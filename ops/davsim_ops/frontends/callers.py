"""What both front doors assume about the programs that call them."""

import os
from dataclasses import replace

from davsim import Call
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS, QuantDataFlow, entry_for


def with_nd_mx_scale(call: Call) -> Call:
    """Return the call with `ndMxScale` set, if it asks MM_MX_A8W4 for a scale that is not fractal.

    Today's MX callers were written for the CANN that keeps the scale ND, and the newest refuses
    them. `DAVSIM_ND_MX_SCALE=0` leaves every call as it is.
    """
    scale = call.tensors.get("outWeightScale")
    if call.op != WEIGHT_QUANT_PREPROCESS.name or scale is None or scale.format.is_nz:
        return call
    entry = entry_for(call)
    is_mx = entry is not None and entry.flow is QuantDataFlow.MM_MX_A8W4
    if not is_mx or os.environ.get("DAVSIM_ND_MX_SCALE", "").strip() == "0":
        return call
    return replace(call, attrs={**call.attrs, "ndMxScale": True})
