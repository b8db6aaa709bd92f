"""A trace against a dump: the inputs first, then the kernels, the tiling and the outputs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from davsim.compare import TensorComparison, compare_tensor, not_compared, overall
from davsim.crosscheck.history import History, TracedTensor
from davsim.crosscheck.kernels import KernelCheck, KernelComparison, names_kernel, sides
from davsim.crosscheck.tiling import key_among
from davsim.files import DumpedCall, StoredTensor, TensorFile, read_tree
from davsim.model import Descriptor, Ranges
from davsim.runtime import Device, Tensor, find_op
from davsim.trace import TracedCall

from .dump_partners import Partner, assign, in_order, partners_in
from .sides import Match, PairedCall, Remarks
from .verify import verify_dumped
from .verify_call import DUMP_MODE_ADVICE, NO_L0_FILES, Settings

_ON_ITS_OWN_INPUTS = {
    "match": "; for its own inputs, its outputs are right",
    "mismatch": "; its outputs are wrong for its own inputs too",
}


def pair_with_dump(
    history: History, path: Path, remarks: Remarks
) -> list[Match | TensorComparison] | None:
    """None if `path` holds nothing that is dumped by call."""
    dumped, others, _ = tree = read_tree(path)
    calls = [call for call in history.trace.calls if call.result]
    partners = partners_in(dumped, others)
    pairs = assign(calls, partners)
    keyed = list(_by_keys(calls, others))
    if not (pairs or keyed or (dumped and path.is_dir())):
        return None
    remarks.note_tree(tree)
    results: list[Match | TensorComparison] = []
    tensors: dict[int, list[TracedTensor]] = defaultdict(list)
    for tensor in history.tensors:
        tensors[tensor.call.index].append(tensor)
    for call, partner in pairs:
        where = (f"from {partner.label}",) if len(pairs) > 1 or not partner.dumped else ()
        results += _compared(history, tensors[call.index], partner, remarks, where)
    if path.is_dir():  # Files that are named one by one may each hold only a part of a call.
        for reason in _open_questions(calls, partners, pairs):
            remarks.leave_open(reason)
    remarks.calls += keyed
    answered = {call.index for call, _ in pairs}
    results += [
        not_compared(tensor.label, f"the dump has no call of {call.record.op} for it")
        for call in calls
        for tensor in tensors[call.index]
        if tensor.is_output and call.index not in answered
    ]
    ops, taken = {call.record.op for call in calls}, {partner for _, partner in pairs}
    if spare := [p for p in partners if p.kind == "call" and p.name in ops and p not in taken]:
        remarks.warnings.append(f"dumped calls that the trace does not have: {len(spare):,}")
    return results


def _open_questions(
    calls: Sequence[TracedCall],
    partners: Sequence[Partner],
    pairs: Sequence[tuple[TracedCall, Partner]],
) -> Iterator[str]:
    """The calls, on either side, that cannot be judged although others of their op can."""
    most_outputs = Counter[int]()
    for call, partner in pairs:
        most_outputs[call.index] = max(most_outputs[call.index], len(partner.outputs))
    for call, partner in (pair for pair in pairs if pair[1].kind == "call"):
        by_kernels = any(kernel.tensors("output") for kernel in partner.kernels)
        fewest = 0 if by_kernels else 1
        if len(partner.outputs) < max(most_outputs[call.index], fewest):
            yield f"outputs are missing from {partner.label}"
    taken = {partner for _, partner in pairs}
    ops = {partner.name for partner in taken if partner.kind == "call"}
    for call in calls:
        if call.record.op in ops and call.index not in most_outputs:
            yield f"call {call.index} of the trace is not in the dump"
    for spare in (p for p in partners if p.kind == "call" and p.name in ops and p not in taken):
        if not spare.fed or (spare.dumped and spare.dumped.damage):
            yield f"{spare.label} may repeat a call of the trace, but its inputs do not tell"


def _compared(
    history: History,
    tensors: Sequence[TracedTensor],
    partner: Partner,
    remarks: Remarks,
    where: tuple[str, ...],
) -> list[Match | TensorComparison]:
    call, dumped = tensors[0].call, partner.dumped
    for part in [dumped, *dumped.kernels] if dumped else []:
        for file in part.files:
            remarks.note(file)
        remarks.incomplete |= bool(part.damage)
    inputs = [
        _undiagnosed(match)
        for match in _matches(history, [t for t in tensors if not t.is_output], partner)
    ]
    outputs = list(_matches(history, [t for t in tensors if t.is_output], partner))
    kernels = _kernels(history, call, partner, remarks)
    labels = {tensor.name: tensor.label for tensor in tensors}
    inputs = inputs or [
        each.replace(name=labels[each.name])
        for kernel in kernels
        for each in kernel.inputs
        if each.name in call.record.inputs
    ]
    by_kernels = [
        each.replace(name=labels.get(each.name, each.name) + f" after {k.kernel}" * bool(outputs))
        for k in kernels
        for each in k.outputs
        if not outputs or each.verdict == "different"
    ]
    if by_kernels and overall(map(_undiagnosed, outputs)) == "different":
        by_kernels = []  # The call's own outputs tell of it.
    if not inputs and partner.kind == "call":
        remarks.warnings.append(f"the inputs went unchecked: {DUMP_MODE_ADVICE}")
    given = sum(_is_dumped(tensor) for tensor in tensors if not tensor.is_output)
    if partner.kind == "call" and len(partner.inputs) not in (0, given):
        counts = f"{len(partner.inputs)} inputs, and call {call.index} has {given}"
        remarks.warnings.append(f"{partner.label} has {counts}")
    if partner.kind == "consumer":
        remarks.warnings.append(f"the outputs were compared with the inputs of {partner.name}")
    other_data = [each.name for each in inputs if each.verdict == "different"]
    remarks.calls.append(_summary(history, call, partner, other_data, kernels))
    if other_data:  # Then a diagnosis would blame the kernel for what the caller did.
        where += ("its call had other inputs, so no fault is named",)
        by_kernels = [] if outputs else [e.replace(faults=(), findings=()) for e in by_kernels]
    finals = [_undiagnosed(match) if other_data else match for match in outputs]
    return [
        each._replace(notes=where)
        if isinstance(each, Match)
        else each.replace(notes=each.notes + where)
        for each in (*inputs, *finals, *by_kernels)
    ]


def _undiagnosed(match: Match) -> TensorComparison:
    assert isinstance(match.actual, StoredTensor)
    return compare_tensor(match.expected, match.actual, start=match.start, diagnose=False)


def _summary(
    history: History,
    call: TracedCall,
    partner: Partner,
    other_data: Sequence[str],
    kernels: Sequence[KernelComparison],
) -> PairedCall:
    diverged = next((kernel.kernel for kernel in kernels if kernel.verdict == "different"), None)
    message = diverged and f"{diverged} is the first kernel that diverged"
    if other_data:
        settings = Settings(soc=history.trace.soc)
        alone = partner.dumped and verify_dumped(partner.dumped, settings)
        message = f"the device was fed other data: the input {', '.join(other_data)} differs"
        message += _ON_ITS_OWN_INPUTS.get(alone.verdict if alone else "", "")
    return PairedCall(
        call=call.index,
        op=call.record.op,
        path=partner.label,
        inputs_differ=tuple(other_data),
        first_divergent_kernel=None if other_data else diverged,
        kernels=tuple(kernels),
        tiling=tuple(field for kernel in kernels for field in kernel.tiling),
        message=message,
    )


def _is_dumped(tensor: TracedTensor) -> bool:
    """A dump leaves empty tensors out."""
    return bool(tensor.descriptor.numel and tensor.descriptor.nbytes)


def _matches(
    history: History, tensors: Sequence[TracedTensor], partner: Partner
) -> Iterator[Match]:
    """Tensors go by position, or by size where some lack."""
    present = {tensor.name: tensor for tensor in tensors if _is_dumped(tensor)}
    stored = partner.outputs if tensors and tensors[0].is_output else partner.inputs
    found = in_order({name: tensor.state for name, tensor in present.items()}, stored)
    if partner.kind == "call" and (len(stored) == len(present) or len(found) < len(stored)):
        found = dict(zip(present, stored, strict=False))
    rewrites = history.plan(tensors[0].call).rewrites if found and partner.dumped else {}
    for name, actual in found.items():
        expected, view = history.expected(present[name]), present[name].descriptor
        # CANN dumps after phase one, which may have relabelled the caller's tensor.
        if (dtype := rewrites.get(name, view).dtype).bits == view.dtype.bits:
            expected = replace(expected, descriptor=view.replace(dtype=dtype))
        start = min(max(0, view.byte_offset), view.nbytes) if partner.kind == "call" else 0
        if not present[name].is_output and _holds_only_view(actual, view):
            rest = expected.unwritten.adding(min(start + actual.size, view.nbytes), view.nbytes)
            expected, actual = replace(expected, unwritten=rest), _as_storage(actual, view)
        yield Match(expected, actual, start)


def _holds_only_view(stored: StoredTensor, view: Descriptor) -> bool:
    """An op may shrink an input's storage to its view before the input is dumped."""
    is_view = stored.size == view.dtype.nbytes(view.numel) < view.nbytes
    return is_view and stored.address is not None and stored.load is not None


