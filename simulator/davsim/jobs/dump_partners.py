"""Finds, for each call of a trace, what a device or a framework dumped of it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from davsim.compare import labels_agree
from davsim.crosscheck.kernels import fits, sides
from davsim.files import DumpedCall, StoredTensor, TensorFile
from davsim.model import Descriptor, name_key
from davsim.trace import TensorState, TracedCall

Kind = Literal["call", "kernel", "kernel of another call", "tensors", "consumer"]
"""Best evidence first. `tensors` name no aclnn op, and a `consumer` takes a call's outputs."""

_CALLS_AHEAD = 32
"""How far a dump's calls may be out of the trace's order, where their inputs do not tell."""

_CONVERTED = re.compile(r"(.*)\.(?:input|output)\.(\d+)(?:\..*)?|(?:in|out)tensor(\d+).*")


@dataclass(frozen=True, eq=False)
class Partner:
    kind: Kind
    name: str | None
    label: str
    inputs: Sequence[StoredTensor] = ()
    outputs: Sequence[StoredTensor] = ()
    kernels: Sequence[DumpedCall] = ()
    dumped: DumpedCall | None = None

    @cached_property
    def device(self) -> Path:
        return Path(self.label).parent

    @cached_property
    def fed(self) -> list[str]:
        """The SHA-256 of each input that has bytes."""
        inputs = self.inputs or [t for each in self.kernels[:1] for t in sides(each, 1)[0][-1:]]
        return [digest for each in inputs if (digest := each.sha256())]

    def can_be(self, call: TracedCall) -> bool:
        if self.kind == "call":
            return self.name == call.record.op
        if self.kernels:
            return any(
                fits(
                    self.kernels[0], launch.kernel, read.descriptor.nbytes, write.descriptor.nbytes
                )
                for launch in call.launches
                for read, write in zip(launch.reads[-1:], launch.writes, strict=False)
            )
        has_first_input = not self.inputs or _holds_first(call.record.inputs, self.inputs)
        return has_first_input and _holds_first(call.record.outputs, self.outputs)

    def likeness(self, call: TracedCall) -> tuple[int, int, bool]:
        """The inputs with the call's bytes, the tensors of its sizes, and whether names agree."""
        record, known = call.record, _digests_read(call)
        sized = len(in_order(record.inputs, self.inputs) | in_order(record.outputs, self.outputs))
        op = name_key(record.op).removeprefix("aclnn").removeprefix("npu")
        named = op in name_key(self.name or "")
        return sum(digest in known for digest in self.fed), sized, named


def _holds_first(states: dict[str, TensorState], stored: Sequence[StoredTensor]) -> bool:
    first = next(iter(states.values()), None)
    return first is not None and any(_can_hold(each, first.descriptor) for each in stored)


def in_order(
    states: dict[str, TensorState], stored: Sequence[StoredTensor]
) -> dict[str, StoredTensor]:
    """Each tensor with the next stored one that can hold it."""
    found, waiting = {}, list(stored)
    for name, state in states.items():
        if match := next((each for each in waiting if _can_hold(each, state.descriptor)), None):
            found[name] = match
            waiting = [each for each in waiting if each is not match]
    return found


def _can_hold(stored: StoredTensor, tensor: Descriptor) -> bool:
    if not tensor.numel:
        return False
    if stored.used_size in (tensor.nbytes, tensor.dtype.nbytes(tensor.numel)):
        return labels_agree(tensor.dtype, stored)
    widened = stored.dtype is not tensor.dtype and tensor.dtype.native is None
    shapes = (tensor.shape, tensor.storage_shape, (tensor.numel,), (tensor.storage_numel,))
    return widened and not stored.logical and stored.shape in shapes


def partners_in(calls: Sequence[DumpedCall], files: Sequence[TensorFile]) -> list[Partner]:
    """`files` are those that belong to no dumped call."""
    found = []
    for call in sorted(calls, key=lambda call: (call.kernels or [call])[0].origin.time):
        # A file that was renamed still has the op's name in its header.
        op = call.name if call.is_aclnn else call.origin.op_name
        if op and (call.is_aclnn or op.startswith("aclnn")):
            inputs, outputs = call.tensors("input"), call.tensors("output")
            found.append(Partner("call", op, call.label, inputs, outputs, call.kernels, call))
        kind: Kind = "kernel of another call" if call.is_aclnn else "kernel"
        found += [
            Partner(kind, each.name, each.label, kernels=[each], dumped=each)
            for each in (call.kernels if call.is_aclnn else [call])
        ]
    for (label, name), tensors in _by_call(files).items():
        inputs, outputs = (tuple(t for t in tensors if t.role == r) for r in ("input", "output"))
        found.append(Partner("tensors", name, label, inputs, outputs))
        if any(tensor.logical for tensor in inputs):
            found.append(Partner("consumer", name, label, outputs=inputs))
    return found


