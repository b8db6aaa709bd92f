"""Expected calls from a dump alone: the op rebuilds the call, and the model runs it again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path

from davsim.compare import Expected
from davsim.files import DumpedCall, StoredTensor
from davsim.model import Bytes, Descriptor, InputError, Soc
from davsim.runtime import CannotRebuild, Device, Evidence, Op, Rebuilt, Tensor

from .expected import ExpectedCall, from_run
from .launches import LaunchLog, ModelRun
from .names import names_kernel

DUMP_MODE_ADVICE = 'set "dump_mode" to "all" in the dump configuration'


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user says about a comparison, and how much of a report is wanted."""

    soc: Soc | None = None
    """None when the user named none: the default stands in, and its cores are only assumed."""
    op: str | None = None
    """The op of the dumps that name none."""
    given: Mapping[str, str] = field(default_factory=dict)
    rtol: float = 0.0
    atol: float = 0.0
    whole_calls: bool = True
    """False where the user names files, each of which may hold only a part of a call."""
    diagnose: bool = True
    """False where only the verdict is wanted, and no fault need be named."""
    pictures: bool = False
    blind_spots: bool = False
    """Whether a tensor that agrees also says which faults its shape would have hidden."""

    def __post_init__(self) -> None:
        for flag, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            if not 0 <= value < inf:
                raise InputError(
                    f"{flag} must be a finite number that is not negative, not {value}"
                )

    def quick(self) -> "Options":
        """Return the options without pictures and blind spots, which only a report needs."""
        return replace(self, pictures=False, blind_spots=False)


@dataclass(frozen=True)
class RebuiltCall:
    """One reading of a dumped call, ready to run.

    A dump does not record every view and attribute, so it may fit several calls. Each is a reading.
    """

    op: Op
    dumped: DumpedCall
    evidence: Evidence
    rebuilt: Rebuilt

    @property
    def assumptions(self) -> list[str]:
        """What all readings take for granted, and then what this one adds."""
        if self.rebuilt.assumption:
            return [*self.evidence.assumptions, self.rebuilt.assumption]
        return self.evidence.assumptions

    @property
    def sources(self) -> dict[str, StoredTensor]:
        """By parameter, the dumped bytes that fill it."""
        pairs = zip(self.rebuilt.inputs, self.evidence.inputs, strict=True)
        return {name: stored for name, stored in pairs if name} | dict(self.rebuilt.filled)

    def run(self, trace: Path | None = None) -> ModelRun:
        """Run the call on the model with the dumped inputs, and record a `trace` if one is named.

        Raises `CannotRebuild` if the model refuses the call, faults, or does not model it.
        """
        sources, log = self.sources, LaunchLog()

        def place(name: str, descriptor: Descriptor) -> Tensor:
            tensor, start = device.empty(descriptor), self.dumped.start_of(descriptor)
            if name in sources:
                data = sources[name].payload()[: descriptor.nbytes - start]
                tensor.allocation.host_write(start, data)
            return tensor

        given = {k: v for k, v in self.evidence.given.items() if k in self.op.attributes}
        with Device(self.evidence.soc, trace, observers=[log]) as device:
            attrs = {**self.rebuilt.attrs, **given}
            outcome = device.attempt(self.op, self.rebuilt.tensors, attrs, place)
        if not outcome.plan.runs:
            raise CannotRebuild(f"the model does not run this call: {outcome.plan.why_not}")
        return log.run(outcome)

    def unchecked(self, run: ModelRun) -> list[str]:
        """List what this reading takes from the dump, and so cannot check against it."""
        return [*self._replaced_inputs(), *self.rebuilt.unchecked, *_wrong_format_tags(run)]

    def _replaced_inputs(self) -> Iterator[str]:
        """Give a reason for each input that is taken from an L0 file in place of the L2 file."""
        if None not in self.rebuilt.inputs:
            return
        written = [each for kernel in self.dumped.kernels for each in kernel.sides()[1]]
        for name, read in self.rebuilt.filled.items():
            if self.op.writes(name):
                continue
            if any(_is_same_tensor(each, read) for each in written):
                yield (
                    f"{name} is what the kernel read; to check how it was gathered, add --given "
                    f"{name}.shape=..., and {name}.strides if not row-major"
                )
            else:
                yield f"the kernel read other bytes than {name}, and no kernel wrote them"

    def may_replace(self, first: ModelRun) -> bool:
        """Whether this reading may take the place of the `first`, which the dump contradicts.

        A reading with a reservation may do so only if that explains the difference.
        """
        reservation = self.rebuilt.reservation
        if reservation is None or reservation.explanation is None:
            return True
        result = _first_reference_value(first)
        name = next(each.name for each in first.launches if each.outputs[0] is result)
        kernels = [each for each in self.dumped.kernels if names_kernel(each.name, name)]
        # The kernel's own output is dense, so it is preferred to the call's.
        stored = [each for part in (*kernels, self.dumped) for each in part.sides()[1]]
        wanted, found = _bytes_of(result), stored[0].payload()
        return found.size < wanted.size or reservation.explanation(wanted, found)

    def open_question(self, run: ModelRun, first: ModelRun) -> str | None:
        """Return the reason to leave the call open, if this reading fits only by comparing less.

        That is so if it differs from the `first` reading only in bytes that it leaves unwritten.
        """
        if self.rebuilt.reservation is None:
            return None
        ours, theirs = _first_reference_value(run), _first_reference_value(first)
        differs = _bytes_of(ours) != _bytes_of(theirs)
        is_told_apart = (differs & ~ours.unwritten.mask(differs.size)).any()
        return None if is_told_apart else self.rebuilt.reservation.reason

    def expected(self, run: ModelRun) -> ExpectedCall:
        """Turn the model's run of this reading into the call that the dump is compared with."""
        call = from_run(run, self.rebuilt.outputs or None)
        outputs = dict(call.outputs)
        for name in self.rebuilt.stand_ins & outputs.keys():
            view = outputs[name].descriptor
            outputs[name] = replace(outputs[name], descriptor=view.as_dense(view.storage_shape))
        for name, doubt in self.rebuilt.doubts.items():
            if doubt.before:  # The device wrote it with a kernel that the model does not launch.
                outputs[name] = replace(outputs[name], writers=None)
        return replace(call, outputs=outputs, doubts=self.rebuilt.doubts)


