"""A TransQuantParam, from its dump, which has neither the views nor roundMode."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from davsim import Bytes, CannotRebuild, Doubt, Evidence, Rebuilt, Shape, StoredTensor
from davsim_ops.quant.views import (
    count,
    find_kernel,
    flags_for,
    given_shape,
    has_given_view,
    view_of,
    view_read_by_kernel,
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
    place = find_kernel(evidence, TransQuantParam.name)
    _, read, written = ("", (), ()) if place is None else evidence.kernels[place]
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
    filled = {} if evidence.inputs else dict(zip(names, read, strict=True))
    for place, name in enumerate(names):
        if not read or name in filled or has_given_view(evidence, name):
            tensors[name] = view_of(evidence, inputs[place], name, shapes[name])
        elif view := view_read_by_kernel(evidence, name, shapes[name], inputs[place], read[place]):
            tensors[name] = view
        else:
            tensors[name] = view_of(evidence, read[place], name, shapes[name])
            filled[name] = read[place]
    doubts = {}
    if not read and not has_given_view(evidence, "scale"):
        reason = f"the words are in another order, as from a transposed scale; {flags_for('scale')}"
        doubts["out"] = Doubt(reason, explanation=_same_scales)
    return Rebuilt(
        tensors=tensors,
        inputs=[None if name in filled else name for name in names[: len(evidence.inputs)]],
        outputs=["out"] if evidence.outputs else [],
        filled=filled,
        doubts=doubts,
    )


def _shapes(
    evidence: Evidence, inputs: Sequence[StoredTensor], out: StoredTensor
) -> dict[str, Shape]:
    """Views that give as many words as out has. An offset repeats along the scale's rows."""
    counts = dict(zip(_INPUTS, map(count, inputs), strict=False)) | {"out": count(out)}
    given = {name: shape for name in counts if (shape := given_shape(evidence, name))}
    counts |= {name: int(np.prod(shape)) for name, shape in given.items()}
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
            + flags_for(*counts)
        )
    return shapes | given


def _same_scales(expected: Bytes, actual: Bytes) -> bool:
    """Whether two outputs hold the same scales in another order, with the same first one."""
    wanted, found = (each.view(np.uint32)[::2] for each in (expected, actual))
    moved = wanted[0] == found[0] and not np.array_equal(wanted, found)
    return bool(moved and np.array_equal(np.sort(wanted), np.sort(found)))
