"""The order of each mode's rules and steps. The first failure is upstream's verdict."""

from collections.abc import Iterator
from dataclasses import replace

from davsim import PARAM_INVALID, PARAM_NULLPTR, Call, Rule
from davsim_ops.quant import checks
from davsim_ops.quant.checks import StopChecks, required, run_checks
from davsim_ops.quant.operands import HALVES

from .arguments import Arguments
from .modes import (
    A8W4_MX,
    A8W4_TCG,
    E4M3,
    FP4,
    INT4_KG,
    INT8_GB,
    INT8_KC,
    INT8_TC,
    MODES,
    MX_A4W4,
    MX_A8W8,
    OTHER,
    SCALE_OF,
    V5,
    WEIGHT_NZ,
    Mode,
    a8w4_mode_of_scales,
    in_a8w4_family,
)
from .not_modelled import why_not_modelled
from .rules import a8w4, common, same_width
from .rules.common import Check

Step = checks.Step[Arguments]
Steps = tuple[Step, ...]


def _stop_if_other_mode(a: Arguments) -> None:
    if a.mode_name == OTHER:
        raise StopChecks(why_not_modelled(a.given, a.groups.m))
    if a.mode_name is None and not _is_a8w4_with_a_null(a):
        raise StopChecks


def _is_a8w4_with_a_null(a: Arguments) -> bool:
    """Whether a call that lacks a tensor is A8W4. Only both operands or T-CG's scales show it."""
    has_operands = "x1" in a.given and "x2" in a.given
    if not has_operands and a8w4_mode_of_scales(a.given) is not A8W4_TCG:
        return False
    x1 = a["x1"].dtype if "x1" in a.given else E4M3
    x2 = a["x2"].dtype if "x2" in a.given else FP4
    return in_a8w4_family(x1, x2, a.op)


def _stop_if_fractal_scale(a: Arguments) -> None:
    if "x2Scale" in a.given and a["x2Scale"].format.startswith("FRACTAL"):
        raise StopChecks(
            f"x2Scale is {a['x2Scale'].format}, and CANN versions disagree on a fractal scale; "
            "pass it in ND"
        )


def _stop_if_4_bit_gather(a: Arguments) -> None:
    for name in SCALE_OF:
        if name in a.gathered and a[name].dtype.bits == 4:
            raise StopChecks(
                f"{name} has the strides {list(a.given[name].strides)}, so it needs a 4-bit "
                "gathering copy, which upstream's documents exclude; pass it dense or transposed"
            )


def _normalise(*names: str) -> Step:
    return lambda a: a.normalise(*names)


def _normalise_scales(a: Arguments) -> None:
    if a.mx:
        a.normalise_mx_scales("x1Scale", "x2Scale")
    else:
        a.normalise("x1Scale", "x2Scale")


def _normalise_mx_scales(a: Arguments) -> None:
    if a.mx:
        a.normalise_mx_scales("x2Scale", "x1Scale")


def _read_a8w4_sizes(a: Arguments) -> None:
    """Read M, K and N from the final descriptors. K is known if either operand is a matrix."""
    a.read_sizes()
    if a.is_matrix("x1") or a.is_matrix("x2"):
        a.known.add("K")


def _read_sizes(a: Arguments) -> None:
    """Read M, K and N outside A8W4. The ranks that selected the mode are known without a rule."""
    a.read_sizes()
    a.known |= {"x1.shape", "x2.shape", "x2.matrix", "K"}
    if a.mode in (INT8_GB, INT4_KG):
        a.known |= {"x1Scale.shape", "x2Scale.shape", "x2Offset.shape"}
    if "out" in a.given and a["out"].dtype in HALVES:
        a.known.add("out.half")


def _stop_if_empty(a: Arguments) -> None:
    """Upstream returns success for an empty output, and checks nothing more."""
    if a.m == 0 or a.n == 0:
        a.is_empty = True
        raise StopChecks


