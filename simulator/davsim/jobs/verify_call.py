"""Verifies one call: runs it again from the inputs in a dump, and compares the outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec

from davsim.compare import TensorComparison, not_compared, overall
from davsim.crosscheck.kernels import (
    KernelCheck,
    KernelComparison,
    compare_quickly,
    expected_output,
    sides,
)
from davsim.crosscheck.tiling import TilingField, compare_tiling, on_any_soc
from davsim.files import DumpedCall, StoredTensor
from davsim.model import DavsimError, Descriptor, Soc
from davsim.runtime import CannotRebuild, Device, Evidence, Observer, Op, Outcome, Rebuilt, Tensor
from davsim.trace import safe_name

from .exit_status import ExitStatus
from .inspect import Placement
from .run import LaunchSummary

CallVerdict = Literal["match", "close", "mismatch", "skipped"]

DUMP_MODE_ADVICE = 'set "dump_mode" to "all" in the dump configuration'
NO_L0_FILES = 'the dump has no L0 files, so no kernel is checked alone: set "dump_level" to "all"'
_AFTER_FAULT = "memory was dumped after a fault, so outputs may be partly written or read as zeros"


@dataclass(frozen=True, kw_only=True)
class Settings:
    soc: Soc | None = None
    """None when the user named none: the default stands in, and its cores are only assumed."""
    op: str | None = None
    """The op of the dumps that name none."""
    given: Mapping[str, str] = field(default_factory=dict)
    traces: Path | None = None
    """Where to keep a trace of each mismatch."""
    pictures: bool = False


class VerifiedCall(msgspec.Struct, frozen=True, kw_only=True):
    op: str | None
    id: str | None = None
    """The case, for a call from a kit."""
    path: str
    verdict: CallVerdict
    reason: str | None = None
    tensors: tuple[TensorComparison, ...] = ()
    not_compared: tuple[str, ...] = ()
    tiling: tuple[TilingField, ...] = ()
    kernels: tuple[KernelComparison, ...] = ()
    """From the L0 files of an aclnn call."""
    launches: tuple[LaunchSummary, ...] = ()
    """The model's."""
    memory: tuple[Placement, ...] = ()
    """Where the dump says that the tensors lay."""
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    soc: str | None = None
    soc_assumed: bool = False
    synthetic: bool = False
    """davsim wrote the dump, so a match says nothing about a device."""
    trace: str | None = None

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.of_verdict(self.verdict)

    def replace(self, **fields: Any) -> "VerifiedCall":
        return msgspec.structs.replace(self, **fields)


def skipped(op: str | None, dumped: DumpedCall, reason: str) -> VerifiedCall:
    synthetic = dumped.origin.synthetic
    return VerifiedCall(
        op=op, path=dumped.label, verdict="skipped", reason=reason, synthetic=synthetic
    )


def verify_call(op: Op, dumped: DumpedCall, settings: Settings, guessed: bool) -> VerifiedCall:
    """`guessed` says that the kernel's name only resembles the op's."""
    try:
        run = _Run.of(op, dumped, settings)
        result = run.result(guessed)
    except DavsimError as error:
        return skipped(op.name, dumped, str(error))
    if result.verdict != "mismatch" or settings.traces is None:
        return result
    identity = f"{Path(dumped.label).absolute()} {dumped.origin.time}".encode(errors="replace")
    name = f"{Path(dumped.label).name[:100]}-{sha256(identity).hexdigest()[:8]}"
    run.execute([], trace := settings.traces / safe_name(name))
    return result.replace(trace=str(trace))


