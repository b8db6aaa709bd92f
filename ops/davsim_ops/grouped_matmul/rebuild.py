"""A grouped matmul, from its dump. Lists have no borders there, and groupListType is missing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from davsim import (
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
)
from davsim_ops.quant.operands import HALVES
from davsim_ops.quant.outputs import (
    are_near,
    output_values,
    readings_of_output,
    transposed_output_doubt,
)
from davsim_ops.quant.views import (
    Named,
    argument_view,
    element_count,
    find_kernel,
    given_shape,
    has_given_view,
    join_assumptions,
    used_inputs,
    view_advice,
    view_of,
    without_given,
)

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

_X, _OUT, _WEIGHT = (item_name(each, 0) for each in (X, OUT, WEIGHT))
_NEVER_GATHERED = (WEIGHT, WEIGHT_SCALE)
_L2_ORDER = (GROUP_LIST, X, WEIGHT, BIAS, WEIGHT_SCALE, X_SCALE, OUT)
_TYPE = "groupListType"


def rebuild(evidence: Evidence) -> Rebuilt:
    """The call that a dump shows, with an alternative for each thing that it leaves open."""
    evidence = replace(evidence, given={_by_item(k): v for k, v in evidence.given.items()})
    kernel = _kernel_tensors(evidence)
    passed = _name_tensors(evidence.inputs, evidence.outputs) if evidence.inputs else None
    if passed:
        _require_l2_order(passed)
    if passed and kernel and passed.keys() == kernel.keys():
        call = _from_both(evidence, passed, kernel)
        calls = readings_of_output(evidence, call, GroupedMatmul.name, kernel[_OUT])
    elif passed:
        calls = [_from_arguments(evidence, passed)]
    elif kernel:
        calls = [_from_kernel(evidence, kernel)]
    else:
        raise CannotRebuild(f"the L0 files of {GroupedMatmul.name} must have inputs and an output")
    readings = list(_with_each_list_type(evidence, calls))
    return replace(readings[0], alternatives=readings[1:])


def _by_item(key: str) -> str:
    """Make a flag about a list of one a flag about its item: `x.shape` becomes `x[0].shape`."""
    name, dot, field = key.partition(".")
    return f"{item_name(name, 0)}{dot}{field}" if name in (X, X_SCALE, BIAS, OUT) else key


def _kernel_tensors(evidence: Evidence) -> Named | None:
    kernel = find_kernel(evidence, GroupedMatmul.name)
    if kernel is None:
        return None
    try:
        return _name_tensors(kernel.inputs, kernel.outputs)
    except CannotRebuild:
        if evidence.inputs:
            return None  # The checker holds the kernel against the call all the same.
        raise


def _name_tensors(inputs: Sequence[StoredTensor], outputs: Sequence[StoredTensor]) -> Named:
    """Name dumped tensors by their dtypes, and keep their order. The last scale is that of x."""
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
    scale_places = [place for place, each in enumerate(parameters) if each == WEIGHT_SCALE]
    parameters[scale_places[-1]] = X_SCALE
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
    m, k = x if x and len(x) == 2 else (element_count(tensors[_X]) // k, k)
    wanted = Sizes(max(1, m), k, n, experts, stacked).tensors(DType.BF16)
    return {name: wanted[split_item(name)[0]] for name in tensors}


def _view(evidence: Evidence, stored: StoredTensor, name: str, wanted: Descriptor) -> Descriptor:
    """Describe a dumped tensor.

    A weight and its scale are read where they lie, whatever the view.
    """
    parameter = split_item(name)[0]
    if parameter not in _NEVER_GATHERED:
        return view_of(evidence, stored, name, wanted.shape)
    view = evidence.describe(stored, name).replace(shape=wanted.shape, strides=wanted.strides)
    return view if parameter == WEIGHT else view.replace(format=Format.ND)


def _from_kernel(evidence: Evidence, kernel: Named) -> Rebuilt:
    """The call that has the kernel's dense operands as its arguments."""
    evidence, wanted = without_given(evidence), _wanted(kernel, kernel[_X].shape)
    views = {name: _view(evidence, each, name, wanted[name]) for name, each in kernel.items()}
    filled = {name: each for name, each in kernel.items() if name != _OUT}
    return Rebuilt(tensors=views, inputs=[], outputs=[], filled=filled)