_V5_X1_OFFSET, _V5_X2_OFFSET, _V5_Y_OFFSET = common.offsets(PARAM_NULLPTR)
_X1_OFFSET, _X2_OFFSET, _Y_OFFSET = common.offsets(PARAM_INVALID)
_V5_Y_SCALE = common.null("yscale-absent", "yScale", status=PARAM_NULLPTR, empty=True)
_Y_SCALE = common.null("yscale-absent", "yScale", empty=True)
_V5_START: Steps = (
    required("x2"),
    common.V5_X2_NOT_NZ,
    required("x1", "x2Scale", "out"),
    _stop_if_other_mode,
)
_NZ_START: Steps = (
    required("x1", "x2", "x2Scale", "out"),
    _stop_if_other_mode,
    _stop_if_fractal_scale,
)


# fmt: off
def _a8w4_order(scaling: a8w4.Scaling) -> dict[str, Steps]:
    r = a8w4
    flags = (common.X1_NOT_TRANSPOSED, r.X2_TRANSPOSITION, r.GROUP_SIZE_K)
    on_v5 = (
        *_V5_START, _V5_X1_OFFSET, _V5_X2_OFFSET, _V5_Y_OFFSET, r.GROUP_SIZE_MN,
        _normalise("x1"), _normalise_scales, _normalise("bias", "yScale", "x2"),
        _stop_if_4_bit_gather, r.V5_SCALE_MODE, _read_a8w4_sizes, *flags,
        r.X1_RANK, r.X2_RANK, r.BIAS_RANK, *scaling.ranks, r.YSCALE_RANK, r.YOFFSET_RANK,
        r.OUT_RANK, r.X1_DTYPE, r.OUT_DTYPE, *scaling.types, *r.FORMATS,
        *r.SIZES, scaling.k_align, *scaling.shapes,
        r.YSCALE_SHAPE, r.BIAS_SHAPE, r.OUT_SHAPE, r.TILING_DIM_LIMIT,
    )
    on_nz = (
        *_NZ_START,
        r.X1_DTYPE, _X2_OFFSET, _X1_OFFSET, _Y_OFFSET, r.NZ_X2_MATRIX, r.NZ_X2_FORMAT, r.OUT_DTYPE,
        Arguments.unpack_carrier, r.CARRIER_SCALE_STORAGE, Arguments.normalise_fractal_x2,
        common.NZ_STORAGE_SIZE, r.GROUP_SIZE_MN,
        _normalise("x1"), _normalise_mx_scales, r.NZ_SCALE_MODE,
        _normalise("x1Scale", "x2Scale"), _read_a8w4_sizes, *flags,
        r.X1_RANK, r.X2_RANK, r.BIAS_RANK, r.OUT_RANK, *scaling.ranks, r.YSCALE_RANK,
        _normalise("bias"), *scaling.types, *r.FORMATS,
        *r.SIZES, scaling.k_align, r.NZ_N_ALIGN, *scaling.shapes,
        r.BIAS_SHAPE, r.OUT_SHAPE, r.YSCALE_SHAPE,
        *scaling.nz_tiling, r.TILING_YOFFSET_STORAGE, r.TILING_DIM_LIMIT,
    )
    return {V5: on_v5, WEIGHT_NZ: on_nz}


def _on_v5(*own: Step, early: Steps = ()) -> Steps:
    """V5's order outside A8W4. `early` comes before the shortcut, and `own` last."""
    return (
        *_V5_START, _read_sizes, _V5_Y_SCALE, _V5_X1_OFFSET, _V5_Y_OFFSET, *early, _stop_if_empty,
        _normalise("x1"), _normalise_scales, _normalise("bias", "x2Offset", "x2"),
        _stop_if_4_bit_gather, same_width.OUT_RANK, *own,
    )


def _on_nz(*own: Step, early: Steps = (), ranks: Steps = ()) -> Steps:
    """WeightNz's order outside A8W4. `ranks` comes between the two rounds of normalising."""
    return (
        *_NZ_START, _read_sizes, _X1_OFFSET, _Y_OFFSET, *early,
        same_width.NZ_X2_FORMAT, same_width.NZ_SIZE_NOT_ONE, Arguments.normalise_fractal_x2,
        common.NZ_STORAGE_SIZE, _stop_if_empty,
        _normalise("x1"), _stop_if_4_bit_gather, _normalise_mx_scales, same_width.OUT_RANK, *ranks,
        _normalise("bias", "x2Scale", "x2Offset", "x1Scale"), *own,
    )


