"""The first phase of a call: what is asked, and what would be done. No data is involved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from davsim.model import Descriptor, DType, Finding, Shape, item_name

from .kernel import Kernel
from .rule import PARAM_INVALID, SUCCESS, Violation

AttributeValue = bool | int | float | str | DType | tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """What an op is asked to do: descriptors and attributes, with no memory."""

    op: str
    tensors: Mapping[str, Descriptor]
    """By parameter name, and for a list `weight[0]`, `weight[1]`, ... A null pointer is absent."""
    attrs: Mapping[str, Any]
    """By name, each of the type that its parameter's kind gives it."""
    null_items: tuple[str, ...] = ()
    """The null pointers inside lists, such as `weight[1]`."""

    @property
    def arguments(self) -> dict[str, Descriptor | None]:
        """What `Op.bind` takes to make this call again."""
        return {**self.tensors, **dict.fromkeys(self.null_items)}

    def items(self, parameter: str) -> list[Descriptor | None]:
        """Return the tensors of a list, with None for a null item. A null list has none."""
        items: list[Descriptor | None] = []
        while True:
            name = item_name(parameter, len(items))
            if name not in self.tensors and name not in self.null_items:
                return items
            items.append(self.tensors.get(name))


class Chain(msgspec.Struct, frozen=True):
    """What the op that consumes a call's outputs would make of them."""

    consumer: str
    call: Call | None = None
    """The consumer's call, as derived. None if davsim knows that op only from documents."""
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    """What the judgement rests on. They say nothing against the call."""
    not_modelled: str | None = None
    """Why the consumer could not be judged. `check` does not pass such a chain."""

    @property
    def hazards(self) -> tuple[Finding, ...]:
        """The warnings that mean: the consumer accepts the call, but its result is wrong."""
        return tuple(each for each in self.warnings if each.hazard)

    def strictly(self) -> "Chain":
        """Return the chain with each hazard as a violation."""
        return msgspec.structs.replace(
            self,
            violations=self.violations + self.hazards,
            warnings=tuple(each for each in self.warnings if not each.hazard),
        )


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """What a call would do: its launches, or why it does not run.

    There are three such reasons: a `refusal`, a `fault`, and `not_modelled`.
    """

    flow: str | None = None
    mode: str | None = None
    refusal: Violation | None = None
    also_broken: tuple[Finding, ...] = ()
    """The rules after the refusal that fail too, where planning finds them anyway."""
    fault: str | None = None
    """Upstream accepts the call, and its result is undefined."""
    not_modelled: str | None = None

    idle: bool = False
    """The result is empty, and upstream returns success before it schedules anything."""
    launches: tuple[Kernel, ...] = ()
    workspace: Mapping[str, Descriptor] = {}
    """Intermediate tensors, which launches name like arguments."""
    c0_axes: Mapping[str, int] = {}
    """For each NZ output, the axis that its writer lays C0 along."""
    rewrites: Mapping[str, Descriptor] = {}
    """What upstream makes of the caller's descriptors. Only the C front door applies it."""
    original_shapes: Mapping[str, Shape] = {}
    """For a rewritten tensor, the `original_shape` of its L2 dump, if not its new storage shape."""
    quirks: tuple[Finding, ...] = ()
    """The upstream defects that the call meets."""
    warnings: tuple[Finding, ...] = ()

    @property
    def status(self) -> int | None:
        """What `GetWorkspaceSize` returns; None when that is not modelled."""
        if self.refusal:
            return self.refusal.status
        return None if self.not_modelled else SUCCESS

    @property
    def rule(self) -> str | None:
        """The id of the rule that refuses the call, if one does."""
        return self.refusal.finding.rule if self.refusal else None

    @property
    def runs(self) -> bool:
        """Whether the call is accepted, modelled and free of faults."""
        return not (self.refusal or self.fault or self.not_modelled)

    @property
    def ending(self) -> str:
        """How a run of only this call ends: refused, fault, not-modelled or completed."""
        if self.refusal:
            return "refused"
        if self.fault:
            return "fault"
        if self.not_modelled:
            return "not-modelled"
        return "completed"

    @property
    def why_not(self) -> str | None:
        """Why the call does not run."""
        if self.refusal:
            return self.refusal.finding.message
        return self.fault or self.not_modelled

    @property
    def launched(self) -> bool | None:
        """Whether upstream schedules the call's work. None unless its status is 0."""
        if self.status != SUCCESS:
            return None
        return not (self.refusal or self.idle)

    @property
    def defects(self) -> tuple[Finding, ...]:
        """The quirks, and the warnings that are hazards."""
        return self.quirks + tuple(warning for warning in self.warnings if warning.hazard)

    def replace(self, **fields: Any) -> "Plan":
        """Return a copy with some fields changed."""
        return msgspec.structs.replace(self, **fields)

    def then(self, step: "Plan") -> "Plan":
        """Return this plan followed by another. The first refusal ends the call."""
        if self.refusal:
            return self
        flow, mode = self.flow or step.flow, self.mode or step.mode
        rewrites = {**self.rewrites, **step.rewrites}
        if step.refusal:
            return Plan(flow=flow, mode=mode, refusal=step.refusal, rewrites=rewrites)
        return Plan(
            flow=flow,
            mode=mode,
            fault=self.fault or step.fault,
            not_modelled=self.not_modelled or step.not_modelled,
            launches=self.launches + step.launches,
            workspace={**self.workspace, **step.workspace},
            c0_axes={**self.c0_axes, **step.c0_axes},
            rewrites=rewrites,
            original_shapes={**self.original_shapes, **step.original_shapes},
            quirks=self.quirks + step.quirks,
            warnings=self.warnings + step.warnings,
        )

    def strictly(self) -> "Plan":
        """Return the plan for strict mode, which refuses a call that meets an upstream defect."""
        if not self.defects or self.refusal:
            return self
        refusal = Violation(PARAM_INVALID, self.defects[0])
        return self.replace(refusal=refusal, fault=None, not_modelled=None, launches=())

    def at(self, addresses: Mapping[str, int]) -> "Plan":
        """Return the plan for tensors at these addresses: a flat copy onto itself is left out."""

        def in_place(kernel: Kernel) -> bool:
            source, target = kernel.inputs[0], kernel.output
            source_at, target_at = addresses.get(source.tensor), addresses.get(target.tensor)
            if source_at is None or target_at is None:
                return False
            return source_at + source.start == target_at + target.start

        skipped = [kernel for kernel in self.launches if kernel.skips_in_place and in_place(kernel)]
        if not skipped:
            return self
        skipped_quirks = [quirk for kernel in skipped for quirk in kernel.quirks]
        return self.replace(
            launches=tuple(kernel for kernel in self.launches if kernel not in skipped),
            quirks=tuple(quirk for quirk in self.quirks if quirk not in skipped_quirks),
        )

    def bounded(self, call: Call) -> "Plan":
        """Return the plan, with a fault if a launch reads or writes outside a tensor's storage."""
        if not self.runs:
            return self
        storages = {**call.tensors, **self.workspace}
        for kernel in self.launches:
            for operand in (*kernel.inputs, kernel.output):
                size = storages[operand.tensor].nbytes
                if operand.size and (operand.start < 0 or operand.stop > size):
                    verb = "writes" if operand is kernel.output else "reads"
                    return self.replace(
                        fault=f"{kernel.name} {verb} bytes [{operand.start}, {operand.stop}) of "
                        f"{operand.tensor}, whose storage has {size} "
                        f"({storages[operand.tensor]})",
                    )
        return self
