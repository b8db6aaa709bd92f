"""What to warn of, from descriptors alone: accepted but wrong calls, and CANN versions."""

from collections.abc import Iterator

from davsim import INNER_NULLPTR, DType, Finding, Format
from davsim_ops.quant.checks import WarningKind, version_warning
from davsim_ops.quant.operands import GROUP, VALUES_PER_WORD

from . import fixes
from .arguments import (
    BIAS,
    E8M0,
    FP4,
    INT4,
    NZ,
    SCALE,
    WEIGHT,
    Arguments,
    X,
    Y,
)

REWRITTEN = "descriptor-relabelled"
_SEARCH_LIMIT = 128
"""The largest N at which the search for block sizes was seen to fail."""

_Found = Iterator[tuple[str, str]]


def _read_as_nd(a: Arguments) -> _Found:
    weight = a.given[WEIGHT]
    if weight.format.private and not a.fractal:
        message = f"a {weight.dtype} weight in {weight.format} is not fractal, and is read as ND"
        yield message, f"{fixes.as_nd(a)}, or lay it out as {Format.FRACTAL_NZ}"
    for name, verb in ((X, "read"), (BIAS, "read"), (Y, "written")):
        tensor = a.given.get(name)
        if tensor and tensor.format.private and not tensor.empty:
            yield f"{name} is {tensor.format}, and is {verb} as ND", f"pass {name} in ND"


def _block_order(a: Arguments) -> _Found:
    if not a.fractal:
        return
    weight, needed = a[WEIGHT], a.fractal_storage
    along, across = ("K", "N") if a.transposed else ("N", "K")
    read = f"is read as {list(needed)} with C0 along {along}"
    # Strips after the last one that is read do no harm.
    if weight.storage_shape[1:] != needed[1:] or weight.storage_shape[0] < needed[0]:
        message = f"the weight has the storage {list(weight.storage_shape)}, and {read}"
        yield message, fixes.fractal_storage(a)
    elif weight.c0_axis == (-1 if a.transposed else -2):
        yield f"the weight was written with C0 along {across}, and {read}", fixes.as_fractal(a)


def _strides_ignored(a: Arguments) -> _Found:
    for name in a.whole_storages:
        if not a[name].dense:
            message = f"{name} has the stride {a[name].strides[0]}, and is read as dense"
            yield message, fixes.dense(a, name)


def _storage_read(a: Arguments) -> _Found:
    for name in a.whole_storages:
        if a[name].numel < a[name].storage_numel:
            message = f"{name} is one value, and its whole storage is read as {a.n} per channel"
            yield message, f"{fixes.dense(a, name)}, in a storage of its own"


def _weight_offset(a: Arguments) -> _Found:
    offset, hint = a[WEIGHT].offset, "pass weight with offset 0, and move its address"
    if a.is_carrier and offset:
        yield f"the weight's offset of {offset} words is not multiplied by {VALUES_PER_WORD}", hint
    elif a[WEIGHT].dtype.bits == 4 and offset % 2:
        yield f"the weight's offset of {offset} values is rounded down to a whole byte", hint


def _tiling_search(a: Arguments) -> _Found:
    if a.fractal or not a.group or a[SCALE].dtype is E8M0 or a.n > _SEARCH_LIMIT:
        return
    is_odd_int4 = a[WEIGHT].dtype is INT4 and a.group > GROUP and a.group // GROUP % 2
    if is_odd_int4 or not a.transposed:
        yield (
            f"upstream's search for block sizes refuses some ND weights with N <= {_SEARCH_LIMIT} "
            f"and a scale per group, with 161002; davsim does not model it, and N = {a.n}",
            f"pad N above {_SEARCH_LIMIT}, or pass the weight transposed, in groups of {GROUP} or "
            f"of a multiple of {2 * GROUP}",
        )


def _relabelled(a: Arguments) -> _Found:
    for name in a.relabelled:
        message = f"in C, the call changes the format of the caller's {name} to ND"
        yield message, f"create {name}'s aclTensor again for each call"


WARNING_KINDS: tuple[WarningKind[Arguments], ...] = (
    WarningKind(
        "private-format-read-as-nd", "a tiled tensor is read or written as ND", _read_as_nd
    ),
    WarningKind("nz-block-order", "the weight's storage is not the one that is read", _block_order),
    WarningKind(
        "scale-strides-ignored",
        "with a transposed weight, a strided scale or offset of rank 1 is read as dense",
        _strides_ignored,
    ),
    WarningKind(
        "scale-storage-read",
        "with a transposed weight, a [1] view of an [N] storage is read as N values",
        _storage_read,
    ),
    WarningKind(
        "weight-offset-misread", "the weight's offset is odd, or counts words", _weight_offset
    ),
    WarningKind(
        "tiling-search",
        "upstream's search for block sizes may refuse this narrow ND weight; it is not modelled",
        _tiling_search,
        hazard=False,
    ),
    WarningKind(REWRITTEN, "the call makes a caller's descriptor ND", _relabelled, hazard=False),
)


def version_warnings(a: Arguments) -> Iterator[Finding]:
    """Warn where the source of August 2026 refuses a call that passes the newest checks."""
    if a.violations and a.violations[0].status != INNER_NULLPTR:
        return
    weight = a.given[WEIGHT]
    if a.op == NZ and weight.format is Format.FRACTAL_NZ_C0_16:
        difference = f"refuses a {weight.format} weight under weight-format"
        hint = f"there, label the same bytes {Format.FRACTAL_NZ}" if a.fractal else None
        yield version_warning(a.op, difference, hint)
    if weight.dtype is FP4 and a.given[SCALE].dtype is DType.UINT8:
        difference = "refuses a UINT8 scale beside an FP4 weight under scale-dtype"
        yield version_warning(a.op, difference, f"make {SCALE} {E8M0}")
