"""The data flows of each architecture. The first entry whose judge holds takes the call."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from davsim import Chain, DType, Format, NpuArch, Plan, Soc

from .consumers.a8w4 import mx_matmul, tcg_matmul
from .consumers.a16 import a16_group_matmul, a16_matmul
from .consumers.choices import Choices
from .consumers.gmm import grouped_matmul
from .judges import (
    NOT_TRANSPOSED,
    OUT_C0_16,
    PER_CHANNEL,
    PER_GROUP,
    PER_TENSOR,
    RANK_2_SCALE,
    ROW_MAJOR,
    TRANSPOSED,
    Judge,
    make_judge,
)
from .processes import Copy, Drop, MxScaleToFractal, Process, ToFractal
from .request import BIAS, OFFSET, SCALE, WEIGHT, Request
from .rules import (
    BASE,
    FOUR_BIT,
    GROUP_SIZE_32,
    IS_ROW_MAJOR,
    IS_TRANSPOSED,
    MX_SCALE_IN,
    MX_SCALE_OUT,
    NO_OFFSET,
    PACKED,
    TAIL,
    Checks,
    fractal,
    same,
)


class QuantDataFlow(IntEnum):
    """The data flows, by upstream's names and numbers. The gaps are other architectures'."""

    MM_MX_A8W4 = 1
    GMM_MX_A8W4 = 2
    MM_A16S4_PERCHANNEL = 3
    MM_A16S4_PERGROUP = 4
    MM_A16S4_PERTENSOR = 5
    MM_A16F4_PERGROUP = 6
    MM_A16MXF4 = 7
    MM_A16INT8_PERTENSOR = 11
    MM_A16INT8_PERCHANNEL = 12
    MM_A16INT8_PERGROUP = 13
    MM_A16FP8HIF8_PERCHANNEL = 14
    MM_A8F4_TCG = 15
    """T-CG. Upstream's examples call it F8F4."""


@dataclass(frozen=True)
class DataFlowEntry:
    """One data flow: which calls it takes, what it checks and does, and who reads its outputs.

    Another package adds one through the entry-point group `davsim.flows`.
    """

    flow: QuantDataFlow | str
    """Text names a flow that davsim does not have. Several entries may share a flow."""
    judge: Judge
    checks: Checks
    processes: tuple[Process, ...]
    consumer: Callable[[Request, Plan, Soc, Choices], Chain] | None = None
    """Holds the outputs against the op that reads them. With None, `check` cannot pass a call."""

    @property
    def name(self) -> str:
        """The flow's name."""
        return self.flow if isinstance(self.flow, str) else self.flow.name


_ANY, _F16 = (), (DType.FLOAT16, DType.BF16)
_E4M3, _E8M0 = (DType.FLOAT8_E4M3FN,), (DType.FLOAT8_E8M0,)
_FP4, _INT4, _INT8 = (DType.FLOAT4_E2M1,), (DType.INT4,), (DType.INT8,)

IS_MM_MX_A8W4 = make_judge(_E4M3, _FP4, _E8M0, x_scale=DType.FLOAT8_E8M0)
IS_GMM_MX_A8W4 = make_judge(_E4M3, _FP4, _E8M0, x_scale=DType.FLOAT8_E8M0, rank=3)

# Upstream's names for the parts of T-CG, which its examples call F8F4:
#   IsMMA8F4TcgTransDataFlow      IS_MM_A8F4_TCG_TRANS
#   IsMMA8F4TcgNonTransDataFlow   IS_MM_A8F4_TCG_NON_TRANS
#   INPUT_4BIT_BASE_CHECKS        FOUR_BIT
#   CheckOutWeightNz              the rule out-weight-nz-storage of fractal(...)
#   ProcessWeightDirectCopy       Copy(WEIGHT)
#   ProcessWeightNd2Nz            ToFractal(WEIGHT, ...)
IS_MM_A8F4_TCG_TRANS = make_judge(_E4M3, _FP4, _F16, PER_GROUP, TRANSPOSED)
IS_MM_A8F4_TCG_NON_TRANS = make_judge(_E4M3, _FP4, _F16, PER_GROUP, ROW_MAJOR)

_NZ32_K = (Format.FRACTAL_NZ_C0_32, -2)
_NZ32_N = (Format.FRACTAL_NZ_C0_32, -1)
_NZ16_N = (Format.FRACTAL_NZ_C0_16, -1)

_SCALE_BIAS = (Copy(SCALE), Copy(BIAS))
_SCALE_OFFSET_BIAS = (Copy(SCALE), Copy(OFFSET), Copy(BIAS))
_COPY_ALL = (Copy(WEIGHT), *_SCALE_OFFSET_BIAS)

