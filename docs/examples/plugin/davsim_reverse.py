"""An example plugin: an op that copies the bytes of a tensor in reverse order."""

from collections.abc import Mapping, Sequence

import numpy as np

import davsim
from davsim import Array, Bytes, Call, Descriptor, Operand, Plan, Provenance, Rule, Soc


class ReverseKernel(davsim.Mover):
    name = "Reverse"

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        output[:] = inputs[0][::-1]

    def provenance(self, at: Array) -> Provenance:
        return Provenance(np.ones(at.shape, bool), source=self.output.size - 1 - at)


SAME_SIZE = Rule[tuple[Descriptor, Descriptor]](
    "reverse-size",
    "dst has as many bytes as src",
    holds=lambda pair: pair[0].nbytes == pair[1].nbytes,
    message=lambda pair: f"dst has {pair[1].nbytes} bytes, and must have {pair[0].nbytes}",
)


class Reverse(davsim.KernelOp):
    name = "Reverse"
    c_api = davsim.CApi("aclnnop/reverse.h")

    def plan_launch(self, src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
        if refusal := davsim.first_violation(self.name, [SAME_SIZE], (src, dst)):
            return Plan(refusal=refusal)
        read, written = Operand.flat("src", src, src.nbytes), Operand.flat("dst", dst, dst.nbytes)
        return Plan(launches=(ReverseKernel(inputs=(read,), output=written),))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        return {"dst": call.tensors["src"]} if "src" in call.tensors else {}

    def rebuild(self, evidence: davsim.Evidence) -> davsim.Rebuilt:
        return evidence.in_order(["src"], ["dst"], moves_bytes=True)


REVERSE = Reverse()
