"""The op: null checks, then the first entry whose judge holds, its checks and its processes."""

from collections.abc import Iterable, Mapping
from typing import Any

from davsim import (
    Call,
    Chain,
    Descriptor,
    DType,
    Evidence,
    Finding,
    NpuArch,
    Op,
    Parameter,
    Plan,
    Rebuilt,
    Rule,
    Soc,
    first_violation,
    respell,
)

from .chain import FINDINGS, Choices, chain
from .hints import explained, nearest
from .quirks import MEANINGS
from .rebuild import rebuild
from .registry import ND_MX_SCALE, REGISTRY, DataFlowEntry
from .request import BIAS, NAME, ROLES, SCALE, WEIGHT, Request, finding
from .rules import NCL_RANK, NOT_NULL, Check, strided_copy_dtype

_OLDER_CANN = finding(
    "nd-mx-scale",
    "outWeightScale stays ND, as in older CANN; the newest refuses this call with "
    "out-scale-nz-format",
)


def entry_for(call: Call, arch: NpuArch = NpuArch.DAV_3510) -> DataFlowEntry | None:
    """The entry that takes a call. Its outputs need not be described yet."""
    request = Request.of(call)
    if WEIGHT.source not in request or SCALE.source not in request:
        return None
    for entry in REGISTRY[arch]:
        for condition in entry.judge:
            if not condition.holds(request):
                break
        else:
            older = call.attrs["ndMxScale"] and entry.judge is ND_MX_SCALE.judge
            return ND_MX_SCALE if older else entry
    return None


def _flow_supported(entries: Iterable[DataFlowEntry]) -> Check:
    def miss(request: Request) -> str:
        entry, missed = nearest(request, entries)
        differences = "; ".join(condition.miss(request) for condition in missed)
        return f"no data flow matches. The nearest is {entry.flow.name}, for which {differences}"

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

    def plan(self, call: Call, soc: Soc) -> Plan:
        request = Request.of(call)
        if (entry := entry_for(call, soc.arch)) is None:
            refusal = first_violation(NAME, NOT_NULL, request)
            no_flow = _flow_supported(REGISTRY[soc.arch])
            return Plan(refusal=refusal or no_flow.violation(NAME, request))
        if refusal := first_violation(NAME, NOT_NULL, request):
            return Plan(refusal=refusal)
        plan = Plan(
            flow=entry.flow.name,
            refusal=first_violation(NAME, entry.checks, request),
            warnings=(_OLDER_CANN,) if entry is ND_MX_SCALE else (),
        )
        for process in entry.processes:
            if not plan.refusal and process.role.source in request:
                plan = plan.then(process.plan(request, soc))
        return plan

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        request, entry = Request.of(call), entry_for(call)
        processes = {process.role: process for process in entry.processes} if entry else {}
        return {
            role.target: processes[role].output(request)
            if role in processes
            else request[role.source]
            for role in ROLES
            if role.source in request
        }

    def violations(self, call: Call, plan: Plan, soc: Soc) -> tuple[Finding, ...]:
        if not plan.refusal:
            return ()
        return explained(
            call,
            plan.refusal.finding,
            entry_for(call, soc.arch),
            REGISTRY[soc.arch],
            self._as_needed(call),
            lambda trial: not self.prepare(trial, soc).refusal,
        )

    def chain(self, call: Call, plan: Plan, soc: Soc, choices: Mapping[str, Any]) -> Chain | None:
        """`choices` are the fields of `Choices`. A refused call is followed as it should be."""
        chosen = Choices(**respell(choices, Choices.__annotations__, "choice of the matmul"))
        request = self._as_needed(call) if plan.refusal and plan.flow else Request.of(call)
        return chain(request, plan, soc, chosen)

    def _as_needed(self, call: Call) -> Request:
        inputs = {name: call.tensors[name] for name in self.inputs if name in call.tensors}
        outputs = self.auto_outputs(Call(NAME, inputs, call.attrs))
        return Request.of(Call(NAME, {**inputs, **outputs}, call.attrs))

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(self, evidence)

    def rules(self) -> Iterable[Rule[Any]]:
        entries = REGISTRY[NpuArch.DAV_3510]
        checks = (check for entry in entries for check in entry.checks)
        every = (*NOT_NULL, _flow_supported(entries), *checks, NCL_RANK, strided_copy_dtype(BIAS))
        return {rule.id: rule for rule in every}.values()

    def warnings(self) -> Mapping[str, str]:
        return {**MEANINGS, _OLDER_CANN.rule: _OLDER_CANN.message, **FINDINGS}


WEIGHT_QUANT_PREPROCESS = WeightQuantPreprocess()
