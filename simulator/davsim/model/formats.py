"""The format tags, under their `aclFormat` names and numbers."""

from .arith import Shape, ceil_div
from .dtypes import DType
from .errors import NotModelled
from .names import CannEnum

FRACTAL_ROWS = 16
"""The rows of one NZ fractal."""


class Format(CannEnum):
    """The tags that say how a storage is laid out, by CANN's names.

    Each row: name, number, whether the format is private, and the C0 in its name.
    """

    private: bool
    named_c0: int

    def __new__(cls, name: str, number: int = 0, private: bool = False, c0: int = 0) -> "Format":
        member = str.__new__(cls, name)
        member._value_ = name
        member.number, member.private, member.named_c0 = number, private, c0
        short = (name.removeprefix("FRACTAL_"),) if name.startswith("FRACTAL_NZ") else ()
        member.aliases = (*short, f"C0_{c0}") if c0 else short
        return member

    UNDEFINED = "UNDEFINED", -1
    NCHW = "NCHW", 0
    NHWC = "NHWC", 1
    ND = "ND", 2
    NC1HWC0 = "NC1HWC0", 3, True
    FRACTAL_Z = "FRACTAL_Z", 4, True
    NC1HWC0_C04 = "NC1HWC0_C04", 12, True
    FRACTAL_Z_C04 = "FRACTAL_Z_C04", 13
    HWCN = "HWCN", 16
    NDHWC = "NDHWC", 27
    FRACTAL_ZZ = "FRACTAL_ZZ", 28
    FRACTAL_NZ = "FRACTAL_NZ", 29, True
    NCDHW = "NCDHW", 30
    DHWCN = "DHWCN", 31
    NDC1HWC0 = "NDC1HWC0", 32, True
    FRACTAL_Z_3D = "FRACTAL_Z_3D", 33, True
    NC = "NC", 35
    RESERVED = "RESERVED", 40
    NCL = "NCL", 47
    FRACTAL_NZ_C0_16 = "FRACTAL_NZ_C0_16", 50, True, 16
    FRACTAL_NZ_C0_32 = "FRACTAL_NZ_C0_32", 51, True, 32
    FRACTAL_NZ_C0_2 = "FRACTAL_NZ_C0_2", 52, True, 2
    FRACTAL_NZ_C0_4 = "FRACTAL_NZ_C0_4", 53, True, 4
    FRACTAL_NZ_C0_8 = "FRACTAL_NZ_C0_8", 54, True, 8

    @property
    def is_nz(self) -> bool:
        """Whether this is FRACTAL_NZ, with or without a C0 in its name."""
        return bool(self.named_c0) or self is Format.FRACTAL_NZ

    def c0(self, dtype: DType) -> int:
        """The width of a fractal in elements: the number in the name, or else 32 bytes' worth."""
        if not self.is_nz or not (self.named_c0 or dtype.bits):
            raise NotModelled(f"{dtype} in format {self} has no fractal width")
        return self.named_c0 or 256 // dtype.bits

    def strip_bits(self, dtype: DType) -> int:
        """A fractal's width in bits. FP4 in C0_32, UINT8 in C0_16 and INT32 in C0_4 lie alike."""
        return self.c0(dtype) * dtype.bits


def nz_storage_shape(shape: Shape, c0: int) -> Shape:
    """The storage of `[..., R, C]` with C0 along C. Rank 1 is one row, as the kernel takes it."""
    *_, rows, columns = (1, 1, *shape)
    batch = shape[:-2]
    return (*batch, ceil_div(columns, c0), ceil_div(rows, FRACTAL_ROWS), FRACTAL_ROWS, c0)
