"""A matmul, from its dump: each reading of its tensors becomes a call that can be run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from davsim import (
    Bytes,
    CannotRebuild,
    Descriptor,
    Doubt,
    Evidence,
    Rebuilt,
    Shape,
    StoredTensor,
    unpack,
)
from davsim_ops.quant.operands import swapped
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

from .kernel import KERNELS
from .modes import INT8_TC, WEIGHT_NZ, Flags
from .readings import Reading, accepted, best, named, told_apart, with_sizes

_FLAGS_FOR_SIZES = flags_for("x1", "out")


def rebuild(evidence: Evidence, op: str) -> Rebuilt:
    """The call that a dump shows. Where it leaves the flags open, each way is an alternative."""
    reader = _Reader(evidence, op)
    kernels = reader.kernel_readings()
    if evidence.inputs:
        calls = reader.from_arguments(kernels)
    elif kernels:
        calls = [reader.from_kernel(each) for each in reader.narrowed(kernels)]
    else:
        raise CannotRebuild(
            f"the L0 files of {' or '.join(KERNELS)} must have its inputs and its output, in sizes "
            "that fit one M, K and N"
        )
    return replace(calls[0], alternatives=calls[1:])


@dataclass(frozen=True)
class _Reader:
    evidence: Evidence
    op: str

    def kernel_readings(self) -> list[Reading]:
        """The ways to read the kernel's L0 files. These have the shapes that the kernel reads."""
        readings = []
        for name in KERNELS:
            place = find_kernel(self.evidence, name)
            if place is not None:
                _, inputs, outputs = self.evidence.kernels[place]
                try:
                    readings += named(self.op, inputs, outputs, name)
                except CannotRebuild:
                    if not self.evidence.inputs:
                        raise  # Otherwise the checker holds the kernel against the call.
        sized = (each for reading in readings for each in with_sizes(reading))
        # WeightNz dumps the whole storage of yScale.
        fitting = [each for each in sized if set(each.misfits()) <= {"yScale"}]
        return best(accepted(fitting), Reading.count_same_shapes)

    def narrowed(self, readings: Sequence[Reading]) -> list[Reading]:
        """Those that agree with what the user gives, each with what it still assumes."""
        return told_apart(best(readings, self.count_agreements))

    def count_agreements(self, reading: Reading) -> int:
        agreements = 0
        for name, flag in zip(("x1", "x2"), reading.flags, strict=True):
            shape, is_inverted = reading.shapes[name], False
            if self.evidence.inputs and has_given_view(self.evidence, name):
                view = _given_view(self.evidence, name, shape)
                is_inverted = swapped(view)
                agreements += (view.T if is_inverted else view).shape == shape
            said = self.evidence.given.get(f"transpose{name.upper()}")
            if said is not None:
                agreements += (said.strip().lower() in ("true", "1")) == (flag != is_inverted)
        return agreements

    def from_kernel(self, kernel: Reading) -> Rebuilt:
        """The call that has the kernel's dense operands as its arguments."""
        shapes = kernel.shapes
        views = {name: self.dense(kernel.tensors[name], name, shapes[name]) for name in shapes}
        filled = {name: each for name, each in kernel.tensors.items() if name != "out"}
        return replace(_call(kernel, views, inputs=[], outputs=[]), filled=filled)

    def dense(self, stored: StoredTensor, name: str, shape: Shape) -> Descriptor:
        """A kernel's operand. What the user gives is about the arguments, and not about this."""
        return view_of(replace(self.evidence, given={}), stored, name, shape)

    def from_arguments(self, kernels: Sequence[Reading]) -> list[Rebuilt]:
        """The call of the L2 files. Only the kernel's files can show a slice or strides."""
        every = named(self.op, self.evidence.inputs, self.evidence.outputs, None)

        def partner(kernel: Reading) -> Reading | None:
            alike = (each for each in every if each.mode is kernel.mode)
            return next((each for each in alike if _is_call_of(each, kernel)), None)

        paired = [each for each in kernels if partner(each)]
        if not paired:
            return self.without_kernel(every)
        paired = best(paired, lambda each: _count_same_addresses(each, partner(each) or each))
        return [
            call
            for kernel in self.narrowed(paired)
            for call in self.with_kernel(partner(kernel) or kernel, kernel)
        ]

    def with_kernel(self, call: Reading, kernel: Reading) -> list[Rebuilt]:
        passed, shapes, views, filled = call.tensors, call.shapes | kernel.shapes, {}, {}
        names = [name for name in passed if name != "out"]
        for name in names:
            is_read_in_place = self.op == WEIGHT_NZ and name in ("x2", "yScale")
            if is_read_in_place or has_given_view(self.evidence, name):
                views[name] = view_of(self.evidence, passed[name], name, shapes[name])
                continue
            read = kernel.tensors[name]
            view = view_read_by_kernel(self.evidence, name, shapes[name], passed[name], read)
            if view is None:
                view, filled[name] = self.dense(read, name, shapes[name]), read
            views[name] = view
        views["out"] = view_of(self.evidence, passed["out"], "out", shapes["out"])
        inputs = [None if name in filled else name for name in names]
        rebuilt = replace(_call(kernel, views, inputs, ["out"]), filled=filled, assumption=None)
        calls = with_each_out(self.evidence, rebuilt, kernel.mode.kernel, kernel.tensors["out"])
        return [replace(each, assumption=_joined(kernel.note, each.assumption)) for each in calls]

    def without_kernel(self, every: Sequence[Reading]) -> list[Rebuilt]:
        """A caller states the shape of a storage as it likes, so shapes only rank the readings."""
        sized = [each for reading in every for each in with_sizes(self.with_given_counts(reading))]
        fitting = [each for each in sized if not self.unknown_views(each)]
        if not fitting:
            raise self.slice_error(sized)
        ranked = sorted(accepted(fitting), key=Reading.count_same_shapes, reverse=True)
        readings = self.narrowed(ranked)
        calls = [self.from_counts(each) for each in readings]
        if _may_fit_by_chance(readings[0]) and not has_given_view(self.evidence, "x1"):
            reason = f"nothing confirms M, K and N, so a tensor may be a slice: {_FLAGS_FOR_SIZES}"
            calls += [replace(each, doubts={"out": Doubt(reason)}) for each in calls]
        return calls

    def with_given_counts(self, reading: Reading) -> Reading:
        counts = dict(reading.counts)
        for name in counts:
            shape = given_shape(self.evidence, name)
            if shape is not None and not (name == "x2" and self.op == WEIGHT_NZ):
                counts[name] = prod(shape)
        return replace(reading, counts=counts)

    def unknown_views(self, reading: Reading) -> list[str]:
        return [name for name in reading.misfits() if not has_given_view(self.evidence, name)]

    def slice_error(self, readings: Sequence[Reading]) -> CannotRebuild:
        nearest = min(readings, key=lambda each: len(self.unknown_views(each)))
        flags = _FLAGS_FOR_SIZES
        if all(given_shape(self.evidence, name) for name in ("x1", "out")):
            flags = flags_for(*self.unknown_views(nearest))
        counts = ", ".join(f"{name} {count(each):,}" for name, each in nearest.tensors.items())
        return CannotRebuild(
            f"the element counts ({counts}) fit no one M, K and N, so a tensor may be a slice: "
            f'{flags}, or set "dump_level" to "all"'
        )

    def from_counts(self, reading: Reading) -> Rebuilt:
        passed, shapes = reading.tensors, reading.shapes
        views = {name: view_of(self.evidence, passed[name], name, shapes[name]) for name in passed}
        call = _call(reading, views, [name for name in passed if name != "out"], ["out"])
        if has_given_view(self.evidence, "out"):
            return call
        reason = f"the output is the result transposed, as a view may be; {flags_for('out')}"
        doubt = Doubt(reason, explanation=partial(_transposed, views["out"]))
        return replace(call, doubts={"out": doubt})


