"""One call, taken out of a trace or a dump with everything that it needs to run alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from davsim.model import NEVER_WRITTEN, Bytes, Descriptor, InputError, Ranges, Soc
from davsim.trace import FaultRecord, Refusal, TracedCall

from ..history import History, overlap
from ..rebuilt import Options
from ..verdict import CheckedCall
from .dumps import NumberedCall, by_parameter


@dataclass(frozen=True, kw_only=True)
class OneCall:
    """One call, from a trace or from a dump, with all that a case of it needs."""

    number: int
    op: str
    label: str | None
    soc: Soc
    tensors: Mapping[str, Descriptor | None]
    attrs: Mapping[str, object]
    expect: Mapping[str, object]
    """The expectations that need no data. Empty if a case cannot expect how the call ended."""
    verdict: str = "ok"
    exact: bool = True
    """False where the outputs are reference values."""
    exact_sums: bool = False
    """Whether the data makes such outputs exact all the same, as in a suite."""
    needs_strict: bool = False
    shares_memory: bool = False
    inputs: Mapping[str, Bytes] = field(default_factory=dict)
    before: Mapping[str, Bytes] = field(default_factory=dict)
    """What the outputs held before the call."""
    results: Mapping[str, Bytes] = field(default_factory=dict)
    dumped: Mapping[str, Bytes] = field(default_factory=dict)
    """The outputs as a device left them."""
    notes: tuple[str, ...] = ()
    data_notes: tuple[str, ...] = ()
    """The notes that hold only for a case with the call's bytes."""


def cut_from_trace(history: History, number: int | None, data: bool) -> OneCall:
    """Take one call out of a trace. Raises if `data` is wanted and the trace has only digests."""
    trace = history.trace
    if number is None and len(trace.calls) > 1:
        raise InputError(f"{trace.path} has {len(trace.calls)} calls: pick one with --call")
    call = trace.call(number or 0)
    record, shared = call.record, _shared_memory(call)
    found = OneCall(
        number=call.index,
        op=record.op,
        label=record.label,
        soc=trace.soc,
        tensors=record.arguments,
        attrs=record.attrs,
        expect=_expected_of(call),
        verdict=call.verdict,
        exact=record.exact,
        needs_strict=_is_strict_refusal(call),
        shares_memory=bool(shared),
        notes=(*shared, *_ending_notes(call)),
    )
    if call.verdict not in ("ok", "error"):  # It read no byte, so the trace has none.
        return found
    if trace.header.digest_only and data:
        raise InputError(
            f"{trace.path} is a digest-only trace, so it has no inputs to cut; "
            "--no-data gives a case with the same descriptors and generated inputs"
        )
    return found if trace.header.digest_only else _with_bytes(found, history, call)


def _with_bytes(found: OneCall, history: History, call: TracedCall) -> OneCall:
    """Add the bytes of the inputs, and of the outputs before and after the call."""
    record = call.record
    states = call.result.outputs if call.result else {}
    results = {name: history.whole_storage(state) for name, state in states.items()}
    before = {name: history.whole_storage(state) for name, state in record.outputs.items()}
    for name in results:
        # Outputs that share a storage each show the other's bytes, which a case must supply.
        own = record.outputs[name]
        if any(overlap(own, other) for other in record.outputs.values() if other is not own):
            is_own = history.written_by(call, name)
            before[name] = np.where(is_own, before[name], results[name])
    inputs = {name: history.whole_storage(state) for name, state in record.inputs.items()}
    notes = []
    for name, state in record.inputs.items():
        if state.unwritten:
            count = Ranges.from_runs(state.unwritten).size
            notes.append(f"{count:,} bytes of {name} were never written; the case has the model's")
    return replace(found, inputs=inputs, before=before, results=results, data_notes=tuple(notes))


def _is_strict_refusal(call: TracedCall) -> bool:
    """Whether the call was refused only because its device was strict."""
    defects = {each.rule for each in call.record.quirks + call.record.warnings}
    return call.record.strict and isinstance(call.ending, Refusal) and call.ending.rule in defects


