"""The expected side: calls from a trace or from a run of the model, and what files hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

from davsim.compare import Expected, labels_agree
from davsim.compare.labels import stated_shape
from davsim.files import DumpedCall, StoredTensor, storage_for
from davsim.model import Bytes, Descriptor, DType, Format, InputError, Ranges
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
    source: DumpedCall | None = None
    """The files of a call that comes from a dump. Such a call has exactly one partner."""
    title: str = ""
    """What goes before the names of the tensors in those files."""
    traced: TracedCall | None = None
    """The records of a call that comes from a trace."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """What the user says about files that do not say it themselves."""

    dtype: str | None = None
    shape: Iterable[int] | str | None = None
    format: str | None = None
    c0_axis: int | None = None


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
        traced=call,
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
        shown=shown.descriptor,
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


def from_files(dumped: DumpedCall, title: str, other: DumpedCall | None = None) -> ExpectedCall:
    """A dumped call as it stands. A dtype that it lacks is taken from the `other` dump of it."""
    pairs = zip(_every_tensor(dumped), _every_tensor(other or dumped), strict=False)
    partners = {id(ours): theirs for ours, theirs in pairs if ours.dtype is None}

    def as_it_stands(stored: StoredTensor) -> Expected:
        partner = partners.get(id(stored))
        if stored.misshapen:  # Its header still counts, but a payload that is cut is no reference.
            shape = stated_shape(stored)
            size = stored.dtype.nbytes(prod(shape)) if stored.dtype and shape else stored.size
            stored = replace(stored, shape=shape, size=size, load=None)
        return from_stored(f"{title}/{stored.name}", stored, partner, Description())

    def launch(kernel: DumpedCall) -> Launch:
        outputs = tuple(map(as_it_stands, kernel.sides()[1]))
        return Launch(
            name=plain_name(kernel.name or ""),
            inputs=tuple(map(as_it_stands, kernel.sources)),
            outputs=outputs,
            shown=outputs[0].descriptor if outputs else Descriptor.of(DType.UINT8, (0,)),
        )

    inputs, outputs = dumped.sides()
    return ExpectedCall(
        op=op_of(dumped),
        label=dumped.label,
        inputs={f"#{place}": as_it_stands(each) for place, each in enumerate(inputs)},
        outputs={f"#{place}": as_it_stands(each) for place, each in enumerate(outputs)},
        launches=[launch(kernel) for kernel in dumped.kernels],
        digests=frozenset(dumped.input_digests),
        source=dumped,
        title=title,
    )


def _every_tensor(dumped: DumpedCall) -> list[StoredTensor]:
    """The outputs come first, since a dump may have no inputs."""
    parts = (dumped, *dumped.kernels)
    return [each for side in (1, 0) for part in parts for each in part.sides()[side]]


def from_stored(
    name: str, stored: StoredTensor, partner: StoredTensor | None, said: Description
) -> Expected:
    """A file's tensor as the expected side."""
    tensor = _described(stored, partner, said)
    load = stored.load and partial(_storage, stored, tensor)
    return Expected(name=name, descriptor=tensor, load=load, checksum=stored.digest)


def _storage(stored: StoredTensor, tensor: Descriptor) -> Bytes:
    """A dump's payload is the storage, whatever its label, and may be longer than that."""
    dumped = stored.format is not None and not stored.logical and stored.widened_from is None
    if dumped and stored.size >= tensor.nbytes and tensor.format is stored.format:
        return stored.payload()[: tensor.nbytes]
    return storage_for(stored, tensor)


def _described(stored: StoredTensor, partner: StoredTensor | None, said: Description) -> Descriptor:
    """The descriptor from the flags, the file and its partner, or else plain bytes."""
    dtype: DType | str | None = said.dtype or stored.widened_from or stored.dtype
    shape, format = said.shape, said.format
    if partner and partner.dtype and not said.dtype:
        if dtype is None and stored.size == partner.size:
            stored = replace(partner, path=stored.path, name=stored.name, load=stored.load)
            dtype = partner.dtype
        elif partner.dtype.native is None and _may_hold(stored, partner.dtype):
            dtype = partner.dtype
    unsaid = (said.dtype, shape, format) == (None, None, None)
    if unsaid and (dtype is None or not DType.parse(dtype).bits):
        return Descriptor.of(DType.UINT8, (stored.size,), format=stored.format or Format.ND)
    if dtype is not None and shape is None and stored.shape is None:
        if format is not None and Format.parse(format).private:
            raise InputError(f"{stored.label} does not record its shape: give --shape")
        shape = (stored.size * 8 // max(1, DType.parse(dtype).bits),)
    tensor = stored.descriptor(dtype, shape, format)
    if unsaid and stored.format is not None and tensor.nbytes > stored.size:
        # A fractal tag on a storage that has no fractals.
        as_stated = tensor.replace(storage_shape=tensor.shape, c0_axis=None)
        if as_stated.nbytes <= stored.size:
            return as_stated
        return Descriptor.of(DType.UINT8, (stored.size,), format=stored.format)
    if format is None and partner and _is_storage_of(partner, tensor):
        tensor = partner.descriptor(tensor.dtype, tensor.shape)  # Values against a device's NZ.
        return _with_axis(tensor, said.c0_axis, True)
    return _with_axis(tensor, said.c0_axis, len(stored.shape or ()) >= 4)


def _may_hold(stored: StoredTensor, dtype: DType) -> bool:
    """Whether a file has another label only because NumPy lacks this dtype."""
    converted = stored.role != "tensor" and stored.format is None and not stored.logical
    return labels_agree(dtype, stored) or (
        converted and stored.dtype in (DType.FLOAT, DType.DOUBLE)
    )


def _is_storage_of(dumped: StoredTensor, values: Descriptor) -> bool:
    is_nz = dumped.format is not None and dumped.format.is_nz and not dumped.logical
    return is_nz and not values.format.private and len(dumped.shape or ()) == values.rank + 2


def _with_axis(tensor: Descriptor, axis: int | None, keep_storage: bool) -> Descriptor:
    """Only tags with a width in their name are used both ways round, so only they need asking."""
    known = tensor.c0_axis or tensor.shape == tensor.storage_shape
    axis = axis or (-1 if tensor.format is Format.FRACTAL_NZ and not known else None)
    if axis is None or not tensor.format.is_nz:
        return tensor
    return tensor.replace(c0_axis=axis) if keep_storage else tensor.as_nz(tensor.format, axis)
