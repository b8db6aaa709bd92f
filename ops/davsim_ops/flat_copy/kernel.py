"""memcpy and TensorMove, with TensorMove's tiling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from davsim import (
    INNER_NULLPTR,
    Array,
    Bytes,
    Call,
    Descriptor,
    DType,
    Evidence,
    KernelOp,
    Mover,
    Operand,
    Plan,
    Provenance,
    Ranges,
    Rebuilt,
    Rule,
    Soc,
    align,
    ceil_div,
    first_violation,
    map_blocks,
)

from .rebuild import rebuild

_BLOCK_BYTES = 4 << 20
_SMALLEST_CHUNK_BYTES = 2048
_ON_AI_CPU = (DType.FLOAT8_E8M0, DType.COMPLEX128)


@dataclass(frozen=True, kw_only=True)
class Memcpy(Mover):
    """A flat copy by the runtime.

    It is no kernel, and so has no core.
    """

    name = "memcpy"
    skips_in_place = True

    @property
    def dump_name(self) -> str | None:
        return None

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> None:
        blocks = [slice(at, at + _BLOCK_BYTES) for at in range(0, output.size, _BLOCK_BYTES)]
        map_blocks(lambda block: np.copyto(output[block], inputs[0][block]), blocks, output.size)

    def provenance(self, at: Array) -> Provenance:
        return Provenance(np.ones(at.shape, bool), source=at)

    def carry(self, inputs: Sequence[Ranges], before: Ranges) -> Ranges:
        return inputs[0]


@dataclass(frozen=True, kw_only=True)
class TensorMove(Memcpy):
    """A flat copy by a kernel, in which each core moves one run of bytes."""

    name = "TensorMove"

    bytes_per_core: int

    @property
    def dump_name(self) -> str:
        return "TensorMoveAiCore"

    def provenance(self, at: Array) -> Provenance:
        return super().provenance(at)._replace(core=at // self.bytes_per_core)


_SAME_STORAGE = Rule[tuple[Descriptor, ...]](
    "move-storage",
    "src and dst have one dtype and one storage shape, which is not empty",
    lambda p: p[0].dtype is p[1].dtype and p[0].storage_shape == p[1].storage_shape and p[0].nbytes,
    lambda p: (
        f"the storages are {p[0].dtype} {list(p[0].storage_shape)} and {p[1].dtype} "
        f"{list(p[1].storage_shape)}; they must be equal and not empty"
    ),
    INNER_NULLPTR,
)


def plan_tensor_move(source: str, src: Descriptor, target: str, dst: Descriptor, soc: Soc) -> Plan:
    """Plan one TensorMove.

    It copies the whole storage's size, from view offset to view offset.
    """
    if src.dtype.bits < 8 or src.dtype in _ON_AI_CPU:
        return Plan(not_modelled=f"a TensorMove of {src.dtype} ({source}) goes to the AI CPU")
    refusal = first_violation(TensorMove.name, [_SAME_STORAGE], (src, dst))
    if refusal:
        return Plan(refusal=refusal)
    elements, width, cores = src.storage_numel, src.dtype.bits // 8, soc.vector_cores

    def split(chunk: int) -> tuple[int, int]:
        """The cores in use, and the chunks that each moves."""
        chunks = ceil_div(elements, chunk)
        block_dim = ceil_div(chunks, ceil_div(chunks, cores))
        return block_dim, ceil_div(chunks, block_dim)

    chunk = min(elements, soc.ub_bytes // 2 // width)
    block_dim, chunks_per_core = split(chunk)
    if block_dim < cores and chunks_per_core == 1:
        share = elements // (cores - 1 if elements % cores else cores)
        chunk = max(align(share, soc.block_bytes // width), _SMALLEST_CHUNK_BYTES // width)
        block_dim, chunks_per_core = split(chunk)
    kernel = TensorMove(
        inputs=(Operand.flat(source, src, src.nbytes),),
        output=Operand.flat(target, dst, src.nbytes),
        tiling={"tiling_key": width, "block_dim": block_dim},
        bytes_per_core=chunk * chunks_per_core * width,
    )
    return Plan(launches=(kernel,))


class TensorMoveOp(KernelOp):
    """One launch of TensorMove on `src` and `dst`."""

    name = TensorMove.name

    def plan_launch(self, src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
        return plan_tensor_move("src", src, "dst", dst, soc)

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        return {"dst": call.tensors["src"]} if "src" in call.tensors else {}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence)

    def rules(self) -> tuple[Rule[tuple[Descriptor, ...]]]:
        return (_SAME_STORAGE,)


TENSOR_MOVE = TensorMoveOp()
"""The op TensorMove: one launch of the kernel that copies a flat run of bytes."""
