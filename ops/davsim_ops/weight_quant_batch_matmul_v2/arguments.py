"""A call's arguments as upstream's checks see them, and the steps that normalise them."""

from math import prod

from davsim import (
    Call,
    Descriptor,
    DType,
    Format,
    Shape,
    align,
    ceil_div,
    nz_storage_shape,
)
from davsim_ops.contiguous import VIEW_IN_BOUNDS
from davsim_ops.quant.checks import StopChecks, WorkingCall
from davsim_ops.quant.operands import (
    GROUP,
    HALVES,
    VALUES_PER_WORD,
    counts_as_transposed,
    in_values,
)

V2, V3, NZ = (f"aclnnWeightQuantBatchMatmul{entry}" for entry in ("V2", "V3", "Nz"))

X, WEIGHT, Y = "x", "weight", "y"
SCALE, OFFSET, BIAS = "antiquantScale", "antiquantOffsetOptional", "biasOptional"
QUANT_PARAMS = ("quantScaleOptional", "quantOffsetOptional")
GROUP_SIZE, INNER_PRECISE = "antiquantGroupSize", "innerPrecise"

INT4, INT8, FP4, E8M0 = DType.INT4, DType.INT8, DType.FLOAT4_E2M1, DType.FLOAT8_E8M0
FP8 = (DType.FLOAT8_E4M3FN, DType.HIFLOAT8)
CARRIERS = {DType.INT32: INT4, DType.FLOAT: FP4}
"""The words in which a 4-bit weight may be passed, and what they hold."""

NZ_FORMATS = (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_2, Format.FRACTAL_NZ_C0_16)
FP4_GROUPS = (32, 64, 128, 256)

_FAMILIES = {INT4: "A16S4", FP4: "A16F4", INT8: "A16INT8", **dict.fromkeys(FP8, "A16FP8HIF8")}
WEIGHT_DTYPES = tuple(_FAMILIES)
_SIZE_LIMIT = 2**31


def column_major(tensor: Descriptor) -> bool:
    """Whether a matrix has the strides [1, rows]. Upstream does not excuse an axis of size 1."""
    return tensor.rank == 2 and tensor.strides == (1, tensor.shape[0])


def fractal_width(dtype: DType) -> int:
    """The C0 with which the kernel reads a weight."""
    return 16 if dtype.bits == 4 else 32


def fractal_format(dtype: DType) -> Format:
    """The usual format of a weight with that C0."""
    return Format.FRACTAL_NZ_C0_16 if dtype.bits == 4 else Format.FRACTAL_NZ


def group_sizes(k: int, rows: int) -> list[int]:
    """List the group sizes that give a scale this many rows.

    Those that divide K come first, and among them the powers of two.
    """
    if rows < 2:
        return []
    smallest = GROUP * ceil_div(k, GROUP * rows)
    sizes = range(max(GROUP, smallest), ceil_div(k, rows - 1), GROUP)
    return sorted(sizes, key=lambda size: (k % size > 0, size.bit_count() > 1))


def usual_group(k: int, scale: Descriptor) -> int:
    """The group size that a scale per group suggests: 32 for MX, or else the least that serves."""
    if scale.dtype is E8M0 or not scale.shape:
        return GROUP
    return max(GROUP, align(ceil_div(k, max(1, scale.shape[0])), GROUP))


