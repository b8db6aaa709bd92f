"""Writes a suite: the chosen calls as a case file, with their inputs and expectations."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from davsim import (
    Bytes,
    Call,
    InputError,
    atomic_folder,
    check_folder,
    find_op,
    parse_case,
    run_case,
    writing,
)
from davsim_ops.weight_quant_preprocess.plugins import flow_named, installed_entries

from .matmuls import exact_inputs
from .planning import FlowPlan, plan_flow

MAX_BYTES = 8 << 20

_CASES, _INPUTS, _COVERAGE = "cases.jsonl", "inputs", "coverage.json"
_KIND = "a suite"
_NEVER_COVERED = (
    "calls that meet an upstream defect, or that have no defined result",
    "writes past the end of a storage, since a kit saves only the storage",
    "tiling keys that only an offset or a bias of an unusual rank or dtype would reach",
    "the refusals of a kernel's tiling",
    "the matmuls' own refusals and tilings, other group sizes, and sums that round or overflow",
)


class FlowCoverage(msgspec.Struct, frozen=True, kw_only=True):
    """What the cases of one data flow test."""

    flow: str
    calls: int
    """The preprocess calls that run."""
    matmuls: int
    refusals: tuple[str, ...]
    """Their rules. A rule that an earlier flow of the suite has is not repeated."""
    covers: dict[str, list[str]]
    """By topic, such as a layout of the weight."""
    not_covered: tuple[str, ...]


class Suite(msgspec.Struct, frozen=True, kw_only=True):
    """What `write_suite` wrote, what it covers and what it cannot."""

    path: str
    """The case file."""
    cases: int
    flows: tuple[FlowCoverage, ...]
    not_covered: tuple[str, ...] = _NEVER_COVERED
    """What no flow's cases test."""

    @property
    def flows_without_calls(self) -> list[str]:
        return [each.flow for each in self.flows if not each.calls]


def write_suite(
    folder: Path | str, flows: str | Iterable[str] = (), *, max_bytes: int = MAX_BYTES
) -> Suite:
    """Write `folder/cases.jsonl`: few cases that would expose a wrong kernel of some data flows.

    `flows` are names, and by default all. No case that runs has more than `max_bytes` of tensors.
    Raises `InputError` if no call can be found at all.
    """
    folder = Path(folder)
    asked = [flows] if isinstance(flows, str) else flows
    names = list(map(flow_named, asked)) or [entry.name for entry in installed_entries()]
    check_folder(folder, _is_suite, _KIND)
    plans = {name: plan_flow(name, max_bytes) for name in dict.fromkeys(names)}
    if not any(plan.calls for plan in plans.values()):
        name, plan = next(iter(plans.items()))
        raise InputError(f"no case can be made for {name}: {plan.not_covered[0]}")
    _drop_repeated_refusals(plans.values())
    coverage = tuple(_coverage(name, plan) for name, plan in plans.items())
    with atomic_folder(folder, _is_suite, _KIND) as draft, writing(folder):
        (draft / _INPUTS).mkdir()
        cases = [case for name, plan in plans.items() for case in _cases(draft, name, plan)]
        (draft / _CASES).write_text("".join(f"{json.dumps(case)}\n" for case in cases))
        (draft / _COVERAGE).write_bytes(msgspec.json.format(msgspec.json.encode(coverage)))
    return Suite(path=str(folder / _CASES), cases=len(cases), flows=coverage)


def _is_suite(folder: Path) -> bool:
    """Whether a folder holds a suite and nothing else, so that it may be replaced."""
    return {each.name for each in folder.iterdir()} == {_CASES, _INPUTS, _COVERAGE}


def _drop_repeated_refusals(plans: Iterable[FlowPlan]) -> None:
    seen: set[str] = set()
    for plan in plans:
        plan.refusals = {rule: call for rule, call in plan.refusals.items() if rule not in seen}
        seen.update(plan.refusals)


def _coverage(name: str, plan: FlowPlan) -> FlowCoverage:
    return FlowCoverage(
        flow=name,
        calls=len(plan.calls),
        matmuls=len(plan.matmuls),
        refusals=tuple(sorted(plan.refusals)),
        covers=plan.covers,
        not_covered=tuple(plan.not_covered),
    )


def _cases(folder: Path, flow: str, plan: FlowPlan) -> Iterator[dict[str, Any]]:
    for number, each in enumerate(plan.calls + plan.matmuls, 1):
        is_matmul = each in plan.matmuls
        case = _as_json(flow, f"{number:02}-{each.label}", each.call)
        noise = parse_case(case).generated
        fill = exact_inputs if is_matmul else _fill_outputs_with_gaps
        for name, storage in fill(each.call, noise).items():
            file = f"{_INPUTS}/{case['id']}.{name}.bin"
            (folder / file).write_bytes(storage.data)
            case["tensors"][name]["file"] = file
        yield _with_expectations(case, folder, is_matmul)
    for rule, call in sorted(plan.refusals.items()):
        yield _with_expectations(_as_json(flow, f"refused-{rule}", call), folder, is_exact=False)


def _as_json(flow: str, label: str, call: Call) -> Any:
    case = {
        "id": f"{flow}-{label}",
        "group": flow,
        "op": call.op,
        "tensors": call.tensors,
        "attrs": call.attrs,
    }
    return msgspec.json.decode(msgspec.json.encode(case))


def _fill_outputs_with_gaps(call: Call, noise: Callable[[str, int], Bytes]) -> dict[str, Bytes]:
    """Bytes that a case gives count as written, so a stray write into a gap is then a mismatch."""
    op, storages = find_op(call.op), {}
    for name, tensor in call.tensors.items():
        if op.writes(name) and not tensor.format.private and tensor.storage_numel > tensor.numel:
            storages[name] = noise(name, tensor.nbytes)
    return storages


def _with_expectations(case: dict[str, Any], folder: Path, is_exact: bool) -> dict[str, Any]:
    """Run a case, and add what it gives."""
    result = run_case(parse_case(case, folder))
    found = {key: getattr(result, key) for key in ("status", "flow", "mode", "rule", "sha256")}
    expect = {key: value for key, value in found.items() if value is not None}
    if is_exact:
        expect["exact"] = True
    return {**case, "expect": expect}
