"""The wording of fixes that depend on more than one argument."""

from math import prod

from davsim import DType, Format, nz_storage_shape, row_major
from davsim_ops.quant.operands import GROUP, HALVES, VALUES_PER_WORD

from .arguments import (
    BIAS,
    E8M0,
    FP4,
    FP4_GROUPS,
    FP8,
    GROUP_SIZE,
    INT4,
    INT8,
    NZ,
    NZ_FORMATS,
    OFFSET,
    SCALE,
    V2,
    WEIGHT,
    Arguments,
    X,
    Y,
    fractal_format,
    fractal_width,
    group_sizes,
)


def dense(a: Arguments, name: str) -> str:
    """Advise passing a tensor row-major, with the shape that it has."""
    return f"pass {name} as dense {list(a.given[name].shape)}"


def as_matrix(a: Arguments, name: str) -> str:
    """Advise a view of rank 2 for x or the weight."""
    *batch, rows, columns = (1, 1, *a.given[name].shape)
    if name == X:
        return f"view x as {[a.m, columns]}: there are no batch axes"
    fix = f"view {name} as {[rows, columns]}"
    return f"{fix}, one call for each matrix" if prod(batch) > 1 else fix


def reshape(a: Arguments, name: str) -> str:
    """Advise the shape that y, the bias, the scale or the offset should have."""
    shape = {Y: (a.m, a.n), BIAS: (a.n,)}.get(name, a.scale_shapes[0])
    if name == OFFSET and f"{SCALE}.shape" in a.known:
        shape = a[SCALE].shape
    elif name == SCALE and a.group <= 0 and a[SCALE].numel == 1:
        shape = (1,)
    if name in (SCALE, OFFSET) and len(shape) == 2 and a.transposed:
        return f"pass {name} as {list(shape)} with the strides {[1, shape[0]]}"
    return f"pass {name} as dense {list(shape)}"


def like_the_weight(a: Arguments, name: str) -> str:
    """Advise strides for a scale or an offset: transposed if the weight is."""
    if not a.transposed:
        return dense(a, name)
    rows, columns = a[name].shape
    fix = f"pass {name} as {[rows, columns]} with the strides {[1, rows]}"
    return f"{fix}, or pass {name} as dense {[columns]}" if rows == 1 else fix


def as_nd(a: Arguments) -> str:
    """Advise passing the weight in ND, where the limits on fractals do not apply."""
    fix = f"pass weight as dense {list(a.given[WEIGHT].shape)} in ND"
    return f"call {V2} and {fix}" if a.op == NZ else fix


def as_fractal(a: Arguments) -> str:
    """Advise passing the weight row-major, in the fractals that the kernel reads."""
    dtype, shape = a[WEIGHT].dtype, (a.k, a.n)
    tag = fractal_format(dtype)
    storage = list(nz_storage_shape(shape, fractal_width(dtype)))
    return f"pass weight as row-major {dtype} {list(shape)} in {tag} with the storage {storage}"


def weight_format(a: Arguments) -> str:
    """Advise the entry that takes the weight's format, or a format that this entry takes."""
    weight = a.given[WEIGHT]
    if a.op != NZ and weight.format in NZ_FORMATS:
        return f"call {NZ}"
    if weight.format is Format.FRACTAL_NZ_C0_32 and weight.dtype is INT8:
        fix = f"label weight {Format.FRACTAL_NZ}, which is the same layout"
        return fix if a.op == NZ else f"call {NZ} and {fix}"
    if a.op != NZ:
        return "pass weight in ND"
    tag = Format.FRACTAL_NZ_C0_2 if a.is_carrier else fractal_format(weight.dtype)
    cast = f"cast weight to {tag}"
    return f"call {V2}, or {cast}" if weight.format is Format.ND else cast


def weight_dtype(a: Arguments) -> str:
    """Advise the accepted dtype that is nearest to the weight's."""
    dtype = a[WEIGHT].dtype
    nearest = INT8
    if dtype.name.startswith("FLOAT8"):
        nearest = FP8[0]
    elif dtype.bits == 4 or (SCALE in a.given and a[SCALE].dtype is E8M0):
        nearest = FP4
    return f"make weight {nearest}"


