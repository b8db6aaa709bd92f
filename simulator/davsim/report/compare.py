"""A comparison, as text."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import PurePath

from davsim.compare import TensorComparison, Verdict
from davsim.crosscheck.verdict import INPUT_DIFFERS
from davsim.jobs import Comparison, PairedCall
from davsim.model import listed

from .calls import (
    MOST_LISTED,
    Headline,
    ShownCall,
    State,
    also_not_modelled,
    brief_lines,
    by_cause,
    distinct,
    dump_paths,
    in_time,
    likewise,
    not_modelled,
    path_line,
    with_faults,
    without_paths,
)
from .tensors import SYNTHETIC, findings_first, tensor_lines, tiling_remarks
from .text import Lines, plural, wrap

_WORDS: dict[Verdict, str] = {
    "equal": "EQUAL",
    "close": "CLOSE",
    "different": "DIFFERENT",
    "not_compared": "NOT COMPARED",
}
_STATES: dict[Verdict, State] = {
    "equal": "right",
    "close": "close",
    "different": "wrong",
    "not_compared": "unjudged",
}
_COUNTED: dict[State, str] = {
    "right": "equal",
    "close": "close",
    "wrong": "different",
    "downstream": "downstream",
    "unjudged": "not judged",
}
_ON_OWN_INPUTS: dict[Verdict | None, str] = {
    "equal": "for its own inputs, its outputs are right",
    "close": "for its own inputs, its outputs are right",
    "different": "its outputs are wrong for its own inputs too; davsim verify says how",
}
_MOST_TENSORS = 24
_CALL_NUMBER = re.compile(r"^\d+:")
"""What a trace puts before a tensor's name. A line that names the call does not need it."""


def comparison_lines(result: Comparison, every: bool = False) -> Lines:
    """Show a comparison as text: the verdict, then each cause, the earliest first.

    Calls that agree, and those whose inputs differ because an earlier output did, are only
    counted, unless `every` one is wanted.
    """
    calls = shown_calls(result)
    yield str(headline(result, calls))
    if every:
        for state in ("wrong", "downstream", "unjudged", "close", "right"):
            for each in in_time(calls, state):
                yield from _call_lines(result, each, _tensors(result, result.calls[each.place]))
    else:
        groups = by_cause(first_causes(calls))
        for group in groups[:MOST_LISTED]:
            yield from _call_lines(result, group[0], blamed(result, result.calls[group[0].place]))
            yield from wrap(likewise(group), 4)
        yield from brief_lines("different", groups[MOST_LISTED:])
    others = findings_first(loose(result))
    if calls and not every:  # Like the calls that agree, the tensors beside them are only counted.
        others = [each for each in others if each.verdict != "equal"]
    shown = others if every else [*others[:_MOST_TENSORS], *furthest_off(result)]
    for tensor in shown:
        yield from tensor_lines(tensor)
    if len(others) > len(shown):
        yield f"  and {len(others) - _MOST_TENSORS:,} more, which --all lists"
    for label, text in remarks(result, calls, every):
        yield from wrap(f"{label}: {text}", 2)


def shown_calls(result: Comparison) -> list[ShownCall]:
    """The calls that were compared as calls, each with its state and its cause."""
    shown = []
    for place, call in enumerate(result.calls):
        if call.verdict is None:
            continue
        state = "downstream" if call.is_downstream else _STATES[call.verdict]
        cause = _cause(result, call) if call.verdict == "different" else ""
        path = PurePath(call.path)
        name, folder, number = path.name, str(path.parent), call.actual_call
        if _is_traced(call):
            number = None  # Its name has it.
        if _is_traced(call) and call.label:
            name += f" ({call.label})"
        shown.append(ShownCall(place, call.op, name, folder, call.time, state, cause, number))
    return shown


def _is_traced(call: PairedCall) -> bool:
    """Whether the actual side is a trace, whose calls have a number in place of a path."""
    return call.path == f"call {call.actual_call}"


def _numbers(call: PairedCall) -> str:
    """The call's number on the actual side, and on the expected side if that is another."""
    if call.actual_call is None:
        return ""
    if call.expected_call in (None, call.actual_call):
        return f"call {call.actual_call}"
    return f"call {call.actual_call} (call {call.expected_call} of the expected side)"


def _earlier(run: Sequence[PairedCall], call: PairedCall, place: int) -> str:
    """What to call an earlier call, given its place among the expected ones."""
    folder = PurePath(call.path).parent
    key = attrgetter("call")
    for each in run[bisect_left(run, place, key=key) : bisect_right(run, place, key=key)]:
        if each.call == place and PurePath(each.path).parent == folder:
            return _numbers(each) or PurePath(each.path).name
    return "an earlier call"


