"""Compares what was expected with what was found: traces, dumps and tensor files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from davsim.compare import (
    MOST_PICTURES,
    Expected,
    TensorComparison,
    Verdict,
    compare_tensor,
    compare_traced,
    overall,
)
from davsim.files import split_spec
from davsim.model import DType
from davsim.trace import is_trace

from .exit_status import ExitStatus
from .pairing import Actual, pair_up
from .references import open_reference
from .sides import Description, Match, PairedCall, Reference, Remarks


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    equal: bool
    verdict: Verdict
    expected: str
    actual: tuple[str, ...]
    reference: str
    """The path that served as the expected side."""
    tensors: tuple[TensorComparison, ...]
    not_compared: tuple[str, ...]
    reasons: dict[str, str]
    """Why each of those was not compared."""
    synthetic: bool
    """Whether davsim wrote a dump that took part, which makes it no evidence about a device."""
    warnings: tuple[str, ...]
    calls: tuple[PairedCall, ...] = ()
    """For a trace against a dump."""

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.of_verdict(self.verdict)


def compare_files(
    expected: str | Path,
    *actual: str | Path,
    dtype: str | None = None,
    shape: Iterable[int] | str | None = None,
    format: str | None = None,
    c0_axis: int | None = None,
    pictures: bool = False,
) -> Comparison:
    """Compare tensors bit for bit, and name the fault behind each mismatch.

    Each side is a trace, a dump file or folder, or a tensor file. `PATH:NAME` picks one tensor,
    and `NAME=PATH` names the partner of an actual one. `dtype`, `shape`, `format` and `c0_axis`
    describe raw files. `pictures` keeps what an HTML report draws.
    """
    said, remarks = Description(dtype=dtype, shape=shape, format=format, c0_axis=c0_axis), Remarks()
    (path, name), found = split_spec(expected), [Actual.parse(spec) for spec in actual]
    if len(found) == 1 and is_trace(found[0].path) and not is_trace(path):
        remarks.warnings.append("the trace was taken as the expected side, as it knows more")
        (trace,) = found
        found = [Actual(None, path, name or trace.partner)]
        path, name = trace.path, trace.name
    reference = open_reference(path, said, remarks)
    if name is not None:
        one = reference.expected(name, None)
        reference = replace(reference, sizes={one.name: one.descriptor.nbytes}, inputs=())
        found = [each._replace(partner=each.partner or one.name) for each in found]
    results: list[TensorComparison] = []
    for each in found:
        for match in pair_up(reference, each, remarks):
            draw = pictures and sum(r.picture is not None for r in results) < MOST_PICTURES
            results.append(_compared(match, said, draw) if isinstance(match, Match) else match)
    tensors = tuple(result for result in results if result.verdict != "not_compared")
    reasons = dict.fromkeys(reference.sizes, "nothing was given to compare it with")
    reasons |= {r.name: r.notes[0] for r in results if r.verdict == "not_compared"}
    for tensor in tensors:
        reasons.pop(tensor.name, None)
    remarks.incomplete |= remarks.lost_tensors and bool(reasons)
    verdict = _verdict(reference, tensors, remarks)
    return Comparison(
        calls=tuple(remarks.calls),
        equal=verdict == "equal",
        verdict=verdict,
        expected=str(expected),
        actual=tuple(map(str, actual)),
        reference=str(path),
        tensors=tensors,
        not_compared=tuple(reasons),
        reasons=reasons,
        synthetic=remarks.synthetic,
        warnings=tuple(dict.fromkeys(remarks.warnings)),
    )


def _verdict(
    reference: Reference, tensors: Sequence[TensorComparison], remarks: Remarks
) -> Verdict:
    """Any difference stands. Agreement counts only if it is complete and includes an output."""
    verdict = overall(tensors)
    if verdict != "different" and tensors and not _any_output(reference, tensors):
        verdict = "not_compared"
        remarks.warnings.append("only inputs were compared, which says nothing about a result")
    tiling_differs = any(field.equal is False for call in remarks.calls for field in call.tiling)
    if verdict == "different" or tiling_differs:
        return "different"
    return "not_compared" if remarks.incomplete else verdict


def _any_output(reference: Reference, tensors: Iterable[TensorComparison]) -> bool:
    names = {tensor.name for tensor in tensors}.difference(reference.inputs)
    return bool(names if reference.history is None else names.intersection(reference.sizes))


def _compared(match: Match, said: Description, picture: bool) -> TensorComparison:
    expected, actual, start, notes = match
    if isinstance(actual, Expected):
        return compare_traced(expected, actual, picture=picture)
    if said.dtype and actual.dtype is None:
        actual = replace(actual, dtype=DType.parse(said.dtype))
    result = compare_tensor(expected, actual, start=start, picture=picture)
    return result.replace(notes=result.notes + notes)
