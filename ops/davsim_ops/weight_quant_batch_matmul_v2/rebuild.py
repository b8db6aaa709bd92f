"""A call from its dump: each reading that the dump leaves open, with what sets it apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from davsim import CannotRebuild, Evidence, Op, Part, Rebuilt, StoredTensor
from davsim_ops.quant.views import count, find_kernel, flags_for

from .arguments import BIAS, CARRIERS, GROUP_SIZE, OFFSET, SCALE, WEIGHT, Arguments, X, Y
from .kernel import WeightQuantMatmul
from .links import parts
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


_CHOICES: tuple[tuple[Callable[[Arguments], object], Callable[[Arguments], str]], ...] = (
    (lambda a: a.m, _sizes),
    (lambda a: a.transposed, _transposition),
    (lambda a: OFFSET in a.given, _fourth_input),
    (lambda a: a.group, _group_size),
)
"""What a dump may leave open, and how to say which way a reading takes it."""


def rebuild(op: Op, evidence: Evidence) -> Rebuilt:
    """The call that a dump shows, from its L2 files, its L0 files or both."""
    kernel = _kernel_tensors(evidence)
    readings = Reader(op, evidence, kernel).readings()
    if not readings:
        raise CannotRebuild(_why_none(op, evidence, kernel))
    left_open = [say for of, say in _CHOICES if len({of(each.arguments) for each in readings}) > 1]
    calls = [_rebuilt(each, left_open) for each in readings]
    if not kernel:
        # In the last place, so that it speaks only where no reading fits.
        doubts = {Y: slice_doubt(op, evidence, readings[0])}
        calls[-1] = replace(calls[-1], doubts=doubts)
    return replace(calls[0], alternatives=calls[1:])


def _kernel_tensors(evidence: Evidence) -> Sequence[StoredTensor]:
    """The kernel's inputs and its output, if they can be those of the L2 files."""
    place = find_kernel(evidence, WeightQuantMatmul.name)
    if place is None and not evidence.inputs:
        raise CannotRebuild(
            f"the L0 files of {WeightQuantMatmul.name} must have its inputs and its output"
        )
    if place is None:
        return ()
    _, inputs, outputs = evidence.kernels[place]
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
    found = ", ".join(f"{each.dtype} {list(each.shape or (count(each),))}" for each in tensors)
    said = " with what --given says" if evidence.given else ""
    reason = f"no call that {op.name} accepts has the dumped tensors ({found}){said}"
    if kernel:
        return reason
    flags = flags_for(X, WEIGHT, SCALE, Y)
    return f'{reason}, so one may be a slice: {flags}, or set "dump_level" to "all"'


def _rebuilt(reading: Reading, left_open: Sequence[Callable[[Arguments], str]]) -> Rebuilt:
    a, passed, filled = reading
    return Rebuilt(
        tensors=a.given,
        attrs={GROUP_SIZE: a.group},
        inputs=[None if name in filled else name for name in passed if name != Y],
        outputs=[Y] if passed else [],
        filled=filled,
        assumption="; ".join(say(a) for say in left_open) or None,
        parts=_certain_parts(a, left_open),
    )


def _certain_parts(a: Arguments, left_open: Sequence[object]) -> dict[str, Part]:
    """A link convicts, so it must not rest on a choice among readings."""
    found = parts(a)
    if _fourth_input in left_open:
        found.pop(OFFSET, None)
    if _transposition in left_open or _sizes in left_open:
        found = {name: Part(part.kind) for name, part in found.items()}
    return found
