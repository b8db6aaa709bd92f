"""A matmul, from its dump: each reading of its tensors becomes a call that can be run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from davsim import (
    CannotRebuild,
    Descriptor,
    Doubt,
    Evidence,
    Rebuilt,
    Shape,
    StoredTensor,
)
from davsim_ops.quant.operands import counts_as_transposed
from davsim_ops.quant.outputs import readings_of_output, transposed_output_doubt
from davsim_ops.quant.views import (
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

from ..kernel import KERNELS
from ..modes import INT8_TC, WEIGHT_NZ, Flags
from .readings import Reading, accepted, best, name_tensors, with_assumptions, with_sizes

_SIZES_ADVICE = view_advice("x1", "out")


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
    """Turns the dump of one call into readings, and those into calls."""

    evidence: Evidence
    op: str

    def kernel_readings(self) -> list[Reading]:
        """The ways to read the kernel's L0 files. These have the shapes that the kernel reads."""
        readings = []
        for name in KERNELS:
            kernel = find_kernel(self.evidence, name)
            if kernel is None:
                continue
            try:
                readings += name_tensors(self.op, kernel.inputs, kernel.outputs, name)
            except CannotRebuild:
                if not self.evidence.inputs:
                    raise  # Otherwise the checker holds the kernel against the call.
        sized = (each for reading in readings for each in with_sizes(reading))
        # WeightNz dumps the whole storage of yScale.
        fitting = [each for each in sized if set(each.misfits()) <= {"yScale"}]
        return best(accepted(fitting), Reading.count_same_shapes)

    def narrowed(self, readings: Sequence[Reading]) -> list[Reading]:
        """Keep the readings that agree best with the user, each with what it still assumes."""
        return with_assumptions(best(readings, self.count_agreements))

    def count_agreements(self, reading: Reading) -> int:
        """Count the views and the flags, of those that the user gave, that fit a reading."""
        agreements = 0
        for name, flag in zip(("x1", "x2"), reading.flags, strict=True):
            shape, is_inverted = reading.shapes[name], False
            if self.evidence.inputs and has_given_view(self.evidence, name):
                view = _given_view(self.evidence, name, shape)
                is_inverted = counts_as_transposed(view)
                normalised = view.T if is_inverted else view
                if normalised.shape == shape:
                    agreements += 1
            text = self.evidence.given.get(f"transpose{name.upper()}")
            if text is not None:
                given_flag = text.strip().lower() in ("true", "1")
                passed_flag = not flag if is_inverted else flag
                if given_flag == passed_flag:
                    agreements += 1
        return agreements

    def from_kernel(self, kernel: Reading) -> Rebuilt:
        """The call that has the kernel's dense operands as its arguments."""
        shapes = kernel.shapes
        views = {name: self.dense(kernel.tensors[name], name, shapes[name]) for name in shapes}
        filled = {name: each for name, each in kernel.tensors.items() if name != "out"}
        return replace(_call(kernel, views, inputs=[], outputs=[]), filled=filled)

    def dense(self, stored: StoredTensor, name: str, shape: Shape) -> Descriptor:
        """Describe a kernel's operand, which is row-major whatever the user gave."""
        return view_of(without_given(self.evidence), stored, name, shape)

    def from_arguments(self, kernels: Sequence[Reading]) -> list[Rebuilt]:
        """The call of the L2 files. Only the kernel's files can show a slice or strides."""
        every = name_tensors(self.op, self.evidence.inputs, self.evidence.outputs, None)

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
        """The calls of a dump with L2 and L0 files: one for each view that out can have had."""
        passed, shapes = call.tensors, call.shapes | kernel.shapes
        views, filled = {}, {}
        names = [name for name in passed if name != "out"]
        for name in names:
            if self.op == WEIGHT_NZ and name in ("x2", "yScale"):  # These are never gathered.
                views[name] = view_of(self.evidence, passed[name], name, shapes[name])
                continue
            read = kernel.tensors[name]
            view = argument_view(self.evidence, name, shapes[name], passed[name], read)
            if view is None:
                view, filled[name] = self.dense(read, name, shapes[name]), read
            views[name] = view
        views["out"] = view_of(self.evidence, passed["out"], "out", shapes["out"])
        inputs = used_inputs(names, filled)
        rebuilt = replace(_call(kernel, views, inputs, ["out"]), filled=filled, assumption=None)
        calls = readings_of_output(
            self.evidence, rebuilt, kernel.mode.kernel, kernel.tensors["out"]
        )
        return [
            replace(each, assumption=join_assumptions(kernel.note, each.assumption))
            for each in calls
        ]

    def without_kernel(self, every: Sequence[Reading]) -> list[Rebuilt]:
        """The calls of L2 files alone, whose element counts fit one M, K and N.

        A caller states the shape of a storage as it likes, so shapes only rank the readings.
        """
        sized = [each for reading in every for each in with_sizes(self.with_given_counts(reading))]
        fitting = [each for each in sized if not self.unknown_views(each)]
        if not fitting:
            raise self.slice_error(sized)
        ranked = sorted(accepted(fitting), key=Reading.count_same_shapes, reverse=True)
        readings = self.narrowed(ranked)
        calls = [self.from_counts(each) for each in readings]
        if _may_fit_by_chance(readings[0]) and not has_given_view(self.evidence, "x1"):
            reason = f"nothing confirms M, K and N, so a tensor may be a slice: {_SIZES_ADVICE}"
            calls += [replace(each, doubts={"out": Doubt(reason)}) for each in calls]
        return calls

    def with_given_counts(self, reading: Reading) -> Reading:
        """Take a reading's element counts from the shapes that the user gave."""
        counts = dict(reading.counts)
        for name in counts:
            shape = given_shape(self.evidence, name)
            if shape is not None and not (name == "x2" and self.op == WEIGHT_NZ):
                counts[name] = prod(shape)
        return replace(reading, counts=counts)

    def unknown_views(self, reading: Reading) -> list[str]:
        """The tensors whose size does not fit a reading, and whose view the user did not give."""
        return [name for name in reading.misfits() if not has_given_view(self.evidence, name)]

    def slice_error(self, readings: Sequence[Reading]) -> CannotRebuild:
        """The error for a dump that fits no reading. It names the flags that would help."""
        nearest = min(readings, key=lambda each: len(self.unknown_views(each)))
        flags = _SIZES_ADVICE
        if all(given_shape(self.evidence, name) for name in ("x1", "out")):
            flags = view_advice(*self.unknown_views(nearest))
        counts = ", ".join(
            f"{name} {element_count(each):,}" for name, each in nearest.tensors.items()
        )
        return CannotRebuild(
            f"the element counts ({counts}) fit no one M, K and N, so a tensor may be a slice: "
            f'{flags}, or set "dump_level" to "all"'
        )

    def from_counts(self, reading: Reading) -> Rebuilt:
        """The call in which each tensor fills its storage, unless the user gave its view."""
        passed, shapes = reading.tensors, reading.shapes
        views = {name: view_of(self.evidence, passed[name], name, shapes[name]) for name in passed}
        call = _call(reading, views, [name for name in passed if name != "out"], ["out"])
        if has_given_view(self.evidence, "out"):
            return call
        return replace(call, doubts={"out": transposed_output_doubt(views["out"])})


