"""What ViewCopy's tiling refuses."""

from typing import NamedTuple

from davsim import INNER_NULLPTR, Descriptor, DType, Rule, Shape

VECTOR_DTYPES = frozenset(
    {DType.FLOAT, DType.FLOAT16, DType.BF16, DType.BOOL}
    | {DType.INT8, DType.INT16, DType.INT32, DType.INT64}
    | {DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64}
    | {DType.HIFLOAT8, DType.FLOAT8_E5M2, DType.FLOAT8_E4M3FN}
)
"""The dtypes that ViewCopy copies on the vector cores."""
AI_CPU_DTYPES = frozenset({DType.DOUBLE, DType.COMPLEX64, DType.COMPLEX128})
"""The dtypes whose strided copies go to the AI CPU."""


class View(NamedTuple):
    """One side of a copy as tiling sees it: without its dims of size 1."""

    name: str
    tensor: Descriptor
    sizes: Shape
    strides: Shape

    @classmethod
    def of(cls, name: str, tensor: Descriptor) -> "View":
        """A tensor's view. One with a single element keeps one dim."""
        dims = [dim for dim in zip(tensor.shape, tensor.strides, strict=True) if dim[0] != 1]
        return cls(name, tensor, *zip(*dims or [(1, 1)], strict=True))

    @property
    def farthest(self) -> int:
        """The farthest that any one dim goes. Upstream does not add the dims up."""
        dims = zip(self.sizes, self.strides, strict=True)
        return self.tensor.offset + max((size - 1) * stride for size, stride in dims)


class Views(NamedTuple):
    """The two sides of one copy, which is what the rules see."""

    src: View
    dst: View


def _outside(views: Views) -> list[View]:
    return [view for view in views if view.farthest > view.tensor.storage_numel]


RULES = (
    Rule[Views](
        "copy-dtype",
        "src and dst have one dtype, of 8 to 64 bits, and not FLOAT8_E8M0, DOUBLE or complex",
        lambda v: v.src.tensor.dtype is v.dst.tensor.dtype and v.src.tensor.dtype in VECTOR_DTYPES,
        lambda v: (
            f"{v.src.name} is {v.src.tensor.dtype} and {v.dst.name} is {v.dst.tensor.dtype}; "
            f"both must be the same one of {', '.join(sorted(VECTOR_DTYPES))}"
        ),
        INNER_NULLPTR,
        lambda v: "relabel 4-bit or FLOAT8_E8M0 data as UINT8",
    ),
    Rule[Views](
        "copy-shape",
        "the ranks are equal, and so are the sizes other than 1",
        lambda v: v.src.tensor.rank == v.dst.tensor.rank and v.src.sizes == v.dst.sizes,
        lambda v: (
            f"{v.dst.name} has shape {list(v.dst.tensor.shape)}; it must be "
            f"{list(v.src.tensor.shape)}, like {v.src.name}"
        ),
        INNER_NULLPTR,
        lambda v: f"give both one shape; to broadcast, give {v.src.name} a stride of 0",
    ),
    Rule[Views](
        "copy-stride-sign",
        "no stride is negative",
        lambda v: min(v.src.strides + v.dst.strides) >= 0,
        lambda v: (
            f"{v.src.name} has strides {list(v.src.tensor.strides)} and {v.dst.name} has "
            f"{list(v.dst.tensor.strides)}; none may be negative"
        ),
        INNER_NULLPTR,
        lambda v: "reverse the data first, and pass a view with positive strides",
    ),
    Rule[Views](
        "copy-dim-in-storage",
        "for each dim alone, offset + (size - 1) * stride is at most the storage's size",
        lambda v: not _outside(v),
        lambda v: "; ".join(
            f"one dim of {view.name} reaches element {view.farthest} of a storage of "
            f"{view.tensor.storage_numel}"
            for view in _outside(v)
        ),
        INNER_NULLPTR,
        lambda v: " and ".join(
            f"give {view.name} a storage of at least {view.tensor.reach.stop} elements"
            for view in _outside(v)
        ),
    ),
)
