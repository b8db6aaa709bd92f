"""The checks of the data flows, in the groups that the registry names."""

from collections.abc import Callable
from operator import attrgetter

from davsim import (
    FRACTAL_ROWS,
    INNER_NULLPTR,
    PARAM_NULLPTR,
    Descriptor,
    Format,
    Rule,
    Shape,
    ceil_div,
)
from davsim_ops.quant.operands import GROUP, restrided
from davsim_ops.view_copy import AI_CPU_DTYPES, VECTOR_DTYPES

from .request import BIAS, MX_GROUP_PAIR, OFFSET, SCALE, WEIGHT, Request, Role

Check = Rule[Request]
Checks = tuple[Check, ...]
Fix = Callable[[Request], str | None]


def _no_fix(r: Request) -> None:
    """For a check on an output: only the flow knows how to describe it, so hints.py says that."""


def _pass_mx_scale(r: Request) -> str:
    pairs = ceil_div(r.k, MX_GROUP_PAIR)
    return f"pass weightScale as {[pairs, r.n, 2]} with the strides {[2, 2 * pairs, 1]}"


def _store_transposed(r: Request) -> str:
    return f"store weight with the strides {list(restrided(r.weight, False).strides)}"


def _store_row_major(r: Request) -> str:
    return f"store weight with the strides {list(restrided(r.weight, True).strides)}"


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _equal(
    id: str,
    requires: str,
    subject: str,
    found: Callable[[Request], object],
    needed: Callable[[Request], object],
    fix: Fix = _no_fix,
) -> Check:
    return Check(
        id,
        requires,
        lambda r: found(r) == needed(r),
        lambda r: f"{subject} is {_shown(found(r))}, and must be {_shown(needed(r))}",
        hint=fix,
    )


def _not_null(id: str, name: str, fix: Fix = _no_fix) -> Check:
    return Check(
        f"{id}-not-null",
        f"{name} is not null",
        lambda r: name in r,
        lambda r: f"{name} is null, and is required",
        PARAM_NULLPTR,
        fix,
    )


def _absent(id: str, name: str) -> Check:
    return Check(
        f"{id}-absent",
        f"{name} is null",
        lambda r: name not in r,
        lambda r: f"{name} is {r[name]}, and must be null in this flow",
        hint=lambda r: f"pass null for {name}",
    )


def _not_empty(id: str, name: str, fix: Fix = _no_fix) -> Check:
    return Check(
        f"{id}-not-empty",
        f"no dim of {name} is 0",
        lambda r: name not in r or not r[name].empty,
        lambda r: f"{name} has shape {list(r[name].shape)}, and no dim may be 0",
        hint=fix,
    )


def _format_nd(role: Role) -> Check:
    return Check(
        f"{role.id}-format-nd",
        f"{role.source}'s format is ND or NCL",
        lambda r: r[role.source].format in (Format.ND, Format.NCL),
        lambda r: f"{role.source}'s format is {r[role.source].format}, and must be ND or NCL",
        hint=lambda r: f"pass {role.source} in ND",
    )


_ASPECTS: dict[str, Callable[[Descriptor], object]] = {
    "shape": attrgetter("shape"),
    "contiguity": lambda tensor: "contiguous" if tensor.contiguous else "not contiguous",
    "format": attrgetter("format"),
    "dtype": attrgetter("dtype"),
    "storage": attrgetter("storage_shape"),
}


def _like_input(role: Role, aspect: str) -> Check:
    of = _ASPECTS[aspect]

    def holds(r: Request) -> bool:
        source = r.tensors.get(role.source)
        return source is None or of(source) == of(r.tensors[role.target])

    return Check(
        f"out-{role.id}-{aspect}",
        f"{role.target} has the {aspect} of {role.source}",
        holds,
        lambda r: (
            f"{role.target}'s {aspect} is {_shown(of(r[role.target]))}, and must be "
            f"{_shown(of(r[role.source]))}, like {role.source}'s"
        ),
    )


