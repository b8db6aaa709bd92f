"""The matmuls that read a flow's outputs, with data whose sums are exact in any order.

Every term of a sum is a whole multiple of one power of two, u, and the sum of the terms' sizes is
below 2^24 u. FP32 then holds every partial sum, so only the last rounding to the output is left.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from math import prod

import numpy as np

from davsim import Array, Bytes, Call, Descriptor, DType, Layout, Soc, decode, encode, find_op
from davsim_ops.trans_quant_param import quant_words
from davsim_ops.weight_quant_preprocess import DataFlowEntry
from davsim_ops.weight_quant_preprocess.tools.forms import Form, accepting_chain, clean_plan

from . import variations as vary
from .choosing import TAIL_IN_K, TAIL_IN_N, Candidate, Feature, edges
from .moves import layout_of

MATMUL = "matmul"

_ROLES = {
    "x": ("x1", "x", "x[0]"),
    "x scale": ("x1Scale", "perTokenScaleOptional[0]"),
    "weight": ("x2", "weight", "weight[0]"),
    "scale": ("x2Scale", "antiquantScale", "antiquantScaleOptional[0]"),
    "offset": ("antiquantOffsetOptional",),
    "bias": ("bias", "biasOptional", "biasOptional[0]"),
    "y scale": ("yScale",),
    "group list": ("groupListOptional",),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}

# A tensor draws from those of its role's values that its dtype holds. The scales have enough bits
# that a kernel which skips the rounding of the scaled weights is caught.
_VALUES = {
    "x": np.array([-3.0, -2, -1, 1, 2, 3]),
    "x scale": np.array([0.5, 1, 2]),
    "weight": np.union1d(np.arange(-16, 17) / 2, np.arange(-128, 128)),
    "scale": np.arange(8, 65) / 32,
    "offset": np.arange(-4.0, 5),
    "bias": np.arange(-64.0, 65),
    "y scale": np.array([0.25, 0.5, 1, 2]),
}
_FP32_STEPS = 2**24
_ROUNDING_GROWTH = 1.0625
"""Rounding a scaled weight to FP8 can enlarge it by so much."""

_ALIGNED_M, _RAGGED_M = 32, 19
_BIASES = (vary.bias, vary.row_bias, vary.float_bias, vary.half_bias, vary.half_row_bias)
_OPTIONAL: tuple[tuple[vary.Change, ...], ...] = (
    (vary.offset,),
    *((bias,) for bias in _BIASES),
    *((vary.offset, bias) for bias in _BIASES),
)


def matmul_calls(entry: DataFlowEntry, forms: Sequence[Form]) -> list[Candidate]:
    """List the matmul calls that accept an entry's outputs, and that can be given exact data."""
    candidates: list[Candidate] = []
    for form in forms:
        small = vary.small_extents(entry, form)
        plain = {(k, n): _candidate(entry, form, k, n, ()) for k, n in small}
        accepted = [extents for extents in plain if plain[extents] and min(extents) > 64]
        # The optional tensors are tried on one aligned weight, and on one that is not.
        by_alignment = {"aligned" in edges(*extents): extents for extents in accepted}
        tried = product(by_alignment.values(), _OPTIONAL)
        fuller = [_candidate(entry, form, k, n, changes) for (k, n), changes in tried]
        candidates += filter(None, (*plain.values(), *fuller))
    return candidates


def _candidate(
    entry: DataFlowEntry, form: Form, k: int, n: int, changes: Sequence[vary.Change]
) -> Candidate | None:
    m = _ALIGNED_M if "aligned" in edges(k, n) else _RAGGED_M
    call = _consumer(entry, vary.varied(form, k, n, changes), m)
    if call is None or not _is_exact(call, k):
        return None
    label = f"matmul-{layout_of(form)}-{m}x{k}x{n}"
    return Candidate(call, label, tuple(_features(form, call, k, n)))


