"""Derives the WeightQuantBatchMatmul call that would read the outputs, and judges it."""

from msgspec.structs import replace

from davsim import Chain, Descriptor, Finding, Plan, Soc
from davsim_ops.quant.checks import VERSION_DEPENDENT
from davsim_ops.weight_quant_batch_matmul_v2 import WEIGHT_QUANT_MATMUL_NZ, WEIGHT_QUANT_MATMUL_V2
from davsim_ops.weight_quant_batch_matmul_v2 import arguments as a16

from ..request import BIAS, OFFSET, SCALE, WEIGHT, Request
from .choices import Choices
from .derived import NOT_MODELLED, judged, outputs_as

SUCCESSORS = {
    "a16-weight-layout": "weight-layout",
    "a16-group-size": "group-size",
    "a16-scale-dtype": "scale-matches-x",
    "a16-scale-shape": "scale-shape",
    "a16-scale-transposition": "scale-layout",
    "a16-offset-absent": "offset-absent",
    "a16-offset-like-scale": "offset-shape",
    "a16-bias-shape": "bias-shape",
    "rests-on-documents": NOT_MODELLED,
}
"""For each id that was once taken from upstream's documents, the one in its place."""

GROUP_SIZE_UNUSED = "group-size-unused"

_ENTRIES = {"nz": WEIGHT_QUANT_MATMUL_NZ, "v5": WEIGHT_QUANT_MATMUL_V2}
_ARGUMENTS = {a16.WEIGHT: WEIGHT, a16.SCALE: SCALE, a16.OFFSET: OFFSET, a16.BIAS: BIAS}


def a16_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    """The consumer of a flow with 16-bit x and a scale per tensor or per channel."""
    chain = _matmul(request, plan, soc, choices, group_size=0)
    if not request.k_group_size or choices.matmul_group_size is not None:
        return chain
    message = f"kGroupSize is {request.k_group_size}, and the matmul refuses that with this scale"
    note = Finding(chain.consumer, GROUP_SIZE_UNUSED, message, f"pass it {a16.GROUP_SIZE} = 0")
    return replace(chain, notes=(*chain.notes, note))


def a16_group_matmul(request: Request, plan: Plan, soc: Soc, choices: Choices) -> Chain:
    """The consumer of a flow with 16-bit x and a scale per group, MX included."""
    group_size = request.k_group_size or a16.usual_group(request.k, request.out_scale)
    return _matmul(request, plan, soc, choices, group_size)


def _matmul(request: Request, plan: Plan, soc: Soc, choices: Choices, group_size: int) -> Chain:
    op = _ENTRIES[choices.entry or ("nz" if request.out_weight.format.is_nz else "v5")]
    tensors = outputs_as(_ARGUMENTS, request, plan) | {
        a16.X: Descriptor.of(request.x_dtype, (choices.m, request.k)),
        a16.Y: Descriptor.of(choices.out_dtype or request.x_dtype, (choices.m, request.n)),
    }
    if choices.matmul_group_size is not None:
        group_size = choices.matmul_group_size
    chain = judged(op, op.bind(tensors, {a16.GROUP_SIZE: group_size}), soc)
    # Every fractal output depends on the version, so that says nothing against this one.
    notes = tuple(each for each in chain.warnings if each.rule == VERSION_DEPENDENT)
    return replace(chain, warnings=tuple(e for e in chain.warnings if e not in notes), notes=notes)
