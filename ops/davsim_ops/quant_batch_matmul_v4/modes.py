"""The quantisation modes as rows, and which of them a call asks for. `order.py` has their rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from davsim import Descriptor, DType, Shape, ceil_div, swap_last
from davsim_ops.quant.operands import GROUP, HALVES

V5, WEIGHT_NZ = "aclnnQuantMatmulV5", "aclnnQuantMatmulWeightNz"
KERNEL_V3, KERNEL_V4 = "QuantBatchMatmulV3", "QuantBatchMatmulV4"
UNKNOWN, OTHER = "A8W4_UNKNOWN", "OTHER"

E4M3, E5M2 = DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2
E8M0, FP4 = DType.FLOAT8_E8M0, DType.FLOAT4_E2M1
FP8 = (E4M3, E5M2)
WORDS = (DType.UINT64, DType.INT64)
SCALE_OF = {"x1": "x1Scale", "x2": "x2Scale"}
BLOCK, KG_GROUP = 128, 256
"""The sides of a block in INT8_GB, and the rows of a group in INT4_KG."""


class Groups(NamedTuple):
    """The three fields of groupSize, of 16 bits each."""

    m: int
    n: int
    k: int

    @classmethod
    def unpacked(cls, group_size: int) -> "Groups":
        """Split a groupSize into its fields."""
        return cls(group_size >> 32 & 0xFFFF, group_size >> 16 & 0xFFFF, group_size & 0xFFFF)

    @property
    def packed(self) -> int:
        """The groupSize that has these fields."""
        return self.m << 32 | self.n << 16 | self.k


class Flags(NamedTuple):
    """transposeX1 and transposeX2, each inverted if its operand has transposed strides."""

    x1: bool
    x2: bool


class Sizes(NamedTuple):
    """The sizes of a product of [M, K] by [K, N]."""

    m: int
    k: int
    n: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Mode:
    """One quantisation mode: its kernel, and the groupSize, flags and shapes that it takes."""

    name: str
    kernel: str
    groups: Groups
    """A groupSize that it accepts."""
    flags: Mapping[str, tuple[Flags, ...]]
    """For each entry that has the mode, the flags that it accepts."""
    other_shapes: Callable[[int, int, int], dict[str, Shape]]
    """From M, K and N, the shapes of the scales, the offset and the bias under false flags."""
    scales_turn: bool = False
    """Whether a scale's first two sizes change places when its operand's flag is true."""
    mx: bool = False
    a8w4: bool = False

    def shapes(self, sizes: Sizes, flags: Flags) -> dict[str, Shape]:
        """The shape of each tensor, once normalised."""
        m, k, n = sizes
        shapes = {"x1": (m, k), "x2": (k, n), "out": (m, n), **self.other_shapes(m, k, n)}
        for (operand, scale), is_transposed in zip(SCALE_OF.items(), flags, strict=True):
            if is_transposed:
                shapes[operand] = swap_last(shapes[operand])
                if self.scales_turn:
                    first, second, *pair = shapes[scale]
                    shapes[scale] = (second, first, *pair)
        return shapes

    def c0(self, x2: DType) -> int:
        """The width of a fractal of x2."""
        return 64 if x2 is FP4 and not self.a8w4 else 32


def _mx(m: int, k: int, n: int) -> dict[str, Shape]:
    pairs = ceil_div(k, 2 * GROUP)
    return {"x1Scale": (m, pairs, 2), "x2Scale": (pairs, n, 2), "bias": (n,)}


def _a8w4_mx(m: int, k: int, n: int) -> dict[str, Shape]:
    return _mx(m, k, n) | {"yScale": (1, n), "bias": (1, n)}


def _a8w4_tcg(m: int, k: int, n: int) -> dict[str, Shape]:
    return _a8w4_mx(m, k, n) | {"x2Scale": (ceil_div(k, GROUP), n)}


def _per_line(m: int, k: int, n: int) -> dict[str, Shape]:
    return {"x1Scale": (m,), "x2Scale": (n,), "bias": (n,)}


def _per_block(m: int, k: int, n: int) -> dict[str, Shape]:
    groups = ceil_div(k, BLOCK)
    return {"x1Scale": (m, groups), "x2Scale": (groups, ceil_div(n, BLOCK)), "bias": (n,)}


def _per_group(m: int, k: int, n: int) -> dict[str, Shape]:
    by_group = (ceil_div(k, KG_GROUP), n)
    return {"x1Scale": (m, 1), "x2Scale": by_group, "x2Offset": by_group, "bias": (n,)}


_X2_TRANSPOSED, _NONE_TRANSPOSED = (Flags(False, True),), (Flags(False, False),)
_ANY = (*_X2_TRANSPOSED, *_NONE_TRANSPOSED, Flags(True, True), Flags(True, False))
_ANY_ON_BOTH = {V5: _ANY, WEIGHT_NZ: _ANY}

# fmt: off
A8W4_TCG = Mode(
    name="A8W4_TCG", kernel=KERNEL_V4, groups=Groups(0, 0, GROUP), a8w4=True,
    flags={V5: _X2_TRANSPOSED, WEIGHT_NZ: _NONE_TRANSPOSED},
    other_shapes=_a8w4_tcg, scales_turn=True,
)
A8W4_MX = Mode(
    name="A8W4_MX", kernel=KERNEL_V4, groups=Groups(0, 0, GROUP), a8w4=True, mx=True,
    flags={V5: _X2_TRANSPOSED, WEIGHT_NZ: _X2_TRANSPOSED},
    other_shapes=_a8w4_mx, scales_turn=True,
)
MX_A8W8 = Mode(
    name="MX_A8W8", kernel=KERNEL_V3, groups=Groups(1, 1, GROUP), mx=True,
    flags=_ANY_ON_BOTH, other_shapes=_mx, scales_turn=True,
)
MX_A4W4 = Mode(
    name="MX_A4W4", kernel=KERNEL_V3, groups=Groups(1, 1, GROUP), mx=True,
    flags={V5: _ANY, WEIGHT_NZ: _ANY[:2]}, other_shapes=_mx, scales_turn=True,
)
INT8_TC = Mode(
    name="INT8_TC", kernel=KERNEL_V3, groups=Groups(0, 0, 0),
    flags=_ANY_ON_BOTH, other_shapes=_per_line,
)
INT8_KC = Mode(
    name="INT8_KC", kernel=KERNEL_V3, groups=Groups(0, 0, 0),
    flags=_ANY_ON_BOTH, other_shapes=_per_line,
)
INT8_GB = Mode(
    name="INT8_GB", kernel=KERNEL_V4, groups=Groups(1, BLOCK, BLOCK),
    flags={V5: _ANY}, other_shapes=_per_block, scales_turn=True,
)
INT4_KG = Mode(
    name="INT4_KG", kernel=KERNEL_V4, groups=Groups(0, 0, KG_GROUP),
    flags={V5: _X2_TRANSPOSED}, other_shapes=_per_group,
)
# fmt: on
MODES = (A8W4_TCG, A8W4_MX, MX_A8W8, MX_A4W4, INT8_TC, INT8_KC, INT8_GB, INT4_KG)


def in_a8w4_family(x1: DType, x2: DType, op: str) -> bool:
    """Whether an entry takes these dtypes for FP8 by FP4. WeightNz takes FP4 in FLOAT words too."""
    return (x1 in FP8 and x2 is FP4) or (op == WEIGHT_NZ and x1 is E4M3 and x2 is DType.FLOAT)


def _dtypes(tensors: Mapping[str, Descriptor], *names: str) -> tuple[DType | None, ...]:
    return tuple(tensors[name].dtype if name in tensors else None for name in names)


def a8w4_mode_of_scales(tensors: Mapping[str, Descriptor]) -> Mode | None:
    """The A8W4 mode that the scales' dtypes select: T-CG, MX or None."""
    x1_scale, x2_scale = _dtypes(tensors, "x1Scale", "x2Scale")
    if x1_scale is None and x2_scale in HALVES:
        return A8W4_TCG
    return A8W4_MX if x1_scale is E8M0 and x2_scale is E8M0 else None