class Arguments(WorkingCall):
    """A working copy of a call of V2, V3 or Nz. `NAME.shape` is known once its rank passes."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.group = int(call.attrs[GROUP_SIZE])
        self.inner_precise = call.attrs.get(INNER_PRECISE, 0)
        self.is_carrier = WEIGHT in self.given and self[WEIGHT].dtype in CARRIERS
        self.fractal = False
        """Whether the kernel reads the weight in fractals. Its format alone does not say."""
        self.relabelled: dict[str, Descriptor] = {}
        """The caller's descriptors that upstream changes in place."""
        self.gathered: set[str] = set()
        """The tensors that upstream copies into dense ones first."""
        self.m, _ = self._matrix(X)
        self.k, self.n = self._matrix(WEIGHT)
        """K and N are the weight's. `unpack` counts those of a carrier again, in values."""
        self.transposed = WEIGHT in self.given and counts_as_transposed(self[WEIGHT])
        """Whether the weight's strides make it count as transposed."""

    def _matrix(self, name: str) -> tuple[int, int]:
        """Rows and columns. Fixes need them of any tensor, so batch axes count as rows."""
        if name not in self.given or not self[name].shape:
            return 1, 1
        shape = self[name].shape
        return prod(shape[:-1]), shape[-1]

    @property
    def stored_shape(self) -> Shape:
        """The weight's sizes in the order of memory."""
        return (self.n, self.k) if self.transposed else (self.k, self.n)

    @property
    def fractal_storage(self) -> Shape:
        """The storage that the kernel takes a fractal weight to have."""
        return nz_storage_shape(self.stored_shape, fractal_width(self[WEIGHT].dtype))

    @property
    def half(self) -> DType:
        """The 16-bit dtype that x has, or that its companions suggest."""
        dtypes = (self[name].dtype for name in (X, Y, SCALE) if name in self.given)
        return next((dtype for dtype in dtypes if dtype in HALVES), DType.BF16)

    @property
    def scale_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the scale that the group size allows, the usual one first."""
        if self.group > 0:
            return ((ceil_div(self.k, self.group), self.n),)
        return (self.n,), (1, self.n), (1,), (1, 1)

    @property
    def bias_dtypes(self) -> tuple[DType, ...]:
        """The dtypes that the bias may have, the usual one first."""
        if self.half is DType.FLOAT16 or self[WEIGHT].dtype not in (INT4, INT8):
            return (self.half,)
        if self.fractal and self[WEIGHT].dtype is INT8:
            return (DType.FLOAT,)
        return DType.BF16, DType.FLOAT

    @property
    def mode(self) -> str:
        """The name of an accepted call's mode, for the report."""
        weight, scale = self[WEIGHT].dtype, self[SCALE]
        if scale.dtype is E8M0:
            return "A16MXF4"
        if self.group:
            return f"{_FAMILIES[weight]}_PERGROUP"
        if scale.numel == 1 and weight not in FP8:
            return f"{_FAMILIES[weight]}_PERTENSOR"
        return f"{_FAMILIES[weight]}_PERCHANNEL"

    @property
    def whole_storages(self) -> list[str]:
        """The tensors that go to the kernel as whole storages, with their views forgotten.

        They are a scale and an offset of rank 1, beside a transposed weight.
        """
        if not self.transposed:
            return []
        return [name for name in (SCALE, OFFSET) if name in self.given and self[name].rank == 1]

    def read_as(self, name: str) -> Descriptor:
        """The dense array that the kernel takes a tensor for, in the order of memory."""
        tensor, shape = self[name], self[name].shape
        if name == WEIGHT and self.fractal:
            stored = tensor.T if self.transposed else tensor
            return stored.replace(format=fractal_format(tensor.dtype), c0_axis=-1)
        if self.transposed and name in (WEIGHT, SCALE, OFFSET):
            shape = shape[::-1] if tensor.rank == 2 else tensor.storage_shape
        return Descriptor.of(tensor.dtype, shape, offset=tensor.offset)

    def unpack(self) -> None:
        """Find out whether the weight is fractal, and relabel a carrier as the values in it."""
        if WEIGHT not in self.given:
            return
        weight, scale = self[WEIGHT], self.given.get(SCALE)
        if scale and scale.dtype is DType.UINT8 and weight.dtype in (DType.FLOAT, FP4):
            self.tensors[SCALE] = scale.replace(dtype=E8M0)
        self.fractal = (
            weight.format is Format.FRACTAL_NZ
            or (weight.format is Format.FRACTAL_NZ_C0_2 and self.is_carrier)
            or (weight.format is Format.FRACTAL_NZ_C0_16 and weight.dtype in (INT4, FP4))
        )
        if self.is_carrier:
            self.tensors[WEIGHT] = self._unpacked(weight)
            self.k, self.n = self._matrix(WEIGHT)
            self.transposed = counts_as_transposed(self[WEIGHT])

    def _unpacked(self, words: Descriptor) -> Descriptor:
        weight = words.replace(dtype=CARRIERS[words.dtype])
        if words.rank != 2:
            return weight
        if self.op == NZ and not words.storage_shape:
            self._stop_unless_refused(
                "the weight is in 32-bit words, and its storage_shape has rank 0"
            )
        if (
            max(map(abs, words.shape + words.strides + words.storage_shape))
            >= 2**63 // VALUES_PER_WORD
        ):
            raise StopChecks("the weight's sizes overflow 64 bits once its words are unpacked")
        axis = 0 if column_major(words) else 1
        return weight.replace(
            shape=in_values(words.shape, axis),
            strides=in_values(words.strides, 1 - axis),
            storage_shape=in_values(words.storage_shape),
        )

    def relabel(self) -> None:
        """Make x, the bias and a weight that is not fractal ND. Their strides count from now."""
        names = (X, BIAS) if self.fractal else (X, BIAS, WEIGHT)
        for name in names:
            if name in self.given and self[name].format is not Format.ND:
                self.tensors[name] = self[name].replace(format=Format.ND, c0_axis=None)
                is_the_callers = name != WEIGHT or not self.is_carrier
                if is_the_callers and not self.violations:
                    self.relabelled[name] = self[name]

    def gather(self) -> None:
        """Note the tensors that have to be copied, and refuse a view that leaves its storage."""
        if WEIGHT not in self.given:
            return
        if not (self.transposed or self[WEIGHT].contiguous):
            self._stop_unless_refused(
                f"the weight is {self.given[WEIGHT]} and is not read as fractal, so it needs a "
                "gathering copy; pass it dense or transposed"
            )
        names = (BIAS,) if self.transposed else (SCALE, OFFSET, BIAS)
        for name in names:
            if name not in self.given or self[name].contiguous:
                continue
            if not self[name].in_bounds:
                self.violations.append(VIEW_IN_BOUNDS.violation(self.op, (name, self[name])))
            elif self[name].dtype is E8M0:
                self._stop_unless_refused(f"{name} is {self[name]}, and E8M0 has no gathering copy")
            self.gathered.add(name)
        for name in self.whole_storages:
            tensor = self.given[name]
            if tensor.storage_numel < tensor.numel:
                self._stop_unless_refused(
                    f"{name} is a broadcast, {tensor}, beside a transposed weight"
                )

    def require_a_kernel(self) -> None:
        """Stop where tiling passes, and nothing is known of what follows."""
        if self.violations:
            return
        if self.fractal and self[WEIGHT].dtype is INT8 and self[WEIGHT].storage_shape[-1] == 16:
            raise StopChecks("tiling takes an INT8 weight with C0 = 16, but no kernel is built so")
        if max(self.m, self.k, self.n) >= _SIZE_LIMIT:
            raise StopChecks("upstream's documents exclude sizes of 2^31 or more")

    def _stop_unless_refused(self, reason: str) -> None:
        """End the checks as not modelled. After a refusal go on, to list the later rules."""
        if not self.violations:
            raise StopChecks(reason)
