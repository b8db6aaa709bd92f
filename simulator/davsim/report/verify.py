"""A verification, as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from davsim.jobs import ExitStatus, Verification, VerifiedCall
from davsim.runtime import Link

from .calls import (
    MOST_LISTED,
    Headline,
    ShownCall,
    State,
    also_not_modelled,
    brief_lines,
    by_cause,
    distinct,
    in_time,
    likewise,
    not_modelled,
    path_line,
    with_faults,
)
from .kit import kit_lines
from .tensors import SYNTHETIC, tensor_lines, tiling_remarks
from .text import Lines, plural, wrap

_WORDS = {
    ExitStatus.FINE: "MATCH",
    ExitStatus.FINDING: "MISMATCH",
    ExitStatus.UNJUDGED: "NOT VERIFIED",
}
_STATES: dict[str, State] = {
    "mismatch": "wrong",
    "skipped": "unjudged",
    "close": "close",
    "match": "right",
}
_LABELS: dict[State, str] = {"wrong": "mismatch", "unjudged": "skipped", "suspect": "suspect"}
_RIGHT = ({"equal"}, {"close"}, {"equal", "close"})
_NO_CALLS = (
    "No file is the dump of a modelled op. For aclnn calls, the dump must be on before "
    'GetWorkspaceSize, with "dump_level" "all" or "kernel" and "dump_mode" "all". '
    "msprobe folders and tensor files need a trace: see davsim compare. "
    "To check a trace, use davsim replay."
)


def verification_summary(result: Verification) -> str:
    """Sum a verification up in one line: the verdict, the first wrong call, and the counts."""
    return str(headline(result, shown_calls(result)))


def verification_lines(result: Verification, every: bool = False) -> Lines:
    """Show a verification as text: each cause once, the earliest first, or `every` call."""
    calls = shown_calls(result)
    yield str(headline(result, calls))
    yield from wrap("" if calls else _NO_CALLS, 2)
    leading = next(iter(in_time(calls, "wrong")), None)
    for state, label in _LABELS.items():
        found = in_time(calls, state)
        groups = [[call] for call in found] if every else by_cause(found)
        in_full = groups if every else groups[:MOST_LISTED]
        for group in in_full:
            yield from _call_lines(result.calls[group[0].place], group[0] is leading)
            yield from wrap(likewise(group), 4)
        yield from brief_lines(label, groups[len(in_full) :])
    passed = [result.calls[call.place] for call in calls if call.state in ("close", "right")]
    for call in passed if every else furthest_off(passed):
        yield from _call_lines(call)
    for label, text in remarks(result, every):
        yield from wrap(f"{label}: {text}", 2)
    yield from kit_lines(result.calls)


def shown_calls(result: Verification) -> list[ShownCall]:
    """The calls of a verification, each with its state and its cause."""
    shown = []
    for place, call in enumerate(result.calls):
        state, path = _STATES[call.verdict], PurePath(call.path)
        if call.links and call.exit_status is ExitStatus.FINE:
            state = "suspect"
        name, folder = path.name, str(path.parent)
        if call.op is None and name.isdecimal():  # A whole device that lacks some calls.
            name, folder = "the run", call.path
        if call.id is not None:
            name, folder = f"case {call.id}", ""
        cause = _cause(call)
        shown.append(
            ShownCall(place, call.op or "", name, folder, call.time, state, cause, call.call)
        )
    return shown


def headline(result: Verification, calls: Sequence[ShownCall]) -> Headline:
    """The first line: the verdict, the first wrong call with its cause, and the counts."""
    counts = Counter(call.verdict for call in result.calls)
    verdicts = [f"{counts['match']:,} matched"]
    if counts["close"]:
        verdicts.append(f"{counts['close']:,} close")
    verdicts += [f"{counts['mismatch']:,} mismatched", f"{counts['skipped']:,} skipped"]
    parts = [", ".join(verdicts)]
    wrong, skipped, suspect = (in_time(calls, state) for state in _LABELS)
    if skipped:
        parts.append(f"first skipped: {skipped[0].title}")
    if suspect:
        parts.append(f"{plural(len(suspect), 'call')} with a suspect operand")
    parts += not_modelled(result.not_modelled)
    if result.other_files:
        parts.append(plural(result.other_files, "other file"))
    is_partial = result.exit_status is ExitStatus.UNJUDGED and any(result.calls)
    word = "INCOMPLETE" if is_partial else _WORDS[result.exit_status]
    cause = f"{wrong[0].title}: {wrong[0].cause}" if wrong else ""
    return Headline(word, result.exit_status, cause, "; ".join(parts))


def remarks(result: Verification, every: bool = False) -> Iterator[tuple[str, str]]:
    """What many calls have in common, each said once."""
    passed = [call for call in result.calls if call.exit_status is ExitStatus.FINE]
    notes = [text for call in passed for text in (*call.notes, *tiling_remarks(call.tiling))]
    close = (each for call in passed for each in call.tensors if each.verdict == "close")
    said_in_full = {note for call in furthest_off(passed) for t in call.tensors for note in t.notes}
    if not every:
        notes += [note for each in close for note in each.notes if note not in said_in_full]
    # The assumptions under a mismatch come first, as they are the ones worth checking.
    wrong_first = sorted(result.calls, key=lambda call: call.verdict != "mismatch")
    assumed = (text for call in wrong_first for text in call.assumptions)
    last = [SYNTHETIC for call in result.calls if call.synthetic]
    for call in result.calls:
        has_core = any(each.first and each.first.core is not None for each in call.tensors)
        if call.soc_assumed and call.verdict == "mismatch" and has_core:
            last.append(f"cores assume {call.soc}, as a dump names no SoC; add --soc")
    yield from also_not_modelled(result.not_modelled)
    for label, texts in (
        ("assumed", assumed),
        ("note", notes),
        ("warning", result.warnings),
        ("note", last),
    ):
        yield from ((label, text) for text in distinct(texts, every))


def _cause(call: VerifiedCall) -> str:
    """Why a call is wrong, skipped or suspect, in a few words and without its own path."""
    link = _leading_link(call)
    if link:
        return _first_sentence(link)[0]
    faulty = [each for each in call.tensors if each.verdict == "different" and each.faults]
    if faulty:
        return f"wrong {', '.join(map(with_faults, faulty))}"
    return (call.reason or "").replace(f"{call.path}: ", "").replace(call.path, "the call")


def _leading_link(call: VerifiedCall) -> Link | None:
    """A wrong operand comes before what was made of it. An unproven link is no call's fault."""
    passed = call.exit_status is ExitStatus.FINE
    return next((link for link in call.links if link.proven or passed), None)