def _as_storage(stored: StoredTensor, view: Descriptor) -> StoredTensor:
    padded = np.pad(stored.payload(), (0, view.nbytes - stored.size))
    return replace(stored, load=lambda: padded, size=padded.size, shape=view.storage_shape)


def _kernels(
    history: History, call: TracedCall, partner: Partner, remarks: Remarks
) -> list[KernelComparison]:
    """A trace has only digests of what a launch wrote, so the call is run again for the bytes."""
    planned = history.kernels(call)
    if not partner.kernels:
        if partner.dumped and partner.inputs and any(k and k.dump_name for k in planned):
            remarks.warnings.append(NO_L0_FILES)
        return []
    if history.trace.header.digest_only or not all(planned):
        remarks.warnings.append(
            "kernels went unchecked: that needs the trace's bytes and its plugin"
        )
        return []

    def place(name: str, descriptor: Descriptor) -> Tensor:
        tensor, state = device.empty(descriptor), call.record.states[name]
        if state.sha256:
            data = history.trace.chunk(state.sha256)
            tensor.allocation.host_write(0, data, Ranges.from_runs(state.unwritten))
        return tensor

    kernels = [each for each in partner.kernels if not _proves_nothing(each, remarks)]
    check = KernelCheck(kernels, call.record.exact)
    with Device(history.trace.soc, observers=[check]) as device:
        device.attempt(find_op(call.record.op), call.record.descriptors, call.record.attrs, place)
    remarks.warnings += [f"the trace has no launch for {each.label}" for each in check.unpaired]
    return check.results


def _proves_nothing(kernel: DumpedCall, remarks: Remarks) -> bool:
    sources = sides(kernel, 1)[0][-1:] if kernel.origin.after_fault else ()
    if blank := any(each.load and not each.load().any() for each in sources):
        remarks.warnings.append(f"{kernel.label}: an input of zeros may be unread memory")
    return blank


def _by_keys(calls: Sequence[TracedCall], files: Sequence[TensorFile]) -> Iterator[PairedCall]:
    """Whether some kernel object, or its .json, has the variant that each launch asks for."""
    binaries = [(file, file.origin) for file in files if file.origin and file.origin.tiling_keys]
    for call in calls if binaries else ():
        for launch in call.launches:
            own = [
                (f, origin) for f, origin in binaries if names_kernel(origin.kernel, launch.kernel)
            ]
            keys = {key for _, origin in own for key in origin.tiling_keys}
            if tiling := key_among(launch.tiling, keys):
                path = str(own[0][0].path)
                yield PairedCall(call=call.index, op=call.record.op, path=path, tiling=tiling)
