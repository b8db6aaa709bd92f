"""The preprocess calls that run: which are tried, and what each of them would show."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from davsim import Call, Descriptor, Expected, Plan, StoredTensor
from davsim.compare import compare_tensor
from davsim_ops.weight_quant_preprocess import BIAS, OFFSET, SCALE, WEIGHT, DataFlowEntry
from davsim_ops.weight_quant_preprocess.tools.forms import Extents, Form, clean_plan

from . import variations as vary
from .choosing import Candidate, Feature, edges

ROUTES, TENSORS = "other routes", "tensors"
"""The topics that one entry of a flow covers for the others too."""
NOT_BLIND = "no blind spot"

# A flow that refuses one change of a row still gets the others from the shorter rows.
_OF_SMALL: tuple[tuple[vary.Change, ...], ...] = (
    (),
    (vary.bias,),
    (vary.offset,),
    (vary.weight_at_offset,),
    (vary.weight_with_gaps,),
    (vary.scale_in_other_order,),
    (vary.scale_with_gaps,),
    (vary.bias, vary.bias_with_gaps),
    (vary.float_bias, vary.bias_with_gaps),
    (vary.weight_at_offset, vary.scale_in_other_order, vary.bias, vary.bias_with_gaps),
    (vary.scale_in_other_order, vary.scale_with_gaps),
    (vary.scale_with_gaps, vary.offset, vary.float_bias, vary.bias_with_gaps),
)
_OF_LARGE: tuple[tuple[vary.Change, ...], ...] = (
    (),
    (vary.bias,),
    (vary.float_bias,),
    (vary.scale_in_other_order,),
    (vary.scale_in_other_order, vary.float_bias),
)
_MANY_PASSES = 400_000
"""A weight with more elements than this keeps every core busy for several passes."""


def layout_of(form: Form) -> str:
    """Name a form's layout, which is also the topic of what its weight covers."""
    layout = "transposed" if form.transposed else "row-major"
    return f"{layout}-nd-scale" if form.nd_mx_scale else layout


def small_calls(entry: DataFlowEntry, forms: Sequence[Form]) -> list[Candidate]:
    """List the small calls that an entry runs. A fault is easiest to read in these."""
    return list(_candidates(entry, forms, vary.small_extents, _OF_SMALL))


def large_calls(entry: DataFlowEntry, forms: Sequence[Form]) -> list[Candidate]:
    """List the large calls that an entry runs, some of them far beyond any size limit."""
    return list(_candidates(entry, forms, vary.large_extents, _OF_LARGE))


def _candidates(
    entry: DataFlowEntry,
    forms: Sequence[Form],
    extents: Callable[[DataFlowEntry, Form], list[Extents]],
    rows: Sequence[tuple[vary.Change, ...]],
) -> Iterator[Candidate]:
    for form in forms:
        for (k, n), changes in product(extents(entry, form), rows):
            call = vary.varied(form, k, n, changes)
            plan = clean_plan(entry, call)
            if plan is None:
                continue
            features = (*_of_weight(form, call), *_of_routes(form, plan), *_of_tensors(form, call))
            yield Candidate(call, f"{layout_of(form)}-{k}x{n}", features)


def _of_weight(form: Form, call: Call) -> Iterator[Feature]:
    weight = call.tensors[WEIGHT.source]
    k, n = weight.shape[-2:]
    names = [weight.dtype.name]
    if k * n <= _MANY_PASSES:
        names += edges(k, n)
        if not blind_kinds(call.tensors[WEIGHT.target]):
            names.append(NOT_BLIND)
    elif "aligned" in edges(k, n):
        names.append("large")
    elif "ragged" in edges(k, n):
        names += ["large", "large and ragged"]
    if weight.offset:
        names.append("at an offset")
    return (Feature(layout_of(form), name) for name in names)


def _of_routes(form: Form, plan: Plan) -> Iterator[Feature]:
    for kernel in plan.launches:
        topic = layout_of(form) if kernel.output.tensor == WEIGHT.target else ROUTES
        tiling = kernel.tiling or {}
        yield Feature(topic, f"{kernel.name} {tiling.get('tiling_key', '')}".strip())
        if tiling.get("block_dim", 1) != 1 and kernel.name == "ViewCopy":
            yield Feature(topic, "ViewCopy on several cores")


def _of_tensors(form: Form, call: Call) -> Iterator[Feature]:
    yield Feature(TENSORS, f"{form.x_dtype} x")
    yield Feature(TENSORS, f"{form.scale_dtype} scale")
    for role in (OFFSET, BIAS):
        yield Feature(TENSORS, role.id if role.source in call.tensors else f"no {role.id}")
    scale = call.tensors[SCALE.source]
    if not scale.permuted_dense:
        yield Feature(TENSORS, "a scale with gaps")
    elif not scale.dense:
        yield Feature(TENSORS, "a transposed scale")


@cache
def blind_kinds(output: Descriptor) -> frozenset[str]:
    """Ask `compare` which fault kinds it could not see in this output, given random data."""
    data = np.random.default_rng(0).integers(256, size=output.nbytes, dtype=np.uint8)
    expected = Expected(name=WEIGHT.target, descriptor=output, load=data.view)
    actual = StoredTensor(name=WEIGHT.target, path=Path(), size=data.size, load=data.view)
    spots = compare_tensor(expected, actual).blind_spots
    return frozenset(kind for spot in spots for kind in spot.faults)