def _same_width_mode(tensors: Mapping[str, Descriptor]) -> Mode | None:
    """The mode of a call whose x1 and x2 are matrices of one width, whichever the entry."""
    x1, x2, out = _dtypes(tensors, "x1", "x2", "out")
    scales = _dtypes(tensors, "x1Scale", "x2Scale")
    if scales == (E8M0, E8M0):
        if x1 in FP8 and x2 in FP8:
            return MX_A8W8
        return MX_A4W4 if x1 is x2 is FP4 else None
    if x1 is not x2 or E8M0 in scales:
        return None
    ranks = [tensors[name].rank for name in SCALE_OF.values() if name in tensors]
    in_blocks = scales == (DType.FLOAT, DType.FLOAT) and ranks == [2, 2]
    if x1 is DType.INT8:
        if scales[0] is None:
            return None if out in (DType.INT8, DType.INT32) else INT8_TC
        if min(ranks) < 2:
            return INT8_KC
        return INT8_GB if in_blocks else None
    offset = tensors.get("x2Offset")
    has_offsets = offset is not None and (offset.dtype, offset.rank) == (DType.FLOAT16, 2)
    return INT4_KG if x1 is DType.INT4 and in_blocks and has_offsets else None


def classify(tensors: Mapping[str, Descriptor], op: str) -> tuple[str | None, Mode | None]:
    """Find a call's mode. Return its name for the report, and its `Mode` if it is modelled."""
    if not tensors.keys() >= {"x1", "x2", "x2Scale"}:
        return None, None
    x1, x2 = tensors["x1"], tensors["x2"]
    if in_a8w4_family(x1.dtype, x2.dtype, op):
        mode = a8w4_mode_of_scales(tensors)
        if mode is None:
            return UNKNOWN, None
        return mode.name, mode
    mode = _same_width_mode(tensors) if x1.rank == x2.rank == 2 else None
    if mode is None or op not in mode.flags:
        return OTHER, None
    return mode.name, mode