def paired(role: Role) -> Checks:
    """Make the check that an optional input comes with its output. A required one needs none."""
    if role not in (OFFSET, BIAS):
        return ()
    check = Check(
        f"out-{role.id}-paired",
        f"{role.source} and {role.target} are both null, or neither is",
        lambda r: (role.source in r) == (role.target in r),
        lambda r: (
            f"only {role.source if role.source in r else role.target} is given; "
            f"{role.source} and {role.target} must both be given, or neither"
        ),
        PARAM_NULLPTR,
    )
    return (check,)


def absent(role: Role) -> Checks:
    """Make the checks that an optional input and its output are both null."""
    return (_absent(role.id, role.source), _absent(f"out-{role.id}", role.target))


def same(role: Role) -> Checks:
    """Make the checks that an output has its input's shape, contiguity, format, dtype and storage.

    They pass if both are null.
    """
    return (
        *paired(role),
        _not_empty(f"out-{role.id}", role.target),
        *(_like_input(role, aspect) for aspect in _ASPECTS),
    )


def fractal(format: Format, c0_axis: int = -1) -> Checks:
    """Make the checks that outWeight is the weight in an NZ format, with C0 along N (-1) or K."""
    return (
        _not_empty("out-weight", WEIGHT.target),
        _like_input(WEIGHT, "shape"),
        _like_input(WEIGHT, "dtype"),
        _equal(
            "out-weight-nz-rank",
            "outWeight's storage has two more dims than weight",
            "the rank of outWeight's storage",
            lambda r: len(r.out_weight.storage_shape),
            lambda r: r.weight.rank + 2,
        ),
        _equal(
            "out-weight-nz-format",
            "outWeight has the flow's NZ format",
            "outWeight's format",
            lambda r: r.out_weight.format,
            lambda r: format,
        ),
        _equal(
            "out-weight-nz-storage",
            "outWeight's storage ends in [ceil(N/C0), ceil(K/16), 16, C0]; for MX A8W4, in "
            "[ceil(K/C0), ceil(N/16), 16, C0]",
            "the end of outWeight's storage shape",
            lambda r: r.out_weight.storage_shape[-4:],
            lambda r: r.weight.as_nz(format, c0_axis).storage_shape[-4:],
        ),
    )


def mx_scale_storage(request: Request) -> Shape:
    return (ceil_div(request.n, FRACTAL_ROWS), ceil_div(request.k, MX_GROUP_PAIR), FRACTAL_ROWS, 2)


NOT_NULL = (
    _not_null("weight", WEIGHT.source, lambda r: "pass weight"),
    _not_null("scale", SCALE.source, lambda r: "pass weightScale"),
    _not_null("out-weight", WEIGHT.target),
    _not_null("out-scale", SCALE.target),
)

BASE = (
    _not_empty("weight", WEIGHT.source, lambda r: "skip the call for an empty weight"),
    _format_nd(WEIGHT),
)
"""The checks that the weight is not empty, and is ND or NCL."""

IS_TRANSPOSED = _equal(
    "weight-transposed",
    "weight's strides end in [1, K]",
    "the end of weight's strides",
    lambda r: r.weight.strides[-2:],
    lambda r: (1, r.k),
    _store_transposed,
)

IS_ROW_MAJOR = _equal(
    "weight-row-major",
    "weight's strides are [N, 1]",
    "the end of weight's strides",
    lambda r: r.weight.strides[-2:],
    lambda r: (r.n, 1),
    _store_row_major,
)

PACKED = (
    Check(
        "weight-packed-layout",
        "weight is contiguous, or transposed with K > 1",
        lambda r: r.weight.contiguous or (r.transposed and r.k > 1),
        lambda r: (
            f"weight's strides are {list(r.weight.strides)}, and must be [{r.n}, 1] or [1, {r.k}]"
        ),
        hint=_store_row_major,
    ),
    Check(
        "weight-packed-offset-even",
        "the offsets of weight and outWeight are even",
        lambda r: r.weight.offset % 2 == r.out_weight.offset % 2 == 0,
        lambda r: (
            f"the offsets of weight and outWeight are {r.weight.offset} and "
            f"{r.out_weight.offset}, and both must be even"
        ),
        hint=lambda r: "start weight and outWeight on whole bytes",
    ),
)