def first_causes(calls: Sequence[ShownCall]) -> list[ShownCall]:
    """The calls with a cause of their own. Failing any, the first that a close output affected."""
    return in_time(calls, "wrong") or in_time(calls, "downstream")[:1]


def _tensors(result: Comparison, call: PairedCall) -> list[TensorComparison]:
    own = [result.tensors[place] for place in call.tensors]
    explained = {each.name for each in call.inputs}
    # A tensor's origin is the call that it is listed under.
    origin = f"from {call.path}"
    return [
        each.replace(notes=tuple(note for note in each.notes if note != origin))
        for each in (*call.inputs, *(each for each in own if each.name not in explained))
    ]


def blamed(result: Comparison, call: PairedCall) -> list[TensorComparison]:
    """The tensors that show why a call differs: its own faulty inputs, or else its outputs."""
    wrong = [each for each in _tensors(result, call) if each.verdict == "different"]
    inputs = [each for each in wrong if each.name in call.inputs_differ]
    if call.is_downstream:
        return inputs
    own = [each for each in inputs if each.name not in call.follows]
    return own or [each for each in wrong if each.name not in call.inputs_differ]


def loose(result: Comparison) -> list[TensorComparison]:
    """The tensors that belong to no paired call, such as those of plain files."""
    in_calls = {place for call in result.calls for place in call.tensors}
    return [each for place, each in enumerate(result.tensors) if place not in in_calls]


def furthest_off(result: Comparison) -> list[TensorComparison]:
    """Where all calls pass and some are only close, the one output that stands for those."""
    own = (result.tensors[place] for call in result.calls for place in call.tensors)
    errors = [(e.distance.max_absolute or 0.0, e) for e in own if e.distance]
    if result.verdict != "close" or not errors:
        return []
    return [max(errors, key=lambda pair: pair[0])[1]]


def _cause(result: Comparison, call: PairedCall) -> str:
    tensors = [each.replace(name=_CALL_NUMBER.sub("", each.name)) for each in blamed(result, call)]
    if call.is_downstream:
        names, earlier = listed(each.name for each in tensors), min(call.follows.values())
        writer = _earlier(result.calls, call, earlier)
        return f"fed another {names}, as {writer} wrote other bytes that may be right too"
    if call.differences and _is_traced(call):  # Another attribute explains any other bytes.
        return call.differences[0].removeprefix(f"{call.path}: ")
    if len(call.follows) < len(call.inputs_differ):
        return f"fed a wrong {listed(map(_fed, tensors))}"
    if call.inputs_differ and not call.differences:
        return "wrong outputs, even for the other inputs that it was fed"
    if tensors and not call.inputs_differ:
        return f"wrong {listed(map(with_faults, tensors))}"
    return next(iter(call.differences), "the tiling differs").removeprefix(f"{call.path}: ")


def _fed(tensor: TensorComparison) -> str:
    for finding in tensor.findings:
        if finding.id == "another-tensor":
            return f"{tensor.name} (the bytes of {finding.details['tensor']})"
    if tensor.findings:
        return f"{tensor.name} ({', '.join(each.id for each in tensor.findings)})"
    if tensor.faults or tensor.basis == "digest":
        return with_faults(tensor)
    return f"{tensor.name} (other data)"


def headline(result: Comparison, calls: Sequence[ShownCall]) -> Headline:
    """The first line: the verdict, the first cause, and the counts."""
    states = Counter(call.state for call in calls)
    counts = []
    if result and result.tensors:
        compared = sum(each.compared_bytes for each in result.tensors)
        counts.append(f"{plural(len(result.tensors), 'tensor')}, {plural(compared, 'byte')}")
    elif len(calls) > 1:
        each_state = (f"{states[s]:,} {word}" for s, word in _COUNTED.items() if states[s])
        counts.append(f"{plural(len(calls), 'call')}: {', '.join(each_state)}")
    elif result.verdict == "not_compared" and result.tensors:
        counts.append(f"{plural(len(result.tensors), 'tensor')} agreed")
    if result.not_compared and (result or result.unjudged):
        counts.append(f"{len(result.not_compared):,} not compared")
    if result.verdict == "different" and result.unjudged:
        counts.append(f"{plural(len(result.unjudged), 'part')} could not be judged")
    counts += not_modelled(result.not_modelled)
    cause = "" if result else _first_cause(result, calls)
    return Headline(_WORDS[result.verdict], result.exit_status, cause, "; ".join(counts))


