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
    """One call as it should have gone. A dumped call is compared with it."""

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
    """The descriptors that phase one rewrites, as they are afterwards. CANN dumps these."""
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
    """Return an expected call for each call of a trace. One that leaves no dump has no tensors."""
    return [_traced_call(history, call) for call in history.trace.calls]


def _traced_call(history: History, call: TracedCall) -> ExpectedCall:
    """Return what a dump of one traced call should show."""
    launches = []
    for record, kernel in zip(call.launches, history.kernels(call), strict=False):
        if kernel is None or kernel.dump_name:
            launches.append(_recorded_launch(call, record, kernel))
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
    """Run a traced call again to get its launches with their bytes. None if it cannot be run."""
    run = history.rerun(call)
    return run.launches if run else None


def _recorded_launch(call: TracedCall, launch: LaunchRecord, kernel: Kernel | None) -> Launch:
    """Turn a launch record into a `Launch` whose tensors are known only by their digests."""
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
    """Return a call that the model has just run as the expected call.

    It has no inputs: they came from the device, so they are not judged. `outputs` are the names in
    the order of a dump; by default, all that a dump would list.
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
    """Return a dumped call as the expected call, for a comparison of two dumps.

    A dtype that it lacks is taken from the `other` dump of it.
    """
    pairs = zip(_every_tensor(dumped), _every_tensor(other or dumped), strict=False)
    partners = {id(ours): theirs for ours, theirs in pairs if ours.dtype is None}

    def as_expected(stored: StoredTensor) -> Expected:
        partner = partners.get(id(stored))
        if stored.misshapen:  # Its header still counts, but a payload that is cut is no reference.
            shape = stated_shape(stored)
            size = stored.dtype.nbytes(prod(shape)) if stored.dtype and shape else stored.size
            stored = replace(stored, shape=shape, size=size, load=None)
        return from_stored(f"{title}/{stored.name}", stored, partner, Description())

    def launch(kernel: DumpedCall) -> Launch:
        outputs = tuple(map(as_expected, kernel.sides()[1]))
        return Launch(
            name=plain_name(kernel.name or ""),
            inputs=tuple(map(as_expected, kernel.sources)),
            outputs=outputs,
            shown=outputs[0].descriptor if outputs else Descriptor.of(DType.UINT8, (0,)),
        )

    inputs, outputs = dumped.sides()
    return ExpectedCall(
        op=op_of(dumped),
        label=dumped.label,
        inputs={f"#{place}": as_expected(each) for place, each in enumerate(inputs)},
        outputs={f"#{place}": as_expected(each) for place, each in enumerate(outputs)},
        launches=[launch(kernel) for kernel in dumped.kernels],
        digests=frozenset(dumped.input_digests),
        source=dumped,
        title=title,
    )


def _every_tensor(dumped: DumpedCall) -> list[StoredTensor]:
    """List the tensors of a call and its kernels, outputs first: a dump may have no inputs."""
    sides = [part.sides() for part in (dumped, *dumped.kernels)]
    all_inputs = [each for inputs, _ in sides for each in inputs]
    all_outputs = [each for _, outputs in sides for each in outputs]
    return all_outputs + all_inputs


def from_stored(
    name: str, stored: StoredTensor, partner: StoredTensor | None, said: Description
) -> Expected:
    """Return a file's tensor as the expected side. Its `partner` may complete its description."""
    tensor = _descriptor_of(stored, partner, said)
    load = partial(_storage, stored, tensor) if stored.load else None
    return Expected(name=name, descriptor=tensor, load=load, checksum=stored.digest)


def _storage(stored: StoredTensor, tensor: Descriptor) -> Bytes:
    """Return a file's tensor as the bytes of its storage.

    A dump's payload already is the storage, whatever its dtype, and may be longer than that.
    """
    dumped = stored.format is not None and not stored.logical and stored.widened_from is None
    if dumped and stored.size >= tensor.nbytes and tensor.format is stored.format:
        return stored.payload()[: tensor.nbytes]
    return storage_for(stored, tensor)


def _descriptor_of(
    stored: StoredTensor, partner: StoredTensor | None, said: Description
) -> Descriptor:
    """Work out the descriptor of a file's tensor from the user's flags, the file and its partner.

    If none of them gives a dtype, the tensor is plain bytes.
    """
    dtype: DType | str | None = said.dtype or stored.widened_from or stored.dtype
    shape, format = said.shape, said.format
    if partner and partner.dtype and not said.dtype:
        if dtype is None and stored.size == partner.size:
            stored = replace(partner, path=stored.path, name=stored.name, load=stored.load)
            dtype = partner.dtype
        elif partner.dtype.native is None and _may_hold(stored, partner.dtype):
            dtype = partner.dtype

    has_no_flags = said.dtype is None and shape is None and format is None
    if has_no_flags and (dtype is None or not DType.parse(dtype).bits):
        return _plain_bytes(stored)
    if dtype is not None and shape is None and stored.shape is None:
        if format is not None and Format.parse(format).private:
            raise InputError(f"{stored.label} does not record its shape: give --shape")
        shape = (stored.size * 8 // max(1, DType.parse(dtype).bits),)

    tensor = stored.descriptor(dtype, shape, format)
    if has_no_flags and stored.format is not None and tensor.nbytes > stored.size:
        # A fractal tag on a storage that has no fractals.
        as_stated = tensor.replace(storage_shape=tensor.shape, c0_axis=None)
        return as_stated if as_stated.nbytes <= stored.size else _plain_bytes(stored)
    if format is None and partner and _is_storage_of(partner, tensor):
        tensor = partner.descriptor(tensor.dtype, tensor.shape)  # Values against a device's NZ.
        return _with_c0_axis(tensor, said.c0_axis, keep_storage=True)
    return _with_c0_axis(tensor, said.c0_axis, keep_storage=len(stored.shape or ()) >= 4)


def _plain_bytes(stored: StoredTensor) -> Descriptor:
    """Describe a payload as a row of bytes, under its own format tag."""
    return Descriptor.of(DType.UINT8, (stored.size,), format=stored.format or Format.ND)


def _may_hold(stored: StoredTensor, dtype: DType) -> bool:
    """Whether a file may hold this dtype under another label, because NumPy lacks the dtype."""
    converted = stored.role != "tensor" and stored.format is None and not stored.logical
    return labels_agree(dtype, stored) or (
        converted and stored.dtype in (DType.FLOAT, DType.DOUBLE)
    )


def _is_storage_of(dumped: StoredTensor, values: Descriptor) -> bool:
    """Whether a dumped tensor can be the NZ storage of these plain values, by its tag and rank."""
    is_nz = dumped.format is not None and dumped.format.is_nz and not dumped.logical
    return is_nz and not values.format.private and len(dumped.shape or ()) == values.rank + 2


def _with_c0_axis(tensor: Descriptor, axis: int | None, keep_storage: bool) -> Descriptor:
    """Set the C0 axis of an NZ tensor to the one that the user gave.

    For FRACTAL_NZ the default is the last axis. Tags with a width in their name are used with
    either axis, so they have no default.
    """
    is_settled = tensor.c0_axis or tensor.shape == tensor.storage_shape
    if not axis and tensor.format is Format.FRACTAL_NZ and not is_settled:
        axis = -1
    if not axis or not tensor.format.is_nz:
        return tensor
    if keep_storage:
        return tensor.replace(c0_axis=axis)
    return tensor.as_nz(tensor.format, axis)