@dataclass(frozen=True)
class _Run:
    op: Op
    dumped: DumpedCall
    settings: Settings
    evidence: Evidence
    rebuilt: Rebuilt
    outputs: Sequence[StoredTensor]

    @classmethod
    def of(cls, op: Op, dumped: DumpedCall, settings: Settings) -> "_Run":
        inputs, outputs = sides(dumped, len(op.outputs))
        if dumped.unreadable:
            raise CannotRebuild(dumped.unreadable[0].message)
        if absent := next((each for each in inputs or outputs[:1] if each.load is None), None):
            raise CannotRebuild(f"{absent.path.name}: {absent.name}: {absent.note}")
        if not (inputs and outputs):
            raise CannotRebuild(_lack_of_a_side(dumped, "outputs" if inputs else "inputs"))
        soc = Soc.named(settings.soc)
        evidence = Evidence.of(inputs, outputs, dumped.kernels, soc, settings.given)
        if dumped.tensors("tensor"):
            evidence.assumptions.append("no direction is dumped, so the last tensor is the output")
        rebuilt = op.rebuild(evidence)
        for name, stored in zip(rebuilt.inputs, inputs, strict=True):
            if dumped.origin.after_fault and name in op.inputs and not stored.payload().any():
                raise CannotRebuild(
                    f"{name} is all zeros, which is also how an exception dump shows memory that "
                    "it could not read, so it proves nothing"
                )
        return cls(op, dumped, settings, evidence, rebuilt, outputs)

    def execute(self, observers: Sequence[Observer], trace: Path | None = None) -> Outcome:
        filled = dict(zip(self.rebuilt.inputs, self.evidence.inputs, strict=True))

        def place(name: str, descriptor: Descriptor) -> Tensor:
            tensor, start = device.empty(descriptor), self._start(descriptor)
            if stored := filled.get(name):
                tensor.allocation.host_write(start, stored.payload()[: descriptor.nbytes - start])
            return tensor

        given = {k: v for k, v in self.settings.given.items() if k in self.op.attributes}
        with Device(self.evidence.soc, trace, observers=observers) as device:
            attrs = {**self.rebuilt.attrs, **given}
            outcome = device.attempt(self.op, self.rebuilt.tensors, attrs, place)
        if not outcome.plan.runs:
            raise CannotRebuild(f"the model does not run this call: {outcome.plan.why_not}")
        return outcome

    def result(self, guessed: bool) -> VerifiedCall:
        dumped, check = self.dumped, KernelCheck(self.dumped.kernels, self.op.exact)
        outcome = self.execute([check])
        pairs = list(zip(self.rebuilt.outputs, self.outputs, strict=True))
        tensors = [self._compare(outcome, name, stored) for name, stored in pairs]
        # An output that is cut off or in doubt leaves the call open; a never-written one does not.
        open_questions = [
            f"{name}: {stored.note if stored.load is None else tensor.notes[0]}"
            for (name, stored), tensor in zip(pairs, tensors, strict=True)
            if tensor.verdict == "not_compared"
            and (stored.load is None or name in self.rebuilt.doubts)
        ]
        kernels = (*check.results, *self._by_address(outcome, check.unpaired))
        if overall(tensors) != "different":
            tensors += [
                each.replace(name=f"{each.name} after {kernel.kernel}")
                for kernel in kernels
                for each in kernel.outputs
                if each.verdict == "different"
            ]
        tiling = self._tiling(outcome, guessed)
        guess = [f"kernel {dumped.name} is {self.op.name}"] if guessed else []
        verdict, reason = verdict_of(tensors, tiling, dumped.damage + open_questions)
        return VerifiedCall(
            op=self.op.name,
            path=dumped.label,
            verdict=verdict,
            reason=reason,
            tensors=tuple(tensors),
            not_compared=tuple(each.name for each in tensors if each.verdict == "not_compared"),
            tiling=tiling,
            kernels=kernels,
            launches=tuple(map(LaunchSummary.of, outcome.plan.launches)),
            memory=self._placements(),
            assumptions=(*guess, *self.evidence.assumptions),
            notes=tuple(self._notes(outcome, kernels)),
            soc=self.evidence.soc.name,
            soc_assumed=self.settings.soc is None,
            synthetic=dumped.origin.synthetic,
        )

    def _placements(self) -> tuple[Placement, ...]:
        names = (*self.rebuilt.inputs, *self.rebuilt.outputs)
        entries = zip(names, (*self.evidence.inputs, *self.outputs), strict=True)
        return tuple(
            Placement(name, stored.address, stored.size)
            for name, stored in entries
            if name and stored.address
        )

    def _start(self, descriptor: Descriptor) -> int:
        offset = descriptor.byte_offset if self.dumped.from_view_offset else 0
        return min(max(0, offset), descriptor.nbytes)

    def _compare(self, outcome: Outcome, name: str, stored: StoredTensor) -> TensorComparison:
        tensor, doubt = outcome.outputs[name], self.rebuilt.doubts.get(name)
        descriptor, start = tensor.descriptor, self._start(tensor.descriptor)
        expected = expected_output(outcome, name)
        if name in self.rebuilt.stand_ins:
            expected = replace(expected, descriptor=descriptor.as_dense(descriptor.storage_shape))
        if doubt:
            expected = replace(expected, writers=None)
        is_misshapen = stored.dtype and stored.shape is None and stored.size < descriptor.nbytes
        if stored.load and is_misshapen:
            raise CannotRebuild(f"{stored.label}: {stored.note}")
        result = compare_quickly(expected, stored, start, self.settings.pictures)
        if doubt and result.differing_bytes and doubt.explains(tensor.raw(), stored):
            return not_compared(name, doubt.reason)
        return result

    def _by_address(self, outcome: Outcome, dumped: Sequence[DumpedCall]) -> list[KernelComparison]:
        """Kernels that the rebuilt call does not launch, where they wrote one of its outputs."""
        outputs = zip(self.rebuilt.outputs, self.outputs, strict=True)
        names = {(each.address, each.size): name for name, each in outputs}
        last = {
            name: (kernel, stored)
            for kernel in dumped
            for stored in kernel.tensors("output")
            if stored.address and (name := names.get((stored.address, stored.size)))
        }
        return [
            KernelComparison(
                kernel=kernel.name or "",
                path=kernel.label,
                outputs=(self._compare(outcome, name, stored),),
            )
            for name, (kernel, stored) in last.items()
        ]

    def _tiling(self, outcome: Outcome, guessed: bool) -> tuple[TilingField, ...]:
        data, keys = self.dumped.tensors("tiling"), self.dumped.origin.tiling_keys
        if len(outcome.plan.launches) != 1 or not (data or keys):
            return ()
        (kernel,) = outcome.plan.launches
        fields = compare_tiling(kernel, data[0] if data else None, keys)
        if guessed:
            return tuple(each.unjudged("the kernel may have another tiling") for each in fields)
        return fields if self.settings.soc else on_any_soc(fields, self.op, outcome.call, kernel)

    def _notes(self, outcome: Outcome, kernels: Sequence[KernelComparison]) -> Iterator[str]:
        dumped, plan = self.dumped, outcome.plan
        if dumped.origin.after_fault:
            yield _AFTER_FAULT
        if dumped.is_aclnn and not dumped.kernels and any(k.dump_name for k in plan.launches):
            yield NO_L0_FILES
        yield from (f"{file.path.name}: {text}" for file in dumped.files for text in file.warnings)
        yield from (f"{defect.rule}: {defect.message}" for defect in plan.defects)
        for kernel in kernels:
            for each in kernel.inputs:
                if each.verdict == "different":
                    yield f"{kernel.kernel} was fed other bytes of {each.name} than the model's"


def _lack_of_a_side(dumped: DumpedCall, side: str) -> str:
    if dumped.origin.after_fault:
        return f"the dump holds no {side}"
    return f"the dump holds no {side}: {DUMP_MODE_ADVICE}, and synchronise before the dump ends"


def verdict_of(
    tensors: Sequence[TensorComparison], tiling: Sequence[TilingField], obstacles: Sequence[str]
) -> tuple[CallVerdict, str | None]:
    differing = [each.name for each in tensors if each.verdict == "different"]
    differing += [f"tiling {each.name}" for each in tiling if each.equal is False]
    if differing:
        return "mismatch", f"{', '.join(differing)} differ{'s' * (len(differing) == 1)}"
    if obstacles or overall(tensors) == "not_compared":
        return "skipped", obstacles[0] if obstacles else "no written byte could be compared"
    return ("close" if overall(tensors) == "close" else "match"), None
