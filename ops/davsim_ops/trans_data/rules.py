"""What TransData's tiling refuses. It sees storage shapes only."""

from collections.abc import Callable
from typing import NamedTuple

from davsim import INNER_NULLPTR, Descriptor, Format, Rule, Shape, nz_storage_shape

_PLAIN = (Format.ND, Format.NCL, Format.NCHW, Format.NHWC)
_WRITABLE = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_16, Format.FRACTAL_NZ_C0_32)
_READABLE = (*_WRITABLE, Format.FRACTAL_NZ_C0_2, Format.FRACTAL_NZ_C0_4)


class Pair(NamedTuple):
    """The two tensors of one launch, which is what the rules see."""

    src: Descriptor
    dst: Descriptor


def _rule(
    id: str,
    requires: str,
    holds: Callable[[Pair], object],
    message: Callable[[Pair], str],
    fix: str,
) -> Rule[Pair]:
    return Rule(id, requires, holds, message, INNER_NULLPTR, lambda _: fix)


def _one_of(formats: tuple[Format, ...]) -> str:
    return ", ".join(formats[:-1]) + f" or {formats[-1]}"


def _widths(dst: Descriptor) -> Shape:
    """The C0 that tiling takes for a destination; none listed means unchecked."""
    if dst.format is Format.FRACTAL_NZ:
        return {8: (32,), 16: (16,), 32: (8, 16)}.get(dst.dtype.bits, ())
    return (dst.format.named_c0,)


def _source_storage(pair: Pair) -> Shape:
    return nz_storage_shape(pair.dst.storage_shape, pair.src.format.c0(pair.src.dtype))


_COMMON = (
    _rule(
        "trans-dtype",
        "src and dst have one dtype",
        lambda p: p.src.dtype is p.dst.dtype,
        lambda p: f"dst is {p.dst.dtype}; it must be {p.src.dtype}, like src",
        "cast the values in a step of their own",
    ),
    _rule(
        "trans-not-empty",
        "neither storage is empty",
        lambda p: p.src.storage_numel and p.dst.storage_numel,
        lambda p: (
            f"the storages are {list(p.src.storage_shape)} and {list(p.dst.storage_shape)}; "
            "neither may be empty"
        ),
        "skip the call for an empty tensor",
    ),
)

TO_NZ_RULES = (
    *_COMMON,
    _rule(
        "trans-nd-source",
        f"to NZ: src is {_one_of(_PLAIN)}",
        lambda p: p.src.format in _PLAIN,
        lambda p: f"src is {p.src.format}; unless dst is ND, it must be {_one_of(_PLAIN)}",
        "convert src to ND first",
    ),
    _rule(
        "trans-nz-destination",
        f"to NZ: dst is {_one_of(_WRITABLE)}",
        lambda p: p.dst.format in _WRITABLE,
        lambda p: f"dst is {p.dst.format}; it must be {_one_of(_WRITABLE)}",
        "give dst one of these formats",
    ),
    _rule(
        "trans-c0",
        "to NZ: dst's last storage dim is the format's C0 (8 or 16 for 32-bit FRACTAL_NZ, and "
        "unchecked for 4-bit FRACTAL_NZ)",
        lambda p: (
            p.dst.storage_shape
            and (not _widths(p.dst) or p.dst.storage_shape[-1] in _widths(p.dst))
        ),
        lambda p: (
            f"dst's storage is {list(p.dst.storage_shape)}; its last dim must be "
            + (" or ".join(map(str, _widths(p.dst))) or "C0")
        ),
        "give dst the storage [..., ceil(C/C0), ceil(R/16), 16, C0]",
    ),
)

FROM_NZ_RULES = (
    *_COMMON,
    _rule(
        "trans-nz-source",
        f"to ND: src is {_one_of(_READABLE)}",
        lambda p: p.src.format in _READABLE,
        lambda p: f"src is {p.src.format}; with an ND dst it must be {_one_of(_READABLE)}",
        "label src with the format that it was written in",
    ),
    _rule(
        "trans-nz-storage",
        "to ND: dst's storage is [..., R, C] and src's is [..., ceil(C/C0), ceil(R/16), 16, C0]",
        lambda p: len(p.dst.storage_shape) >= 2 and p.src.storage_shape == _source_storage(p),
        lambda p: (
            f"src's storage is {list(p.src.storage_shape)}; for dst "
            f"{list(p.dst.storage_shape)}, of rank 2 or more, it must be {list(_source_storage(p))}"
        ),
        "give dst the matrix's own shape as its storage, and src the tiled one",
    ),
)
