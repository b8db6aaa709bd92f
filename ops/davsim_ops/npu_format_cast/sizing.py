"""aclnnNpuFormatCastCalculateSizeAndFormat: the storage that a cast's destination needs."""

from typing import NamedTuple

from davsim import (
    RUNTIME_ERROR,
    Descriptor,
    DType,
    Format,
    Rule,
    Shape,
    first_violation,
    nz_storage_shape,
)

OP = "aclnnNpuFormatCast"

DTYPES = (
    *(DType.INT8, DType.UINT8, DType.FLOAT16, DType.BF16, DType.FLOAT, DType.INT32),
    *(DType.FLOAT8_E4M3FN, DType.HIFLOAT8, DType.FLOAT4_E2M1, DType.FLOAT4_E1M2),
)
PLAIN = (Format.ND, Format.NCL, Format.NCHW, Format.NCDHW)
WRITABLE = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_16, Format.FRACTAL_NZ_C0_32)
READABLE = (*WRITABLE, Format.FRACTAL_NZ_C0_2, Format.FRACTAL_NZ_C0_4)

_HALVES = (DType.FLOAT16, DType.BF16)
_ACTIVATIONS_OF_CARRIER = {
    DType.INT32: (*_HALVES, DType.INT8),
    DType.FLOAT: (*_HALVES, DType.FLOAT8_E4M3FN, DType.HIFLOAT8, DType.UINT8),
}


class SizeAndFormat(NamedTuple):
    """The storage shape and the format that a format cast's destination needs."""

    storage_shape: Shape
    format: Format | None
    """None where upstream returns 0 and leaves `actualFormat` unset."""


class _Query(NamedTuple):
    src: Descriptor
    format: Format
    activation: DType

    @property
    def mixed(self) -> bool:
        """Whether the matmul's activations have another dtype than src."""
        return self.activation is not self.src.dtype

    @property
    def sources(self) -> tuple[Format, ...]:
        return PLAIN[:2] if self.mixed else PLAIN

    @property
    def top_rank(self) -> int:
        return 3 if self.mixed else 6

    @property
    def dtypes_fit(self) -> bool:
        if not self.mixed:
            return self.src.dtype is not DType.INT32
        return self.activation in _ACTIVATIONS_OF_CARRIER.get(self.src.dtype, (self.activation,))


def tiled_storage(src: Descriptor) -> bool:
    """Whether src's storage shape is one that its NZ format can have."""
    storage = src.storage_shape
    return 4 <= len(storage) <= 8 and 0 not in storage and storage[-1] == src.format.c0(src.dtype)


def describe_tiled_storage(src: Descriptor) -> str:
    """Say why `tiled_storage` does not hold."""
    return (
        f"src has the storage {list(src.storage_shape)}; it must have 4 to 8 dims, none of them 0, "
        f"and end in {src.format.c0(src.dtype)}"
    )


_COMMON = (
    Rule[_Query](
        "size-dtype",
        f"sizing: src is one of {', '.join(DTYPES)}, or from NZ also UINT32",
        lambda q: (
            q.src.dtype in DTYPES
            or (q.src.dtype is DType.UINT32 and q.format is not Format.FRACTAL_NZ)
        ),
        lambda q: f"src is {q.src.dtype}; it must be one of {', '.join(DTYPES)}",
    ),
    Rule[_Query](
        "size-direction",
        "sizing: dstFormat is FRACTAL_NZ, or it is ND and src is in an NZ format",
        lambda q: (
            q.format is Format.FRACTAL_NZ or (q.format is Format.ND and q.src.format in READABLE)
        ),
        lambda q: f"there is no cast from {q.src.format} to {q.format}",
        RUNTIME_ERROR,
        lambda q: "ask for FRACTAL_NZ (29): additionalDtype then picks the C0",
    ),
)
_TO_NZ = (
    Rule[_Query](
        "size-source",
        "sizing, to NZ: src is not empty, and is ND or NCL; with equal dtypes also NCHW or NCDHW",
        lambda q: q.src.format in q.sources and not q.src.empty,
        lambda q: f"src is {q.src}; it must be {' or '.join(q.sources)}, and not empty",
    ),
    Rule[_Query](
        "size-rank",
        "sizing, to NZ: src has rank 2 to 6, or 2 to 3 when additionalDtype is not its own",
        lambda q: 2 <= q.src.rank <= q.top_rank,
        lambda q: f"src has rank {q.src.rank}; it must be 2 to {q.top_rank}",
    ),
    Rule[_Query](
        "size-additional-dtype",
        "sizing, to NZ: INT32 goes with FLOAT16, BF16 or INT8; FLOAT goes with itself, FLOAT16, "
        "BF16, FLOAT8_E4M3FN, HIFLOAT8 or UINT8",
        lambda q: q.dtypes_fit,
        lambda q: (
            f"additionalDtype is {q.activation}; for {q.src.dtype} it must be one of "
            + ", ".join(_ACTIVATIONS_OF_CARRIER[q.src.dtype])
        ),
    ),
    Rule[_Query](
        "size-single-row",
        "sizing, to NZ: with equal dtypes, a FLOAT, FLOAT16 or BF16 src has more than one row",
        lambda q: q.mixed or q.src.shape[-2] != 1 or q.src.dtype not in (DType.FLOAT, *_HALVES),
        lambda q: f"src is {q.src}; it must have more than one row",
    ),
)
_TO_ND = (
    Rule[_Query](
        "size-nz-storage",
        "sizing, to ND: src's storage has rank 4 to 8, no dim of 0, and the format's C0 last",
        lambda q: tiled_storage(q.src),
        lambda q: describe_tiled_storage(q.src),
    ),
)
SIZING_RULES = (*_COMMON, *_TO_NZ, *_TO_ND)


def calculate_size_and_format(
    src: Descriptor,
    dst_format: Format | str | int = Format.FRACTAL_NZ,
    additional_dtype: DType | str | int = DType.UNDEFINED,
) -> SizeAndFormat:
    """Work out the storage shape and the format of a format cast's destination.

    Raises `Refused`. `additional_dtype` is the matmul's activation dtype; by default src's.
    """
    activation = DType.parse(additional_dtype)
    activation = src.dtype if activation is DType.UNDEFINED else activation
    query = _Query(src, Format.parse(dst_format), activation)
    to_nd = query.format is Format.ND
    rules = _TO_ND if to_nd else _TO_NZ
    refusal = first_violation(OP, (*_COMMON, *rules), query)
    if refusal:
        raise refusal.error()
    if to_nd:
        return SizeAndFormat(src.shape, Format.ND)
    if not query.mixed:
        format = Format.FRACTAL_NZ
    elif activation in (DType.INT8, DType.FLOAT8_E4M3FN):
        format = Format.FRACTAL_NZ_C0_32
    else:
        format = Format.FRACTAL_NZ_C0_16
    is_set = format is not Format.FRACTAL_NZ_C0_16 or activation.bits == 16
    storage = nz_storage_shape(src.shape, format.c0(src.dtype))
    return SizeAndFormat(storage, format if is_set else None)
