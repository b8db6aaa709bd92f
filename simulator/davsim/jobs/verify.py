"""Did the device produce the right bytes? Verifies every modelled call of a dump or a kit."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from davsim._executor import spread
from davsim.compare import MOST_PICTURES, TensorComparison, Verdict
from davsim.crosscheck.kit_results import (
    check_outputs,
    check_status,
    doubtful_refusals,
    version_with_status,
)
from davsim.crosscheck.launches import LaunchLog
from davsim.crosscheck.links.dumps import Step, follow_steps, incomplete_devices, step_of
from davsim.crosscheck.names import CallId, modelled_calls, number_calls, op_named, op_of
from davsim.crosscheck.own_inputs import OwnInputsCheck, check_by_own_inputs
from davsim.crosscheck.rebuilt import Options
from davsim.crosscheck.runs.dumps import dump_options, existing_paths
from davsim.crosscheck.tensors import without_step
from davsim.crosscheck.tiling import TilingField
from davsim.crosscheck.verdict import (
    CheckedCall,
    KernelComparison,
    left_open,
    remark,
    verdict,
    without_pictures,
)
from davsim.files import (
    Case,
    KitFolder,
    Unreadable,
    calls_in,
    group_by_call,
    read_cases,
    try_open,
)
from davsim.files.calls import dump_files_under
from davsim.model import (
    SOCS,
    DavsimError,
    Soc,
    natural_key,
)
from davsim.runtime import Device, Link, Plan, find_op
from davsim.trace import safe_name

from .cases import attempt_case
from .cut import cut_command
from .exit_status import ExitStatus, Judged
from .run import LaunchSummary, run_case

CallVerdict = Literal["match", "close", "mismatch", "skipped"]

_SPELLING: dict[Verdict, CallVerdict] = {
    "equal": "match",
    "close": "close",
    "different": "mismatch",
    "not_compared": "skipped",
}
_AFTER_FAULT = "memory was dumped after a fault, so outputs may be partly written or read as zeros"
_MOST_PATHS = 16


class Placement(NamedTuple):
    """Where a tensor lies in GM."""

    name: str
    address: int
    size: int


class VerifiedCall(Judged, frozen=True, kw_only=True):
    """One call of a dump or a kit, held against the model. It is true for a match, or if close."""

    op: str | None
    id: str | None = None
    """The case, for a call from a kit."""
    group: str | None = None
    """For a call from a kit: its case's group, or else its flow, or else its op and its mode."""
    path: str
    verdict: CallVerdict
    reason: str | None = None
    tensors: tuple[TensorComparison, ...] = ()
    not_compared: tuple[str, ...] = ()
    tiling: tuple[TilingField, ...] = ()
    kernels: tuple[KernelComparison, ...] = ()
    """From the L0 files of an aclnn call."""
    launches: tuple[LaunchSummary, ...] = ()
    """The model's."""
    memory: tuple[Placement, ...] = ()
    """Where the dump says that the tensors lay."""
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    soc: str | None = None
    soc_assumed: bool = False
    synthetic: bool = False
    """davsim wrote the dump, so a match says nothing about a device."""
    trace: str | None = None
    links: tuple[Link, ...] = ()
    """What is wrong with where its operands came from. A proven one makes it a mismatch."""
    time: int = 0
    """When it was dumped, in microseconds since 1970."""
    call: int | None = None
    """Its number in the dump, as `inspect` prints it and `cut` takes it."""
    cut: str | None = None
    """For a mismatch, the command that saves the call as a case."""

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.of_verdict(self.verdict)

    def replace(self, **fields: Any) -> "VerifiedCall":
        """A copy with some fields changed."""
        return msgspec.structs.replace(self, **fields)


class Verification(Judged, frozen=True, kw_only=True):
    """What `verify` found. It is true when there is a call, and every call is a match or close."""

    calls: tuple[VerifiedCall, ...] = ()
    other_files: int = 0
    """Those of ops that are not modelled, and those that are no dumps. They do not count."""
    warnings: tuple[str, ...] = ()
    not_modelled: dict[str, int] = {}  # noqa: RUF012 (msgspec copies it)
    """How many dumped calls there are of each op that davsim does not know."""

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.of_all(call.exit_status for call in self.calls)


class _Share(Verification, frozen=True, kw_only=True):
    steps: tuple[Step, ...] = ()
    """For the links, which can be followed only when every call is in."""
    ids: tuple[CallId, ...] = ()
    """Of the modelled calls, which can be numbered only then."""
    files: tuple[Path, ...] = ()


Task = Callable[[Options, Path | None], Verification]
"""A share of the work, given the folder for traces. It can be pickled and holds no bytes."""


