"""Did the device produce the right bytes? Verifies every modelled call of a dump or a kit."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec

from davsim.compare import MOST_PICTURES, TensorComparison, Verdict
from davsim.crosscheck.call import Alone, check_alone, check_call
from davsim.crosscheck.expected import from_run
from davsim.crosscheck.launches import LaunchLog
from davsim.crosscheck.links.dumps import Step, follow_steps, incomplete_devices, step_of
from davsim.crosscheck.names import op_named, op_of
from davsim.crosscheck.rebuilt import Options
from davsim.crosscheck.tensors import without_step
from davsim.crosscheck.tiling import TilingField
from davsim.crosscheck.verdict import (
    CheckedCall,
    KernelComparison,
    left_open,
    remark,
    undrawn,
    verdict,
)
from davsim.files import (
    Case,
    KitFolder,
    SavedCall,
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
    InputError,
    Soc,
    item_name,
    natural_key,
    respell,
    split_item,
)
from davsim.runtime import GIVEN_FIELDS, Device, Link, Op, Plan, find_op, op_names
from davsim.trace import safe_name

from .cases import attempt_case
from .executor import spread
from .exit_status import ExitStatus, Judged
from .inspect import Placement
from .run import LaunchSummary, run_case

CallVerdict = Literal["match", "close", "mismatch", "skipped"]

_SPELLING: dict[Verdict, CallVerdict] = {
    "equal": "match",
    "close": "close",
    "different": "mismatch",
    "not_compared": "skipped",
}
_AFTER_FAULT = "memory was dumped after a fault, so outputs may be partly written or read as zeros"


class VerifiedCall(Judged, frozen=True, kw_only=True):
    """One call of a dump or a kit, held against the model. It is true for a match, or if close."""

    op: str | None
    id: str | None = None
    """The case, for a call from a kit."""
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

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.of_verdict(self.verdict)

    def replace(self, **fields: Any) -> "VerifiedCall":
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
    options = Options(
        soc=None if soc is None else Soc.named(soc),
        op=None if op is None else find_op(op).name,
        given=_respelled(given or {}),
        pictures=pictures,
        rtol=rtol,
        atol=atol,
    )
    named = list(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    if missing := [path for path in named if not path.exists()]:
        raise InputError(f"{missing[0]}: No such file or directory")
    kits = [KitFolder(path) for path in named if KitFolder(path).exists()]
    files = dump_files_under(*(path for path in named if KitFolder(path) not in kits))
    tasks: list[Task] = [partial(_verify_files, group) for group in group_by_call(files)]
    tasks += [partial(_verify_kit, kit) for kit in kits]
    folder = None if traces is None else Path(traces)
    shares: Iterable[Verification] = spread(executor, partial(_perform, options, folder), tasks)
    done = list(_few_pictures(progress(shares, len(tasks)) if progress else shares))
    steps = [step for share in done if isinstance(share, _Share) for step in share.steps]
    not_modelled = Counter[str]()
    for share in done:
        not_modelled.update(share.not_modelled)
    return Verification(
        calls=_as_runs([call for share in done for call in share.calls], steps),
        other_files=sum(share.other_files for share in done),
        warnings=tuple(warning for share in done for warning in share.warnings),
        not_modelled=dict(not_modelled),
    )


def _as_runs(calls: Sequence[VerifiedCall], steps: Sequence[Step]) -> tuple[VerifiedCall, ...]:
    """The calls by device and in time, each with its links, and then the incomplete devices."""
    links = follow_steps(steps)
    linked = [_with_links(call, links.get((call.path, call.time), [])) for call in calls]
    dumped = [call for call in linked if call.id is None]
    dumped.sort(key=lambda call: (natural_key(str(Path(call.path).parent)), call.time))
    lacking = [_reported(None, str(at), left_open(why)) for at, why in incomplete_devices(steps)]
    return (*dumped, *(call for call in linked if call.id is not None), *lacking)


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
        calls = tuple(call.replace(tensors=undrawn(call.tensors)) for call in share.calls)
        yield share if kept < MOST_PICTURES else msgspec.structs.replace(share, calls=calls)
        kept += sum(each.picture is not None for call in share.calls for each in call.tensors)


def _perform(options: Options, traces: Path | None, task: Task) -> Verification:
    return task(options, traces)


def _respelled(given: Mapping[str, str]) -> dict[str, str]:
    """Under the names that some op declares."""
    ops = [op for name in op_names() if isinstance(op := op_named(name), Op)] if given else []
    tensors = [name for op in ops for name in op.inputs + op.outputs]
    lists = {each.name for op in ops for each in op.parameters if each.kind.endswith("put_list")}
    places = {split_item(key.rpartition(".")[0])[1] for key in given}
    tensors += [item_name(name, at) for name in lists for at in places if at is not None]
    keys = [f"{name}.{field}" for name in tensors for field in GIVEN_FIELDS]
    keys += [name for op in ops for name in op.attributes]
    return {key: str(value) for key, value in respell(given, keys, "--given name").items()}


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
    for dumped in calls_in(files):
        judged = check_alone(dumped, options)
        for alone in judged:
            results.append(_dumped_call(alone, options, traces))
            counted.update(alone.dumped.paths)
        own = next((each for each in judged if each.dumped is dumped), None)
        steps.append(step_of(dumped, own.rebuilt if own else None))
        if own is None and op_named(dumped.name) is None:
            not_modelled[op_of(dumped)] += 1
    others = [file for file in files if file.path not in counted]
    return _Share(
        steps=tuple(steps),
        calls=tuple(results),
        other_files=len(others),
        warnings=tuple(
            file.message if isinstance(file, Unreadable) else f"{file.path}: {file.damage}"
            for file in others
            if isinstance(file, Unreadable) or file.damage
        ),
        not_modelled=dict(not_modelled),
    )


def _dumped_call(alone: Alone, options: Options, traces: Path | None) -> VerifiedCall:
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
    for index, case in enumerate(cases):
        label = f"{kit.path / kit.record_name(index)} ({case.id})"
        try:
            result = _kit_case(kit, index, case, options, traces)
        except DavsimError as error:
            result = _reported(case.op, label, left_open(str(error)))
        results.append(result.replace(id=case.id, path=label))
    if (spare := kit.path / kit.record_name(len(cases))).exists():
        reason = f"{kit.CASES} has no case for this result: it has lost lines"
        results.append(_reported(None, str(spare), left_open(reason)).replace(id=spare.stem))
    return Verification(calls=tuple(results))


def _kit_case(
    kit: KitFolder, index: int, case: Case, options: Options, traces: Path | None
) -> VerifiedCall:
    saved, op = kit.record(index), find_op(case.op)
    named = options.soc or SOCS.get(saved.soc or "")
    soc = Soc.named(named or case.soc)
    case, plan, assumptions = _version_with_status(op, case, soc, saved.status)
    checked = _by_status(plan, saved)
    if checked is None:
        log = LaunchLog()
        with Device(soc, observers=[log]) as device:
            run = log.run(attempt_case(device, case))
        outputs = run.outcome.outputs.items()
        sizes = {name: each.descriptor.nbytes for name, each in outputs if each.descriptor.nbytes}
        checked = check_call(from_run(run, sizes), kit.saved_outputs(index, sizes), options)
        checked = checked.replace(gaps=(*checked.gaps, *map(remark, _defects(run.outcome.plan))))
    result = _reported(case.op, "", checked)
    if checked.refused_alike:
        result = result.replace(reason=f"both refuse it with status {plan.status}")
    if result.verdict == "mismatch" and result.tensors and traces is not None:
        trace = traces / safe_name(f"{index:04}-{case.id}")
        run_case(case, trace, soc=soc)
        result = result.replace(trace=str(trace))
    return result.replace(
        assumptions=assumptions, soc=soc.name, soc_assumed=not named, synthetic=saved.synthetic
    )


def _version_with_status(
    op: Op, case: Case, soc: Soc, status: int | None
) -> tuple[Case, Plan, tuple[str, ...]]:
    """A flag that aclnn lacks picks a version of CANN. No program can set it; the status tells."""
    call = op.bind(case.descriptors, case.attrs)
    plan = op.prepare(call, soc)
    for flag in op.version_flags if status not in (None, plan.status) else ():
        attrs = {**call.attrs, flag: not call.attrs[flag]}
        if (other := op.prepare(replace(call, attrs=attrs), soc)).status == status:
            assumption = f"the card's CANN is one for which {flag} is {str(attrs[flag]).lower()}"
            return replace(case, attrs=attrs), other, (assumption,)
    return case, plan, ()


def _by_status(plan: Plan, saved: SavedCall) -> CheckedCall | None:
    """What the statuses alone show. None if it takes the outputs to judge the case."""
    if saved.status is None or saved.error:
        return left_open(f"the program could not run it: {saved.error}")
    if plan.status is None:
        return left_open(f"not modelled: {plan.not_modelled}")
    if plan.status != saved.status:
        rule = f" ({plan.rule}: {plan.why_not})" if plan.rule else ""
        text = f"the status is {saved.status}, and the model gives {plan.status}{rule}"
        return CheckedCall(differences=(text,))
    if plan.status:
        return CheckedCall(refused_alike=True)
    if not plan.runs:
        return left_open(f"both give status 0, but no result: {plan.why_not}")
    if saved.run_status is None:
        return left_open("the program did not launch it")
    if saved.run_status:
        text = f"the launch fails with status {saved.run_status}, and the model runs it"
        return CheckedCall(differences=(text,))
    return None
