"""One refused call for each rule. A good call is spoilt in many ways, and the op is asked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from davsim import Call, Descriptor, DType, Format, row_major
from davsim_ops.weight_quant_preprocess import (
    BIAS,
    OFFSET,
    WEIGHT_QUANT_PREPROCESS,
    DataFlowEntry,
    entry_for,
)
from davsim_ops.weight_quant_preprocess.hints import surely_fails
from davsim_ops.weight_quant_preprocess.request import ROLES, Request
from davsim_ops.weight_quant_preprocess.tools.forms import Form, planned, with_outputs

from . import variations as vary

_EXCESSES = (1, 2, 8, 16, 32, 64)
_HUGE = 1 << 24
"""For a rule with a limit. A refused call needs no memory."""
_ATTRIBUTES = (("xDtype", DType.INT64), ("kGroupSize", 48), ("kGroupSize", 0))
_DTYPES = (DType.INT16, DType.FLOAT8_E8M0)
_FORMATS = (Format.NCHW, Format.NCL, Format.FRACTAL_NZ, Format.ND)
_OPTIONAL: tuple[tuple[vary.Change, ...], ...] = (
    (vary.offset,),
    (vary.bias,),
    (vary.bias, vary.bias_with_gaps),
)


def refused_calls(entry: DataFlowEntry, forms: Sequence[Form]) -> dict[str, Call]:
    """Find a call for each rule that refuses one, among the calls for this entry or for none.

    A card gives only a status, so one broken rule can hide behind another. The call that breaks
    the fewest rules is therefore kept.
    """
    best: dict[str, tuple[int, Call]] = {}
    # A kernel's tiling can refuse too, but the status that the op then gives is only inferred.
    own_rules = {rule.id for rule in WEIGHT_QUANT_PREPROCESS.rules()}
    for form in {form.transposed: form for form in forms}.values():
        for call in _spoilt_calls(form):
            plan = planned(call)
            if plan.rule is None or plan.rule not in own_rules:
                continue
            if plan.flow is not None and entry_for(call) is not entry:
                continue
            if plan.rule in best and best[plan.rule][0] == 1:
                continue
            broken = _count_broken(call, entry) if plan.flow else 1
            if plan.rule not in best or broken < best[plan.rule][0]:
                best[plan.rule] = (broken, call)
    return {rule: call for rule, (_, call) in best.items()}


def _count_broken(call: Call, entry: DataFlowEntry) -> int:
    """A refusal from inside a process breaks no check, and counts as one."""
    request = Request.of(call)
    return max(1, sum(surely_fails(check, request) for check in entry.checks))


def _spoilt_calls(form: Form) -> Iterator[Call]:
    good = vary.varied(form, *form.aligned)
    for name, value in _ATTRIBUTES:
        yield replace(good, attrs={**good.attrs, name: value})
    yield from (vary.varied(form, k, n) for k, n in _odd_extents(*form.aligned))
    yield from _with_one_spoilt(good, list(good.tensors))
    for changes in _OPTIONAL:
        call = vary.varied(form, *form.aligned, changes)
        optional = [name for role in (OFFSET, BIAS) for name in (role.source, role.target)]
        given = [name for name in optional if name in call.tensors]
        if planned(call).runs:
            yield from _with_one_spoilt(call, given)
        else:
            yield call
            yield from (_without(call, name) for name in given)


def _odd_extents(k: int, n: int) -> Iterator[tuple[int, int]]:
    """Yield extents that a rule may refuse, around these that none does."""
    yield from ((k + more, n) for more in _EXCESSES)
    yield from ((k, n + more) for more in _EXCESSES)
    yield from ((0, n), (k, 0), (1, n), (k, 1), (2, 2), (_HUGE, n), (k, _HUGE))


def _with_one_spoilt(call: Call, names: Sequence[str]) -> Iterator[Call]:
    """Leave each of these tensors out, or change it. The outputs follow a changed input."""
    inputs = {
        role.source: call.tensors[role.source] for role in ROLES if role.source in call.tensors
    }
    for name in names:
        yield _without(call, name)
        for fields in _wrong_fields(call.tensors[name]):
            spoilt = call.tensors[name].replace(**fields)
            if name in inputs:
                yield with_outputs(inputs | {name: spoilt}, call.attrs)
            else:
                yield replace(call, tensors={**call.tensors, name: spoilt})


def _without(call: Call, name: str) -> Call:
    return replace(call, tensors={key: each for key, each in call.tensors.items() if key != name})


def _wrong_fields(tensor: Descriptor) -> Iterator[dict[str, Any]]:
    shape, strides, storage = tensor.shape, tensor.strides, tensor.storage_shape
    yield from ({"dtype": dtype} for dtype in _DTYPES)
    yield from ({"format": format} for format in _FORMATS)
    yield {"offset": 1}
    yield {"storage_shape": (1, *storage)}
    yield {"storage_shape": (*storage[:-1], storage[-1] + 2)}
    yield {"strides": row_major(shape)}
    yield {"strides": row_major(shape[::-1])[::-1]}
    yield {"strides": tuple(2 * stride for stride in strides)}
    yield {"shape": (1, *shape), "strides": (tensor.numel, *strides)}
    yield {"shape": (*shape, 1), "strides": (*strides, 1)}
    yield {"shape": (1, *shape[1:]), "strides": (2 * strides[0], *strides[1:])}
    yield {"shape": (shape[0] + 1, *shape[1:])}
    yield {"shape": (*shape[:-1], shape[-1] + 2)}
    yield {"shape": (*shape[:-1], 0)}