def verify(
    paths: Path | str | Iterable[Path | str],
    *,
    soc: Soc | str | None = None,
    op: str | None = None,
    given: Mapping[str, str] | None = None,
    traces: Path | str | None = None,
    pictures: bool = False,
    executor: Executor | None = None,
    progress: Callable[[Iterable[Verification], int], Iterable[Verification]] | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Verification:
    """Run each call of a dump again from its own inputs, and compare its outputs.

    `op` names the kernel of dumps that do not. `given` supplies what a dump lacks, such as
    `{"src.strides": "1,64"}`. `traces` is a folder for a trace of each mismatch. `rtol` and `atol`
    widen the error bound of a reference output, such as a matmul's.
    """
    options = replace(dump_options(soc, op, given), pictures=pictures, rtol=rtol, atol=atol)
    named = existing_paths(paths)
    kits = [KitFolder(path) for path in named if KitFolder(path).exists()]
    dumps = [path for path in named if KitFolder(path) not in kits]
    files = dump_files_under(*dumps)
    tasks: list[Task] = [partial(_verify_files, group) for group in group_by_call(files)]
    tasks += [partial(_verify_kit, kit) for kit in kits]
    folder = None if traces is None else Path(traces)
    shares: Iterable[Verification] = spread(executor, partial(_perform, options, folder), tasks)
    done = list(_few_pictures(progress(shares, len(tasks)) if progress else shares))
    dumped = [share for share in done if isinstance(share, _Share)]
    of_kits = [call for share in done if not isinstance(share, _Share) for call in share.calls]
    steps = [step for share in dumped for step in share.steps]
    lacking = [_reported(None, str(at), left_open(why)) for at, why in incomplete_devices(steps)]
    not_modelled = Counter[str]()
    for share in done:
        not_modelled.update(share.not_modelled)
    return Verification(
        calls=(*_as_runs(dumped, steps, dumps, options), *of_kits, *lacking),
        other_files=sum(share.other_files for share in done),
        warnings=tuple(warning for share in done for warning in share.warnings),
        not_modelled=dict(not_modelled),
    )


def _as_runs(
    shares: Sequence[_Share], steps: Sequence[Step], paths: Sequence[Path], options: Options
) -> list[VerifiedCall]:
    """The dumped calls by device and in time, each with its links and its number."""
    links = follow_steps(steps)
    numbers = number_calls(id for share in shares for id in share.ids)
    calls = []
    for share in shares:
        for call in share.calls:
            call = _with_links(call, links.get((call.path, call.time), []))
            if call.call is not None:  # So far, its place in the share's ids.
                id = share.ids[call.call]
                call = call.replace(call=numbers[id])
                if call.verdict == "mismatch" and len(paths) <= _MOST_PATHS:
                    call = call.replace(cut=cut_command(paths, numbers[id], options))
                elif call.verdict == "mismatch":  # A shell has spelt out a whole dump.
                    own_number = number_calls(share.ids)[id]
                    call = call.replace(cut=cut_command(share.files, own_number, options))
            calls.append(call)
    return sorted(calls, key=lambda call: (natural_key(str(Path(call.path).parent)), call.time))


def _with_links(call: VerifiedCall, links: Sequence[Link]) -> VerifiedCall:
    findings = [f"{link.rule}: {link.message}" for link in links if link.proven]
    if not findings:
        return call.replace(links=tuple(links))
    if call.verdict == "mismatch" and call.reason:
        findings.append(call.reason)
    judged = _reported(call.op, call.path, CheckedCall(differences=tuple(findings)))
    return call.replace(links=tuple(links), verdict=judged.verdict, reason=judged.reason)


def _few_pictures(shares: Iterable[Verification]) -> Iterator[Verification]:
    """The shares, with only the first pictures. Workers do not know how many others have drawn."""
    kept = 0
    for share in shares:
        calls = tuple(call.replace(tensors=without_pictures(call.tensors)) for call in share.calls)
        yield share if kept < MOST_PICTURES else msgspec.structs.replace(share, calls=calls)
        kept += sum(each.picture is not None for call in share.calls for each in call.tensors)


def _perform(options: Options, traces: Path | None, task: Task) -> Verification:
    return task(options, traces)


def _reported(op: str | None, path: str, checked: CheckedCall) -> VerifiedCall:
    """A checked call in the words of `verify`."""
    found = verdict([checked])
    reasons = {
        "different": "; ".join(checked.findings),
        "not_compared": next(iter(checked.obstacles), "no written byte could be compared"),
    }
    tensors = tuple(map(without_step, checked.tensors))
    return VerifiedCall(
        op=op,
        path=path,
        verdict=_SPELLING[found],
        reason=reasons.get(found),
        tensors=tensors,
        not_compared=tuple(each.name for each in tensors if each.verdict == "not_compared"),
        tiling=checked.tiling,
        kernels=checked.kernels,
        notes=tuple(gap.reason for gap in checked.gaps if not gap.blocks_match),
        synthetic=checked.synthetic,
    )


def _defects(plan: Plan) -> list[str]:
    return [f"{defect.rule}: {defect.message}" for defect in plan.defects]


def _verify_files(
    group: Sequence[Path | Unreadable], options: Options, traces: Path | None
) -> Verification:
    files = [try_open(each) for each in group]
    results, steps, counted, not_modelled = [], [], set[Path](), Counter[str]()
    ids: list[CallId] = []
    for dumped in calls_in(files):
        places = {}
        for modelled in modelled_calls(dumped):
            for part in (modelled, *modelled.kernels):  # A kernel has the number of its call.
                places[part.label] = len(ids)
            ids.append(CallId.of(modelled))
        judged = check_by_own_inputs(dumped, options)
        for alone in judged:
            result = _dumped_call(alone, options, traces)
            results.append(result.replace(call=places.get(alone.dumped.label)))
            counted.update(alone.dumped.paths)
        own = next((each for each in judged if each.dumped is dumped), None)
        steps.append(step_of(dumped, own.rebuilt if own else None))
        if own is None and op_named(dumped.name) is None:
            not_modelled[op_of(dumped)] += 1
    others = [file for file in files if file.path not in counted]
    return _Share(
        steps=tuple(steps),
        ids=tuple(ids),
        files=tuple(file.path for file in files),
        calls=tuple(results),
        other_files=len(others),
        warnings=tuple(
            file.message if isinstance(file, Unreadable) else f"{file.path}: {file.damage}"
            for file in others
            if isinstance(file, Unreadable) or file.damage
        ),
        not_modelled=dict(not_modelled),
    )


def _dumped_call(alone: OwnInputsCheck, options: Options, traces: Path | None) -> VerifiedCall:
    op, dumped, checked, rebuilt, run = alone
    result = _reported(op, dumped.label, checked).replace(time=dumped.time)
    if rebuilt is None or run is None:
        return result
    notes = [*result.notes, *_defects(run.outcome.plan)]
    if dumped.origin.after_fault:
        notes.insert(0, _AFTER_FAULT)
    trace = None
    if result.verdict == "mismatch" and traces is not None:
        identity = f"{Path(dumped.label).absolute()} {dumped.origin.time}".encode(errors="replace")
        name = f"{Path(dumped.label).name[:100]}-{sha256(identity).hexdigest()[:8]}"
        trace = traces / safe_name(name)
        rebuilt.run(trace)
    written = zip(rebuilt.rebuilt.outputs, rebuilt.evidence.outputs, strict=False)
    stored = [*rebuilt.sources.items(), *written]
    return result.replace(
        launches=tuple(map(LaunchSummary.of, run.outcome.plan.launches)),
        memory=tuple(Placement(name, e.address, e.size) for name, e in stored if e.address),
        assumptions=tuple(rebuilt.assumptions),
        notes=tuple(notes),
        soc=rebuilt.evidence.soc.name,
        soc_assumed=options.soc is None,
        trace=trace and str(trace),
    )


def _verify_kit(kit: KitFolder, options: Options, traces: Path | None) -> Verification:
    """Each case's status, and then its outputs. Cases and results go by their position."""
    cases, results = read_cases(kit.path / kit.CASES), []
    doubtful = doubtful_refusals(kit, cases)
    for index, case in enumerate(cases):
        label = f"{kit.path / kit.record_name(index)} ({case.id})"
        try:
            result = _kit_case(kit, index, case, options, traces)
        except DavsimError as error:
            result = _reported(case.op, label, left_open(str(error)))
        if index in doubtful and result.verdict == "match":
            judged = _reported(case.op, label, doubtful[index])
            result = result.replace(verdict=judged.verdict, reason=judged.reason, assumptions=())
        if result.verdict == "mismatch":
            result = result.replace(cut=cut_command([kit.path], index, Options()))
        result = result.replace(group=case.group or result.group or case.op)
        results.append(result.replace(id=case.id, path=label))
    spare = kit.path / kit.record_name(len(cases))
    if spare.exists():
        reason = f"{kit.CASES} has no case for this result: it has lost lines"
        results.append(_reported(None, str(spare), left_open(reason)).replace(id=spare.stem))
    return Verification(calls=tuple(results))


def _kit_case(
    kit: KitFolder, index: int, case: Case, options: Options, traces: Path | None
) -> VerifiedCall:
    saved, op = kit.record(index), find_op(case.op)
    named = options.soc or SOCS.get(saved.soc or "")
    soc = Soc.named(named or case.soc)
    case, plan, assumptions = version_with_status(op, case, soc, saved.status)
    checked = check_status(case, plan, saved)
    if checked is None:
        log = LaunchLog()
        with Device(soc, observers=[log]) as device:
            run = log.run(attempt_case(device, case))
        checked = check_outputs(kit, index, case, run, options)
        checked = checked.replace(gaps=(*checked.gaps, *map(remark, _defects(run.outcome.plan))))
    group = plan.flow or " ".join(filter(None, (op.name, plan.mode)))
    result = _reported(case.op, "", checked).replace(group=group)
    if checked.refused_alike:
        result = result.replace(reason=f"both refuse it with status {plan.status}")
    if result.verdict == "mismatch" and result.tensors and traces is not None:
        trace = traces / safe_name(f"{index:04}-{case.id}")
        run_case(case, trace, soc=soc)
        result = result.replace(trace=str(trace))
    return result.replace(
        assumptions=assumptions, soc=soc.name, soc_assumed=not named, synthetic=saved.synthetic
    )
