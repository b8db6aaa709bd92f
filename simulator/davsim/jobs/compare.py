"""Compares what was expected with what was found: traces, dumps and tensor files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from davsim.compare import Expected, TensorComparison, Verdict, labels_agree
from davsim.crosscheck.expected import Description, ExpectedCall, from_stored
from davsim.crosscheck.history import History
from davsim.crosscheck.pairing.files import (
    Actual,
    against_files,
    check_matches,
    check_other_files,
    match_in_trace,
)
from davsim.crosscheck.plugin import Remarks, as_checked
from davsim.crosscheck.rebuilt import Options
from davsim.crosscheck.references import Opened, open_reference, with_right_bytes
from davsim.crosscheck.sides.dump import against_dump, holds_calls
from davsim.crosscheck.sides.two_traces import against_trace
from davsim.crosscheck.verdict import (
    CheckedCall,
    PairedCall,
    left_open,
    remark,
    verdict,
    with_few_pictures,
)
from davsim.files import DumpTree, StoredTensor, read_tree, split_spec
from davsim.files.arrays.raw import View
from davsim.model import InputError, tensor_named
from davsim.trace import is_trace

from .exit_status import ExitStatus, Judged


class Comparison(Judged, frozen=True, kw_only=True):
    """What `compare_files` found. It is true when the sides are equal or close."""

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
    """Where the actual side is a dump or a trace."""
    differences: tuple[str, ...] = ()
    """The findings that lie in no tensor's bytes, such as another attribute."""
    unjudged: tuple[str, ...] = ()
    """Each thing in scope that could not be judged, and so keeps agreement from being a match."""
    not_modelled: dict[str, int] = {}  # noqa: RUF012 (msgspec copies it)
    """How many dumped calls there are of each op that davsim does not know."""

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
    strides: Iterable[int] | str | None = None,
    offset: int = 0,
    pictures: bool = False,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Comparison:
    """Compare tensors bit for bit, and name the fault behind each mismatch.

    Each side is a trace, a dump file or folder, or a tensor file. `PATH:NAME` picks one tensor,
    and `NAME=PATH` names the partner of an actual one. `dtype`, `shape`, `format` and `c0_axis`
    describe raw files; with `strides` or `offset`, in elements, each file is the storage of that
    view. `pictures` keeps what an HTML report draws. `rtol` and `atol` widen the error bound of a
    reference output, such as a matmul's.
    """
    said = Description(dtype=dtype, shape=shape, format=format, c0_axis=c0_axis)
    options = Options(pictures=pictures, rtol=rtol, atol=atol, blind_spots=True)
    path, name = split_spec(expected)
    found = [Actual.parse(spec) for spec in actual]
    notes = []
    if len(found) == 1 and is_trace(found[0].path) and not is_trace(path):
        notes.append(remark("the trace was taken as the expected side, as it knows more"))
        (trace,) = found
        found = [Actual(None, path, name or trace.partner)]
        path, name = trace.path, trace.name
    opened = _with_view(open_reference(path, said), said, View(strides, offset))
    if name is not None:
        one = opened.reference.expected(name, None)
        narrowed = replace(opened.reference, sizes={one.name: one.descriptor.nbytes}, inputs=())
        opened = opened._replace(reference=narrowed)
        found = [each._replace(partner=each.partner or one.name) for each in found]
    checked = [CheckedCall(gaps=tuple(notes)), *opened.state]
    checked += with_few_pictures(_checks(opened, found, said, options))
    if any(each.inputs for each in checked) and not any(each.outputs for each in checked):
        checked.append(left_open("only inputs were compared, which says nothing about a result"))
    reference, paths = opened.reference, tuple(map(str, actual))
    return as_comparison(checked, reference.path, reference.sizes, str(expected), paths)


def described_with_view(name: str, stored: StoredTensor, said: Description, view: View) -> Expected:
    """Return a payload as the expected side, with the dtype, shape and view that the user gives."""
    if not view.is_given:
        return from_stored(name, stored, None, said)
    if said.shape is None:
        raise InputError("--strides and --offset need --shape, which is the shape of the view")
    dense = stored.descriptor(said.dtype, said.shape, said.format)
    if not labels_agree(dense.dtype, stored) or stored.widened_from or stored.logical:
        raise InputError(
            f"{stored.label} holds values, and not the storage of a {dense.dtype} view"
        )
    return Expected(name=name, descriptor=view.on(stored, dense), load=stored.payload)


def _with_view(opened: Opened, said: Description, view: View) -> Opened:
    """Return the expected side with each of its tensors taken as the storage of `view`."""
    reference, contents = opened.reference, opened.contents
    if not view.is_given:
        return opened
    if contents is None or contents.calls:
        raise InputError(
            f"{reference.path} describes its tensors: --strides and --offset are for raw files"
        )

    def expected(name: str, _partner: StoredTensor | None) -> Expected:
        name = tensor_named(name, contents.tensors, reference.path)
        return described_with_view(name, contents.tensors[name], said, view)

    return opened._replace(reference=replace(reference, expected=expected))