def _expected_of(call: TracedCall) -> dict[str, object]:
    """Return what a case of the call can expect: its status, flow, mode and rule."""
    if isinstance(call.ending, FaultRecord) or _is_strict_refusal(call):
        return {}
    expect: dict[str, object] = {"status": 0, "flow": call.record.flow, "mode": call.record.mode}
    if isinstance(call.ending, Refusal):
        expect |= {"status": call.ending.status, "rule": call.ending.rule}
    return {key: value for key, value in expect.items() if value is not None}


def _shared_memory(call: TracedCall) -> list[str]:
    """Return a note for each output that overlaps another tensor."""
    states = call.record.states
    return [
        f"{one} and {other} shared memory, and in a case each has its own"
        for one, other in combinations(states, 2)
        if other in call.record.outputs and overlap(states[one], states[other])
    ]


def _ending_notes(call: TracedCall) -> list[str]:
    """Return a note on what the case expects, for a call that was refused or has no result."""
    if isinstance(call.ending, FaultRecord):
        return [f"the call has no result, so the case expects none: {call.ending.message}"]
    if _is_strict_refusal(call):
        return ["only --strict refuses the call, so the case expects nothing"]
    if isinstance(call.ending, Refusal):
        return ["the call was refused before any byte was read, so the case needs no data"]
    return []


def cut_from_dump(numbered: NumberedCall, options: Options) -> OneCall:
    """Take one call out of a dump, as `verify` reads it, with the results of the model.

    Raises if that reading gives other outputs than the dump has, and may be the reason why.
    """
    rebuilt, run, checked = numbered.rerun(options)
    outcome, dumped = run.outcome, rebuilt.dumped
    before = {}
    for name, tensor in outcome.outputs.items():
        before[name] = np.full(tensor.descriptor.nbytes, NEVER_WRITTEN, np.uint8)
        if name in rebuilt.sources:
            start = dumped.start_of(tensor.descriptor)
            payload = rebuilt.sources[name].payload()[: tensor.descriptor.nbytes - start]
            before[name][start : start + payload.size] = payload
    stored = by_parameter(rebuilt)
    written = [name for name in rebuilt.rebuilt.outputs if name in stored and stored[name].load]
    results = {name: tensor.raw() for name, tensor in outcome.outputs.items()}
    payloads = {name: stored[name].payload() for name in written}
    if not checked.findings and not dumped.origin.after_fault:
        _refuse_a_wrong_guess(numbered.number, checked, results, payloads)
    notes = []
    if checked.findings:
        notes.append(f"verify finds a mismatch: {'; '.join(checked.findings)}")
    elif checked.obstacles:
        notes.append(f"verify skips this call: {checked.obstacles[0]}")
    if dumped is not numbered.dumped:
        notes.append(f"{numbered.dumped.name} cannot be rebuilt, so this is its wrong kernel")
    notes += [f"assumed: {text}" for text in rebuilt.assumptions]
    return OneCall(
        number=numbered.number,
        op=outcome.op.name,
        label="/".join(Path(dumped.label).parts[-2:]),
        soc=rebuilt.evidence.soc,
        tensors=outcome.call.arguments,
        attrs=outcome.call.attrs,
        expect={"status": 0},
        exact=outcome.op.exact,
        inputs={name: t.raw() for name, t in outcome.tensors.items() if name not in before},
        before=before,
        results=results,
        dumped=payloads,
        notes=tuple(notes),
        data_notes=("the digests are the model's; the dump's own outputs are saved too",),
    )


def _refuse_a_wrong_guess(
    number: int, checked: CheckedCall, results: Mapping[str, Bytes], dumped: Mapping[str, Bytes]
) -> None:
    """Raise if an output is whole and differs, but is not judged, as for a view with gaps.

    The case would then be some other call than the one that ran.
    """
    for output in checked.outputs:
        if output.verdict != "not_compared" or output.arbitrary or output.name not in dumped:
            continue
        ours, theirs = results[output.name], dumped[output.name]
        if ours.size == theirs.size and not np.array_equal(ours, theirs):
            raise InputError(
                f"call {number} cannot be cut, as the dump does not show all of it: "
                f"{output.name}: {output.notes[0]}"
            )