def offset_dtype(a: Arguments) -> str:
    """Advise one dtype for the scale and the offset: that of x, if the offset has it."""
    if a[OFFSET].dtype is a.half:
        return f"make {SCALE} {a.half}"
    return f"make {OFFSET} {a[SCALE].dtype}"


def fractal_storage(a: Arguments) -> str:
    """Advise the storage of a fractal weight."""
    *blocks, c0 = a.fractal_storage
    storage = [*blocks, c0 // VALUES_PER_WORD if a.is_carrier else c0]
    return f"give weight the storage {storage}, and lay its bytes out so"


def even(a: Arguments) -> str:
    """Advise an even size on the axis along which a 4-bit weight is packed.

    Strides of [1, 1] leave that axis open, and the other one may be even already.
    """
    axis, size = ("K", a.k) if a.transposed else ("N", a.n)
    pad = f"pad {axis} to {size + 1}"
    if size == 1 and a.k * a.n % 2 == 0 and not a.fractal:
        strides = row_major((a.k, a.n)) if a.transposed else (1, a.k)
        return f"give weight the strides {list(strides)}, or {pad}"
    return pad


def fitting_group(a: Arguments) -> int | None:
    """A group size that the kernel takes, and that fits the scale as it is."""
    if SCALE not in a.given:
        return None
    shape = a[SCALE].shape
    if shape in ((1,), (1, 1), (a.n,), (1, a.n)):
        return None if a[WEIGHT].dtype is FP4 else 0
    if len(shape) != 2 or shape[1] != a.n or a[WEIGHT].dtype in FP8:
        return None
    sizes = group_sizes(a.k, shape[0])
    if a[WEIGHT].dtype is FP4:
        accepted = (GROUP,) if a[SCALE].dtype is E8M0 else FP4_GROUPS
        sizes = [size for size in sizes if size in accepted]
    return sizes[0] if sizes else None


def group_size(a: Arguments) -> str:
    """Advise a group size: one that fits the scale, or else one to quantise again with."""
    if a.k > GROUP:
        requantise = f"set {GROUP_SIZE} to {GROUP}, with a weight quantised in groups of {GROUP}"
    elif a[WEIGHT].dtype is FP4:
        requantise = f"pad K to {2 * GROUP} and set {GROUP_SIZE} to {GROUP}"
    else:
        requantise = f"set {GROUP_SIZE} to 0, with a weight quantised per channel"
    fitting = fitting_group(a)
    if fitting is None:
        return requantise
    restate = f"set {GROUP_SIZE} to {fitting}"
    # Where the scale fits the stated size too, the weight was probably quantised with that one.
    if fitting and a[SCALE].shape in a.scale_shapes:
        return f"{requantise}, or {restate} if the weight was quantised so"
    return restate


def scale_shape(a: Arguments) -> str:
    """Advise the scale's shape, or the group size that fits the shape it has."""
    fitting, fix = fitting_group(a), reshape(a, SCALE)
    return fix if fitting is None else f"{fix}, or set {GROUP_SIZE} to {fitting}"


def scale_mode(a: Arguments) -> str:
    """Advise a kind of scale that the weight takes: per group, or per channel."""
    dtype = a[WEIGHT].dtype
    per_channel = f"pass {SCALE} as dense {[a.n]}"
    if dtype is FP4:
        return group_size(a)
    if dtype in (INT4, INT8):
        if a.n == 1 or a.group:
            return as_nd(a)
        return f"{per_channel}, with one value for each column, or {as_nd(a)}"
    changes = []
    if a.group != 0:
        changes.append(f"set {GROUP_SIZE} to 0")
    if a[SCALE].dtype not in HALVES:
        changes.append(f"make {SCALE} {a.half}")
    if a[SCALE].numel != a.n:
        changes.append(per_channel)
    return " and ".join(changes)


def kernel(a: Arguments) -> str:
    """Advise the change after which a kernel exists for the weight and its scale."""
    if a[SCALE].dtype is DType.FLOAT8_E8M0:
        return f"make {SCALE} {a.half}"
    return as_fractal(a) if a.op == NZ else f"call {NZ} and {as_fractal(a)}"