def _first_sentence(link: Link) -> tuple[str, str]:
    """The sentence that names the operand and the cause, and the rest of the message."""
    first, _, rest = link.message.partition(". ")
    return first, rest


def furthest_off(calls: Sequence[VerifiedCall]) -> list[VerifiedCall]:
    """The one close call that stands for them all, if any is close."""

    def error(call: VerifiedCall) -> float:
        distances = (each.distance for each in call.tensors if each.distance)
        return max((each.max_absolute or 0.0 for each in distances), default=0.0)

    close = [call for call in calls if call.verdict == "close" and not call.links]
    return [max(close, key=error)] if close else []


def _link_label(link: Link) -> str:
    return f"{'link' if link.proven else 'unproven link'} {link.rule}"


def _call_lines(call: VerifiedCall, is_in_headline: bool = False) -> Lines:
    number = "" if call.call is None else f"call {call.call}, "
    yield from path_line(f"{call.verdict}: {number}{call.op or 'a kernel'}", call.path)
    for link in call.links:
        is_told = is_in_headline and link is _leading_link(call)
        message = _first_sentence(link)[1] if is_told else link.message
        yield from wrap(": ".join(filter(None, (_link_label(link), message))), 4)
        yield from wrap(link.hint and f"fix: {link.hint}", 6)
    reason = ""
    if call.verdict == "skipped" or not (call.tensors or call.links or is_in_headline):
        reason = call.reason or ""
        yield from wrap(reason.replace(call.path, "..."), 4)
    for tensor in call.tensors:
        if tensor.verdict == "not_compared" and tensor.notes[0] not in reason:
            yield from wrap(f"{tensor.name}: not compared ({tensor.notes[0]})", 4)
        elif tensor.verdict in ("different", "close"):
            yield from tensor_lines(tensor, 4)
    if call.exit_status is not ExitStatus.FINE:
        for label, text in call_remarks(call):
            if text == call.cut:  # A command must stay on one line.
                yield f"    {label}: {text}"
            else:
                yield from wrap(f"{label}: {text}", 4)


def call_remarks(call: VerifiedCall) -> Iterator[tuple[str, str]]:
    """What there is to say of a call that did not pass, besides its links and its tensors."""
    yield from (("note", text) for text in tiling_remarks(call.tiling))
    if call.verdict != "mismatch":
        return
    if call.links and {each.verdict for each in call.tensors} in _RIGHT:
        yield "note", "its outputs are right for the inputs that it was given"
    diverged = [kernel.kernel for kernel in call.kernels if kernel.verdict == "different"]
    if diverged:
        yield "first kernel that diverged", diverged[0]
    yield from (("note", text) for text in dict.fromkeys(call.notes))
    if call.trace:
        yield "trace", call.trace
    if call.cut:
        yield "save it as a case", call.cut