def _from_arguments(evidence: Evidence, passed: Named) -> Rebuilt:
    """The call of the L2 files alone, which cannot show a slice or strides."""
    wanted = _wanted(passed, given_shape(evidence, _X))
    unknown = [
        name
        for name, each in passed.items()
        if split_item(name)[0] not in _NEVER_GATHERED
        and element_count(each) != wanted[name].numel
        and not has_given_view(evidence, name)
    ]
    if unknown:
        raise CannotRebuild(
            "the element counts fit no one M, K and N, so a tensor may be a slice: "
            f'{view_advice(*dict.fromkeys([_X, *unknown[:2]]))}, or set "dump_level" to "all"'
        )
    views = {name: _view(evidence, each, name, wanted[name]) for name, each in passed.items()}
    return Rebuilt(tensors=views, inputs=list(passed)[:-1], outputs=[_OUT])


def _from_both(evidence: Evidence, passed: Named, kernel: Named) -> Rebuilt:
    """The call of the L2 files, with the views that give what the kernel read."""
    wanted, dense = _wanted(passed, kernel[_X].shape), _from_kernel(evidence, kernel).tensors
    views, filled = {}, {}
    for name, stored in passed.items():
        view: Descriptor | None
        if split_item(name)[0] in (*_NEVER_GATHERED, OUT):
            view = _view(evidence, stored, name, wanted[name])
        else:
            view = argument_view(evidence, name, wanted[name].shape, stored, kernel[name])
        if view is None:
            filled[name] = kernel[name]
        views[name] = view or dense[name]
    inputs = used_inputs(list(passed)[:-1], filled)
    return Rebuilt(tensors=views, inputs=inputs, outputs=[_OUT], filled=filled)


def _with_each_list_type(evidence: Evidence, calls: Sequence[Rebuilt]) -> Iterator[Rebuilt]:
    """Yield each call with each groupListType that the list's values fit.

    Row counts come first: where both types fit, they cover the most rows.
    """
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
                doubt = transposed_output_doubt(out, rows=group_list.ends[-1])
                call = replace(call, doubts={_OUT: doubt})
            yield _with_type_assumed(call, group_list, lists) if len(lists) > 1 else call


def _with_type_assumed(call: Rebuilt, group_list: GroupList, both: Sequence[GroupList]) -> Rebuilt:
    """Mark a reading of a list that fits both types with the type that it assumes."""
    taken = f"the group list holds {MEANING[group_list.type]}"
    call = replace(call, assumption=join_assumptions(taken, call.assumption))
    if group_list is both[0]:
        return call
    rows = slice(group_list.ends[-1], both[0].ends[-1])
    reason = (
        f"rows {rows.start} to {rows.stop - 1} are wrong if the group list holds row counts, and "
        f"not written if it holds running totals; add --given {_TYPE}=1 or 0"
    )
    explanation = partial(_no_row_is_computed, call.tensors[_OUT], rows)
    return replace(call, reservation=Doubt(reason, explanation=explanation))


def _no_row_is_computed(out: Descriptor, rows: slice, expected: Bytes, actual: Bytes) -> bool:
    """Whether some rows may be unwritten: none has the right value in more than half its columns.

    Zeros and NaNs do not count as right, as unwritten memory can hold them too.
    """
    wanted, found = output_values(expected, out)[rows], output_values(actual, out)[rows]
    is_right = are_near(wanted, found) & np.isfinite(wanted) & (wanted != 0)
    return bool(is_right.mean(axis=1).max(initial=0) <= 0.5)
