"""An InplaceCopy, from its dump. Its kernels show whether there were strides, but not which."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

import numpy as np

from davsim import (
    Bytes,
    CannotRebuild,
    Descriptor,
    Doubt,
    DType,
    Evidence,
    Rebuilt,
    Shape,
    StoredTensor,
    pack,
    row_major,
    unpack,
)
from davsim_ops.quant.views import (
    content_before,
    element_count,
    given_shape,
    has_given_view,
    strided_views,
    view_advice,
    view_of,
)

from .kernel import OUT_OF_RANGE, BroadcastTo, convert

_DENSE_KERNELS = ("Cast", "TensorMove")
_SCATTERS = ("ViewCopy", "Transpose")
_MOST_GUESSES = 32
_UNKNOWN_VIEWS = (
    "the dump has no views, and a slice or strides may explain the output; "
    + view_advice("src", "selfRef")
)


def rebuild(evidence: Evidence) -> Rebuilt:
    """The call that a dump shows. Where a guess at its views does not fit, it is skipped."""
    src, dst, inputs = _arguments(evidence)
    call = Rebuilt(
        tensors={},
        inputs=inputs,
        outputs=["selfRef"] if evidence.outputs else [],
        filled={} if inputs else {"src": src},
    )
    before = content_before(evidence, dst)
    if before and "selfRef" not in inputs:
        call = replace(call, filled={**call.filled, "selfRef": before})
    if has_given_view(evidence, "src") or has_given_view(evidence, "selfRef"):
        readings = [replace(call, tensors=_given_views(evidence, src, dst))]
    elif not any(_moves(kernel.name) for kernel in evidence.kernels):
        readings = [_dense(evidence, call, src, dst)]
    else:
        readings = _strided(evidence, call, src, dst)
    readings += _out_of_range(readings[0], src)
    return replace(readings[0], alternatives=readings[1:])


def _arguments(evidence: Evidence) -> tuple[StoredTensor, StoredTensor, list[str]]:
    """Find src and selfRef, and name the L2 inputs. They may list selfRef too, as it was before."""
    if evidence.inputs:
        names = ["src"] if len(evidence.inputs) == 1 else ["selfRef", "src"]
        evidence.require(len(names), 1)
        return evidence.inputs[-1], evidence.outputs[0], names
    kernels = evidence.kernels
    if not (kernels and kernels[0].inputs and kernels[-1].outputs):
        raise CannotRebuild("its kernels must have their inputs and their outputs")
    return kernels[0].inputs[-1], kernels[-1].outputs[0], []


def _given_views(evidence: Evidence, src: StoredTensor, dst: StoredTensor) -> dict[str, Descriptor]:
    """The views that the user gave. One tensor's shape serves the other too, if that fits it."""
    shape = given_shape(evidence, "selfRef") or given_shape(evidence, "src") or dst.shape or ()
    src_shape = shape if element_count(src) >= prod(shape) else src.shape or ()
    return {
        "src": view_of(evidence, src, "src", src_shape),
        "selfRef": view_of(evidence, dst, "selfRef", shape),
    }


def _flat(
    evidence: Evidence, call: Rebuilt, src: StoredTensor, dst: StoredTensor, size: int
) -> Rebuilt:
    """The copy of the first `size` elements. Any row-major shape gives the same bytes."""
    if size > min(element_count(src), element_count(dst)):
        raise CannotRebuild(
            f"src has {element_count(src):,} elements and selfRef {element_count(dst):,}, so the "
            f"copy is a broadcast or a slice; {view_advice('src', 'selfRef')}"
        )
    tensors = {
        "src": view_of(evidence, src, "src", (size,)),
        "selfRef": view_of(evidence, dst, "selfRef", (size,)),
    }
    stand_ins = frozenset(["selfRef"] if size == element_count(dst) else [])
    return replace(call, tensors=tensors, stand_ins=stand_ins)


def _doubted(call: Rebuilt, fits: Callable[[DType, Bytes, Bytes], bool]) -> Rebuilt:
    """Leave a call's verdict open if `fits` holds of the expected and the actual bytes."""
    doubt = Doubt(_UNKNOWN_VIEWS, explanation=partial(fits, call.tensors["selfRef"].dtype))
    return replace(call, doubts={"selfRef": doubt})


def _dense(evidence: Evidence, call: Rebuilt, src: StoredTensor, dst: StoredTensor) -> Rebuilt:
    """A copy that no kernel shows to be strided. Any kernel at all shows its size."""
    moved = [
        element_count(each)
        for kernel in evidence.kernels
        for each in kernel.inputs + kernel.outputs
    ]
    call = _flat(evidence, call, src, dst, min(moved, default=element_count(dst)))
    if moved:
        return call
    evidence.assumptions.append("src and selfRef of a copy are row-major")
    return _doubted(
        call, _many_moved if element_count(src) == element_count(dst) else _first_agrees
    )


def _first_agrees(dtype: DType, expected: Bytes, actual: Bytes) -> bool:
    """Whether the first element is right. A dump starts there, so no view can move it."""
    return bool(unpack(expected, dtype)[0] == unpack(actual, dtype)[0])