_INFER = (same_width.GROUP_SIZE_INFER, same_width.infer_groups)
_LAST = (same_width.OUT_SHAPE, same_width.INPUT_FORMAT, common.positive("K", "K", "an empty K"))


def _mx_order(on_nz: Steps, sizes: Steps) -> dict[str, Steps]:
    """`on_nz` has the further rules on types that only WeightNz has."""
    r = same_width
    shapes = (
        *r.MX_RANKS, r.MX_GROUP_SIZE, common.K_MATCH, *r.MX_SHAPES, *sizes, *r.BIAS, *_LAST,
        r.TILING_DIM_LIMIT,
    )
    return {
        V5: _on_v5(*_INFER, *r.MX_TYPES, *shapes, r.TILING_X1SCALE_SHAPE),
        WEIGHT_NZ: _on_nz(
            *_INFER, r.NZ_OPERAND_DTYPE, *r.MX_TYPES, *on_nz, *shapes,
            r.TILING_GROUP_SIZE, r.TILING_X1SCALE_SHAPE, ranks=(r.NZ_MX_X2SCALE_RANK,),
        ),
    }


def _per_line_order(types: Steps, ranks: Steps, shapes: Steps) -> dict[str, Steps]:
    r = same_width
    rest = (common.K_MATCH, *shapes, *r.BIAS, *_LAST, r.TILING_DIM_LIMIT)
    return {
        V5: _on_v5(*types, *ranks, r.NO_GROUP_SIZE, *rest),
        WEIGHT_NZ: _on_nz(*types, *rest, early=(_Y_SCALE, r.NO_GROUP_SIZE, *ranks)),
    }


ORDER: dict[Mode, dict[str, Steps]] = {
    A8W4_TCG: _a8w4_order(a8w4.TCG),
    A8W4_MX: _a8w4_order(a8w4.MX),
    MX_A8W8: _mx_order(on_nz=(), sizes=()),
    MX_A4W4: _mx_order(
        on_nz=(common.X1_NOT_TRANSPOSED,), sizes=(same_width.FP4_INNER_EVEN, same_width.FP4_K_MIN)
    ),
    INT8_TC: _per_line_order(
        same_width.TC_TYPES, (same_width.X2SCALE_VECTOR,), (same_width.PER_COLUMN,)
    ),
    INT8_KC: _per_line_order(
        same_width.KC_TYPES,
        (same_width.X1SCALE_VECTOR, same_width.X2SCALE_VECTOR),
        (same_width.PER_ROW, same_width.PER_COLUMN),
    ),
    INT8_GB: {
        V5: _on_v5(
            *_INFER, same_width.OUT_HALF, same_width.X2_OFFSET_NULL, same_width.GB_GROUP_SIZE,
            common.K_MATCH, *same_width.GB_SHAPES, *same_width.BIAS, *_LAST,
            same_width.TILING_OUT_DTYPE, early=(same_width.FLOAT_BIAS,),
        ),
    },
    INT4_KG: {
        V5: _on_v5(
            same_width.OUT_HALF, common.X1_NOT_TRANSPOSED, same_width.X2_TRANSPOSITION,
            *same_width.KG_SHAPES, common.K_MATCH, *_LAST, same_width.TILING_OUT_FORMAT,
        ),
    },
}
"""For each mode and each entry that has it, the rules and the steps between them."""
# fmt: on


def rules_of(op: str) -> Iterator[Check]:
    """Yield each rule of an entry once. One that only some modes have names those modes."""
    modes = [mode for mode in MODES if op in mode.flags]
    found: dict[tuple[str, str, int], tuple[Check, list[str]]] = {}
    for mode in modes:
        for step in ORDER[mode][op]:
            if isinstance(step, Rule):
                _, names = found.setdefault((step.id, step.requires, step.status), (step, []))
                names.append(mode.name)
    for rule, names in found.values():
        if len(names) == len(modes):
            yield rule
        else:
            yield replace(rule, requires=f"{', '.join(names)}: {rule.requires}")


def check_arguments(call: Call, worded: bool = True) -> Arguments:
    """Normalise a call, and find each rule that it breaks. `worded` is as for `run_checks`."""
    a = Arguments(call)
    return run_checks(ORDER[a.mode][call.op], a, worded)
