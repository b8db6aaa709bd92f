"""The wording of messages and fixes that depend on more than one argument."""

from math import prod

from davsim import DType, Format, Shape, nz_storage_shape, row_major, swap_last
from davsim_ops.quant.operands import HALVES, VALUES_PER_WORD, exchange_mx, restrided

from .arguments import Arguments
from .modes import E4M3, E8M0, SCALE_OF, V5, WORDS, Sizes, a8w4_mode_of_scales

_INSTEAD = {
    "bias": ", and add it to the result",
    "yScale": ", and fold its factor into the MX scales",
    "x2Offset": ", and quantise the weight symmetrically",
}
HOW_TO_MAKE = {"yScale": " (aclnnTransQuantParamV2 makes it from FLOAT factors)"}
_SYMBOLIC = {"out": "[M, N]", "yScale": "[1, N]", "bias": "[1, N]"}


def family(a: Arguments) -> str:
    """Name the call's mode for a message. T-CG and MX A8W4 share one name."""
    return "A8W4" if a.mode.a8w4 else a.mode.name


def instead_of(a: Arguments, name: str) -> str:
    """What to do in place of passing a tensor that the mode does not take."""
    if name == "yScale" and not a.mx:
        return ", and fold its factor into x2Scale"
    return _INSTEAD.get(name, "")


def shape_as_checked(a: Arguments, name: str) -> str:
    """A tensor's shape as the checks see it, and why that is not the shape passed."""
    shape, given = list(a[name].shape), a.given[name]
    if name not in a.exchanged:
        return str(shape)
    return f"{shape} ({list(given.shape)} with the transposed strides {list(given.strides)})"


def flag_state(a: Arguments, name: str) -> str:
    """Describe the transpose flag of x1 or x2, and what its strides do to it."""
    flag = f"transpose{name.upper()} is {flag_text(a.given_flags[name])}"
    verb = "invert" if name in a.exchanged else "keep"
    return f"{flag}, and the strides {list(a.given[name].strides)} {verb} it"


def reshape(a: Arguments, name: str) -> str:
    """Advise the shape that a tensor should have."""
    if name == "yOffset":
        return "pass null for yOffset"
    if name in ("x1", "x2"):
        *batch, rows, columns = (1, 1, *a.given[name].shape)
        if name == "x1":
            return f"view x1 as {[prod(batch) * rows, columns]}: A8W4 has no batch axes"
        fix = f"view x2 as {[rows, columns]}"
        return f"{fix}, one call for each matrix" if prod(batch) > 1 else fix
    shape = a.shapes[name]
    if 0 in shape and a.mode.a8w4:
        return f"pass {name} as {_SYMBOLIC.get(name, f'a tensor of rank {len(shape)}')}"
    fix = f"pass {name} as dense {list(shape)}"
    has_transposed_operand = dict(zip(SCALE_OF.values(), a.flags, strict=True))
    if not (a.mode.scales_turn and has_transposed_operand.get(name)):
        return fix
    exchange = exchange_mx if a.mx else swap_last
    return f"{fix}, or as {list(exchange(shape))} with strides {list(exchange(row_major(shape)))}"


def orient(a: Arguments, name: str) -> str:
    """Advise how to pass x1 or x2 in the axis order that the kernel reads.

    The flag alone is enough if the bytes already lie in that order.
    """
    flags = a.mode.flags[a.op][0]
    flag, wanted = f"transpose{name.upper()}", flag_text(getattr(flags, name))
    shape = a.mode.shapes(Sizes(a.m, a.k, a.n), flags)[name]
    if name == "x1" and a.given[name].strides == (1, 1) and name in a.exchanged:
        return f"pass x1 as dense {list(a.given[name].shape)} and set {flag} to false"
    # The shape of a square weight does not show which way round it lies.
    square = name == "x2" and a.k == a.n > 1 and not a.given_flags[name]
    if a[name].rank != 2 or (a[name].shape == shape and not square):
        return f"set {flag} to {flag_text(not a.given_flags[name])}"
    if name == "x2" and a.nz:
        return f"pass x2 as {_fractal(shape, a.c0)} and set {flag} to {wanted}"
    return f"pass {name} as dense {list(shape)} and set {flag} to {wanted}"