def _first_cause(result: Comparison, calls: Sequence[ShownCall]) -> str:
    """What is wrong, or else what could not be judged."""
    if result.verdict == "not_compared":
        first, *others = result.unjudged or ["no output could be compared"]
        first = without_paths(first, _roots(result))
        return f"{first} (and {len(others):,} more)" if others else first
    wrong = [each for each in loose(result) if each.verdict == "different"]
    leading = in_time(calls, "wrong") if wrong else first_causes(calls)
    explained = [with_faults(each) for each in wrong if each.faults]
    if leading:
        return "; ".join([f"{leading[0].title}: {leading[0].cause}", *explained[:1]])
    if len(wrong) > 1 and calls:
        return f"{(explained or [wrong[0].name])[0]} and {len(wrong) - 1:,} more"
    if len(wrong) > 1:
        faults = tuple(dict.fromkeys(fault for each in wrong for fault in each.faults))
        which = f"{len(wrong):,} of {plural(len(result.tensors), 'tensor')}"
        return with_faults(wrong[0].replace(name=which, faults=faults))
    if wrong:
        return with_faults(wrong[0])
    return next(iter(result.differences), "the tiling")


def _roots(result: Comparison) -> tuple[str, ...]:
    return (result.expected, *result.actual)


def _call_lines(result: Comparison, shown: ShownCall, tensors: Sequence[TensorComparison]) -> Lines:
    call = result.calls[shown.place]
    what = ", ".join(filter(None, (_numbers(call), call.op, call.label)))
    if _is_traced(call):
        yield from wrap(f"{_COUNTED[shown.state]}: {what}", 2)
    else:
        yield from path_line(f"{_COUNTED[shown.state]}: {what}", call.path)
    for tensor in tensors:
        yield from tensor_lines(tensor, 4)
    for label, text in call_remarks(call, result.calls):
        yield from wrap(f"{label}: {text}", 4)


def call_remarks(call: PairedCall, run: Sequence[PairedCall] = ()) -> Iterator[tuple[str, str]]:
    """What there is to say of a call besides its tensors. `run` names the earlier calls."""
    message = _ON_OWN_INPUTS.get(call.on_own_inputs) if call.inputs_differ else call.message
    yield from (("note", text) for text in filter(None, (message, *tiling_remarks(call.tiling))))
    for name, earlier in call.follows.items():
        writer = _earlier(run, call, earlier)
        yield "downstream", f"{name} differs because an output of {writer} did"


def remarks(
    result: Comparison, calls: Sequence[ShownCall], every: bool = False
) -> Iterator[tuple[str, str]]:
    """What belongs to no one call, or to many, each said once. The headline is not repeated."""
    told = headline(result, calls).cause
    in_headline = result.unjudged[0] if result.verdict == "not_compared" and result.unjudged else ""
    for path in dump_paths(_roots(result)).finditer(in_headline):
        yield "path", path[0]
    downstream = in_time(calls, "downstream")
    if downstream and not every:
        which = f"{plural(len(downstream), 'call')}, from {downstream[0].numbered_title} on"
        yield "downstream", f"{which}, which --all lists"
    if downstream and not in_time(calls, "wrong"):
        yield "note", "no call has a fault of its own; davsim verify judges each by its own inputs"
    yield from also_not_modelled(result.not_modelled)
    by_reason: dict[str, list[str]] = {}
    for name, reason in result.reasons.items():
        by_reason.setdefault(reason, []).append(name)
    left_out = (
        listed(names) if reason in in_headline else f"{listed(names)} ({reason})"
        for reason, names in by_reason.items()
    )
    said = {INPUT_DIFFERS.format(name) for call in result.calls for name in call.inputs_differ}
    said.add(in_headline)
    listed_calls = {call.place for call in calls if every or call.state in ("wrong", "downstream")}
    rest = [call for place, call in enumerate(result.calls) if place not in listed_calls]
    for label, texts in (
        ("differs", (each for each in result.differences if not told.endswith(each))),
        ("not compared", left_out),
        ("warning", (each for each in result.warnings if each not in said)),
        ("could not see", _blind_spots(result, rest)),
        ("note", _notes(result, rest)),
    ):
        yield from ((label, text) for text in distinct(texts, every, _MOST_TENSORS))
    if result.synthetic:
        yield "note", SYNTHETIC


def _blind_spots(result: Comparison, calls: Sequence[PairedCall]) -> Iterator[str]:
    """The faults that a pass does not rule out, in some tensor of the calls that are not listed."""
    if not result:
        return
    for call in calls:
        for place in call.tensors:
            for spot in result.tensors[place].blind_spots:
                yield f"{', '.join(spot.faults)} ({spot.reason})"


def _notes(result: Comparison, calls: Sequence[PairedCall]) -> Iterator[str]:
    """What qualifies the verdicts of the calls that are not listed."""
    said = {note for each in furthest_off(result) for note in each.notes}
    for call in calls:
        yield from (text for _, text in call_remarks(call))
        for tensor in _tensors(result, call):
            yield from (note for note in tensor.notes if note not in said)
