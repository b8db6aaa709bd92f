"""What the consumers share: the outputs as a matmul's arguments, and its verdict as a chain."""

from collections.abc import Iterable, Mapping

from davsim import Call, Chain, Descriptor, Finding, Op, Plan, Soc

from ..request import WEIGHT, Request, Role

NOT_MODELLED = "chain-not-modelled"
FAULTS = "chain-faults"
_ABOUT_HANDLES = ("x2-descriptor-rewritten", "descriptor-relabelled")
"""These warnings concern the caller's own aclTensor, and a derived call has none."""


def outputs_as(roles: Mapping[str, Role], request: Request, plan: Plan) -> dict[str, Descriptor]:
    """The outputs under the matmul's names for them. The weight knows its C0 axis."""
    tensors = {name: request[role.target] for name, role in roles.items() if role.target in request}
    for name, role in roles.items():
        if role is WEIGHT and role.target in plan.c0_axes:
            tensors[name] = tensors[name].replace(c0_axis=plan.c0_axes[role.target])
    return tensors


def judged(op: Op, call: Call, soc: Soc, remarks: Iterable[Finding] = ()) -> Chain:
    """Hold a derived call against its op. `remarks` are the warnings that deriving it gave."""
    verdict, warnings = op.prepare(call, soc), list(remarks)
    warnings += (e for e in verdict.warnings if e.rule not in _ABOUT_HANDLES)
    if verdict.fault:
        message = f"the matmul accepts the call, and its result is undefined: {verdict.fault}"
        warnings.append(Finding(op.name, FAULTS, message, hazard=True))
    if verdict.not_modelled:
        message = f"the matmul is not modelled: {verdict.not_modelled}"
        warnings.append(Finding(op.name, NOT_MODELLED, message))
    violations = op.violations(call, verdict, soc)
    return Chain(op.name, call, violations, tuple(warnings), not_modelled=verdict.not_modelled)
