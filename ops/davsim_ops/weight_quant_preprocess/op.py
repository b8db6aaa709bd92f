"""The op: null checks, then the first entry whose judge holds, its checks and its processes."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from davsim import (
    INNER_NULLPTR,
    Call,
    CApi,
    Chain,
    Descriptor,
    DType,
    Evidence,
    Finding,
    NpuArch,
    Op,
    Parameter,
    Part,
    Plan,
    Rebuilt,
    Rule,
    Soc,
    first_violation,
    respell,
)
from davsim_ops.grouped_matmul import GROUPED_MATMUL_WEIGHT_NZ
from davsim_ops.quant_batch_matmul_v4 import VERSION_DEPENDENT
from davsim_ops.weight_quant_batch_matmul_v2 import WEIGHT_QUANT_MATMUL_V2

from .chain import FINDINGS, follow, follow_near_miss
from .consumers import a16, gmm
from .consumers.choices import Choices
from .hints import all_violations, nearest
from .links import parts
from .plugins import installed_entries
from .quirks import MEANINGS
from .rebuild import rebuild
from .registry import ND_MX_SCALE, DataFlowEntry
from .request import BIAS, NAME, ROLES, SCALE, WEIGHT, Request, finding
from .rules import NCL_RANK, NOT_NULL, Check, strided_copy_dtype

_OLDER_CANN = finding(
    "nd-mx-scale",
    "outWeightScale stays ND, as in older CANN; the newest refuses this call with "
    "out-scale-nz-format",
)
_NEWER_CANN = finding(
    VERSION_DEPENDENT,
    "the verdict depends on the CANN version: older ones keep an MX scale ND, and accept this call",
    "set ndMxScale to follow them",
)


def entry_for(call: Call, arch: NpuArch = NpuArch.DAV_3510) -> DataFlowEntry | None:
    """Find the entry that takes a call, if any. Its outputs need not be described yet."""
    return _entry(Request.of(call), arch)


def _entry(request: Request, arch: NpuArch = NpuArch.DAV_3510) -> DataFlowEntry | None:
    if WEIGHT.source not in request or SCALE.source not in request:
        return None
    for entry in installed_entries(arch):
        for condition in entry.judge:
            if not condition.holds(request):
                break
        else:
            older = request.nd_mx_scale and entry.judge is ND_MX_SCALE.judge
            return ND_MX_SCALE if older else entry
    return None


def _needed_outputs(request: Request) -> dict[str, Descriptor]:
    """Describe the outputs. Each is like its input, unless a process converts it."""
    entry = _entry(request)
    made = {process.role: process for process in entry.processes} if entry else {}
    return {
        role.target: made[role].output(request) if role in made else request[role.source]
        for role in ROLES
        if role.source in request
    }


def _as_needed(request: Request) -> Request:
    """The call with the outputs that it should have."""
    given = {role.source: request[role.source] for role in ROLES if role.source in request}
    inputs = replace(request, tensors=given)
    return inputs.having(_needed_outputs(inputs))


def _version_notes(request: Request, entry: DataFlowEntry, refused: bool) -> tuple[Finding, ...]:
    if entry is ND_MX_SCALE:
        return (_OLDER_CANN,)
    is_refused_mx = refused and entry.judge is ND_MX_SCALE.judge
    if is_refused_mx and not first_violation(NAME, ND_MX_SCALE.checks, request):
        return (_NEWER_CANN,)
    return ()


def _flow_supported(entries: Iterable[DataFlowEntry]) -> Check:
    def miss(request: Request) -> str:
        entry, missed = nearest(request, entries)
        differences = "; ".join(condition.miss(request) for condition in missed)
        return f"no data flow matches. The nearest is {entry.name}, for which {differences}"

    return Check(
        "flow-supported",
        "the judge of some data flow holds",
        lambda r: any(all(condition.holds(r) for condition in entry.judge) for entry in entries),
        miss,
    )


class WeightQuantPreprocess(Op):
    name = NAME
    parameters = (
        *(Parameter(role.source, "input") for role in ROLES),
        Parameter("xDtype", "dtype"),
        Parameter("xScaleDtype", "dtype", DType.UNDEFINED),
        Parameter("kGroupSize", "int", 0),
        *(Parameter(role.target, "output") for role in ROLES),
        Parameter("ndMxScale", "bool", False, in_aclnn=False),
    )
    c_api = CApi("aclnnop/aclnn_weight_quant_preprocess.h", null_status=INNER_NULLPTR)

    def plan(self, call: Call, soc: Soc) -> Plan:
        request = Request.of(call)
        refusal = first_violation(NAME, NOT_NULL, request)
        if refusal:
            return Plan(refusal=refusal)
        entry = _entry(request, soc.arch)
        if entry is None:
            supported = _flow_supported(installed_entries(soc.arch))
            return Plan(refusal=supported.violation(NAME, request))
        refusal = first_violation(NAME, entry.checks, request)
        notes = _version_notes(request, entry, refused=bool(refusal))
        plan = Plan(flow=entry.name, refusal=refusal, warnings=notes)
        for process in entry.processes:
            if not plan.refusal and process.role.source in request:
                plan = plan.then(process.plan(request, soc))
        return plan

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        return _needed_outputs(Request.of(call))

    def violations(self, call: Call, plan: Plan, soc: Soc) -> tuple[Finding, ...]:
        if not plan.refusal:
            return ()
        request = Request.of(call)
        return all_violations(
            call,
            plan.refusal.finding,
            _entry(request, soc.arch),
            installed_entries(soc.arch),
            _as_needed(request),
            lambda trial: not self.prepare(trial, soc).refusal,
        )

    def chain(self, call: Call, plan: Plan, soc: Soc, choices: Mapping[str, Any]) -> Chain | None:
        """Judge the matmul that reads the outputs. `choices` are the fields of `Choices`.

        For a refused call it is given the outputs that the call should have had.
        """
        chosen = Choices(**respell(choices, Choices.__annotations__, "choice of the matmul"))
        request = Request.of(call)
        entry = _entry(request, soc.arch)
        if entry is None or plan.flow is None:
            return follow_near_miss(request, plan, soc, chosen)
        return follow(entry, _as_needed(request) if plan.refusal else request, plan, soc, chosen)

    def parts(self, call: Call) -> Mapping[str, Part]:
        entry = entry_for(call)
        return parts(Request.of(call), entry) if entry else {}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(self, evidence)

    def rules(self) -> Iterable[Rule[Any]]:
        entries = installed_entries()
        checks = (check for entry in entries for check in entry.checks)
        every = (*NOT_NULL, _flow_supported(entries), *checks, NCL_RANK, strided_copy_dtype(BIAS))
        return {rule.id: rule for rule in every}.values()

    def warnings(self) -> Mapping[str, str]:
        versions = {each.rule: each.message for each in (_OLDER_CANN, _NEWER_CANN)}
        return {**MEANINGS, **versions, **FINDINGS}

    def fixes(self) -> Mapping[str, str]:
        return {_OLDER_CANN.rule: "for the newest CANN, give outWeightScale the fractal format"}

    def successors(self) -> Mapping[str, tuple[str, str]]:
        owners = ((WEIGHT_QUANT_MATMUL_V2, a16), (GROUPED_MATMUL_WEIGHT_NZ, gmm))
        return {
            old: (NAME if new in FINDINGS else matmul.name, new)
            for matmul, consumer in owners
            for old, new in consumer.SUCCESSORS.items()
        }


WEIGHT_QUANT_PREPROCESS = WeightQuantPreprocess()
"""The op aclnnWeightQuantPreprocess."""