def _is_same_tensor(written: StoredTensor, read: StoredTensor) -> bool:
    """Whether two dumped tensors have one address, or the same bytes if an address is unknown."""
    if written.address and read.address:
        return written.address == read.address
    return written.sha256() == read.sha256()


def _wrong_format_tags(run: ModelRun) -> Iterator[str]:
    """Give a reason for each output that is tagged as tiled, although nothing makes it so.

    Some ops accept such a tag, so the dump does not show who is at fault.
    """
    op, call, plan = run.outcome.op, run.outcome.call, run.outcome.plan
    input_tags = {each.format for name, each in call.tensors.items() if not op.writes(name)}
    for name, tensor in run.outcome.outputs.items():
        tag = tensor.descriptor.format
        # A data flow has rules of its own for the tags of its outputs.
        is_laid_out = name in plan.c0_axes or plan.flow is not None
        is_copied = tag in input_tags and name not in run.bounds
        if tag.private and not (is_laid_out or is_copied):
            yield (
                f"{name} is tagged {tag}, and nothing lays its bytes out so: either the caller "
                "passed it so, which is accepted but wrong, or the header is wrong"
            )


def _first_reference_value(run: ModelRun) -> Expected:
    """Return the first output of a call's kernels that is a reference value, and not exact."""
    return next(each.outputs[0] for each in run.launches if not each.outputs[0].exact)


def _bytes_of(tensor: Expected) -> Bytes:
    """Return the bytes of a tensor that the model has computed."""
    assert tensor.load is not None
    return tensor.load()


def from_dump(op: Op, dumped: DumpedCall, options: Options) -> Iterator[RebuiltCall]:
    """Yield each reading of a dumped call, the likeliest first.

    Raises `CannotRebuild` if the dump lacks what the op needs to rebuild the call.
    """
    inputs, outputs = dumped.sides(len(op.outputs))
    _require_bytes(dumped, inputs, outputs)
    evidence = Evidence.of(inputs, outputs, dumped.kernels, Soc.named(options.soc), options.given)
    if dumped.tensors("tensor"):
        evidence.assumptions.append("no direction is dumped, so the last tensor is the output")
    try:
        first = op.rebuild(evidence)
    except CannotRebuild as error:
        if dumped.files:
            raise
        raise CannotRebuild(f"the call has no L2 files, and without them {error}") from None
    for rebuilt in (first, *first.alternatives):
        call = RebuiltCall(op, dumped, evidence, rebuilt)
        for name, stored in call.sources.items():
            if dumped.origin.after_fault and not op.writes(name) and not stored.payload().any():
                raise CannotRebuild(blank_after_fault(name))
        yield call


def blank_after_fault(name: str) -> str:
    """Return the reason why an input of zeros in an exception dump is skipped."""
    return (
        f"{name} is all zeros, which is also how an exception dump shows memory that it could "
        "not read, so it proves nothing"
    )


def lack_of(side: str, dumped: DumpedCall) -> str:
    """Return the reason to give when a dump lacks one `side` of a call: inputs or outputs."""
    if dumped.origin.after_fault:
        return f"the dump holds no {side}"
    return f"the dump holds no {side}: {DUMP_MODE_ADVICE}, and synchronise before the dump ends"


def _require_bytes(
    dumped: DumpedCall, inputs: Sequence[StoredTensor], outputs: Sequence[StoredTensor]
) -> None:
    """Raise `CannotRebuild` for an unreadable file, an input with no bytes, or a missing side."""
    if dumped.unreadable:
        raise CannotRebuild(dumped.unreadable[0].message)
    for each in inputs or outputs[:1]:
        if each.load is None:
            raise CannotRebuild(f"{each.path.name}: {each.name}: {each.note}")
    if dumped.files and not (inputs and outputs):
        raise CannotRebuild(lack_of("outputs" if inputs else "inputs", dumped))
