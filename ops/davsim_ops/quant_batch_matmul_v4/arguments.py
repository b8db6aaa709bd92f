"""A call's arguments as upstream's checks see them, and the steps that normalise them."""

from collections.abc import Iterator, Mapping

from davsim import Call, Descriptor, DType, Format, Shape, Violation, ceil_div, row_major, swap_last
from davsim_ops.contiguous import VIEW_IN_BOUNDS
from davsim_ops.quant.checks import WorkingCall
from davsim_ops.quant.operands import HALVES, exchange_mx, swapped

from .modes import (
    A8W4_TCG,
    BLOCK,
    FP4,
    INT8_GB,
    WEIGHT_NZ,
    Flags,
    Groups,
    Sizes,
    a8w4_mode_of_scales,
    classify,
)

CARRIED = 8
"""The FP4 values in one FLOAT word."""


def _mx_swapped(tensor: Descriptor) -> bool:
    wanted = exchange_mx(row_major(exchange_mx(tensor.shape)))
    return tensor.strides[:-1] == wanted[:-1] and tensor.shape[-3:-1] != (1, 1)


class Arguments(WorkingCall):
    """A working copy of one matmul call, with its mode and its sizes."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.nz = call.op == WEIGHT_NZ
        self.mode_name, mode = classify(call.tensors, call.op)
        mode = mode or a8w4_mode_of_scales(call.tensors)
        self.mode = mode or A8W4_TCG
        """The row that the call is held to. Upstream takes unknown A8W4 scales for T-CG's."""
        self.mx = self.mode.mx
        self.given_flags: dict[str, bool] = {
            "x1": call.attrs["transposeX1"],
            "x2": call.attrs["transposeX2"],
        }
        self.group_size = int(call.attrs["groupSize"])
        self.given_groups = self.groups = Groups.unpacked(self.group_size)
        """`groups` has the inferred fields too, once that step has passed."""
        self.exchanged: set[str] = set()
        """The tensors whose strides showed them to be transposed."""
        self.gathered: dict[str, Descriptor] = {}
        """The views that upstream copies into dense tensors first."""
        self.m = self.k = self.k2 = self.n = 0
        self._shapes: dict[object, Mapping[str, Shape]] = {}
        self.is_empty = False
        """Whether upstream took its shortcut for an empty output, and checked nothing more."""
        self.x2_as_left = call.tensors.get("x2")
        """The caller's descriptor when WeightNz returns, which is at the first violation."""
        if mode:  # A rule on a rank also makes `NAME.shape` known.
            self.known.add("mode")

    def is_matrix(self, name: str) -> bool:
        return name in self.tensors and self[name].rank == 2

    def transposed(self, name: str) -> bool:
        """The flag of x1 or x2, as its strides have left it."""
        return self.given_flags[name] != (name in self.exchanged)

    @property
    def flags(self) -> Flags:
        """How the kernel reads x1 and x2. A8W4 has one way for each entry, whatever is asked."""
        if self.mode.a8w4:
            return self.mode.flags[self.op][0]
        return Flags(self.transposed("x1"), self.transposed("x2"))

    @property
    def k_major(self) -> bool:
        """Whether the kernel reads x2 as [K, N], and not as [N, K]."""
        return not self.flags.x2

    @property
    def c0(self) -> int:
        return self.mode.c0(self["x2"].dtype)

    @property
    def nz_format(self) -> Format:
        """The usual format of a fractal x2."""
        return Format.FRACTAL_NZ_C0_32 if self.mode.a8w4 else Format.FRACTAL_NZ

    @property
    def nd_inputs(self) -> list[str]:
        """The inputs present, beside x2, that the kernel reads as ND whatever their format."""
        names = ("x1", "x1Scale", "x2Scale", "yScale", "bias")
        read = (name for name in names if name != "yScale" or self.mode.a8w4)
        return [name for name in read if name in self.given]

    @property
    def half(self) -> DType:
        """The 16-bit dtype that out has, or that its companions suggest."""
        dtypes = (self[name].dtype for name in ("out", "x2Scale", "bias") if name in self.tensors)
        return next((dtype for dtype in dtypes if dtype in HALVES), DType.BF16)

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """The shape that each tensor must have. Every rule on a shape asks, so it is kept."""
        state = (self.m, self.k, self.k2, self.n, self.groups, self.flags)
        if state not in self._shapes:
            self._shapes[state] = self._wanted_shapes()
        return self._shapes[state]

    def _wanted_shapes(self) -> dict[str, Shape]:
        shapes = self.mode.shapes(Sizes(self.m, self.k, self.n), self.flags)
        if self.k != self.k2:
            of_x2 = self.mode.shapes(Sizes(self.m, self.k2, self.n), self.flags)
            shapes |= {name: of_x2[name] for name in ("x2Scale", "x2Offset") if name in of_x2}
        if self.mode is INT8_GB and self.groups.m == BLOCK:
            in_blocks = Sizes(ceil_div(self.m, BLOCK), self.k, self.n)
            shapes["x1Scale"] = self.mode.shapes(in_blocks, self.flags)["x1Scale"]
        return shapes

    def norm(self, *names: str) -> Iterator[Violation]:
        for name in names:
            if (tensor := self.tensors.get(name)) is None:
                continue
            if swapped(tensor):
                self._exchange(name, tensor.T)
            else:
                yield from self._pack(name)

    def mx_norm(self, *names: str) -> Iterator[Violation]:
        for name in names:
            if (tensor := self.tensors.get(name)) is None or tensor.rank < 3:
                continue
            if _mx_swapped(tensor):
                self._exchange(name, tensor.replace(shape=exchange_mx(tensor.shape)))
            else:
                yield from self._pack(name)

    def unpack_carrier(self) -> None:
        """Relabel a FLOAT x2 as the FP4 values in its words."""
        if "x2.matrix" not in self.known or (x2 := self["x2"]).dtype is not DType.FLOAT:
            return
        self.known.add("carrier")
        if swapped(x2):
            shape, strides = swap_last(_widened(swap_last(x2.shape))), _widened(x2.strides)
        else:
            shape = _widened(x2.shape)
            strides = row_major(shape)
        storage = _widened(x2.storage_shape)
        self.tensors["x2"] = x2.replace(
            dtype=FP4, shape=shape, strides=strides, storage_shape=storage
        )
        self._rewrite_x2()

    def nz_swap(self) -> None:
        if "x2.matrix" in self.known and (x2 := self["x2"]).strides[-2:] == (1, x2.shape[-2]):
            self._exchange("x2", x2.T)
            self._rewrite_x2()

    def read_sizes(self) -> None:
        """Read M, K and N. Where A8W4 refuses a flag, the reading in which K agrees is taken."""
        x1, x2 = (self[name].shape if self.is_matrix(name) else (0, 0) for name in ("x1", "x2"))
        lefts, rights = self._readings("x1", x1), self._readings("x2", x2)
        readings = [(*left, *right) for right in rights for left in lefts]
        self.m, self.k, self.k2, self.n = next((r for r in readings if r[1] == r[2]), readings[0])
        if not self.is_matrix("x1"):
            self.k = self.k2

    def _rewrite_x2(self) -> None:
        if not self.violations:
            self.x2_as_left = self["x2"]

    def _readings(self, name: str, shape: Shape) -> list[Shape]:
        stated = shape[::-1] if self.transposed(name) else shape
        if self.transposed(name) == getattr(self.flags, name):
            return [stated]
        return [stated, stated[::-1]]

    def _exchange(self, name: str, view: Descriptor) -> None:
        self.tensors[name] = view.replace(strides=row_major(view.shape))
        self.exchanged ^= {name}

    def _pack(self, name: str) -> Iterator[Violation]:
        tensor = self[name]
        if tensor.contiguous:
            if tensor.storage_shape != tensor.shape:
                self.tensors[name] = tensor.replace(strides=row_major(tensor.shape))
            return
        if not tensor.in_bounds:
            yield VIEW_IN_BOUNDS.violation(self.op, (name, tensor))
        self.gathered[name] = tensor
        self.tensors[name] = tensor.as_dense().replace(offset=0, format=Format.ND)


def _widened(sizes: Shape) -> Shape:
    return (*sizes[:-1], sizes[-1] * CARRIED) if sizes else sizes
