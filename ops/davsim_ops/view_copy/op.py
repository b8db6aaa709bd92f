"""Plans one launch of the ViewCopy kernel."""

from collections.abc import Iterable, Mapping
from typing import Any

from davsim import (
    Call,
    Descriptor,
    Evidence,
    KernelOp,
    Layout,
    Operand,
    Plan,
    Rebuilt,
    Rule,
    Soc,
    first_violation,
)

from .kernel import EmptyViewCopy, ViewCopyKernel
from .rebuild import rebuild
from .rules import RULES, View, Views
from .tiling import MAX_DIMS, split


def plan_view_copy(
    source: str, src: Descriptor, target: str, dst: Descriptor, soc: Soc, src_start: int = 0
) -> Plan:
    """Plan one ViewCopy. `src_start` moves the source by some bytes that tiling does not see."""
    views = Views(View.of(source, src), View.of(target, dst))
    refusal = first_violation(ViewCopyKernel.name, RULES, views)
    if refusal:
        return Plan(refusal=refusal)
    read, written = Operand.strided(source, src), Operand.strided(target, dst)
    read = read._replace(start=read.start + src_start, stop=read.stop + src_start)
    if dst.empty:
        return Plan(
            launches=(EmptyViewCopy(inputs=(read,), output=written, tiling={"block_dim": 0}),)
        )
    if len(views.dst.sizes) > MAX_DIMS:
        return Plan(not_modelled=f"ViewCopy handles {MAX_DIMS} dims, and {target} has more")
    crowded = dst.numel > dst.reach.stop - dst.reach.start
    if crowded or Layout.strided(dst.shape, dst.strides).overlaps_itself:
        return Plan(
            fault=f"ViewCopy writes some elements of {target} twice, so the result depends on "
            f"timing: shape {list(dst.shape)} has strides {list(dst.strides)}"
        )
    cut = split(views, soc)
    if cut.meets_pitch_defect:
        return Plan(
            not_modelled=f"with source strides {list(src.strides)} for shape {list(src.shape)}, "
            "upstream's ViewCopy stores a tile with one pitch and reads it with another; "
            f"make {source} contiguous first"
        )
    kernel = ViewCopyKernel(inputs=(read,), output=written, tiling=cut.tiling(), split=cut)
    return Plan(launches=(kernel,))


class ViewCopy(KernelOp):
    """One launch of ViewCopy on `src` and `dst`."""

    name = ViewCopyKernel.name

    def plan_launch(self, src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
        return plan_view_copy("src", src, "dst", dst, soc)

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        src = call.tensors.get("src")
        return {"dst": Descriptor.of(src.dtype, src.shape)} if src else {}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence)

    def rules(self) -> Iterable[Rule[Any]]:
        return RULES


VIEW_COPY = ViewCopy()
"""The op ViewCopy: one launch of the kernel that copies between strided views."""
