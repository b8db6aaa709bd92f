"""A grouped matmul, from its dump. Lists have no borders there, and groupListType is missing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from davsim import (
    Array,
    Bytes,
    CannotRebuild,
    Descriptor,
    Doubt,
    DType,
    Evidence,
    Format,
    Rebuilt,
    StoredTensor,
    item_name,
    split_item,
    unpack,
)
from davsim_ops.quant.operands import HALVES
from davsim_ops.quant.outputs import with_each_out
from davsim_ops.quant.views import (
    count,
    find_kernel,
    flags_for,
    given_shape,
    has_given_view,
    view_of,
    view_read_by_kernel,
)
from davsim_ops.quant.weights import values_of

from .arguments import (
    BIAS,
    COUNTS,
    E4M3,
    E8M0,
    FP4_DTYPES,
    GROUP_LIST,
    OUT,
    WEIGHT,
    WEIGHT_SCALE,
    X_SCALE,
    Sizes,
    X,
)
from .groups import MEANING, GroupList
from .kernel import GroupedMatmul

Named = Mapping[str, StoredTensor]
"""The tensors of one level of a dump, L2 or L0, by their names in the call."""

_X, _OUT, _WEIGHT = (item_name(each, 0) for each in (X, OUT, WEIGHT))
_NEVER_GATHERED = (WEIGHT, WEIGHT_SCALE)
_L2_ORDER = (GROUP_LIST, X, WEIGHT, BIAS, WEIGHT_SCALE, X_SCALE, OUT)
_TYPE = "groupListType"
_NEAR = 2.0**-6
"""Values so near each other are alike. It only tells a result from unrelated bytes."""


def rebuild(evidence: Evidence) -> Rebuilt:
    """The call that a dump shows, with an alternative for each thing that it leaves open."""
    evidence = replace(evidence, given={_by_item(k): v for k, v in evidence.given.items()})
    kernel = _kernel_tensors(evidence)
    passed = _named(evidence.inputs, evidence.outputs) if evidence.inputs else None
    if passed:
        _require_l2_order(passed)
    if passed and kernel and passed.keys() == kernel.keys():
        call = _from_both(evidence, passed, kernel)
        calls = with_each_out(evidence, call, GroupedMatmul.name, kernel[_OUT])
    elif passed:
        calls = [_from_arguments(evidence, passed)]
    elif kernel:
        calls = [_from_kernel(evidence, kernel)]
    else:
        raise CannotRebuild(f"the L0 files of {GroupedMatmul.name} must have inputs and an output")
    readings = list(_with_each_list_type(evidence, calls))
    return replace(readings[0], alternatives=readings[1:])


def _by_item(key: str) -> str:
    """`x.shape` is about `x[0]`."""
    name, dot, field = key.partition(".")
    return f"{item_name(name, 0)}{dot}{field}" if name in (X, X_SCALE, BIAS, OUT) else key


def _kernel_tensors(evidence: Evidence) -> Named | None:
    place = find_kernel(evidence, GroupedMatmul.name)
    if place is None:
        return None
    try:
        return _named(*evidence.kernels[place][1:])
    except CannotRebuild:
        if evidence.inputs:
            return None  # The checker holds the kernel against the call all the same.
        raise


def _named(inputs: Sequence[StoredTensor], outputs: Sequence[StoredTensor]) -> Named:
    """Tell the inputs apart by their dtypes, and keep their order. The last scale is that of x."""
    roles = {E4M3: X, E8M0: WEIGHT_SCALE, DType.INT64: GROUP_LIST}
    roles |= dict.fromkeys(FP4_DTYPES, WEIGHT) | dict.fromkeys(HALVES, BIAS)
    parameters = [roles.get(each.dtype or DType.UNDEFINED, "") for each in inputs]
    weights = parameters.count(WEIGHT)
    needed = [X, GROUP_LIST, WEIGHT_SCALE, *[WEIGHT, WEIGHT_SCALE] * weights]
    if BIAS in parameters:
        needed += [BIAS] * weights
    if not weights or sorted(parameters) != sorted(needed) or len(outputs) != 1:
        dtypes = ", ".join(dict.fromkeys(str(each.dtype) for each in inputs))
        raise CannotRebuild(
            f"only MX A8W4 is modelled, and the dump lists {len(outputs)} outputs and "
            f"{len(inputs)} inputs in {dtypes}"
        )
    parameters[-1 - parameters[::-1].index(WEIGHT_SCALE)] = X_SCALE
    named = {}
    for place, (parameter, stored) in enumerate(zip(parameters, inputs, strict=True)):
        item = item_name(parameter, parameters[:place].count(parameter))
        named[GROUP_LIST if parameter == GROUP_LIST else item] = stored
    return named | {_OUT: outputs[0]}


def _require_l2_order(passed: Named) -> None:
    found = [split_item(name)[0] for name in passed]
    if found != sorted(found, key=_L2_ORDER.index):
        raise CannotRebuild(f"the L2 file's tensors are not in the order {', '.join(_L2_ORDER)}")


def _wanted(tensors: Named, x: Sequence[int] | None) -> dict[str, Descriptor]:
    """Each tensor as it should be. The weight's storage gives the sizes, unless `x` has them."""
    weight = tensors[_WEIGHT]
    storage = weight.shape or ()
    if len(storage) not in (4, 5) or 0 in storage:
        raise CannotRebuild(f"{_WEIGHT} has the shape {list(storage)}, which is not fractal")
    stacked = len(storage) == 5
    experts = storage[0] if stacked else sum(split_item(name)[0] == WEIGHT for name in tensors)
    n = storage[-3] * storage[-2]
    k = storage[-4] * storage[-1]
    m, k = x if x and len(x) == 2 else (count(tensors[_X]) // k, k)
    wanted = Sizes(max(1, m), k, n, experts, stacked).tensors(DType.BF16)
    return {name: wanted[split_item(name)[0]] for name in tensors}


def _view(evidence: Evidence, stored: StoredTensor, name: str, wanted: Descriptor) -> Descriptor:
    """A weight and its scale are read where they lie, whatever their views were."""
    parameter = split_item(name)[0]
    if parameter not in _NEVER_GATHERED:
        return view_of(evidence, stored, name, wanted.shape)
    view = evidence.describe(stored, name).replace(shape=wanted.shape, strides=wanted.strides)
    return view if parameter == WEIGHT else view.replace(format=Format.ND)


def _from_kernel(evidence: Evidence, kernel: Named) -> Rebuilt:
    """The call that has the kernel's dense operands as its arguments."""
    unaided, wanted = replace(evidence, given={}), _wanted(kernel, kernel[_X].shape)
    views = {name: _view(unaided, each, name, wanted[name]) for name, each in kernel.items()}
    filled = {name: each for name, each in kernel.items() if name != _OUT}
    return Rebuilt(tensors=views, inputs=[], outputs=[], filled=filled)


def _from_arguments(evidence: Evidence, passed: Named) -> Rebuilt:
    """The call of the L2 files alone, which cannot show a slice or strides."""
    wanted = _wanted(passed, given_shape(evidence, _X))
    unknown = [
        name
        for name, each in passed.items()
        if split_item(name)[0] not in _NEVER_GATHERED
        and count(each) != wanted[name].numel
        and not has_given_view(evidence, name)
    ]
    if unknown:
        raise CannotRebuild(
            "the element counts fit no one M, K and N, so a tensor may be a slice: "
            f'{flags_for(*dict.fromkeys([_X, *unknown[:2]]))}, or set "dump_level" to "all"'
        )
    views = {name: _view(evidence, each, name, wanted[name]) for name, each in passed.items()}
    return Rebuilt(tensors=views, inputs=list(passed)[:-1], outputs=[_OUT])


def _from_both(evidence: Evidence, passed: Named, kernel: Named) -> Rebuilt:
    """The call of the L2 files, with the views that give what the kernel read."""
    wanted, dense = _wanted(passed, kernel[_X].shape), _from_kernel(evidence, kernel).tensors
    views, filled = {}, {}
    for name, stored in passed.items():
        view: Descriptor | None
        if split_item(name)[0] in (*_NEVER_GATHERED, OUT) or has_given_view(evidence, name):
            view = _view(evidence, stored, name, wanted[name])
        else:
            view = view_read_by_kernel(evidence, name, wanted[name].shape, stored, kernel[name])
        if view is None:
            filled[name] = kernel[name]
        views[name] = view or dense[name]
    inputs = [None if name in filled else name for name in list(passed)[:-1]]
    return Rebuilt(tensors=views, inputs=inputs, outputs=[_OUT], filled=filled)


def _with_each_list_type(evidence: Evidence, calls: Sequence[Rebuilt]) -> Iterator[Rebuilt]:
    """Row counts come first: where both types fit, they cover the most rows."""
    first = calls[0]
    sources = dict(zip(first.inputs, evidence.inputs, strict=True))
    stored = first.filled.get(GROUP_LIST) or sources[GROUP_LIST]
    view, out = first.tensors[GROUP_LIST].replace(offset=0), first.tensors[_OUT]
    counts = GroupList.read(view, stored.payload(), COUNTS)
    lists = [each for each in (counts, counts.other) if not each.problem(out.shape[0])]
    if not lists:
        problem = counts.problem(out.shape[0])
        raise CannotRebuild(f"the group list takes the kernel outside x and out: {problem}")
    if _TYPE in evidence.given or lists[0].groups == lists[-1].groups:
        del lists[1:]  # A type that the user gives replaces that of the reading.
    for group_list in lists:
        for call in calls:
            call = replace(call, attrs={_TYPE: group_list.type})
            if not evidence.kernels and not has_given_view(evidence, _OUT):
                call = replace(call, doubts={_OUT: _transposed_out(out, group_list)})
            yield _among(call, group_list, lists) if len(lists) > 1 else call


def _among(call: Rebuilt, group_list: GroupList, both: Sequence[GroupList]) -> Rebuilt:
    """A reading of a list that fits both types."""
    taken = f"the group list holds {MEANING[group_list.type]}"
    call = replace(call, assumption="; ".join(filter(None, [taken, call.assumption])))
    if group_list is both[0]:
        return call
    rows = slice(group_list.ends[-1], both[0].ends[-1])
    reason = (
        f"rows {rows.start} to {rows.stop - 1} are wrong if the group list holds row counts, and "
        f"not written if it holds running totals; add --given {_TYPE}=1 or 0"
    )
    explanation = partial(_no_row_is_computed, call.tensors[_OUT], rows)
    return replace(call, reservation=Doubt(reason, explanation=explanation))


def _numbers(storage: Bytes, out: Descriptor) -> Array:
    return values_of(unpack(storage, out.dtype), out.dtype)[: out.numel]


def _alike(wanted: Array, found: Array) -> Array:
    return np.asarray(np.isclose(found, wanted, rtol=_NEAR, atol=0, equal_nan=True))


def _no_row_is_computed(out: Descriptor, rows: slice, expected: Bytes, actual: Bytes) -> bool:
    """Whether some rows may be unwritten. Zeros and NaNs could be there in either case."""
    wanted, found = (_numbers(each, out).reshape(out.shape)[rows] for each in (expected, actual))
    telling = np.isfinite(wanted) & (wanted != 0)
    return bool((_alike(wanted, found) & telling).mean(axis=1).max(initial=0) <= 0.5)


def _transposed_out(out: Descriptor, group_list: GroupList) -> Doubt:
    def is_transposed(expected: Bytes, actual: Bytes) -> bool:
        (m, n), covered = out.shape, group_list.ends[-1]
        wanted, found = _numbers(expected, out).reshape(m, n), _numbers(actual, out)
        straight, turned = (
            np.count_nonzero(~_alike(wanted, each)[:covered])
            for each in (found.reshape(m, n), found.reshape(n, m).T)
        )
        return bool(turned < straight / 16)

    reason = f"the output is the result transposed, as a view may be; {flags_for(OUT)}"
    return Doubt(reason, explanation=is_transposed)
