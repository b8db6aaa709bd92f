"""What became of a call, and the hooks through which others watch a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from davsim.model import Allocation, Fault, Finding, NotModelled, Soc

from .kernel import Kernel
from .op import Op
from .plan import Call, Plan
from .tensor import Tensor


@dataclass(frozen=True)
class Outcome:
    """What became of a call on a device: its plan, and its tensors."""

    op: Op
    call: Call
    plan: Plan
    """As carried out: without the launches left out in place, and with the data's warnings."""
    tensors: Mapping[str, Tensor]
    """The arguments that have memory. Those of a call that did not run may have none."""
    strict: bool = False
    label: str | None = None
    """The device's label at the time of the call."""

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that the call wrote. A call that did not run has none."""
        if not self.plan.runs:
            return {}
        return {name: tensor for name, tensor in self.tensors.items() if self.op.writes(name)}

    def consumer_findings(self, soc: Soc) -> tuple[Finding, ...]:
        """What the op that consumes the outputs would refuse, or get wrong."""
        chain = self.op.chain(self.call, self.plan, soc, {}) if self.plan.runs else None
        return chain.violations + chain.warnings if chain else ()

    foreseen = consumer_findings  # Its first name, which programs may use.

    def raise_unless_run(self) -> None:
        """Raise `Refused`, `Fault` or `NotModelled` if the call did not run."""
        if self.plan.refusal:
            raise self.plan.refusal.error()
        if self.plan.fault:
            raise Fault(self.plan.fault)
        if self.plan.not_modelled:
            raise NotModelled(f"not modelled: {self.plan.not_modelled}")


class Observer:
    """Sees everything that a device does, without the kernels knowing. Override what you need."""

    def allocated(self, allocation: Allocation) -> None:
        """After each allocation."""

    def freed(self, allocation: Allocation) -> None:
        """After each explicit free."""

    def call_started(self, outcome: Outcome) -> None:
        """Before any launch; also for a call that will not run."""

    def launching(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` has the workspace too."""

    def launched(
        self, kernel: Kernel, tensors: Mapping[str, Tensor], warnings: Sequence[Finding]
    ) -> None:
        """After each launch, with its warnings on the data."""

    def call_ended(self, outcome: Outcome) -> None:
        """After the last launch; also for a call that did not run, or whose kernel raised."""

    def closed(self, ending: str) -> None:
        """The run is over; `ending` says how."""

    def abandoned(self) -> None:
        """In place of `closed`: the run was cut off, and nothing of it should be kept."""
