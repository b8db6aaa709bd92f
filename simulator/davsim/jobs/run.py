"""Runs cases."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from davsim.files import Case, TensorSpec
from davsim.model import Descriptor, Finding, InputError, Soc
from davsim.runtime import Device, Kernel, Outcome, find_op
from davsim.trace import Tiling, check_trace_folder, digest, is_trace, safe_name

from .cases import (
    CaseResult,
    attempt_case,
    case_status,
    expected_digests,
    naming_the_case,
    tensor_specs,
    unmet_by_outputs,
    unmet_by_plan,
    verdict_fields,
)


class LaunchSummary(msgspec.Struct, frozen=True):
    """One launch of a run: the kernel, what it wrote, and its tiling."""

    kernel: str
    via: str | None
    output: str
    size: int
    tiling: Tiling | None

    @classmethod
    def of(cls, kernel: Kernel) -> "LaunchSummary":
        """Sum a planned kernel up."""
        output = kernel.output
        return cls(kernel.name, kernel.via, output.tensor, output.size, kernel.tiling)


class RunResult(CaseResult, frozen=True, kw_only=True):
    """The verdict on a case that was run, with its launches and its outputs' digests."""

    message: str | None
    hint: str | None
    warnings: tuple[Finding, ...]
    """Each quirk's message is among them, and so is what the outputs' consumer would refuse."""
    tiling: Tiling | None
    """That of the first launch that has one."""
    launches: tuple[LaunchSummary, ...]
    outputs: dict[str, Descriptor]
    sha256: dict[str, str] | None
    generated: tuple[str, ...]
    """The inputs whose bytes the case did not give."""
    trace: str | None


def run_case(
    case: Case,
    trace: Path | str | None = None,
    *,
    soc: Soc | str | None = None,
    vector_cores: int | None = None,
    strict: bool = False,
    digest_only: bool = False,
) -> RunResult:
    """Run one case on a fresh device. `soc` overrides the case's own."""
    with Device(
        soc or case.soc, trace, vector_cores=vector_cores, strict=strict, digest_only=digest_only
    ) as device:
        with naming_the_case(case):
            outcome = attempt_case(device, case)
            specs = tensor_specs(case, outcome.op)
            blank = [name for name, spec in specs.items() if spec.content is None]
            generated = [name for name in blank if not outcome.op.writes(name)]
            result = _result(case, outcome, device.soc, generated, trace)
        device.close(outcome.plan.ending)
    return result


def run_cases(
    cases: Sequence[Case],
    trace: Path | str | None = None,
    *,
    soc: Soc | str | None = None,
    vector_cores: int | None = None,
    strict: bool = False,
    digest_only: bool = False,
) -> Iterator[RunResult]:
    """Run cases in turn; several write `trace/<id>`. All are checked before the first runs."""
    several = trace is not None and len(cases) > 1
    if several:
        _check_trace_folders(cases, Path(str(trace)))
    if len(cases) > 1:
        for case in cases:
            _check_names_and_files(case)
    for case in cases:
        yield run_case(
            case,
            Path(str(trace), safe_name(case.id)) if several else trace,
            soc=soc,
            vector_cores=vector_cores,
            strict=strict,
            digest_only=digest_only,
        )


def _check_names_and_files(case: Case) -> None:
    with naming_the_case(case):
        op = find_op(case.op)
        op.bind(case.descriptors, case.attrs)
        expected_digests(case, op)
        for spec in case.tensors.values():
            if isinstance(spec, TensorSpec):
                spec.given_storage()


def _check_trace_folders(cases: Sequence[Case], folder: Path) -> None:
    if is_trace(folder):
        raise InputError(f"{folder} is a trace, and several cases need a folder of traces")
    # Letter case does not tell folders apart on every file system.
    counts = Counter(case.id.casefold() for case in cases)
    for case in cases:
        if counts[case.id.casefold()] > 1:
            raise InputError(f"{case.where}: the id {case.id!r} is used twice, and names a trace")
        check_trace_folder(folder / safe_name(case.id))


def _result(
    case: Case, outcome: Outcome, soc: Soc, generated: Sequence[str], trace: Path | str | None
) -> RunResult:
    plan = outcome.plan
    kernels = plan.launches if plan.runs else ()
    sha256 = {name: digest(tensor.raw()) for name, tensor in outcome.outputs.items()}
    unmet = unmet_by_plan(case, plan) + unmet_by_outputs(case, outcome, sha256)
    refusal = next(iter(outcome.op.violations(outcome.call, plan, soc)), None)
    return RunResult(
        **verdict_fields(case, plan, unmet),
        op=outcome.op.name,
        exit_status=case_status(case, plan, unmet),
        message=refusal.message if refusal else None,
        hint=refusal.hint if refusal else None,
        warnings=plan.quirks + plan.warnings + outcome.consumer_findings(soc),
        tiling=next((kernel.tiling for kernel in kernels if kernel.tiling), None),
        launches=tuple(map(LaunchSummary.of, kernels)),
        outputs={name: tensor.descriptor for name, tensor in outcome.outputs.items()},
        sha256=sha256 if plan.runs else None,
        generated=tuple(generated) if plan.runs else (),
        trace=None if trace is None else str(trace),
    )
