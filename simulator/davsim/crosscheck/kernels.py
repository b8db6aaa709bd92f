"""Compares each launch of a running call with the files that a device dumped for that kernel."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from davsim.compare import Expected, TensorComparison, Verdict, Writers, compare_tensor, overall
from davsim.files import DumpedCall, StoredTensor
from davsim.model import Array, Finding, name_key
from davsim.runtime import Kernel, Observer, Operand, Outcome, Tensor, Window, dumped_inputs

from .tiling import TilingField, compare_tiling

_DECORATION = re.compile(r"^te_|(AiCore)?(_[0-9a-f]{16,}.*)?$")


class KernelComparison(msgspec.Struct, frozen=True, kw_only=True):
    kernel: str
    path: str
    inputs: tuple[TensorComparison, ...] = ()
    outputs: tuple[TensorComparison, ...] = ()
    tiling: tuple[TilingField, ...] = ()

    @property
    def verdict(self) -> Verdict:
        differs = any(field.equal is False for field in self.tiling)
        return "different" if differs else overall(self.outputs)


def plain_name(dumped: str) -> str:
    """`ViewCopy` for `ViewCopyAiCore`, and for a binary's `ViewCopy_<hash>_high_performance`."""
    return _DECORATION.sub("", dumped)


def names_kernel(dumped: str | None, kernel: str) -> bool:
    """Whether a dump's name can mean this kernel: `PadV3AiCore` is a Pad."""
    name = name_key(plain_name(dumped or kernel))
    return any(each.endswith(name_key(kernel)) for each in (name, re.sub(r"v\d$", "", name)))


def sides(
    dumped: DumpedCall, outputs: int
) -> tuple[Sequence[StoredTensor], Sequence[StoredTensor]]:
    """Inputs and outputs. Where a kernel marks no direction, its last tensors are the outputs."""
    undirected = dumped.tensors("tensor")
    cut = len(undirected) if dumped.tensors("output") else max(0, len(undirected) - outputs)
    return dumped.tensors("input") + undirected[:cut], dumped.tensors("output") + undirected[cut:]


def fits(dumped: DumpedCall, kernel: str, input_size: int, output_size: int) -> bool:
    """Whether a dumped kernel has a launch's name, and the size of its output or its last input."""
    inputs, outputs = sides(dumped, 1)
    pairs = [(each, output_size) for each in outputs[:1]] + [(e, input_size) for e in inputs[-1:]]
    agrees = any(size in (stored.size, stored.used_size) for stored, size in pairs)
    return agrees and names_kernel(dumped.name, kernel)


def _writers(kernels: Sequence[Kernel], tensor: str, start: int, at: Array) -> Writers:
    """Who last wrote the bytes `start + at` of a tensor. The steps count the launches."""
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


def expected_output(outcome: Outcome, name: str) -> Expected:
    """An output of a call that has just run, as one side of a comparison."""
    tensor = outcome.outputs[name]
    return Expected(
        name=name,
        descriptor=tensor.descriptor,
        load=tensor.raw,
        unwritten=tensor.unwritten,
        exact=outcome.op.exact,
        writers=partial(_writers, outcome.plan.launches, name, 0),
    )


def compare_quickly(
    expected: Expected, actual: StoredTensor, start: int = 0, picture: bool = False
) -> TensorComparison:
    """Most tensors of a dump agree, so only one that differs is worth a diagnosis."""
    result = compare_tensor(expected, actual, start=start, diagnose=False)
    if result.verdict != "different":
        return result
    result = compare_tensor(expected, actual, start=start, picture=picture)
    # There is no trace here for a step to refer to.
    return result.replace(first=result.first and msgspec.structs.replace(result.first, step=None))


class KernelCheck(Observer):
    """Pairs launches with dumped kernels in order. `unpaired` keeps those that no launch fits."""

    def __init__(self, dumped: Iterable[DumpedCall], exact: bool = True) -> None:
        self.unpaired = list(dumped)
        self.results: list[KernelComparison] = []
        self._exact = exact
        self._partner: DumpedCall | None = None
        self._inputs: tuple[TensorComparison, ...] = ()

    def launching(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        operands = dumped_inputs(kernel)
        sizes = (operands[-1].descriptor.nbytes if operands else 0, kernel.output.descriptor.nbytes)
        candidates = (each for each in self.unpaired if fits(each, kernel.name, *sizes))
        self._partner = next(candidates, None) if kernel.dump_name else None
        if self._partner is not None:
            self.unpaired = [each for each in self.unpaired if each is not self._partner]
            found, _ = sides(self._partner, 1)
            pairs = zip(operands, found, strict=True) if len(found) == len(operands) else ()
            self._inputs = tuple(
                compare_tensor(_expected(operand, tensors), stored, diagnose=False)
                for operand, stored in pairs
            )

    def launched(
        self, kernel: Kernel, tensors: Mapping[str, Tensor], warnings: Sequence[Finding]
    ) -> None:
        if (partner := self._partner) is None:
            return
        writers = partial(_writers, [kernel], kernel.output.tensor, kernel.output.start)
        expected = replace(_expected(kernel.output, tensors), writers=writers, exact=self._exact)
        data = next(iter(partner.tensors("tiling")), None)
        self.results.append(
            KernelComparison(
                kernel=kernel.name,
                path=partner.label,
                inputs=self._inputs,
                outputs=tuple(compare_quickly(expected, each) for each in sides(partner, 1)[1][:1]),
                tiling=compare_tiling(kernel, data, partner.origin.tiling_keys),
            )
        )


def _expected(operand: Operand, tensors: Mapping[str, Tensor]) -> Expected:
    window = Window.of(operand, tensors)
    descriptor = operand.descriptor.replace(offset=0)
    return Expected(
        name=operand.tensor, descriptor=descriptor, load=window.read, unwritten=window.unwritten
    )
