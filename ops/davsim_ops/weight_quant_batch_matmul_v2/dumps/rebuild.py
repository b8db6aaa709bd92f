"""A call from its dump: each reading that the dump leaves open, with what sets it apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from davsim import CannotRebuild, Evidence, Op, Part, Rebuilt, StoredTensor
from davsim_ops.quant.views import element_count, find_kernel, used_inputs, view_advice

from ..arguments import BIAS, CARRIERS, GROUP_SIZE, OFFSET, SCALE, WEIGHT, Arguments, X, Y
from ..kernel import WeightQuantMatmul
from ..links import parts
from .readings import Reader, Reading
from .slices import slice_doubt


def _sizes(a: Arguments) -> str:
    return f"M = {a.m}, K = {a.k} and N = {a.n} (--given x.shape={a.m}x{a.k})"


def _transposition(a: Arguments) -> str:
    strides = ",".join(map(str, a.given[WEIGHT].strides))
    state = "transposed" if a.transposed else "not transposed"
    return f"the weight is {state} (--given weight.strides={strides})"


def _fourth_input(a: Arguments) -> str:
    name = OFFSET if OFFSET in a.given else BIAS
    shape = "x".join(map(str, a[name].shape)) if name in a.given else ""
    return f"the fourth input is {name} (--given {name}.shape={shape})"


def _group_size(a: Arguments) -> str:
    return f"the group size is {a.group} (--given {GROUP_SIZE}={a.group})"


class _Choice(NamedTuple):
    """Something that a dump may leave open."""

    value: Callable[[Arguments], object]
    describe: Callable[[Arguments], str]
    """Says which value a reading takes, and which flag gives it."""


_SIZES = _Choice(lambda a: a.m, _sizes)
_TRANSPOSITION = _Choice(lambda a: a.transposed, _transposition)
_FOURTH_INPUT = _Choice(lambda a: OFFSET in a.given, _fourth_input)
_CHOICES = (_SIZES, _TRANSPOSITION, _FOURTH_INPUT, _Choice(lambda a: a.group, _group_size))


def rebuild(op: Op, evidence: Evidence) -> Rebuilt:
    """The call that a dump shows, from its L2 files, its L0 files or both."""
    kernel = _kernel_tensors(evidence)
    readings = Reader(op, evidence, kernel).readings()
    if not readings:
        raise CannotRebuild(_why_none(op, evidence, kernel))
    left_open = []
    for choice in _CHOICES:
        values = {choice.value(each.arguments) for each in readings}
        if len(values) > 1:
            left_open.append(choice)
    calls = [_rebuilt(each, left_open) for each in readings]
    if not kernel:
        # It goes on the last reading, so that it counts only if no reading fits.
        doubts = {Y: slice_doubt(op, evidence, readings[0])}
        calls[-1] = replace(calls[-1], doubts=doubts)
    return replace(calls[0], alternatives=calls[1:])


def _kernel_tensors(evidence: Evidence) -> Sequence[StoredTensor]:
    """The kernel's inputs and its output, if they can be those of the L2 files."""
    kernel = find_kernel(evidence, WeightQuantMatmul.name)
    if kernel is None and not evidence.inputs:
        raise CannotRebuild(
            f"the L0 files of {WeightQuantMatmul.name} must have its inputs and its output"
        )
    if kernel is None:
        return ()
    inputs, outputs = kernel
    if evidence.inputs and len(inputs) != len(evidence.inputs):
        return ()  # The checker holds the kernel against the call all the same.
    if len(evidence.inputs) > 1 and evidence.inputs[1].dtype in CARRIERS:
        passed, read = evidence.inputs[1].address, inputs[1].address
        if passed and read and read < passed:
            raise CannotRebuild(
                f"the kernel read the weight from {passed - read:,} bytes before its view, as "
                "upstream does with a slice of 32-bit words (weight-offset-misread)"
            )
    return (*inputs, outputs[0])


def _why_none(op: Op, evidence: Evidence, kernel: Sequence[StoredTensor]) -> str:
    tensors = kernel or (*evidence.inputs, *evidence.outputs)
    found = ", ".join(
        f"{each.dtype} {list(each.shape or (element_count(each),))}" for each in tensors
    )
    said = " with what --given says" if evidence.given else ""
    reason = f"no call that {op.name} accepts has the dumped tensors ({found}){said}"
    if kernel:
        return reason
    flags = view_advice(X, WEIGHT, SCALE, Y)
    return f'{reason}, so one may be a slice: {flags}, or set "dump_level" to "all"'


def _rebuilt(reading: Reading, left_open: Sequence[_Choice]) -> Rebuilt:
    a, passed, filled = reading
    return Rebuilt(
        tensors=a.given,
        attrs={GROUP_SIZE: a.group},
        inputs=used_inputs([name for name in passed if name != Y], filled),
        outputs=[Y] if passed else [],
        filled=filled,
        assumption="; ".join(choice.describe(a) for choice in left_open) or None,
        parts=_certain_parts(a, left_open),
    )


def _certain_parts(a: Arguments, left_open: Sequence[_Choice]) -> dict[str, Part]:
    """How the call reads its operands, as far as all readings agree.

    A link can make a call a mismatch, so it must not rest on a choice among readings.
    """
    found = parts(a)
    if _FOURTH_INPUT in left_open:
        found.pop(OFFSET, None)
    if _TRANSPOSITION in left_open or _SIZES in left_open:
        found = {name: Part(part.kind) for name, part in found.items()}
    return found
