"""The first phase of a call: what is asked, and what would be done. No data is involved."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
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
        """The tensors of a list. A null list has none."""
        names = (item_name(parameter, place) for place in count())
        present = takewhile(lambda name: name in self.tensors or name in self.null_items, names)
        return [self.tensors.get(name) for name in present]


class Chain(msgspec.Struct, frozen=True):
    """What the op that consumes a call's outputs would make of them."""

    consumer: str
    call: Call | None = None
    """As derived; None for a consumer that davsim knows only from documents."""
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    """What the judgement rests on. They say nothing against the call."""
    not_modelled: str | None = None
    """Why the consumer could not be judged. `check` does not pass such a chain."""

    @property
    def hazards(self) -> tuple[Finding, ...]:
        """The warnings that the consumer accepts the call and computes the wrong thing."""
        return tuple(each for each in self.warnings if each.hazard)

    def strictly(self) -> "Chain":
        """The same chain, with each hazard as a violation."""
        return msgspec.structs.replace(
            self,
            violations=self.violations + self.hazards,
            warnings=tuple(each for each in self.warnings if not each.hazard),
        )


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The launches of a call, or one of three reasons why there are none."""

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
        return self.refusal.finding.rule if self.refusal else None

    @property
    def runs(self) -> bool:
        return not (self.refusal or self.fault or self.not_modelled)

    @property
    def ending(self) -> str:
        """How a run ends that makes just this call."""
        reasons = {"refused": self.refusal, "fault": self.fault, "not-modelled": self.not_modelled}
        return next((ending for ending, reason in reasons.items() if reason), "completed")

    @property
    def why_not(self) -> str | None:
        """Why the call does not run."""
        return self.refusal.finding.message if self.refusal else self.fault or self.not_modelled

    @property
    def launched(self) -> bool | None:
        """For a call with status 0, whether upstream schedules its work."""
        return not (self.refusal or self.idle) if self.status == SUCCESS else None

    @property
    def defects(self) -> tuple[Finding, ...]:
        """The quirks, and the warnings that are hazards."""
        return self.quirks + tuple(warning for warning in self.warnings if warning.hazard)

    def replace(self, **fields: Any) -> "Plan":
        return msgspec.structs.replace(self, **fields)

    def then(self, step: "Plan") -> "Plan":
        """This plan followed by another. The first refusal ends the call."""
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
        """The same plan, but refused if it meets an upstream defect."""
        if not self.defects or self.refusal:
            return self
        refusal = Violation(PARAM_INVALID, self.defects[0])
        return self.replace(refusal=refusal, fault=None, not_modelled=None, launches=())

    def at(self, addresses: Mapping[str, int]) -> "Plan":
        """The same plan for tensors at these addresses: without the flat copies in place."""

        def in_place(kernel: Kernel) -> bool:
            source, target = (addresses.get(o.tensor) for o in (kernel.inputs[0], kernel.output))
            if source is None or target is None:
                return False
            return source + kernel.inputs[0].start == target + kernel.output.start

        if not (skipped := [k for k in self.launches if k.skips_in_place and in_place(k)]):
            return self
        return self.replace(
            launches=tuple(kernel for kernel in self.launches if kernel not in skipped),
            quirks=tuple(q for q in self.quirks if not any(q in k.quirks for k in skipped)),
        )

    def bounded(self, call: Call) -> "Plan":
        """The same plan, but faulted if a launch leaves a tensor's storage."""
        storages = {**call.tensors, **self.workspace}
        for kernel in self.launches if self.runs else ():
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
