"""The three rule sets of the cast, and what `l0op::TransData` refuses after any of them."""

from typing import NamedTuple

from davsim import INNER_NULLPTR, Call, Descriptor, DType, Format, Rule, Shape, nz_storage_shape
from davsim_ops.trans_data import FROM_NZ

from .sizing import DTYPES, PLAIN, READABLE, WRITABLE, describe_tiled_storage, tiled_storage

_C0_32 = Format.FRACTAL_NZ_C0_32
_FIXED_RANK = {Format.NCL: 3, Format.NCHW: 4, Format.NHWC: 4, Format.NCDHW: 5}


class Cast(NamedTuple):
    """The two sides of a cast, which its rules judge."""

    src: Descriptor
    dst: Descriptor

    @property
    def to_nz(self) -> bool:
        """Whether upstream applies its rules for a cast to FRACTAL_NZ."""
        sources = PLAIN if self.src.dtype is self.dst.dtype else PLAIN[:2]
        return self.dst.format is Format.FRACTAL_NZ and self.src.format in sources

    @property
    def to_nd(self) -> bool:
        """Whether upstream applies its rules for a cast from NZ."""
        return self.src.format in READABLE and self.dst.format in PLAIN

    @property
    def top_rank(self) -> int:
        """The highest rank that src may have."""
        return 3 if self.src.dtype is DType.INT32 else 6

    @property
    def tiled_shape(self) -> Shape:
        """The storage that src must have to fill dst."""
        return nz_storage_shape(self.dst.shape, self.src.format.c0(self.src.dtype))


def _dtypes(case: str, allowed: tuple[DType, ...]) -> Rule[Cast]:
    return Rule[Cast](
        "cast-dtype",
        f"{case}: both dtypes are among {', '.join(allowed)}",
        lambda c: c.src.dtype in allowed and c.dst.dtype in allowed,
        lambda c: (
            f"src is {c.src.dtype} and dst is {c.dst.dtype}; each must be one of "
            + ", ".join(allowed)
        ),
        hint=lambda c: (
            "INT4 weights go through aclnnWeightQuantPreprocess"
            if c.src.dtype is DType.INT4
            else None
        ),
    )


def _source_fits(c: Cast) -> bool:
    if c.src.dtype is DType.INT32:
        return c.src.format is Format.ND
    return c.src.format in PLAIN[:2] or c.src.dtype.bits <= 8


NOT_NULL = Rule[Call](
    "cast-not-null",
    "srcTensor and dstTensor are not null",
    lambda call: len(call.tensors) == 2,
    lambda call: f"{'dst' if 'srcTensor' in call.tensors else 'src'}Tensor is null",
    INNER_NULLPTR,
)
_SAME_DTYPES = _dtypes("to or from NZ", DTYPES)
TO_NZ = (
    _SAME_DTYPES,
    Rule[Cast](
        "cast-rank",
        "to FRACTAL_NZ: src has rank 2 to 6 and dst's storage 4 to 8; for INT32, 2 to 3 and 4 to 5",
        lambda c: 2 <= c.src.rank <= c.top_rank and 4 <= len(c.dst.storage_shape) <= c.top_rank + 2,
        lambda c: (
            f"src has rank {c.src.rank} and dst's storage {len(c.dst.storage_shape)}; they must "
            f"be 2 to {c.top_rank} and 4 to {c.top_rank + 2}"
        ),
        hint=lambda c: "take dst's storage from aclnnNpuFormatCastCalculateSizeAndFormat",
    ),
    Rule[Cast](
        "cast-source-format",
        "to FRACTAL_NZ: an INT32 src is ND, and only 8-bit and 4-bit types are NCHW or NCDHW",
        _source_fits,
        lambda c: f"src is {c.src.dtype} in {c.src.format}; it must be ND",
        hint=lambda c: "label src ND",
    ),
)
TO_ND = (
    _SAME_DTYPES,
    Rule[Cast](
        "cast-nz-storage",
        "from NZ: src's storage has rank 4 to 8, no dim of 0, and the format's C0 last",
        lambda c: tiled_storage(c.src),
        lambda c: describe_tiled_storage(c.src),
    ),
    Rule[Cast](
        "cast-shape",
        "from NZ: dst is [..., R, C] and src's storage is [..., ceil(C/C0), ceil(R/16), 16, C0]",
        lambda c: c.dst.rank >= 2 and c.src.storage_shape == c.tiled_shape,
        lambda c: (
            f"src has the storage {list(c.src.storage_shape)}; dst {list(c.dst.shape)} needs "
            f"{list(c.tiled_shape)}"
        ),
    ),
    Rule[Cast](
        "cast-pair",
        "from NZ: TransData has a kernel for the dtype and the format",
        lambda c: c.src.format in FROM_NZ.get(c.src.dtype, ()),
        lambda c: (
            f"src is {c.src.format}; {c.src.dtype} is read from "
            + (", ".join(FROM_NZ.get(c.src.dtype, ())) or "no NZ format")
        ),
    ),
)
OTHERWISE = (
    Rule[Cast](
        "cast-contiguous",
        "otherwise, as to FRACTAL_NZ_C0_16 or _C0_32: both tensors are contiguous",
        lambda c: c.src.contiguous and c.dst.contiguous,
        lambda c: f"src is {c.src} and dst is {c.dst}; both must be contiguous",
        hint=lambda c: "cast the dense array as it is stored, and transpose the result's view",
    ),
    _dtypes("otherwise", (*DTYPES, DType.UINT32)),
)


