"""A call's arguments as upstream's checks see them, and the steps that normalise them."""

from collections.abc import Iterator

from davsim import Call, Descriptor, DType, Format, Shape, Violation, ceil_div, row_major, swap_last
from davsim_ops.contiguous import VIEW_IN_BOUNDS
from davsim_ops.quant.operands import GROUP, HALVES, exchange_mx

from .modes import FP4, MX, UNKNOWN, WEIGHT_NZ, mode_of, mode_of_scales

C0 = 32
CARRIED = 8
"""The FP4 values in one FLOAT word."""


def swapped(tensor: Descriptor) -> bool:
    """Whether upstream takes the view for a dense array with its last two axes exchanged."""
    shape = tensor.shape
    if not 2 <= len(shape) <= 6 or tensor.strides[-2] != 1 or shape[-2:] == (1, 1):
        return False
    return tensor.strides == swap_last(row_major(swap_last(shape)))


def _mx_swapped(tensor: Descriptor) -> bool:
    wanted = exchange_mx(row_major(exchange_mx(tensor.shape)))
    return tensor.strides[:-1] == wanted[:-1] and tensor.shape[-3:-1] != (1, 1)


def operand_shapes(m: int, k: int, n: int, *, nz: bool, mx: bool) -> dict[str, Shape]:
    """The shape of each tensor, once normalised."""
    groups, pairs = ceil_div(k, GROUP), ceil_div(k, 2 * GROUP)
    grouped = (groups, n) if nz else (n, groups)
    return {
        "x1": (m, k),
        "x2": (k, n) if nz and not mx else (n, k),
        "x1Scale": (m, pairs, 2),
        "x2Scale": (n, pairs, 2) if mx else grouped,
        "yScale": (1, n),
        "bias": (1, n),
        "out": (m, n),
    }


class Arguments:
    """A working copy of one call. The steps change it, and the rules read it."""

    def __init__(self, call: Call) -> None:
        self.op, self.given = call.op, call.tensors
        self.nz = call.op == WEIGHT_NZ
        self.mode = mode_of(call.tensors, self.nz)
        self.scales = mode_of_scales(call.tensors)
        self.mx = self.scales == MX
        self.tensors = dict(call.tensors)
        self.given_flags: dict[str, bool] = {
            "x1": call.attrs["transposeX1"],
            "x2": call.attrs["transposeX2"],
        }
        self.group_size = int(call.attrs["groupSize"])
        self.group_k, self.group_n, self.group_m = (
            self.group_size >> shift & 0xFFFF for shift in (0, 16, 32)
        )
        self.exchanged: set[str] = set()
        """The tensors whose strides showed them to be transposed."""
        self.gathered: dict[str, Descriptor] = {}
        """The views that upstream copies into dense tensors first."""
        self.m = self.k = self.k2 = self.n = 0
        self.known = {*call.tensors, *(() if self.scales == UNKNOWN else ("mode",))}
        """What rules can rely on: the tensors present, `mode`, and `NAME.shape` once its rank
        has passed."""

    def __getitem__(self, name: str) -> Descriptor:
        return self.tensors[name]

    def is_matrix(self, name: str) -> bool:
        return name in self.tensors and self[name].rank == 2

    def transposed(self, name: str) -> bool:
        """The flag of x1 or x2, as its strides have left it."""
        return self.given_flags[name] != (name in self.exchanged)

    @property
    def k_major(self) -> bool:
        """Whether the kernel wants x2 stored as [K, N]. Every other form stores [N, K]."""
        return self.nz and not self.mx

    @property
    def half(self) -> DType:
        """The 16-bit dtype that out has, or that its companions suggest."""
        dtypes = (self[name].dtype for name in ("out", "x2Scale", "bias") if name in self.tensors)
        return next((dtype for dtype in dtypes if dtype in HALVES), DType.BF16)

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape that each tensor must have."""
        shapes = operand_shapes(self.m, self.k, self.n, nz=self.nz, mx=self.mx)
        of_x2 = operand_shapes(self.m, self.k2, self.n, nz=self.nz, mx=self.mx)
        return shapes | {"x2Scale": of_x2["x2Scale"]}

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

    def nz_swap(self) -> None:
        if "x2.matrix" in self.known and (x2 := self["x2"]).strides[-2:] == (1, x2.shape[-2]):
            self._exchange("x2", x2.T)

    def read_sizes(self) -> None:
        """M, K and N. A wrong flag is one violation: the reading in which K agrees is taken."""
        x1, x2 = (self[name].shape if self.is_matrix(name) else (0, 0) for name in ("x1", "x2"))
        lefts = (x1[::-1], x1) if self.transposed("x1") else (x1,)
        stated = x2[::-1] if self.transposed("x2") else x2
        rights = (stated, stated[::-1]) if self.transposed("x2") == self.k_major else (stated,)
        readings = [(*left, *right) for right in rights for left in lefts]
        self.m, self.k, self.k2, self.n = next((r for r in readings if r[1] == r[2]), readings[0])
        if not self.is_matrix("x1"):
            self.k = self.k2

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
