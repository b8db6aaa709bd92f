"""The extents, views and optional tensors that are tried on each form of a call."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

from davsim import Call, Descriptor, DType, align
from davsim_ops.quant.operands import HALVES, restrided
from davsim_ops.weight_quant_preprocess import BIAS, OFFSET, SCALE, WEIGHT, DataFlowEntry
from davsim_ops.weight_quant_preprocess.tools.forms import Extents, Form, clean_plan, with_outputs

from .choosing import edges

# Each is (K, N). The ragged ones have three blocks or more each way, at any C0 up to 64. Those with
# a coarser raggedness are for the flows and matmuls that refuse a finer one.
_SMALL = ((128, 192), (201, 154), (202, 153), (202, 154), (200, 152), (224, 152), (6, 10))
_LARGE = (
    (1002, 842),
    (1024, 832),
    (4, 50_010),
    (10, 100_010),
    (4, 200_010),
    (32_770, 32_802),
    (65_538, 65_570),
)
"""For several passes of every core, and for the routes that only a large tensor takes."""
_LARGE_ALIGNED = (1024, 1024)
_SHORTFALLS = (55, 54, 56, 48, 32, 64)
"""Taken from an aligned extent, these leave an odd one, then a multiple of 2, 8, 16, 32 and 64."""

Inputs = dict[str, Descriptor]
Change = Callable[[Form, Inputs], Inputs]
"""Gives the inputs that it adds or replaces."""

_GAP = 3
"""In elements. Rows then start inside a 32-byte block, where a write that is rounded up shows."""
_MARGIN = 96


def _with_gaps(tensor: Descriptor) -> Descriptor:
    """Spread the outermost axis out, as in a slice of a wider tensor."""
    moving = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    if not moving:
        return tensor
    strides = list(tensor.strides)
    strides[max(moving, key=strides.__getitem__)] += _GAP
    spread = tensor.replace(strides=tuple(strides))
    return spread.replace(storage_shape=(spread.reach.stop + _MARGIN,))


def weight_at_offset(form: Form, inputs: Inputs) -> Inputs:
    weight = inputs[WEIGHT.source]
    storage_shape = (weight.numel + 2 * _MARGIN,)
    return {WEIGHT.source: weight.replace(offset=_MARGIN, storage_shape=storage_shape)}


def weight_with_gaps(form: Form, inputs: Inputs) -> Inputs:
    return {WEIGHT.source: _with_gaps(inputs[WEIGHT.source])}


def scale_in_other_order(form: Form, inputs: Inputs) -> Inputs:
    scale = inputs[SCALE.source]
    if scale.rank < 2:
        return {}
    return {SCALE.source: restrided(scale, form.scale_transposed, form.granularity == "mx")}


def scale_with_gaps(form: Form, inputs: Inputs) -> Inputs:
    return {SCALE.source: _with_gaps(inputs[SCALE.source])}


def offset(form: Form, inputs: Inputs) -> Inputs:
    return {OFFSET.source: inputs[SCALE.source]}


def bias(form: Form, inputs: Inputs, dtype: DType | None = None, as_row: bool = False) -> Inputs:
    """A bias [N] or [1, N], or one for each expert. By default it has 16 bits."""
    *experts, _, n = inputs[WEIGHT.source].shape
    halves = [each for each in (form.x_dtype, form.scale_dtype, DType.BF16) if each in HALVES]
    shape = (*experts, 1, n) if as_row else (*experts, n)
    return {BIAS.source: Descriptor.of(dtype or halves[0], shape)}


float_bias = partial(bias, dtype=DType.FLOAT)
row_bias = partial(bias, as_row=True)
half_row_bias = partial(bias, dtype=DType.FLOAT16, as_row=True)
half_bias = partial(bias, dtype=DType.FLOAT16)


def bias_with_gaps(form: Form, inputs: Inputs) -> Inputs:
    return {BIAS.source: _with_gaps(inputs[BIAS.source])}


def varied(form: Form, k: int, n: int, changes: Iterable[Change] = ()) -> Call:
    """Make the call of a form for a weight [K, N], with some changes to its inputs."""
    # The judges take a scale of one row for one per channel, and no check holds it against K.
    inputs = form.inputs(k, n, least_groups=2)
    for change in changes:
        inputs |= change(form, inputs)
    return with_outputs(inputs, form.attrs)


def small_extents(entry: DataFlowEntry, form: Form) -> list[Extents]:
    """List the extents to try for the edges of a weight."""
    return _fitted(entry, form, (form.aligned, *_SMALL), form.aligned)


def large_extents(entry: DataFlowEntry, form: Form) -> list[Extents]:
    """List the extents to try for the routes and passes of a large weight."""
    return _fitted(entry, form, _LARGE, _LARGE_ALIGNED)


def _fitted(
    entry: DataFlowEntry, form: Form, usual: Sequence[Extents], aligned: Extents
) -> list[Extents]:
    """Return the usual extents, and more if the entry takes no ragged one of those.

    Those are the most ragged K and N that it does take, and the usual extents rounded up. A flow
    that needs whole groups in K may still pad N, and only such a case would show that.
    """

    def takes(k: int, n: int) -> bool:
        return clean_plan(entry, varied(form, k, n)) is not None

    if any(takes(k, n) for k, n in usual if "ragged" in edges(k, n)):
        return list(usual)
    k, n = aligned
    short_k = next((k - less for less in _SHORTFALLS if takes(k - less, n)), k)
    short_n = next((n - less for less in _SHORTFALLS if takes(k, n - less)), n)
    rounded = [(align(k, step), align(n, step)) for step in (64, 512) for k, n in usual]
    return list(dict.fromkeys((*usual, *product((k, short_k), (n, short_n)), *rounded)))
