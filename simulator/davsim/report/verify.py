"""A verification, as text."""

from collections import Counter
from collections.abc import Iterable

from davsim.jobs import ExitStatus, Verification, VerifiedCall

from .compare import SYNTHETIC, not_modelled, tensor_lines, tiling_remarks
from .text import Lines, plural, wrap

_HEADLINES = {
    ExitStatus.FINE: "MATCH",
    ExitStatus.FINDING: "MISMATCH",
    ExitStatus.UNJUDGED: "NOT VERIFIED",
}
_ORDER = ("mismatch", "skipped", "close", "match")
_MOST_CALLS = 10
_NO_CALLS = (
    "No file is the dump of a modelled op. For aclnn calls, the dump must be on before "
    'GetWorkspaceSize, with "dump_level" "all" or "kernel" and "dump_mode" "all". '
    "msprobe folders and tensor files need a trace: see davsim compare."
)


def verification_summary(result: Verification) -> str:
    """Sum a verification up in one line: the verdict, and the counts of calls."""
    counts = Counter(call.verdict for call in result.calls)
    parts = [f"{counts['match']:,} matched"]
    if counts["close"]:
        parts.append(f"{counts['close']:,} close")
    parts += [f"{counts['mismatch']:,} mismatched", f"{counts['skipped']:,} skipped"]
    groups = [", ".join(parts), *not_modelled(result.not_modelled)]
    if result.other_files:
        groups.append(plural(result.other_files, "other file"))
    is_partial = result.exit_status is ExitStatus.UNJUDGED and any(result.calls)
    headline = "INCOMPLETE" if is_partial else _HEADLINES[result.exit_status]
    return f"{headline}: {'; '.join(groups)}"


def verification_lines(result: Verification, every: bool = False) -> Lines:
    """Show a verification as text: the first calls of each verdict, or `every` one."""
    yield from wrap(verification_summary(result))
    yield from wrap("" if result.calls else _NO_CALLS, 2)
    shown: list[VerifiedCall] = []
    for verdict in _ORDER:
        calls = [call for call in result.calls if call.verdict == verdict]
        shown += (listed := calls if every else calls[:_MOST_CALLS])
        for call in listed:
            yield from _call_lines(call)
        if rest := len(calls) - len(listed):
            yield f"  {verdict}: {rest:,} more, which --all lists"
    # What holds for calls that match is the same for most of them, so it is said once.
    matched = [call for call in result.calls if call.verdict in ("match", "close")]
    yield from _labelled("assumed", (text for call in matched for text in call.assumptions), every)
    yield from _labelled("note", (text for call in matched for text in call.notes), every)
    yield from _labelled("warning", result.warnings, every)
    yield from _labelled("note", (SYNTHETIC for call in result.calls if call.synthetic), every)
    cores = (
        f"cores assume {call.soc}, as a dump names no SoC; add --soc"
        for call in shown
        if call.soc_assumed and call.verdict == "mismatch"
    )
    yield from _labelled("note", cores, every)


def _call_lines(call: VerifiedCall) -> Lines:
    yield from wrap(f"{call.verdict}: {call.op or 'a kernel'} in {call.path}", 2)
    if call.verdict == "skipped" or not call.tensors:
        yield from wrap((call.reason or "").replace(call.path, "..."), 4)
    for tensor in call.tensors:
        if tensor.verdict == "not_compared":
            yield from wrap(f"{tensor.name}: not compared ({tensor.notes[0]})", 4)
        elif call.verdict != "match":
            yield from tensor_lines(tensor, 4)
    for remark in tiling_remarks(call.tiling):
        yield from wrap(remark, 4)
    if call.verdict == "mismatch":
        diverged = [kernel.kernel for kernel in call.kernels if kernel.verdict == "different"]
        for label, texts in (
            ("first kernel that diverged", diverged[:1]),
            ("assumed", call.assumptions),
            ("note", call.notes),
            ("trace", filter(None, [call.trace])),
        ):
            yield from _labelled(label, texts, True, 4)


def _labelled(label: str, texts: Iterable[str], every: bool, indent: int = 2) -> Lines:
    distinct = list(dict.fromkeys(texts))
    for text in distinct if every else distinct[:_MOST_CALLS]:
        yield from wrap(f"{label}: {text}", indent)
    if not every and len(distinct) > _MOST_CALLS:
        yield from wrap(f"{label}: {len(distinct) - _MOST_CALLS:,} more, which --all lists", indent)