def _consumer(entry: DataFlowEntry, call: Call, m: int) -> Call | None:
    plan = clean_plan(entry, call)
    chain = accepting_chain(call, plan, m) if plan else None
    if chain is None or chain.call is None:
        return None
    verdict = find_op(chain.call.op).prepare(chain.call, Soc.named())
    return chain.call if verdict.runs and verdict.launches else None


def _features(form: Form, call: Call, k: int, n: int) -> Iterator[Feature]:
    op, roles = find_op(call.op), _inputs_by_role(call)
    holds = {
        op.name: True,
        **{name: name in edges(k, n) for name in ("aligned", TAIL_IN_K, TAIL_IN_N)},
        "a part of a group": k > 64 and k % 32 != 0,
        f"{form.weight_dtype}": True,
    }
    yield from (Feature(f"{MATMUL}, {layout_of(form)}", name) for name in holds if holds[name])
    for name, tensor in call.tensors.items():
        if op.writes(name):
            yield Feature(MATMUL, f"{tensor.dtype} out")
    for role in ("offset", "bias"):
        yield Feature(MATMUL, f"{roles[role].dtype} {role}" if role in roles else f"no {role}")


def _inputs_by_role(call: Call) -> dict[str, Descriptor]:
    """An input that is not in the table keeps its own name."""
    op = find_op(call.op)
    inputs = {name: tensor for name, tensor in call.tensors.items() if not op.writes(name)}
    return {_ROLE_OF.get(name, f"unknown {name}"): tensor for name, tensor in inputs.items()}


@cache
def _values(role: str, dtype: DType) -> Array:
    """Select the values of a role that a dtype holds exactly."""
    values = _VALUES[role]
    if role == "y scale":
        return values
    if dtype is DType.INT4:
        values = values[(values >= -8) & (values <= 7)]
    elif dtype.native is not None and dtype.native.kind in "iu":
        limits = np.iinfo(dtype.native)
        values = values[(values >= limits.min) & (values <= limits.max)]
    return np.asarray(values[decode(encode(values, dtype), dtype) == values])


def _unit(values: Array) -> float:
    """The largest power of two, up to 1, of which every value is a multiple."""
    unit = 1.0
    while (values % unit).any():
        unit /= 2
    return unit


def _is_exact(call: Call, k: int) -> bool:
    """Whether all data that can be drawn for this call has exact sums."""
    inputs = _inputs_by_role(call)
    if not {"x", "weight", "scale"} <= inputs.keys() <= _ROLES.keys():
        return False
    summed = inputs.keys() - {"y scale", "group list"}  # A power of two rounds nothing.
    values = {role: _values(role, inputs[role].dtype) for role in summed}
    largest = {role: float(np.abs(each).max()) for role, each in values.items()}
    weight = (largest["weight"] + largest.get("offset", 0)) * largest["scale"] * _ROUNDING_GROWTH
    total = k * largest["x"] * largest.get("x scale", 1) * weight + largest.get("bias", 0)
    return total < _FP32_STEPS * prod(map(_unit, values.values()))


def exact_inputs(call: Call, noise: Callable[[str, int], Bytes]) -> dict[str, Bytes]:
    """Fill the storage of each input. `noise` gives so many random bytes for a tensor's name."""
    rows = _inputs_by_role(call)["x"].shape[0]
    storages = {}
    for name, tensor in call.tensors.items():
        role = _ROLE_OF.get(name)
        if role is None:
            continue
        if role == "group list":
            codes = encode(_row_counts(rows, tensor.numel), tensor.dtype)
        else:
            values = _values(role, tensor.dtype)
            drawn = values[noise(name, 4 * tensor.numel).view("<u4") % values.size]
            codes = quant_words(drawn) if role == "y scale" else encode(drawn, tensor.dtype)
        layout = Layout.of(tensor)
        storages[name] = layout.write(
            codes.reshape(tensor.shape), tensor.dtype, tensor.storage_numel
        )
    return storages


def _row_counts(rows: int, experts: int) -> list[int]:
    """Deal the rows out unevenly. The second expert gets none, and must still be stepped over."""
    counts = [3, 0, *range(5, experts + 2)][: experts - 1]
    return [*counts, rows - sum(counts)]