# The (checks, processes) that several entries share.
_MX_WITH_ND_SCALE = (
    (*BASE, IS_TRANSPOSED, *NO_OFFSET, *fractal(*_NZ32_K), *same(SCALE), *same(BIAS)),
    (ToFractal(WEIGHT, *_NZ32_K), *_SCALE_BIAS),
)
_INT4_AS_ND = ((*FOUR_BIT, *same(WEIGHT), *TAIL), _COPY_ALL)
_INT4_TO_NZ = (
    (*FOUR_BIT, IS_ROW_MAJOR, *fractal(*_NZ16_N), *TAIL),
    (ToFractal(WEIGHT, *_NZ16_N), *_SCALE_OFFSET_BIAS),
)
_FP4_TO_NZ = (
    (*FOUR_BIT, IS_ROW_MAJOR, *NO_OFFSET, *fractal(*_NZ16_N), *same(SCALE), *same(BIAS)),
    (ToFractal(WEIGHT, *_NZ16_N), *_SCALE_BIAS),
)
_8_BIT = ((*same(WEIGHT), *TAIL), _COPY_ALL)

_Flow, _Entry = QuantDataFlow, DataFlowEntry

# fmt: off
REGISTRY: dict[NpuArch, tuple[DataFlowEntry, ...]] = {
    NpuArch.DAV_3510: (
        _Entry(_Flow.MM_MX_A8W4, IS_MM_MX_A8W4,
               (*BASE, IS_TRANSPOSED, *MX_SCALE_IN, *NO_OFFSET, GROUP_SIZE_32,
                *fractal(*_NZ32_K), *MX_SCALE_OUT, *same(BIAS)),
               (ToFractal(WEIGHT, *_NZ32_K), MxScaleToFractal(SCALE), Copy(BIAS)), mx_matmul),
        _Entry(_Flow.GMM_MX_A8W4, IS_GMM_MX_A8W4,
               *_MX_WITH_ND_SCALE, grouped_matmul),
        _Entry(_Flow.MM_A16S4_PERTENSOR, make_judge(_F16, _INT4, _ANY, PER_TENSOR),
               *_INT4_AS_ND, a16_matmul),
        _Entry(_Flow.MM_A16S4_PERCHANNEL, make_judge(_F16, _INT4, _ANY, PER_CHANNEL, TRANSPOSED),
               *_INT4_AS_ND, a16_matmul),
        _Entry(_Flow.MM_A16S4_PERCHANNEL,
               make_judge(_F16, _INT4, _ANY, PER_CHANNEL, NOT_TRANSPOSED, OUT_C0_16),
               *_INT4_TO_NZ, a16_matmul),
        _Entry(_Flow.MM_A16S4_PERGROUP, make_judge(_F16, _INT4, _ANY, PER_GROUP, TRANSPOSED),
               *_INT4_AS_ND, a16_group_matmul),
        _Entry(_Flow.MM_A16S4_PERGROUP,
               make_judge(_F16, _INT4, _ANY, PER_GROUP, NOT_TRANSPOSED, OUT_C0_16),
               *_INT4_TO_NZ, a16_group_matmul),
        _Entry(_Flow.MM_A16F4_PERGROUP, make_judge(_F16, _FP4, _F16, PER_GROUP),
               *_FP4_TO_NZ, a16_group_matmul),
        _Entry(_Flow.MM_A16MXF4, make_judge(_F16, _FP4, _E8M0, RANK_2_SCALE, TRANSPOSED),
               (*FOUR_BIT, *NO_OFFSET, *same(WEIGHT), *TAIL),
               (Copy(WEIGHT), *_SCALE_BIAS), a16_group_matmul),
        _Entry(_Flow.MM_A16MXF4,
               make_judge(_F16, _FP4, _E8M0, RANK_2_SCALE, NOT_TRANSPOSED, OUT_C0_16),
               *_FP4_TO_NZ, a16_group_matmul),
        _Entry(_Flow.MM_A16INT8_PERTENSOR, make_judge(_F16, _INT8, _F16, PER_TENSOR),
               *_8_BIT, a16_matmul),
        _Entry(_Flow.MM_A16INT8_PERCHANNEL, make_judge(_F16, _INT8, _F16, PER_CHANNEL),
               *_8_BIT, a16_matmul),
        _Entry(_Flow.MM_A16INT8_PERGROUP, make_judge(_F16, _INT8, _F16, PER_GROUP),
               *_8_BIT, a16_group_matmul),
        _Entry(_Flow.MM_A16FP8HIF8_PERCHANNEL,
               make_judge(_F16, (*_E4M3, DType.HIFLOAT8), _F16, PER_CHANNEL),
               (*same(WEIGHT), *TAIL),
               (Copy(WEIGHT), Copy(SCALE), Drop(OFFSET), Copy(BIAS)), a16_matmul),
        _Entry(_Flow.MM_A8F4_TCG, IS_MM_A8F4_TCG_TRANS,
               (*BASE, *PACKED, *same(WEIGHT), *TAIL),
               _COPY_ALL, tcg_matmul),
        _Entry(_Flow.MM_A8F4_TCG, IS_MM_A8F4_TCG_NON_TRANS,
               (*FOUR_BIT, *fractal(*_NZ32_N), *TAIL),
               (ToFractal(WEIGHT, *_NZ32_N), *_SCALE_OFFSET_BIAS), tcg_matmul),
    ),
}
"""The built-in data flows of each architecture, in the order in which their judges are asked."""
# fmt: on

ND_MX_SCALE = DataFlowEntry(QuantDataFlow.MM_MX_A8W4, IS_MM_MX_A8W4, *_MX_WITH_ND_SCALE, mx_matmul)
"""The MX flow with an ND scale, as older CANN has it and as today's MX callers need it."""
