"""Self-contained HTML pages, each under 2 MB whatever it reports on."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from davsim.compare import Diagnosis, TensorComparison
from davsim.jobs import (
    Comparison,
    ExitStatus,
    Inspected,
    InspectedTensor,
    Placement,
    Verification,
    VerifiedCall,
)
from davsim.trace import Tiling

from .compare import (
    HEADLINES,
    SYNTHETIC,
    details,
    evidence,
    findings_first,
    outcome,
    remarks,
    summary,
    tiling_remarks,
)
from .figures import memory_rows, pictures
from .markup import Html, cut_short, labelled, page, table_section, tag, tone, within
from .text import plural
from .verify import verification_summary

_PICTURES_BYTES = 1_200_000
_TEXT_BYTES = 300_000
_TABLE_BYTES = 120_000

Row = Sequence[object]


def comparison_page(result: Comparison, files: Sequence[Inspected] = ()) -> str:
    """Show a comparison as one HTML page.

    `files` are the traces and dumps that took part: they give the launches and the GM map.
    """
    sides = [("expected", result.expected), *(("actual", path) for path in result.actual)]
    tensors = findings_first(result.tensors)
    return page(
        HEADLINES[result.verdict],
        summary(result),
        result.exit_status,
        labelled([*sides, *remarks(result)]),
        *_sections([(None, tensor) for tensor in tensors]),
        _launches(row for file in files for row in _launches_in(file)),
        _memory(_placements(files), _differing(tensors)),
    )


def verification_page(result: Verification) -> str:
    """Show a verification as one HTML page, mismatches first."""
    calls = sorted(
        result.calls, key=lambda call: (call.verdict != "mismatch", not call.exit_status)
    )
    verdict, _, tally = verification_summary(result).partition(": ")
    notes = [("warning", warning) for warning in result.warnings]
    notes += [("note", SYNTHETIC)] * any(call.synthetic for call in calls)
    tensors = [(call, tensor) for call in calls for tensor in findings_first(call.tensors)]
    return page(
        verdict,
        tally,
        result.exit_status,
        labelled(notes),
        table_section(
            "Calls", ("verdict", "op", "dump", "remarks"), map(_call_row, calls), _TABLE_BYTES
        ),
        *_sections([(call.path, tensor) for call, tensor in tensors]),
        _launches(
            (step, call.op, launch.kernel, launch.via, _tiling(launch.tiling))
            for call in calls
            for step, launch in enumerate(call.launches)
        ),
        _memory(
            (each for call in calls for each in call.memory), _differing(t for _, t in tensors)
        ),
    )


def inspection_page(files: Sequence[Inspected]) -> str:
    """Show what some files hold, as one HTML page."""
    status = ExitStatus.of_all(file.exit_status for file in files)
    rows = [_tensor_row(n, tensor) for n, file in enumerate(files, 1) for tensor in file.tensors]
    headers = ("file", "name", "role", "dtype", "format", "shape", "bytes", "SHA-256", "")
    listed = ((number, *_file_row(file)) for number, file in enumerate(files, 1))
    return page(
        "DAMAGED" if status else "READ",
        f"{plural(len(files), 'file')}, {plural(len(rows), 'tensor')}",
        status,
        labelled([("note", SYNTHETIC)] * any(file.synthetic for file in files)),
        table_section("Files", ("", "path", "kind", "tensors", "remarks"), listed, _TEXT_BYTES),
        table_section("Tensors", headers, rows, _PICTURES_BYTES),
        _launches(row for file in files for row in _launches_in(file)),
        _memory(_placements(files), ()),
    )


def _sections(tensors: Sequence[tuple[str | None, TensorComparison]]) -> Iterator[Html]:
    texts, complete = within(_TEXT_BYTES, (_about(tensor, origin) for origin, tensor in tensors))
    drawn = (pictures(t.picture) if t.picture else Html() for _, t in tensors[: len(texts)])
    figures = iter(within(_PICTURES_BYTES, drawn)[0])
    for text, (_, tensor) in zip(texts, tensors, strict=False):
        style = tone(ExitStatus.of_verdict(tensor.verdict))
        yield tag("section", text, next(figures, None), class_=style)
    yield cut_short(complete)


def _about(tensor: TensorComparison, origin: str | None) -> Html:
    return tag(
        "div",
        tag("h2", tensor.name, ": ", tag("b", outcome(tensor))),
        tag(
            "p",
            tag("code", " in ".join(filter(None, (tensor.description, origin)))),
            class_="faint",
        ),
        *map(_diagnosis, tensor.findings),
        labelled(details(tensor)),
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


def _call_row(call: VerifiedCall) -> Row:
    assumed = (f"assumed: {text}" for text in call.assumptions)
    said = (call.reason, *tiling_remarks(call.tiling), *assumed, *call.notes)
    return call.verdict, call.op, call.path, "; ".join(filter(None, said))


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
    if file.kind != "trace" and (op := file.details.get("op_type") or file.details.get("op_name")):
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