FOUR_BIT = (
    *BASE,
    Check(
        "weight-packed-dim-even",
        "the dim that weight packs along is even: K if its stride is 1 and K > 1, otherwise N",
        lambda r: r.packed_dim[1] % 2 == 0,
        lambda r: "weight packs along {}, which is {}, and must be even".format(*r.packed_dim),
        hint=lambda r: f"pad {r.packed_dim[0]} to {r.packed_dim[1] + 1}",
    ),
    *PACKED,
)
"""`BASE`, and the checks that a 4-bit weight is dense and fills whole bytes.

Upstream calls them INPUT_4BIT_BASE_CHECKS.
"""

NO_OFFSET = absent(OFFSET)

GROUP_SIZE_32 = _equal(
    "group-size-32",
    "kGroupSize is 32",
    "kGroupSize",
    lambda r: r.k_group_size,
    lambda r: GROUP,
    lambda r: f"set kGroupSize to {GROUP}",
)

MX_SCALE_IN = (
    _not_empty("scale", SCALE.source, _pass_mx_scale),
    _format_nd(SCALE),
    _equal(
        "scale-mx-rank",
        "weightScale has rank 3",
        "weightScale's rank",
        lambda r: r.scale.rank,
        lambda r: 3,
        _pass_mx_scale,
    ),
    _equal(
        "scale-mx-shape",
        "weightScale's shape is [ceil(K/64), N, 2]",
        "weightScale's shape",
        lambda r: r.scale.shape,
        lambda r: (ceil_div(r.k, MX_GROUP_PAIR), r.n, 2),
        _pass_mx_scale,
    ),
    _equal(
        "scale-mx-transposed",
        "weightScale is transposed: strides[1] is strides[0] * shape[0]",
        "weightScale's second stride",
        lambda r: r.scale.strides[1],
        lambda r: r.scale.strides[0] * r.scale.shape[0],
        _pass_mx_scale,
    ),
)

MX_SCALE_OUT = (
    _not_empty("out-scale", SCALE.target),
    _equal(
        "out-scale-nz-format",
        "outWeightScale's format is FRACTAL_NZ_C0_2",
        "outWeightScale's format",
        lambda r: r.out_scale.format,
        lambda r: Format.FRACTAL_NZ_C0_2,
    ),
    _like_input(SCALE, "dtype"),
    _like_input(SCALE, "shape"),
    _equal(
        "out-scale-nz-storage",
        "outWeightScale's storage is [ceil(N/16), ceil(K/64), 16, 2]",
        "outWeightScale's storage shape",
        lambda r: r.out_scale.storage_shape,
        mx_scale_storage,
    ),
)

TAIL = (*same(SCALE), *same(OFFSET), *same(BIAS))

# The last two come from inside a process, after every check has passed.
NCL_RANK = Check(
    "weight-ncl-rank",
    "an NCL weight that is converted to NZ has rank 3",
    lambda r: r.weight.format is not Format.NCL or r.weight.rank == 3,
    lambda r: f"weight is NCL with rank {r.weight.rank}, and NCL needs rank 3",
    INNER_NULLPTR,
    lambda r: "label it ND",
)


def strided_copy_dtype(role: Role) -> Check:
    return Check(
        "strided-copy-dtype",
        "a tensor that is copied through and is not contiguous is not 4-bit or FLOAT8_E8M0",
        lambda r: (
            r[role.source].contiguous or r[role.source].dtype in VECTOR_DTYPES | AI_CPU_DTYPES
        ),
        lambda r: f"{role.source} is {r[role.source]}, and ViewCopy has no kernel for that dtype",
        INNER_NULLPTR,
        lambda r: f"make {role.source} contiguous",
    )