def _call(
    reading: Reading,
    views: dict[str, Descriptor],
    inputs: Sequence[str | None],
    outputs: Sequence[str],
) -> Rebuilt:
    if "yScale" in views:  # The dump does not show that it was INT64, which may have rows.
        flat = (views["yScale"].storage_numel,)
        views = views | {"yScale": views["yScale"].replace(storage_shape=flat)}
    attrs = reading.attrs(Flags(swapped(views["x1"]), swapped(views["x2"])))
    return Rebuilt(
        tensors=views, attrs=attrs, inputs=inputs, outputs=outputs, assumption=reading.note
    )


def _given_view(evidence: Evidence, name: str, shape: Shape) -> Descriptor:
    stored = evidence.inputs[("x1", "x2").index(name)]
    return view_of(evidence, stored, name, shape)


def _joined(*notes: str | None) -> str | None:
    return "; ".join(filter(None, notes)) or None


def _is_call_of(call: Reading, kernel: Reading) -> bool:
    """Whether the call has the kernel's operands. It may also have a yScale that is dropped."""
    return call.tensors.keys() - {"yScale"} == kernel.tensors.keys() - {"yScale"}


def _count_same_addresses(kernel: Reading, call: Reading) -> int:
    return sum(each.address == call.tensors[name].address for name, each in kernel.tensors.items())


def _may_fit_by_chance(reading: Reading) -> bool:
    """With one scale and no bias, three flat storages are all that gives the three sizes."""
    has_one_scale = reading.mode is INT8_TC and reading.counts["x2Scale"] == 1
    return has_one_scale and "bias" not in reading.tensors and not reading.count_same_shapes()


def _transposed(out: Descriptor, expected: Bytes, actual: Bytes) -> bool:
    """Whether a payload is the result, stored column by column."""
    m, n = out.shape
    wanted, found = (values_of(unpack(each, out.dtype), out.dtype) for each in (expected, actual))
    if 1 in (m, n) or found.size != m * n:
        return False
    straight, turned = (
        np.count_nonzero(~np.isclose(each.ravel(), wanted, rtol=2**-6, atol=0, equal_nan=True))
        for each in (found, found.reshape(n, m).T)
    )
    return bool(turned < straight / 16)