def _fractal(shape: Shape, c0: int) -> str:
    storage = list(nz_storage_shape(shape, c0))
    return f"FP4 {list(shape)} in {Format.FRACTAL_NZ_C0_32} with the storage {storage}"


def flag_text(truth: object) -> str:
    """Write a flag as C does: `true` or `false`."""
    return "true" if truth else "false"


def nz_format(a: Arguments) -> str:
    """Advise what to do with an x2 whose format WeightNz refuses."""
    if a["x2"].format.is_nz or a["x2"].dtype is DType.FLOAT:
        return f"cast x2 to {Format.FRACTAL_NZ_C0_32}"
    return f"call {V5}, or cast x2 to {Format.FRACTAL_NZ_C0_32}"


def nz_storage(a: Arguments) -> str:
    """Advise the storage of a fractal x2, or its strides if the storage fits its transpose."""
    *blocks, c0 = nz_storage_shape(a["x2"].shape, a.c0)
    carried = VALUES_PER_WORD if "carrier" in a.known else 1
    if a["x2"].storage_numel == prod(nz_storage_shape(swap_last(a["x2"].shape), a.c0)):
        other = restrided(a.given["x2"], "x2" in a.exchanged)
        return f"give x2 the strides {list(other.strides)}"
    return f"give x2 the storage {[*blocks, c0 // carried]}"


def match_k(a: Arguments) -> str:
    """Advise how to give x1 and x2 the same K."""
    shape = [a.k2, a.m] if a.given_flags["x1"] and not a.mode.a8w4 else [a.m, a.k2]
    return f"pass x1 as dense {shape}, or a weight with K = {a.k}"


def agree_with_out(a: Arguments, name: str) -> str:
    """Advise how to give a tensor and out the same 16-bit dtype."""
    dtype, out = a[name].dtype, a["out"].dtype
    if out not in HALVES:
        return f"make out {a.half} and make {name} {a.half}"
    if dtype in HALVES:
        return f"make {name} {out}, or make out {dtype}"
    return f"make {name} {out}"


def no_mode(a: Arguments) -> str:
    """Say why an A8W4 call is neither T-CG nor MX."""
    if a8w4_mode_of_scales(a.given):
        return f"x1 is {a['x1'].dtype}; T-CG needs {E4M3}"
    x1_scale = a["x1Scale"].dtype if "x1Scale" in a.given else "null"
    return (
        f"x1Scale is {x1_scale} and x2Scale is {a['x2Scale'].dtype}; T-CG needs null and FLOAT16 "
        f"or BF16, and MX needs {E8M0} for both"
    )


def nearest_mode(a: Arguments) -> str:
    """Advise the fewest changes that make an A8W4 call T-CG or MX."""
    x2_scale, has_x1_scale = a["x2Scale"], "x1Scale" in a.given
    if x2_scale.dtype is E8M0 and x2_scale.rank == 3 and not has_x1_scale:
        return f"pass x1Scale in {E8M0}, for MX"
    if has_x1_scale and (x2_scale.dtype is E8M0 or x2_scale.rank == 3):
        wrong = (name for name in ("x1Scale", "x2Scale") if a[name].dtype is not E8M0)
        return " and ".join(f"make {name} {E8M0}" for name in wrong) + ", for MX"
    changes = []
    if has_x1_scale:
        changes.append("pass null for x1Scale")
    if x2_scale.dtype not in HALVES:
        changes.append(f"make x2Scale {a.half}")
    if "x1" in a.given and a["x1"].dtype is not E4M3:
        changes.append(f"make x1 {E4M3}")
    return " and ".join(changes) + ", for T-CG"


def retype_scale(a: Arguments, dtype: DType) -> str:
    """Advise a dtype for an INT8 mode's x2Scale. A FLOAT or BF16 one would suit a BF16 out."""
    fix = retype("x2Scale", dtype)
    if a["x2Scale"].dtype in (DType.FLOAT, DType.BF16):
        fix += f", or make out {DType.BF16}"
    return fix


def retype(name: str, dtype: DType) -> str:
    """Advise a dtype for a tensor."""
    how = HOW_TO_MAKE["yScale"] if dtype in WORDS else ""
    return f"make {name} {dtype}{how}"


def set_group_size(a: Arguments) -> str:
    """Advise the groupSize that the call's mode takes."""
    return f"set groupSize to {a.mode.groups.packed}"