def _rank_fits(tensor: Descriptor) -> bool:
    return tensor.rank == _FIXED_RANK.get(tensor.format, tensor.rank)


def _without_c0_32(c: Cast) -> str:
    if c.src.dtype is not DType.UINT8:
        return f"cast to {Format.FRACTAL_NZ}, whose C0 is 32 for 8-bit values"
    return (
        f"cast the FP8 tensor itself, to {Format.FRACTAL_NZ}, and not its bytes as UINT8; if the "
        f"bytes are packed FP4, describe them as {DType.FLOAT4_E2M1}"
    )


INNER = (
    Rule[Cast](
        "cast-format-rank",
        "a src to convert has its format's rank: NCL 3, NCHW and NHWC 4, NCDHW 5",
        lambda c: c.src.format is c.dst.format or _rank_fits(c.src),
        lambda c: f"src is {c.src}; {c.src.format} needs rank {_FIXED_RANK[c.src.format]}",
        INNER_NULLPTR,
        lambda c: "label src ND",
    ),
    Rule[Cast](
        "cast-direction",
        "the cast is from ND or NCL to FRACTAL_NZ, _C0_16 or _C0_32; or from these, _C0_2 or _C0_4 "
        "to ND; or between equal formats",
        lambda c: (
            c.src.format is c.dst.format
            or (c.src.format in PLAIN[:2] and c.dst.format in WRITABLE)
            or (c.src.format in READABLE and c.dst.format is Format.ND)
        ),
        lambda c: f"there is no cast from {c.src.format} to {c.dst.format}",
        INNER_NULLPTR,
        lambda c: "cast to ND first, and then to the format wanted",
    ),
    Rule[Cast](
        "cast-same-dtype",
        "src and dst have one dtype",
        lambda c: c.src.dtype is c.dst.dtype,
        lambda c: f"dst is {c.dst.dtype}; it must be {c.src.dtype}, like src",
        INNER_NULLPTR,
        lambda c: f"make dst {c.src.dtype}",
    ),
    Rule[Cast](
        "cast-same-shape",
        "src and dst have one view shape",
        lambda c: c.to_nd or c.src.shape == c.dst.shape or c.src.numel == c.dst.numel == 1,
        lambda c: f"dst is {list(c.dst.shape)}; it must be {list(c.src.shape)}, like src",
        INNER_NULLPTR,
        lambda c: f"give dst the view {list(c.src.shape)}, and the tiled shape as its storage",
    ),
    # A user of an Ascend 950 reports this for UINT8. Binaries go by width, so it holds for all.
    Rule[Cast](
        "cast-no-kernel",
        "an 8-bit src is not converted to FRACTAL_NZ_C0_32: TransData has no such binary",
        lambda c: c.src.dtype.bits != 8 or c.src.format.is_nz or c.dst.format is not _C0_32,
        lambda c: f"TransData has no kernel for {c.src.dtype} from {c.src.format} to {_C0_32}",
        INNER_NULLPTR,
        _without_c0_32,
    ),
)
