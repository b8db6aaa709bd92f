"""Finds out what the calls of a registry entry look like, by trying the usual ones on it."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, Literal

from davsim import Call, Chain, Descriptor, DType, Plan, Shape, Soc, ceil_div
from davsim_ops.quant.operands import GROUP, HALVES, restrided

from ..judges import SCALE_DTYPE, WEIGHT_DTYPE, X_DTYPE, X_SCALE_DTYPE, dtypes_of
from ..op import WEIGHT_QUANT_PREPROCESS, entry_for
from ..registry import ND_MX_SCALE, DataFlowEntry
from ..request import NAME, SCALE, WEIGHT

Granularity = Literal["mx", "group", "channel", "row", "tensor"]
"""The shape of a scale: [G / 2, N, 2], [G, N], [N], [1, N] or [1]."""

Extents = tuple[int, int]
"""A weight's K and N."""
EXPERTS = 4

_ALIGNED = ((256, 384), (512, 512))
"""The first meets every usual rule of alignment. The second is for a flow that needs more."""
_GROUP_SIZES = (GROUP, 64, 128, 16)


@dataclass(frozen=True)
class Form:
    """All of a call but its extents."""

    aligned: Extents
    """Extents that the flow takes."""
    x_dtype: DType
    x_scale_dtype: DType
    weight_dtype: DType
    scale_dtype: DType
    transposed: bool
    stacked: bool
    """Whether the weight and its scale have a first axis of experts."""
    granularity: Granularity
    scale_transposed: bool
    group_size: int
    nd_mx_scale: bool

    @property
    def attrs(self) -> dict[str, Any]:
        has_groups = self.granularity in ("mx", "group")
        return {
            X_DTYPE: self.x_dtype,
            X_SCALE_DTYPE: self.x_scale_dtype,
            "kGroupSize": self.group_size if has_groups else 0,
            "ndMxScale": self.nd_mx_scale,
        }

    def inputs(
        self, k: int, n: int, experts: int = EXPERTS, least_groups: int = 0
    ) -> dict[str, Descriptor]:
        """Describe a weight [K, N] and its scale."""
        groups = max(least_groups, ceil_div(k, self.group_size))
        shapes: dict[Granularity, Shape] = {
            "mx": (ceil_div(groups, 2), n, 2),
            "group": (groups, n),
            "channel": (n,),
            "row": (1, n),
            "tensor": (1,),
        }
        weight = Descriptor.of(self.weight_dtype, (k, n))
        scale = Descriptor.of(self.scale_dtype, shapes[self.granularity])
        if self.transposed:
            weight = restrided(weight, False)
        if self.scale_transposed:
            scale = restrided(scale, False, mx_scale=True)
        if self.stacked:
            weight, scale = stacked(weight, experts), stacked(scale, experts)
        return {WEIGHT.source: weight, SCALE.source: scale}


def stacked(matrix: Descriptor, experts: int) -> Descriptor:
    """Describe so many copies of a dense tensor, one after another."""
    return Descriptor.of(matrix.dtype, (experts, *matrix.shape), (matrix.numel, *matrix.strides))


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Report an error in a plugin's flow, and go on: most calls that are tried are not for it."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        _warn_once(f"a data flow raises {error!r} at {place.filename}:{place.lineno}")


@cache
def _warn_once(text: str) -> None:
    logging.getLogger("davsim").warning("davsim: warning: %s; such calls are passed over", text)


def with_outputs(inputs: Mapping[str, Descriptor], attrs: Mapping[str, Any]) -> Call:
    """Make the call of these inputs, with the outputs that they need."""
    call = Call(NAME, inputs, attrs)
    with _reporting_errors():
        return Call(NAME, {**inputs, **WEIGHT_QUANT_PREPROCESS.auto_outputs(call)}, attrs)
    return call


def planned(call: Call) -> Plan:
    """Plan a call that is only being tried."""
    with _reporting_errors():
        return WEIGHT_QUANT_PREPROCESS.prepare(call, Soc.named())
    return Plan(not_modelled="its data flow raises an error")


def clean_plan(entry: DataFlowEntry, call: Call) -> Plan | None:
    """Plan a call, if this entry takes it and it runs without meeting an upstream defect."""
    if entry_for(call) is not entry:
        return None
    plan = planned(call)
    return plan if plan.runs and not plan.defects else None


def accepting_chain(call: Call, plan: Plan, m: int = 16) -> Chain | None:
    """Derive the matmul that reads a call's outputs, if it accepts them and reads them rightly."""
    chain = None
    with _reporting_errors():
        chain = WEIGHT_QUANT_PREPROCESS.chain(call, plan, Soc.named(), {"m": m})
    if chain is None or chain.violations or chain.hazards or chain.not_modelled:
        return None
    return chain


def forms_of(entry: DataFlowEntry) -> list[Form]:
    """List one form for each layout and each set of dtypes that an entry runs.

    Where the entry runs several scales, the one that its matmul accepts is taken. The forms that
    the matmul accepts come first.
    """
    for extents in _ALIGNED:
        forms = _forms_at(entry, extents)
        if forms:
            return forms
    return []


def _forms_at(entry: DataFlowEntry, aligned: Extents) -> list[Form]:
    accepted, others = [], []
    for alternatives in _usual_forms(entry, aligned):
        running = []
        for form in alternatives:
            inputs = form.inputs(*aligned)
            if entry_for(Call(NAME, inputs, form.attrs)) is not entry:
                continue
            call = with_outputs(inputs, form.attrs)
            plan = clean_plan(entry, call)
            if plan and accepting_chain(call, plan):
                accepted.append(form)
                break
            if plan:
                running.append(form)
        else:
            others += running[:1]
    return accepted + others


def _usual_forms(entry: DataFlowEntry, aligned: Extents) -> Iterator[Iterator[Form]]:
    """For each layout and each set of dtypes that the judge names: the forms to try, in turn."""
    subjects = (X_DTYPE, X_SCALE_DTYPE, WEIGHT_DTYPE)
    for x, x_scale, weight in product(*(dtypes_of(entry.judge, each) for each in subjects)):
        any_scale = (x if x in HALVES else DType.FLOAT,)
        scales = dtypes_of(entry.judge, SCALE_DTYPE) or any_scale
        for scale, transposed, is_stacked in product(scales, (False, True), (False, True)):
            dtypes = (x, x_scale, weight, scale)
            yield _with_each_scale(aligned, dtypes, transposed, is_stacked, entry)


def _with_each_scale(
    aligned: Extents,
    dtypes: tuple[DType, DType, DType, DType],
    transposed: bool,
    is_stacked: bool,
    entry: DataFlowEntry,
) -> Iterator[Form]:
    """Yield the likeliest scale first: in groups of 32, and in the weight's own order."""
    is_older = entry is ND_MX_SCALE
    grouped: tuple[Granularity, ...] = ("group", "mx")
    if dtypes[1] is DType.FLOAT8_E8M0:
        grouped = ("mx", "group")
    for size, granularity, turned in product(_GROUP_SIZES, grouped, (transposed, not transposed)):
        yield Form(aligned, *dtypes, transposed, is_stacked, granularity, turned, size, is_older)
    ungrouped: tuple[Granularity, ...] = ("channel", "row", "tensor")
    for granularity in ungrouped:
        yield Form(aligned, *dtypes, transposed, is_stacked, granularity, False, GROUP, is_older)
