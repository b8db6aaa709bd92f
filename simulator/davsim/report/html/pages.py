"""Self-contained HTML pages, each under 2 MB whatever it reports on."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from davsim.compare import Diagnosis, TensorComparison
from davsim.jobs import (
    Comparison,
    ExitStatus,
    Inspected,
    InspectedTensor,
    Placement,
    Verification,
)
from davsim.runtime import Link
from davsim.trace import Tiling

from .. import compare, verify
from ..calls import Headline, ShownCall, State, by_cause, in_time, likewise
from ..tensors import SYNTHETIC, details, evidence, findings_first, outcome
from ..text import plural
from .figures import anchor, memory_rows, pictures, strip
from .markup import Html, cut_short, labelled, page, table_section, tag, tone, within

_PICTURES_BYTES = 1_200_000
_TEXT_BYTES = 300_000
_TABLE_BYTES = 80_000
_MOST_CALLS = 40
_STATUSES: dict[State, ExitStatus] = {
    "wrong": ExitStatus.FINDING,
    "unjudged": ExitStatus.UNJUDGED,
    "suspect": ExitStatus.UNJUDGED,
}
"""The states whose calls get a section each, and the tone of that section."""

Row = Sequence[object]


class _Section(NamedTuple):
    """A part of a page: some text, and then some tensors."""

    status: ExitStatus
    tensors: Sequence[TensorComparison]
    text: Html = Html()
    call: ShownCall | None = None


def comparison_page(result: Comparison, files: Sequence[Inspected] = ()) -> str:
    """Show a comparison as one HTML page, the first wrong call first.

    `files` are the traces and dumps that took part: they give the launches and the GM map.
    """
    sides = [("expected", result.expected), *(("actual", path) for path in result.actual)]
    calls = compare.shown_calls(result)
    sections = []
    for group in _described(compare.first_causes(calls)):
        call = result.calls[group[0].place]
        text = labelled(compare.call_remarks(call, result.calls))
        sections.append(_call_section(group, call.path, text, compare.blamed(result, call)))
    for tensor in (*findings_first(compare.loose(result)), *compare.furthest_off(result)):
        sections.append(_Section(ExitStatus.of_verdict(tensor.verdict), [tensor]))
    return page(
        compare.headline(result, calls),
        labelled([*sides, *compare.remarks(result, calls)]),
        *_run(calls, sections),
        _launches(row for file in files for row in _launches_in(file)),
        _memory(_placements(files), _differing(result.tensors)),
    )


def verification_page(result: Verification) -> str:
    """Show a verification as one HTML page, the first wrong call first."""
    calls = verify.shown_calls(result)
    sections, described = [], []
    for group in _described([c for state in _STATUSES for c in in_time(calls, state)]):
        call = result.calls[group[0].place]
        said = list(verify.call_remarks(call))
        if call.verdict == "skipped" or not (call.tensors or call.links):
            said.insert(0, ("reason", call.reason or ""))
        text = Html("".join(map(_link, call.links)) + labelled(said))
        tensors = [each for each in call.tensors if each.verdict == "different"]
        sections.append(_call_section(group, call.path, text, tensors))
        described.append(call)
    for call in verify.furthest_off(result.calls):
        text = tag("h2", f"The close call that is furthest off: {call.path}")
        close = [each for each in call.tensors if each.verdict == "close"]
        sections.append(_Section(ExitStatus.FINE, close, text))
    # Of a long run, only the calls that have a section are worth their launches and their GM.
    detailed = (described or result.calls)[:_MOST_CALLS]
    return page(
        verify.headline(result, calls),
        labelled(verify.remarks(result)),
        *_run(calls, sections),
        _launches(
            (step, call.op, launch.kernel, launch.via, _tiling(launch.tiling))
            for call in detailed
            for step, launch in enumerate(call.launches)
        ),
        _memory(
            (each for call in detailed for each in call.memory),
            _differing(tensor for call in detailed for tensor in call.tensors),
        ),
    )


def inspection_page(files: Sequence[Inspected]) -> str:
    """Show what some files hold, as one HTML page."""
    status = ExitStatus.of_all(file.exit_status for file in files)
    rows = [_tensor_row(n, tensor) for n, file in enumerate(files, 1) for tensor in file.tensors]
    headers = ("file", "name", "role", "dtype", "format", "shape", "bytes", "SHA-256", "")
    listed = ((number, *_file_row(file)) for number, file in enumerate(files, 1))
    counts = f"{plural(len(files), 'file')}, {plural(len(rows), 'tensor')}"
    return page(
        Headline("DAMAGED" if status else "READ", status, "", counts),
        labelled([("note", SYNTHETIC)] * any(file.synthetic for file in files)),
        table_section("Files", ("", "path", "kind", "tensors", "remarks"), listed, _TEXT_BYTES),
        table_section("Tensors", headers, rows, _PICTURES_BYTES),
        _launches(row for file in files for row in _launches_in(file)),
        _memory(_placements(files), ()),
    )


def _described(calls: Sequence[ShownCall]) -> list[list[ShownCall]]:
    """The groups of calls that get a section: one for each cause."""
    return by_cause(calls)[:_MOST_CALLS]


def _call_section(
    group: Sequence[ShownCall], path: str, text: Html, tensors: Sequence[TensorComparison]
) -> _Section:
    call = group[0]
    parts = [tag("h2", call.title), tag("p", tag("code", path), class_="faint"), text]
    if len(group) > 1:
        parts.append(tag("p", likewise(group)))
    status = _STATUSES.get(call.state, ExitStatus.FINDING)
    return _Section(status, tensors, Html("".join(parts)), call)


def _run(calls: Sequence[ShownCall], sections: Sequence[_Section]) -> Iterator[Html]:
    """The strip, the sections that fit, and a table of the calls with a cause that did not."""
    sizes, complete = within(_TEXT_BYTES, (_drawn(each, iter(())) for each in sections))
    sections = sections[: len(sizes)]
    tensors = (tensor for each in sections for tensor in each.tensors)
    drawn = (pictures(each.picture) if each.picture else Html() for each in tensors)
    figures = iter(within(_PICTURES_BYTES, drawn)[0])
    described = {each.call.place for each in sections if each.call}
    yield strip(calls, described)
    yield from (_drawn(each, figures) for each in sections)
    yield cut_short(complete)
    groups = by_cause(call for state in _STATUSES for call in in_time(calls, state))
    rows = (
        (first.state, first.title, f"{1 + len(others):,}", first.cause)
        for first, *others in groups
        if first.place not in described
    )
    yield table_section("More causes", ("", "first call", "calls", "cause"), rows, _TABLE_BYTES)


def _drawn(section: _Section, figures: Iterator[Html]) -> Html:
    heading = "h3" if section.text else "h2"
    parts = [section.text]
    for tensor in section.tensors:
        parts += [_about(tensor, heading), next(figures, Html())]
    attributes = {"id": anchor(section.call)} if section.call else {}
    return tag("section", *parts, class_=tone(section.status), **attributes)


def _about(tensor: TensorComparison, heading: str) -> Html:
    return tag(
        "div",
        tag(heading, tensor.name, ": ", tag("b", outcome(tensor))),
        tag("p", tag("code", tensor.description), class_="faint"),
        *map(_diagnosis, tensor.findings),
        labelled(details(tensor)),
    )


def _link(link: Link) -> Html:
    unproven = "" if link.proven else "The run only suggests this, so it decides nothing."
    return tag(
        "div",
        tag("p", tag("code", link.rule), " ", link.message),
        tag("p", link.hint and f"Fix: {link.hint}."),
        tag("p", unproven, class_="faint"),
        class_="diagnosis",
    )


def _diagnosis(finding: Diagnosis) -> Html:
    cores = ", ".join(
        f"{each['share']:.0%} on core {each['core']}"
        for each in _shares(finding.details.get("cores"))
    )
    return tag(
        "div",
        tag("p", tag("code", finding.id), " ", finding.observation),
        tag("p", finding.advice),
        tag(
            "p",
            evidence(finding),
            cores and f"Bytes that differ: {cores}.",
            class_="faint",
        ),
        class_="diagnosis",
    )


def _shares(cores: Iterable[object] | None) -> list[dict[str, Any]]:
    return [each for each in cores or () if isinstance(each, dict)]


def _file_row(file: Inspected) -> Row:
    facts = (f"{k} {v}" for k, v in file.details.items() if not isinstance(v, list | dict))
    said = "; ".join(filter(None, (file.error, *file.warnings, *facts)))
    return file.path, file.kind or "unreadable", len(file.tensors), said


def _tensor_row(file: int, tensor: InspectedTensor) -> Row:
    shape = None if tensor.shape is None else list(tensor.shape)
    labels = (tensor.name, tensor.role, tensor.dtype, tensor.format, shape)
    return file, *labels, f"{tensor.size:,}", (tensor.sha256 or "")[:12], tensor.note


def _launches(rows: Iterable[Row]) -> Html:
    return table_section("Launches", ("step", "op", "kernel", "via", "tiling"), rows, _TABLE_BYTES)


def _launches_in(file: Inspected) -> Iterator[Row]:
    calls: Any = file.details.get("calls") if file.kind == "trace" else ()
    for call in calls:
        for each in call["launches"]:
            yield each["step"], call["op"], each["kernel"], each["via"], _tiling(each["tiling"])
        if call["problem"]:
            yield call["step"], call["op"], None, None, f"did not run: {call['problem']}"
    op = file.details.get("op_type") or file.details.get("op_name")
    if file.kind != "trace" and op:
        yield None, op, file.details.get("kernel"), None, None


def _tiling(tiling: Tiling | None) -> str:
    return ", ".join(f"{name}={value}" for name, value in (tiling or {}).items())


def _placements(files: Iterable[Inspected]) -> Iterator[Placement]:
    tensors = (tensor for file in files for tensor in file.tensors)
    return (Placement(t.name, t.address, t.size) for t in tensors if t.address)


def _differing(tensors: Iterable[TensorComparison]) -> set[str]:
    return {tensor.name for tensor in tensors if tensor.verdict == "different"}


def _memory(tensors: Iterable[Placement], marked: Collection[str]) -> Html:
    headers = ("tensor", "address", "bytes", "place (not to scale)")
    return table_section("GM map", headers, memory_rows(tensors, marked), _TABLE_BYTES)
