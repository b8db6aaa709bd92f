"""Expected calls: from a trace, from a run of the model, or from another dump's own bytes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from davsim.compare import Expected
from davsim.files import DumpedCall, StoredTensor
from davsim.model import Descriptor, Ranges
from davsim.runtime import Doubt, Kernel, KernelOp
from davsim.trace import Access, LaunchRecord, TracedCall

from .history import History
from .launches import Launch, ModelRun, covering
from .names import op_named, op_of, plain_name


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpectedCall:
    """One call as it should have gone, to be held against a dump of it."""

    op: str
    label: str
    """What a message calls it."""
    inputs: Mapping[str, Expected]
    """By parameter, in the order of a dump, without the null and empty ones."""
    outputs: Mapping[str, Expected]
    launches: Sequence[Launch] | None = None
    """None where they are unknown. The dumped kernels are then judged by the dump's own inputs."""
    rerun: Callable[[], Sequence[Launch] | None] | None = None
    """Gives the launches with their bytes, where `launches` has only digests."""
    digests: frozenset[str] = frozenset()
    """The SHA-256 of each input, by which a dumped call is known to be this one."""
    rewrites: Mapping[str, Descriptor] = field(default_factory=dict)
    """What phase one makes of the descriptors. CANN dumps after that."""
    doubts: Mapping[str, Doubt] = field(default_factory=dict)
    """For each output that may differ although the device is right: why."""
    group: str | None = None
    """Calls of one group, such as a weight's shards, are out of scope until one is dumped."""
    device: Path | None = None
    """The folder of a call that comes from a dump. Such a call has exactly one partner."""


def is_dumped(tensor: Descriptor) -> bool:
    """Whether a dump lists the tensor: it leaves empty ones out."""
    return bool(tensor.numel and tensor.nbytes)


def from_trace(history: History) -> list[ExpectedCall]:
    """One for each call of the trace. A call that leaves no dump has no tensors."""
    return [_traced(history, call) for call in history.trace.calls]


def _traced(history: History, call: TracedCall) -> ExpectedCall:
    planned = zip(call.launches, history.kernels(call), strict=False)
    launches = [_recorded(call, each, k) for each, k in planned if k is None or k.dump_name]
    has_files = launches or not isinstance(op_named(call.record.op), KernelOp)
    tensors = history.tensors_of(call) if call.result and has_files else []
    dumped = [each for each in tensors if is_dumped(each.state.descriptor)]
    reads = [read.sha256 for launch in call.launches for read in launch.reads]
    states = [state.sha256 for state in call.record.inputs.values() if state.sha256]
    return ExpectedCall(
        op=call.record.op,
        label=f"call {call.index} of the trace",
        inputs={each.name: history.expected(each) for each in dumped if not each.is_output},
        outputs={each.name: history.expected(each) for each in dumped if each.is_output},
        launches=launches,
        rerun=partial(_launches_again, history, call),
        digests=frozenset(reads + states),
        rewrites=history.plan(call).rewrites,
    )


def _launches_again(history: History, call: TracedCall) -> Sequence[Launch] | None:
    run = history.rerun(call)
    return run.launches if run else None


def _recorded(call: TracedCall, launch: LaunchRecord, kernel: Kernel | None) -> Launch:
    """A launch as far as its record tells: by the digests of what it read and wrote."""
    states = call.record.inputs | (call.result.outputs if call.result else {})

    def by_digest(access: Access) -> Expected:
        state = states.get(access.tensor)
        holes = Ranges.from_runs(state.unwritten if state else ())
        return Expected(
            name=access.tensor,
            descriptor=covering(access.descriptor, access.size),
            load=None,
            sha256=access.sha256,
            unwritten=holes.within(access.offset, access.offset + access.size),
            exact=call.record.exact or access.tensor in call.record.inputs,
        )

    shown = kernel.dumped_output if kernel else launch.writes[0]
    return Launch(
        name=launch.kernel,
        inputs=tuple(map(by_digest, launch.reads)),
        outputs=tuple(map(by_digest, launch.writes)),
        dumped_size=shown.descriptor.nbytes,
        tiling=launch.tiling,
        kernel=kernel,
    )


def from_run(run: ModelRun, outputs: Iterable[str] | None = None) -> ExpectedCall:
    """A call that the model has just run. Its inputs came from the device, so they are not judged.

    `outputs` are the names in the order of a dump; by default, all that a dump would list.
    """
    outcome = run.outcome
    if outputs is None:
        outputs = [name for name, each in outcome.outputs.items() if is_dumped(each.descriptor)]
    return ExpectedCall(
        op=outcome.op.name,
        label="the model",
        inputs={},
        outputs={name: run.output(name) for name in outputs},
        launches=run.launches,
        rewrites=outcome.plan.rewrites,
    )


def from_files(
    dumped: DumpedCall, title: str, expected: Callable[[StoredTensor], Expected]
) -> ExpectedCall:
    """A dumped call as it stands. `title` goes before the names of its tensors."""

    def named(tensors: Sequence[StoredTensor]) -> dict[str, Expected]:
        every = enumerate(map(expected, tensors))
        return {f"#{place}": replace(each, name=f"{title}/{each.name}") for place, each in every}

    def launch(kernel: DumpedCall) -> Launch:
        read, written = kernel.sides()
        # What an output held before its kernel ran is no part of the result.
        targets = {each.address for each in written if each.address}
        sources = [each for each in read if each.address not in targets or len(read) == 1]
        inputs, outputs = (tuple(named(side).values()) for side in (sources, written))
        size = outputs[0].descriptor.nbytes if outputs else 0
        name = plain_name(kernel.name or "")
        return Launch(name=name, inputs=inputs, outputs=outputs, dumped_size=size)

    inputs, outputs = dumped.sides()
    return ExpectedCall(
        op=op_of(dumped),
        label=dumped.label,
        inputs=named(inputs),
        outputs=named(outputs),
        launches=[launch(kernel) for kernel in dumped.kernels],
        digests=frozenset(dumped.input_digests),
        device=dumped.device,
    )