def _many_moved(dtype: DType, expected: Bytes, actual: Bytes) -> bool:
    """Whether several elements differ, but not the first. A lone one is likelier a fault."""
    wrong = np.count_nonzero(unpack(expected, dtype) != unpack(actual, dtype))
    return bool(wrong > 1) and _first_agrees(dtype, expected, actual)


def _reordered(dtype: DType, expected: Bytes, actual: Bytes) -> bool:
    """Whether only the order differs, as it does for a view that covers its whole storage."""
    wanted, found = (np.sort(unpack(each, dtype)) for each in (expected, actual))
    return np.array_equal(wanted, found) and _first_agrees(dtype, expected, actual)


def _strided(
    evidence: Evidence, call: Rebuilt, src: StoredTensor, dst: StoredTensor
) -> list[Rebuilt]:
    """The readings of a strided copy: the usual views, and last the case of any other view.

    The last kernel shows the shape.
    """
    last = evidence.kernels[-1]
    scatters = last.name.startswith(_SCATTERS)
    dense_side = last.inputs[-1:] if scatters else last.outputs
    shape = dense_side[0].shape if dense_side else None
    if not shape or 0 in shape:
        raise CannotRebuild(_UNKNOWN_VIEWS)
    target = _reshaped(evidence.describe(dst, "selfRef"), shape)
    source = _reshaped(evidence.describe(src, "src"), shape)
    moving = [kernel.name for kernel in evidence.kernels if _moves(kernel.name)]
    broadcasts = [name for name in moving if name.startswith(BroadcastTo.name)]
    sources = _broadcast_sources(source) if broadcasts else [source, *strided_views(source)]
    targets = strided_views(target) if scatters else [target]
    guesses = [
        replace(
            call,
            tensors={"src": src_view, "selfRef": dst_view},
            assumption=f"src is {src_view}, and selfRef is {dst_view}",
        )
        for src_view, dst_view in product(sources, targets)
        if src_view.in_bounds and dst_view.in_bounds
    ][:_MOST_GUESSES]
    if guesses and broadcasts == moving:
        return guesses  # There are no strides, and every broadcast is among them.
    return [*guesses, _any_view(evidence, call, src, dst, prod(shape))]


def _any_view(
    evidence: Evidence, call: Rebuilt, src: StoredTensor, dst: StoredTensor, size: int
) -> Rebuilt:
    """Judge only what holds for any strides: a dense kernel's own work, and which values arrive."""
    fits = _reordered if element_count(src) == element_count(dst) == size else _first_agrees
    dense = [each for each in evidence.kernels if not _moves(each.name) and each.inputs]
    if dense:
        src = dense[0].inputs[0]
        call = _with_source(call, src)
    return _doubted(_flat(evidence, call, src, dst, size), fits)


def _with_source(call: Rebuilt, src: StoredTensor) -> Rebuilt:
    """Run a call on other bytes than those of its dumped src."""
    inputs = [None if name == "src" else name for name in call.inputs]
    return replace(call, inputs=inputs, filled={**call.filled, "src": src})


def _moves(kernel: str) -> bool:
    """Whether a kernel changes the order or the number of the elements."""
    return not kernel.startswith(_DENSE_KERNELS)


def _reshaped(tensor: Descriptor, shape: Shape) -> Descriptor:
    return tensor.replace(shape=shape, strides=row_major(shape))


def _broadcast_sources(source: Descriptor) -> Iterator[Descriptor]:
    """Yield the views of the whole storage that broadcast to the shape of `source`."""
    if source.storage_numel < source.numel:
        for shape in product(*({size, 1} for size in source.shape[:8])):
            if prod(shape) == source.storage_numel:
                yield _reshaped(source, shape)


def _out_of_range(call: Rebuilt, src: StoredTensor) -> Iterator[Rebuilt]:
    """If values do not fit the new dtype, yield the reading in which they may become anything."""
    source, target = call.tensors["src"], call.tensors["selfRef"]
    is_cast = source.dtype is not target.dtype and min(source.dtype.bits, target.dtype.bits) >= 8
    if not (is_cast and source.dense and target.dense and source.shape == target.shape):
        return
    values = unpack(src.payload(), source.dtype)[: source.numel]
    codes, lost = convert(values, source.dtype, target.dtype)
    if not lost.any():
        return
    cast, start = pack(codes, target.dtype), target.offset

    def only_those_differ(expected: Bytes, actual: Bytes) -> bool:
        wanted, found = unpack(expected, target.dtype)[start:], unpack(actual, target.dtype)
        return not ((wanted[: lost.size] != found[: lost.size]) & ~lost).any()

    reason = f"{OUT_OF_RANGE}: what a device makes of values that do not fit is not known"
    yield replace(
        _with_source(call, replace(src, load=lambda: cast, size=cast.size)),
        tensors={"src": Descriptor.of(target.dtype, source.shape), "selfRef": target},
        doubts={"selfRef": Doubt(reason, explanation=only_those_differ)},
    )