def _call(
    reading: Reading,
    views: dict[str, Descriptor],
    inputs: Sequence[str | None],
    outputs: Sequence[str],
) -> Rebuilt:
    if "yScale" in views:  # The dump does not show that it was INT64, which may have rows.
        flat = (views["yScale"].storage_numel,)
        views = views | {"yScale": views["yScale"].replace(storage_shape=flat)}
    attrs = reading.attrs(
        Flags(counts_as_transposed(views["x1"]), counts_as_transposed(views["x2"]))
    )
    return Rebuilt(
        tensors=views, attrs=attrs, inputs=inputs, outputs=outputs, assumption=reading.note
    )


def _given_view(evidence: Evidence, name: str, shape: Shape) -> Descriptor:
    stored = evidence.inputs[("x1", "x2").index(name)]
    return view_of(evidence, stored, name, shape)


def _is_call_of(call: Reading, kernel: Reading) -> bool:
    """Whether the call has the kernel's operands. It may also have a yScale that is dropped."""
    return call.tensors.keys() - {"yScale"} == kernel.tensors.keys() - {"yScale"}


def _count_same_addresses(kernel: Reading, call: Reading) -> int:
    return sum(each.address == call.tensors[name].address for name, each in kernel.tensors.items())


def _may_fit_by_chance(reading: Reading) -> bool:
    """Whether only three flat storages give M, K and N: there is one scale, and no bias."""
    has_one_scale = reading.mode is INT8_TC and reading.counts["x2Scale"] == 1
    return has_one_scale and "bias" not in reading.tensors and not reading.count_same_shapes()
