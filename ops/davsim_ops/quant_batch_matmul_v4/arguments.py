"""A call's arguments as upstream's checks see them, and the steps that normalise them."""

from collections.abc import Mapping

from davsim import Call, Descriptor, DType, Format, Shape, ceil_div, row_major
from davsim_ops.contiguous import VIEW_IN_BOUNDS
from davsim_ops.quant.checks import WorkingCall
from davsim_ops.quant.operands import (
    HALVES,
    counts_as_transposed,
    exchange_mx,
    in_values,
)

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


def _mx_counts_as_transposed(tensor: Descriptor) -> bool:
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
        """M and K as x1 has them, and K (`k2`) and N as x2 has them. `read_sizes` sets them."""
        self._shapes: dict[object, Mapping[str, Shape]] = {}
        self.is_empty = False
        """Whether upstream took its shortcut for an empty output, and checked nothing more."""
        self.callers_x2 = call.tensors.get("x2")
        """The caller's x2 descriptor after the call. WeightNz rewrites it until a rule fails."""
        if mode:  # A rule on a rank also makes `NAME.shape` known.
            self.known.add("mode")

    def is_matrix(self, name: str) -> bool:
        """Whether a tensor is present and has rank 2."""
        return name in self.tensors and self[name].rank == 2

    def transposed(self, name: str) -> bool:
        """Whether x1 or x2 counts as transposed: its flag, inverted by transposed strides."""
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
        """The width of the fractals in which the kernel reads x2."""
        return self.mode.c0(self["x2"].dtype)

    @property
    def nz_format(self) -> Format:
        """The usual format of a fractal x2."""
        return Format.FRACTAL_NZ_C0_32 if self.mode.a8w4 else Format.FRACTAL_NZ

    @property
    def nd_inputs(self) -> list[str]:
        """The inputs present, beside x2, that the kernel reads as ND whatever their format."""
        names = ["x1", "x1Scale", "x2Scale", "yScale", "bias"]
        if not self.mode.a8w4:
            names.remove("yScale")
        return [name for name in names if name in self.given]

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

    def normalise(self, *names: str) -> None:
        """Make some tensors row-major: turn a transposed view round, and gather a strided one."""
        for name in names:
            tensor = self.tensors.get(name)
            if tensor is None:
                continue
            if counts_as_transposed(tensor):
                self._exchange(name, tensor.T)
            else:
                self._make_contiguous(name)

    def normalise_mx_scales(self, *names: str) -> None:
        """Do as `normalise` does, for scales whose last axis is a pair."""
        for name in names:
            tensor = self.tensors.get(name)
            if tensor is None or tensor.rank < 3:
                continue
            if _mx_counts_as_transposed(tensor):
                self._exchange(name, tensor.replace(shape=exchange_mx(tensor.shape)))
            else:
                self._make_contiguous(name)

    def unpack_carrier(self) -> None:
        """Relabel a FLOAT x2 as the FP4 values in its words."""
        if "x2.matrix" not in self.known or self["x2"].dtype is not DType.FLOAT:
            return
        x2 = self["x2"]
        self.known.add("carrier")
        if counts_as_transposed(x2):
            shape, strides = in_values(x2.shape, -2), in_values(x2.strides)
        else:
            shape = in_values(x2.shape)
            strides = row_major(shape)
        storage = in_values(x2.storage_shape)
        self.tensors["x2"] = x2.replace(
            dtype=FP4, shape=shape, strides=strides, storage_shape=storage
        )
        self._rewrite_x2()

    def normalise_fractal_x2(self) -> None:
        """Turn a transposed x2 round, as WeightNz does. It looks at the last two strides only."""
        if "x2.matrix" not in self.known:
            return
        x2 = self["x2"]
        if x2.strides[-2:] == (1, x2.shape[-2]):
            self._exchange("x2", x2.T)
            self._rewrite_x2()

    def read_sizes(self) -> None:
        """Read M, K and N. Where A8W4 refuses a flag, take the axis order in which K agrees."""
        x1_orders, x2_orders = self._axis_orders("x1"), self._axis_orders("x2")
        options = [(m, k, k2, n) for k2, n in x2_orders for m, k in x1_orders]
        agreeing = [(m, k, k2, n) for m, k, k2, n in options if k == k2]
        self.m, self.k, self.k2, self.n = (agreeing or options)[0]
        if not self.is_matrix("x1"):
            self.k = self.k2

    def _rewrite_x2(self) -> None:
        if not self.violations:
            self.callers_x2 = self["x2"]

    def _axis_orders(self, name: str) -> list[Shape]:
        """The [M, K] of x1 or the [K, N] of x2 by its flag, and the reverse if that is refused."""
        if not self.is_matrix(name):
            return [(0, 0)]
        is_transposed = self.transposed(name)
        stated = self[name].shape[::-1] if is_transposed else self[name].shape
        if is_transposed == getattr(self.flags, name):
            return [stated]
        return [stated, stated[::-1]]

    def _exchange(self, name: str, view: Descriptor) -> None:
        self.tensors[name] = view.replace(strides=row_major(view.shape))
        self.exchanged ^= {name}

    def _make_contiguous(self, name: str) -> None:
        tensor = self[name]
        if tensor.contiguous:
            if tensor.storage_shape != tensor.shape:
                self.tensors[name] = tensor.replace(strides=row_major(tensor.shape))
            return
        if not tensor.in_bounds:
            self.violations.append(VIEW_IN_BOUNDS.violation(self.op, (name, tensor)))
        self.gathered[name] = tensor
        self.tensors[name] = tensor.as_dense().replace(offset=0, format=Format.ND)
