"""The order in which each entry checks and normalises. The first failure is upstream's verdict."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from davsim import PARAM_INVALID, PARAM_NULLPTR, Call, Descriptor, Violation

from . import rules as r
from .arguments import Arguments
from .modes import E4M3, FP4, OTHER, V5, WEIGHT_NZ, in_family, name_other
from .rules import Check

Step = Callable[[Arguments], Iterable[Violation] | None]


class _Unmodelled(Exception):
    """Ends the walk: nothing is known of the checks from here on."""


def _only_a8w4(a: Arguments) -> None:
    x1, x2 = (a[name].dtype if name in a.given else None for name in ("x1", "x2"))
    if a.mode == OTHER:
        name = name_other(a.given, a.group_m)
        raise _Unmodelled(f"{x1} by {x2} is {name}; modes other than A8W4 are not modelled")
    if not in_family(x1 or E4M3, x2 or FP4, a.nz):
        raise _Unmodelled


def _nd_scale(a: Arguments) -> None:
    if "x2Scale" in a.given and a["x2Scale"].format.startswith("FRACTAL"):
        raise _Unmodelled(
            f"x2Scale is {a['x2Scale'].format}, and CANN versions disagree on a fractal scale; "
            "pass it in ND"
        )


def _ungathered_x2(a: Arguments) -> None:
    if "x2" in a.gathered:
        raise _Unmodelled(
            f"x2 has the strides {list(a.given['x2'].strides)}, so it needs a 4-bit gathering "
            "copy, which upstream's documents exclude; pass it dense or transposed"
        )


def _settle(a: Arguments) -> None:
    """What the rules from here on may rely on, now that the descriptors are final."""
    a.read_sizes()
    if "mode" in a.known:
        a.known.add("mx" if a.mx else "tcg")
    if a.is_matrix("x1") or a.is_matrix("x2"):
        a.known.add("K")


_V5_X1_OFFSET, _V5_X2_OFFSET, _V5_Y_OFFSET = r.offsets(PARAM_NULLPTR)
_X1_OFFSET, _X2_OFFSET, _Y_OFFSET = r.offsets(PARAM_INVALID)
_FLAGS = (r.X1_NOT_TRANSPOSED, r.X2_TRANSPOSITION, r.GROUP_SIZE_K)

# fmt: off
ORDER: dict[str, tuple[Check | Step, ...]] = {
    V5: (
        r.required("x2"), r.V5_X2_NOT_NZ, r.required("x1", "x2Scale", "out"), _only_a8w4,
        _V5_X1_OFFSET, _V5_X2_OFFSET, _V5_Y_OFFSET, r.GROUP_SIZE_MN,
        lambda a: a.norm("x1"),
        lambda a: (a.mx_norm if a.mx else a.norm)("x1Scale", "x2Scale"),
        lambda a: a.norm("bias", "yScale", "x2"), _ungathered_x2,
        r.V5_SCALE_MODE, _settle, *_FLAGS,
        r.X1_RANK, r.X2_RANK, r.BIAS_RANK, *r.SCALE_RANKS, r.YSCALE_RANK, r.YOFFSET_RANK,
        r.OUT_RANK, r.X1_DTYPE, r.OUT_DTYPE, *r.TYPES, *r.SIZES, *r.SCALE_SHAPES,
        r.YSCALE_SHAPE, r.BIAS_SHAPE, r.OUT_SHAPE, r.TILING_DIM_LIMIT,
    ),
    WEIGHT_NZ: (
        r.required("x1", "x2", "x2Scale", "out"), _only_a8w4, _nd_scale,
        r.X1_DTYPE, _X2_OFFSET, _X1_OFFSET, _Y_OFFSET, r.NZ_X2_MATRIX, r.NZ_X2_FORMAT, r.OUT_DTYPE,
        Arguments.unpack_carrier, r.CARRIER_SCALE_STORAGE, Arguments.nz_swap,
        r.NZ_STORAGE_SIZE, r.GROUP_SIZE_MN,
        lambda a: a.norm("x1"),
        lambda a: a.mx_norm("x2Scale", "x1Scale") if a.mx else None,
        r.NZ_SCALE_MODE,
        lambda a: a.norm("x1Scale", "x2Scale"), _settle, *_FLAGS,
        r.X1_RANK, r.X2_RANK, r.BIAS_RANK, r.OUT_RANK, *r.SCALE_RANKS, r.YSCALE_RANK,
        lambda a: a.norm("bias"),
        *r.TYPES, *r.SIZES, r.NZ_N_ALIGN, *r.SCALE_SHAPES,
        r.BIAS_SHAPE, r.OUT_SHAPE, r.YSCALE_SHAPE,
        r.TILING_YSCALE_STORAGE, r.TILING_YOFFSET_STORAGE, r.TILING_DIM_LIMIT,
    ),
}
# fmt: on


class Judgement(NamedTuple):
    arguments: Arguments
    """As normalised."""
    violations: list[Violation]
    """Each rule that fails and can be judged, in upstream's order."""
    not_modelled: str | None
    x2: Descriptor | None
    """As it stands when upstream returns, which is at the first violation."""


def judge(call: Call) -> Judgement:
    a = Arguments(call)
    known, found = a.known, list[Violation]()
    x2 = a.given.get("x2")
    try:
        for step in ORDER[call.op]:
            if not isinstance(step, Check):
                found += step(a) or ()
                x2 = x2 if found else a.tensors.get("x2")
            elif step.needs <= known:
                if not step.holds(a):
                    found.append(step.violation(call.op, a))
                elif step.gives:
                    known.add(step.gives)
    except _Unmodelled as stop:
        return Judgement(a, found, str(stop) or None, x2)
    return Judgement(a, found, None, x2)