def _by_call(files: Sequence[TensorFile]) -> dict[tuple[str, str], list[StoredTensor]]:
    """msprobe's calls, and the files that msaccucmp and ATB write for each tensor of one."""
    calls: dict[tuple[str, str], dict[object, StoredTensor]] = defaultdict(dict)
    converted = []
    for file in files:
        for tensor in (each for each in file.tensors if each.role in ("input", "output")):
            if call := (tensor.stated or {}).get("call"):
                calls[f"{file.path}:{call}", str(call)][tensor.name] = tensor
            elif match := _CONVERTED.fullmatch(file.path.stem):
                converted.append((int(match[2] or match[3]), len(match[0]), match[1], tensor))
    # Of several conversions of one tensor, that with the shortest name has the device's layout.
    for index, _, name, tensor in sorted(converted, key=lambda each: each[:2]):
        call = re.sub(r"(_L2\.\w+)\.[\d.]+$", r"\1", name or "")
        place = tensor.path.with_name(call) if call else tensor.path.parent.parent
        calls[str(place), place.name].setdefault((tensor.role, index), tensor)
    return {call: list(tensors.values()) for call, tensors in calls.items()}


def assign(
    calls: Sequence[TracedCall], partners: Sequence[Partner]
) -> list[tuple[TracedCall, Partner]]:
    """A dump that was fed a call's inputs is that call. The rest go by likeness, then by order."""
    taken = dict(_by_inputs(calls, partners))
    settled = {call.index for call in taken.values()}
    pools = [[each for each in partners if each.kind == kind] for kind in get_args(Kind)]
    for call in (each for each in calls if each.index not in settled):
        free = (
            [each for each in pool if each not in taken and each.can_be(call)] for pool in pools
        )
        taken |= dict.fromkeys(_likeliest(call, next(filter(None, free), [])), call)
    return sorted(((call, each) for each, call in taken.items()), key=lambda pair: pair[0].index)


def _by_inputs(
    calls: Sequence[TracedCall], partners: Sequence[Partner]
) -> Iterator[tuple[Partner, TracedCall]]:
    readers = defaultdict(list)
    for call in calls:
        for digest in _digests_read(call):
            readers[digest].append(call)
    ops, paired = {call.record.op for call in calls}, set[tuple[Path, int]]()
    for partner in partners:
        if not (partner.kind == "kernel" or (partner.kind == "call" and partner.name in ops)):
            continue
        if partner.kind == "kernel" and not any(map(partner.can_be, calls)):
            continue
        # Calls with equal inputs are told apart by their outputs' sizes, then by their order.
        ranked = [
            (partner.likeness(call), (partner.device, call.index) not in paired, -call.index, call)
            for digest in partner.fed[:1]
            for call in readers[digest]
            if partner.can_be(call) and _digests_read(call).issuperset(partner.fed)
        ]
        if ranked:
            *_, call = max(ranked)
            paired.add((partner.device, call.index))
            yield partner, call


def _likeliest(call: TracedCall, alike: Sequence[Partner]) -> list[Partner]:
    """One on each device, but for the devices that had less of the call's inputs than others."""
    by_device: dict[Path, list[Partner]] = defaultdict(list)
    for each in alike:
        if each.kind != "call" or len(by_device[each.device]) < _CALLS_AHEAD:
            by_device[each.device].append(each)
    best = [max(own, key=lambda each: each.likeness(call)) for own in by_device.values()]
    most = max((each.likeness(call)[0] for each in best), default=0)
    return [each for each in best if each.likeness(call)[0] == most]


def _digests_read(call: TracedCall) -> set[str | None]:
    reads = {read.sha256 for launch in call.launches for read in launch.reads}
    return {state.sha256 for state in call.record.inputs.values()} | reads
