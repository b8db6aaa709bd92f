"""Runs a call on the model, and keeps what each of its kernels read and wrote."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from davsim.compare import Expected, Writers
from davsim.model import Array, Bytes, Descriptor, DType, Finding
from davsim.runtime import ErrorBound, Kernel, Mover, Observer, Operand, Outcome, Tensor, Window
from davsim.trace import Tiling


@dataclass(frozen=True, eq=False, kw_only=True)
class Launch:
    """One kernel of an expected call, with its operands as an L0 dump would show them."""

    name: str
    inputs: tuple[Expected, ...]
    """Only the bytes that it reads."""
    outputs: tuple[Expected, ...]
    shown: Descriptor
    """Its first output as a dump describes it. This tells apart launches that have one name."""
    tiling: Tiling | None = None
    kernel: Kernel | None = None
    copy_of: Callable[[Bytes], Expected] | None = None
    """For a copy of a reference value: the exact output, given the bytes that the device copied."""


@dataclass(frozen=True)
class ModelRun:
    """A call that has run on the model."""

    outcome: Outcome
    launches: tuple[Launch, ...]
    bounds: Mapping[str, Callable[[], ErrorBound | None]]
    """By name, the tensors that hold a reference value, and how to get its error bound."""

    def output(self, name: str) -> Expected:
        """Return one output as the expected side of a comparison."""
        tensor = self.outcome.outputs[name]
        return Expected(
            name=name,
            descriptor=tensor.descriptor,
            load=tensor.raw,
            unwritten=tensor.unwritten,
            exact=name not in self.bounds,
            bound=self.bounds.get(name),
            writers=partial(_writers, self.outcome.plan.launches, name, 0),
        )


class LaunchLog(Observer):
    """Records the launches of one call, with the bytes that each read and wrote.

    Give it as an observer to a `Device` that makes one call. `run` then returns the result.
    """

    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self._bounds: dict[str, Callable[[], ErrorBound | None]] = {}
        self._inputs: tuple[Expected, ...] = ()
        self._sources: list[Expected] = []

    def call_started(self, outcome: Outcome) -> None:
        """Note whether the op is exact, and which launches are planned."""
        self._exact = outcome.op.exact
        self._to_come = list(outcome.plan.launches)

    def launching(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        """Keep a kernel's inputs before it runs."""
        shown = [each for each in kernel.dumped_inputs if each is not kernel.output]
        self._inputs = tuple(self._expected(_as_read(each), tensors) for each in shown)
        self._sources = [self._expected(_as_bytes(each), tensors) for each in kernel.inputs]

    def launched(
        self, kernel: Kernel, tensors: Mapping[str, Tensor], warnings: Sequence[Finding]
    ) -> None:
        """Record a launch, and note whether its output is a reference value.

        A kernel that only moves a reference value passes its error bound on.
        """
        del self._to_come[0]
        target = kernel.output.tensor
        source = kernel.inputs[0].tensor if kernel.inputs else ""
        copies_reference = isinstance(kernel, Mover) and source in self._bounds
        if copies_reference:
            self._bounds[target] = self._bounds[source]
        elif not (self._exact or isinstance(kernel, Mover)):
            self._bounds[target] = partial(_error_bound, kernel, self._sources)
        if kernel.dump_name is None:
            return
        writers = partial(_writers, [kernel], target, kernel.output.start)
        output = replace(self._expected(kernel.dumped_output, tensors), writers=writers)
        launch = Launch(
            name=kernel.name,
            inputs=self._inputs,
            outputs=(output,),
            shown=output.descriptor,
            tiling=kernel.tiling,
            kernel=kernel,
            copy_of=partial(_copied, kernel, output) if copies_reference else None,
        )
        self._launches.append(launch)

    def run(self, outcome: Outcome) -> ModelRun:
        """Return the call's outcome together with the recorded launches."""
        return ModelRun(outcome, tuple(self._launches), self._bounds)

    def _expected(self, operand: Operand, tensors: Mapping[str, Tensor]) -> Expected:
        """Return an operand, as it is now, as the expected side of a comparison."""
        window = Window.of(operand, tensors)
        load: Callable[[], Bytes] = window.read
        memory = window.tensor.allocation
        if any(tensors[each.output.tensor].allocation is memory for each in self._to_come):
            load = window.read().copy().view  # A later launch may change these bytes.
        return Expected(
            name=operand.tensor,
            descriptor=operand.descriptor.replace(offset=0),
            load=load,
            unwritten=window.unwritten,
            exact=operand.tensor not in self._bounds,
            bound=self._bounds.get(operand.tensor),
        )


def covering(descriptor: Descriptor, size: int) -> Descriptor:
    """Describe the first `size` bytes of a storage. A part of a storage is described as flat."""
    if size >= descriptor.nbytes:
        return descriptor.replace(offset=0)
    return Descriptor.of(descriptor.dtype, (size * 8 // descriptor.dtype.bits,))


def _as_read(operand: Operand) -> Operand:
    """Return an operand that is described by only the bytes that the kernel reads."""
    return operand._replace(descriptor=covering(operand.descriptor, operand.size))


def _as_bytes(operand: Operand) -> Operand:
    """Return an operand that is described as plain bytes."""
    return operand._replace(descriptor=Descriptor.of(DType.UINT8, (operand.size,)))


def _error_bound(kernel: Kernel, sources: Sequence[Expected]) -> ErrorBound | None:
    """Ask a kernel for the error bound of its output, given its inputs."""
    return kernel.error_bound([each.load() for each in sources if each.load])


def _copied(kernel: Kernel, output: Expected, source: Bytes) -> Expected:
    """Return the exact output of a copy kernel that reads `source`.

    If `source` is too short, or the kernel has more inputs, the model's own `output` is returned.
    """
    assert output.load is not None
    size = kernel.inputs[0].size
    if source.size < size or len(kernel.inputs) > 1:
        return output
    storage = output.load().copy()
    kernel.run([source[:size]], storage[: kernel.output.size])
    return replace(output, load=storage.view, exact=True, bound=None)


def _writers(kernels: Sequence[Kernel], tensor: str, start: int, at: Array) -> Writers:
    """Find the launch, core and thread that last wrote each byte `start + at` of a tensor.

    A step is the index of a launch. What is unknown is -1.
    """
    step, core, thread = np.full((3, at.size), -1, np.int64)
    for index, kernel in enumerate(kernels):
        offsets = at + start - kernel.output.start
        inside = np.flatnonzero((offsets >= 0) & (offsets < kernel.output.size))
        if kernel.output.tensor == tensor and inside.size:
            origin = kernel.provenance(offsets[inside])
            step[inside[origin.written]] = index
            for column, values in ((core, origin.core), (thread, origin.thread)):
                column[inside[origin.written]] = -1 if values is None else values[origin.written]
    return Writers(step, core, thread, {index: each.name for index, each in enumerate(kernels)})
