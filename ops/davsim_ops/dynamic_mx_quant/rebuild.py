"""A DynamicMxQuant, from its dump, which has no attribute and no view, and may have flat shapes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from davsim import (
    CannotRebuild,
    Descriptor,
    Evidence,
    Rebuilt,
    Shape,
    StoredTensor,
    ceil_div,
    parse_shape,
)
from davsim_ops.quant.views import (
    divisors,
    element_count,
    find_input,
    find_kernel,
    given_shape,
    has_given_view,
    join_assumptions,
    strided_views,
    used_inputs,
    view_advice,
    view_of,
)

from .doubts import Unknowns
from .kernel import KERNEL
from .numerics import BLOCK, E2M1, PAIR, ROUND_MODES, SCALE_ALGS, SOURCES, Recipe
from .rules import BLOCK_SIZES, ROUND_MODE, SCALE, X, Y, scale_shape


def rebuild(evidence: Evidence, attributes: Collection[str]) -> Rebuilt:
    """The readings of a dumped call: each view of x that fits, with each modelled attribute.

    Doubts about the whole call come last, so that they never hide a reading that matches.
    """
    evidence.require(1, 2)
    kernel = find_kernel(evidence, KERNEL)
    read = kernel.inputs[0] if kernel else None
    shapes, has_shape = _shapes(evidence, read)
    calls = [call for shape in shapes for call in _calls(evidence, shape, read)]
    recipes = _recipes(evidence.given, calls[0].tensors)
    if not recipes:  # The op's own rules say what is wrong.
        return calls[0]

    limits = [name for name in ("dstTypeMax", "maxLowBound") if name in attributes]
    if recipes[0].target is E2M1:
        limits.append("scaleAlg")
    unknowns = Unknowns(
        storage=calls[0].filled.get(X, evidence.inputs[0]),
        views=[call.tensors[X] for call in calls],
        recipes=recipes,
        limits=[name for name in limits if name not in evidence.given],
        axis=not has_shape and "axis" not in evidence.given,
        block_size="blocksize" not in evidence.given,
        transposition=has_shape and read is None and f"{X}.strides" not in evidence.given,
        strides=_may_be_strided(evidence, read, shapes[0]),
    )
    evidence.assumptions.append("blocks of 32 run along the last axis of x")
    readings = []
    for call, recipe in product(calls, recipes):
        attrs = {**call.attrs, ROUND_MODE: recipe.round_mode, "scaleAlg": recipe.scale_alg}

        doubts = unknowns.of_rounding(call.tensors[X], recipe)
        assumption = join_assumptions(
            _view_assumption(call, calls), _attribute_assumption(recipe, recipes)
        )
        readings.append(replace(call, attrs=attrs, doubts=doubts, assumption=assumption))
    first, *others = readings
    doubted = [replace(first, doubts=doubts) for doubts in unknowns.of_whole_call()]
    return replace(first, alternatives=[*others, *doubted])


def _recipes(given: Mapping[str, str], tensors: Mapping[str, Descriptor]) -> list[Recipe]:
    """The recipes that fit the dtypes and the user's flags. There are none for a refused call."""
    source, target = tensors[X].dtype, tensors[Y].dtype
    if source not in SOURCES or target not in ROUND_MODES:
        return []
    modes = [mode for mode in ROUND_MODES[target] if given.get(ROUND_MODE, mode) == mode]
    algs = list(SCALE_ALGS[target])
    if "scaleAlg" in given:
        algs = [alg for alg in algs if (alg,) == parse_shape(given["scaleAlg"])]
    return [Recipe(source, target, mode, alg) for mode, alg in product(modes, algs)]


def _attribute_assumption(recipe: Recipe, recipes: Sequence[Recipe]) -> str | None:
    if len(recipes) == 1:
        return None
    name, value = "scaleAlg", str(recipe.scale_alg)
    if len(ROUND_MODES[recipe.target]) > 1:
        name, value = ROUND_MODE, recipe.round_mode
    return f"{name} is {value}; the dump does not say, and --given {name}=... does"


def _view_assumption(call: Rebuilt, calls: Sequence[Rebuilt]) -> str | None:
    x = call.tensors[X]
    if x.dense and all(each.tensors[X].shape == x.shape for each in calls):
        return None
    return f"x is {list(x.shape)} with the strides {list(x.strides)}"


def _shapes(evidence: Evidence, read: StoredTensor | None) -> tuple[list[Shape], bool]:
    """The shapes that x can have had, and whether the dump or the user shows the true one."""
    given = given_shape(evidence, X) or given_shape(evidence, Y)
    if given:
        return [given], True
    y, scale = evidence.outputs
    values, scales = element_count(y), element_count(scale)
    copies = [each for kernel in evidence.kernels for each in kernel.outputs]
    shown = [each.shape for each in (read, y, *copies, evidence.inputs[0]) if each and each.shape]
    shown = [shape for shape in shown if prod(shape) == values]
    if scale.shape and len(scale.shape) > 1:
        for shape in shown:
            if scale_shape(shape) == scale.shape:
                return [shape], True
            _require_modelled_blocks(shape, scale.shape)
    # Under a flat scale, the first axis of a square x would fit as well as the last.
    fitting = [shape for shape in shown if len(shape) > 1 and prod(scale_shape(shape)) == scales]
    if fitting:
        return fitting[:1], False
    if values == scales * BLOCK and values % PAIR == 0:  # Every K then gives the same bytes.
        return [(values // PAIR, PAIR)], False
    sizes = (k for k in divisors(values) if values // k * 2 * ceil_div(k, PAIR) == scales)
    shapes: list[Shape] = [(values // k, k) for k in sizes]
    if shapes:
        return shapes, False
    raise CannotRebuild(
        f"{values:,} values and {scales:,} scales do not fit blocks of 32. Another blocksize is "
        f"not modelled; if a tensor is a slice, {view_advice(X)}"
    )


def _require_modelled_blocks(shape: Shape, scales: Shape) -> None:
    for axis, size in product(reversed(range(len(shape))), BLOCK_SIZES):
        if scale_shape(shape, axis, size) == scales:
            raise CannotRebuild(
                f"x is {list(shape)} and mxscaleOut is {list(scales)}, as for axis {axis} and "
                f"blocksize {size}; only blocks of 32 along the last axis are modelled"
            )


def _calls(evidence: Evidence, shape: Shape, read: StoredTensor | None) -> list[Rebuilt]:
    """The call with each view of x that has this shape. `read` is the input of its kernel."""
    (passed,), (y, scale) = evidence.inputs, evidence.outputs
    outputs = {
        Y: view_of(evidence, y, Y, shape),
        SCALE: view_of(evidence, scale, SCALE, scale_shape(shape)),
    }

    x, filled = find_input(evidence, X, shape, passed, read)
    views = [x]
    if _may_be_strided(evidence, read, shape) and not has_given_view(evidence, X):
        views = [*strided_views(x), x]
    return [
        Rebuilt(
            tensors={X: view, **outputs},
            attrs={"dstType": outputs[Y].dtype.number},
            inputs=used_inputs([X], filled),
            outputs=[Y, SCALE],
            filled=filled,
        )
        for view in views
    ]


def _may_be_strided(evidence: Evidence, read: StoredTensor | None, shape: Shape) -> bool:
    """Whether the dump has a sign that x was not dense, and does not show what was read."""
    if read is not None or f"{X}.strides" in evidence.given:
        return False
    was_gathered = any(not kernel.name.startswith(KERNEL) for kernel in evidence.kernels)
    return was_gathered or element_count(evidence.inputs[0]) != prod(shape)