def _checks(
    opened: Opened, found: Sequence[Actual], said: Description, options: Options
) -> Iterator[CheckedCall]:
    """Check each ACTUAL in the way that suits it. Dumps go together: each may hold one device."""
    reference, history = opened.reference, opened.reference.history
    plain = [each for each in found if not (each.partner or each.name or is_trace(each.path))]
    calls: Sequence[ExpectedCall] = ()
    dumps: dict[Path, DumpTree] = {}
    if plain and reference.calls and not reference.pair:
        calls = reference.calls()
        dumps = _dumps(opened, calls, plain)
    if dumps:
        folders = [path for path in dumps if path.is_dir()]
        tree = next(iter(dumps.values())) if len(dumps) == 1 else read_tree(*dumps)
        soc = history.trace.soc if history else None
        scope = replace(options, whole_calls=bool(folders), soc=soc)
        if reference.study:
            remarks = Remarks()
            calls, matches = reference.study(tree.calls, remarks)
            yield from check_matches(map(with_right_bytes, matches), opened, said, options)
            yield from as_checked(remarks)
        yield from against_dump(calls, tree, scope, reference.advice)
        if opened.contents:
            for folder in folders:
                yield from check_other_files(opened, folder, said, options)
    for each in found:
        if each in plain and each.path in dumps:
            continue
        if each in plain and reference.pair:
            remarks = Remarks()
            yield from check_matches(reference.pair(each.path, remarks), opened, said, options)
            yield from as_checked(remarks)
        elif not is_trace(each.path):
            yield from against_files(opened, each, said, options)
        elif history and not (each.partner or each.name):
            yield from against_trace(history, History(each.path), options)
        else:
            yield from check_matches([match_in_trace(reference, each)], opened, said, options)


def _dumps(
    opened: Opened, calls: Sequence[ExpectedCall], plain: Sequence[Actual]
) -> dict[Path, DumpTree]:
    """Find the paths that are compared call by call, and read their headers."""
    dumps = {}
    for each in plain:
        if not each.path.exists():
            raise InputError(f"{each.path}: No such file or directory")
        tree = read_tree(each.path)
        by_name = opened.contents is not None and not tree.calls  # Files from other tools.
        if (tree.calls and each.path.is_dir()) or (not by_name and holds_calls(tree, calls)):
            dumps[each.path] = tree
        elif calls and calls[0].group:
            example = f"{next(iter(opened.reference.sizes))}={each.path}"
            raise InputError(
                f"{each.path} holds no dumped call of {calls[0].op}; for one tensor file, write "
                f"its partner's name before it, as in {example}"
            )
    return dumps


def _paired_calls(checked: Sequence[CheckedCall]) -> Iterator[PairedCall]:
    """Yield each call with its verdict, and its tensors' places among all that were compared."""
    start = 0
    for each in checked:
        stop = start + sum(tensor.verdict != "not_compared" for tensor in each.tensors)
        if each.paired:
            yield each.paired.replace(
                verdict=verdict([each]) if each.tensors or each.findings else None,
                tensors=tuple(range(start, stop)),
                differences=each.differences,
            )
        start = stop


def as_comparison(
    checked: Sequence[CheckedCall],
    reference: Path,
    outputs: Iterable[str],
    expected: str,
    actual: tuple[str, ...],
) -> Comparison:
    """Sum up what was checked. Each of the reference's `outputs` without a result is listed."""
    results = [tensor for each in checked for tensor in each.tensors]
    tensors = tuple(each for each in results if each.verdict != "not_compared")
    reasons = dict.fromkeys(outputs, "nothing was given to compare it with")
    for tensor in tensors:
        reasons.pop(tensor.name, None)
    reasons |= {each.name: each.notes[0] for each in results if each.verdict == "not_compared"}
    found = verdict(checked)
    return Comparison(
        equal=found == "equal",
        verdict=found,
        expected=expected,
        actual=actual,
        reference=str(reference),
        tensors=tensors,
        not_compared=tuple(reasons),
        reasons=reasons,
        synthetic=any(each.synthetic for each in checked),
        warnings=tuple(dict.fromkeys(gap.reason for each in checked for gap in each.gaps)),
        calls=tuple(_paired_calls(checked)),
        differences=tuple(text for each in checked for text in each.differences),
        unjudged=tuple(dict.fromkeys(text for each in checked for text in each.obstacles)),
        not_modelled=dict(Counter(each.not_modelled for each in checked if each.not_modelled)),
    )
