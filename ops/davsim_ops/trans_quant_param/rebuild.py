"""A TransQuantParam, from its dump, which has neither the views nor roundMode."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from davsim import Bytes, CannotRebuild, Doubt, Evidence, Rebuilt, Shape, StoredTensor
from davsim_ops.quant.views import (
    KernelFiles,
    element_count,
    find_input,
    find_kernel,
    given_shape,
    has_given_view,
    used_inputs,
    view_advice,
    view_of,
)

from .kernel import TransQuantParam, quant_words

_INPUTS = ("scale", "offset")
_ROUND_MODE = "roundMode is {}; the dump does not say, and --given roundMode=... does"


def rebuild(evidence: Evidence, has_round_mode: bool) -> Rebuilt:
    """The call that a dump shows. Both values of an unknown roundMode are readings of it."""
    call = _call(evidence)
    if not has_round_mode or "roundMode" in evidence.given:
        return call
    stored = call.filled.get("scale") or evidence.inputs[0]
    scale = stored.payload()[: stored.size // 4 * 4].view(np.float32)
    if np.array_equal(quant_words(scale), quant_words(scale, round_mode=1)):
        return call
    first, second = (
        replace(call, attrs={"roundMode": mode}, assumption=_ROUND_MODE.format(mode))
        for mode in (0, 1)
    )
    return replace(first, alternatives=[second])


def _call(evidence: Evidence) -> Rebuilt:
    read, written = find_kernel(evidence, TransQuantParam.name) or KernelFiles((), ())
    inputs, outputs = evidence.inputs or read, evidence.outputs or written
    if len(inputs) not in (1, 2) or len(outputs) != 1:
        raise CannotRebuild(
            f"the dump lists {len(inputs)} inputs and {len(outputs)} outputs, "
            "where 1 or 2 and 1 are expected"
        )
    if len(read) != len(inputs):
        read, written = (), ()
    names = _INPUTS[: len(inputs)]
    shapes = _shapes(evidence, read or inputs, (written or outputs)[0])
    tensors = {"out": view_of(evidence, outputs[0], "out", shapes["out"])}
    kernel_inputs = dict(zip(names, read, strict=False))
    filled: dict[str, StoredTensor] = {}
    for name, stored in zip(names, inputs, strict=True):
        if evidence.inputs:
            view, taken = find_input(evidence, name, shapes[name], stored, kernel_inputs.get(name))
        else:
            view, taken = view_of(evidence, stored, name, shapes[name]), {name: stored}
        tensors[name] = view
        filled.update(taken)
    doubts = {}
    if not read and not has_given_view(evidence, "scale"):
        reason = (
            f"the words are in another order, as from a transposed scale; {view_advice('scale')}"
        )
        doubts["out"] = Doubt(reason, explanation=_same_scales)
    return Rebuilt(
        tensors=tensors,
        inputs=used_inputs(names, filled) if evidence.inputs else [],
        outputs=["out"] if evidence.outputs else [],
        filled=filled,
        doubts=doubts,
    )


def _shapes(
    evidence: Evidence, inputs: Sequence[StoredTensor], out: StoredTensor
) -> dict[str, Shape]:
    """Views that give as many words as out has. An offset repeats along the scale's rows."""
    counts = dict(zip(_INPUTS, map(element_count, inputs), strict=False)) | {
        "out": element_count(out)
    }
    given = {}
    for name in counts:
        shape = given_shape(evidence, name)
        if shape:
            given[name] = shape
            counts[name] = int(np.prod(shape))
    scales, offsets, words = counts["scale"], max(1, counts.get("offset", 1)), counts["out"]
    shapes: dict[str, Shape] = {name: (size,) for name, size in counts.items()}
    if scales == words and scales % offsets == 0:
        stored = inputs[0].shape or ()
        if offsets not in (1, scales):
            shapes |= {"scale": (scales // offsets, offsets), "offset": (1, offsets)}
        elif len(stored) == 2 and stored[0] * stored[1] == scales and offsets == 1:
            shapes["scale"] = stored
    elif (scales, offsets) != (1, words):
        found = ", ".join(f"{name} {size:,}" for name, size in counts.items())
        raise CannotRebuild(
            f"the element counts ({found}) do not fit, so a tensor may be a slice: "
            + view_advice(*counts)
        )
    return shapes | given


def _same_scales(expected: Bytes, actual: Bytes) -> bool:
    """Whether two outputs hold the same scales in another order, with the same first one."""
    wanted, found = (each.view(np.uint32)[::2] for each in (expected, actual))
    moved = wanted[0] == found[0] and not np.array_equal(wanted, found)
    return bool(moved and np.array_equal(np.sort(wanted), np.sort(found)))
