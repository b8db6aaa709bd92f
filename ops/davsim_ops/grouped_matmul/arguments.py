"""A call's arguments as upstream's checks see them, and the steps that normalise them."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from davsim import (
    Call,
    Descriptor,
    DType,
    Format,
    Shape,
    ceil_div,
    item_name,
    split_item,
    swap_last,
)
from davsim_ops.quant.checks import WorkingCall
from davsim_ops.quant.operands import (
    GROUP,
    HALVES,
    VALUES_PER_WORD,
    has_transposed_strides,
    in_values,
    restrided,
)

WEIGHT_NZ, V5 = "aclnnGroupedMatmulWeightNz", "aclnnGroupedMatmulV5"
MX, OTHER = "A8W4_MX", "OTHER"

X, WEIGHT, BIAS, OUT = "x", "weight", "biasOptional", "out"
WEIGHT_SCALE, X_SCALE = "antiquantScaleOptional", "perTokenScaleOptional"
GROUP_LIST = "groupListOptional"
SCALE, OFFSET, WEIGHT_OFFSET = "scaleOptional", "offsetOptional", "antiquantOffsetOptional"
QUANT_LISTS = (BIAS, SCALE, OFFSET, WEIGHT_SCALE, WEIGHT_OFFSET, X_SCALE)
ACTIVATION_INPUTS = (
    "activationInputOptional",
    "activationQuantScaleOptional",
    "activationQuantOffsetOptional",
)
ACTIVATION_OUTPUTS = ("activationFeatureOutOptional", "dynQuantScaleOutOptional")
BY_EXPERT = (WEIGHT, BIAS, WEIGHT_SCALE)
"""The lists that have one stack, or one tensor for each expert."""

TOTALS, COUNTS, PAIRS = 0, 1, 2
"""The values of groupListType: running totals, row counts, and rows of [expert, count]."""

E4M3, E8M0, FP4 = DType.FLOAT8_E4M3FN, DType.FLOAT8_E8M0, DType.FLOAT4_E2M1
FP4_DTYPES = (FP4, DType.FLOAT4_E1M2)
ALIGN = 2 * GROUP
"""K and N are multiples of this."""

_CARRIER_FORMATS = (Format.FRACTAL_NZ_C0_2, Format.FRACTAL_NZ_C0_4)


class Sizes(NamedTuple):
    """The extents of a call, and the well-formed tensors that go with them."""

    m: int
    k: int
    n: int
    experts: int
    stacked: bool

    def tensors(self, half: DType, fp4: DType = FP4) -> Mapping[str, Descriptor]:
        """The well-formed tensor of each parameter. For a list it is that of each item."""
        return _well_formed(self, half, fp4)


@lru_cache(maxsize=16)  # Many rules and fixes of one call ask for the same sizes.
def _well_formed(sizes: Sizes, half: DType, fp4: DType) -> Mapping[str, Descriptor]:
    m, k, n, experts, stacked = sizes
    pairs = ceil_div(k, ALIGN)
    stack: Shape = (experts,) if stacked else ()
    weight = Descriptor.of(fp4, (*stack, n, k)).as_nz(Format.FRACTAL_NZ_C0_32).T
    scale = Descriptor.of(E8M0, (*stack, pairs, n, 2), storage_shape=(*stack, n, pairs, 2))
    return {
        X: Descriptor.of(E4M3, (m, k)),
        WEIGHT: weight,
        BIAS: Descriptor.of(half, (*stack, n)),
        WEIGHT_SCALE: restrided(scale, transposed=False, mx_scale=True),
        X_SCALE: Descriptor.of(E8M0, (m, pairs, 2)),
        GROUP_LIST: Descriptor.of(DType.INT64, (experts,)),
        OUT: Descriptor.of(half, (m, n)),
    }


class Arguments(WorkingCall):
    """A working copy of a grouped call. `a[parameter]` is the tensor that the rules look at."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.attrs, self.null_items = call.attrs, call.null_items
        self.nz = call.op == WEIGHT_NZ
        self.lengths: dict[str, int] = {}
        """Of each list that is not null, empty or dropped."""
        for name in call.arguments:
            parameter, place = split_item(name)
            if place is not None:
                self.lengths[parameter] = max(place + 1, self.lengths.get(parameter, 0))
        self.known |= {each for each in self.lengths if item_name(each, 0) in self.tensors}
        self.place = 0
        """Which weight is being checked, with its bias and its scale."""
        self.carrier = False
        self.mode = self._mode()

    def name(self, parameter: str) -> str:
        """The name of a parameter's tensor. In a list by expert, it is the one at `place`."""
        if parameter == GROUP_LIST:
            return parameter
        return item_name(parameter, self.place if parameter in BY_EXPERT else 0)

    def __getitem__(self, parameter: str) -> Descriptor:
        return self.tensors[self.name(parameter)]

    def first(self, parameter: str) -> Descriptor:
        """The first tensor of a list."""
        return self.tensors[item_name(parameter, 0)]

    def every(self, parameter: str) -> dict[str, Descriptor]:
        """The tensors of a list by their names, without the null ones."""
        names = (item_name(parameter, place) for place in range(self.lengths.get(parameter, 0)))
        return {name: self.tensors[name] for name in names if name in self.tensors}

    def _mode(self) -> str | None:
        if not {X, WEIGHT} <= self.known:
            return None
        weights = (*FP4_DTYPES, DType.FLOAT) if self.nz else FP4_DTYPES
        return MX if self[X].dtype is E4M3 and self[WEIGHT].dtype in weights else OTHER

    def unpack_carrier(self) -> None:
        """Describe weights in FLOAT words as the FP4 values that they hold."""
        if self.mode != MX or self[WEIGHT].dtype is not DType.FLOAT:
            return
        self.carrier = True
        retagged = self[WEIGHT].format in _CARRIER_FORMATS
        for name, words in self.every(WEIGHT).items():
            values = _unpacked(words)
            self.tensors[name] = values.replace(format=Format.FRACTAL_NZ) if retagged else values

    def drop_blank_lists(self) -> None:
        """Drop each optional list that starts with null, or is one tensor of shape [0]."""
        for parameter in (*QUANT_LISTS, *ACTIVATION_INPUTS, *ACTIVATION_OUTPUTS):
            if parameter not in self.known or self._is_placeholder(parameter):
                self.lengths.pop(parameter, None)
                self.known.discard(parameter)

    def _is_placeholder(self, parameter: str) -> bool:
        return self.lengths[parameter] == 1 and self.first(parameter).shape == (0,)

    @property
    def stacked(self) -> bool:
        """Whether the weights are one [E, K, N] tensor, and not a list of matrices."""
        return self.first(WEIGHT).rank == 3

    @property
    def groups(self) -> int:
        """The number of experts that the weights have."""
        return self.first(WEIGHT).shape[0] if self.stacked else self.lengths[WEIGHT]

    @property
    def half(self) -> DType:
        """The 16-bit dtype that the call most likely means."""
        dtypes = [self.first(each).dtype for each in (OUT, BIAS) if each in self.known]
        return next((each for each in dtypes if each in HALVES), DType.BF16)

    @property
    def sizes(self) -> Sizes:
        """M and K as x has them, and N as the weight has it. Ranks below 2 are filled up."""
        m, k = (*self[X].shape, 1, 1)[:2]
        n = (1, *self[WEIGHT].shape)[-1]
        return Sizes(m, k, n, self.groups, self.stacked)

    def wanted(self, parameter: str, **sizes: Any) -> Descriptor:
        """The well-formed tensor for a parameter, with the call's sizes or with others."""
        fp4 = self.first(WEIGHT).dtype
        return self.sizes._replace(**sizes).tensors(self.half, fp4)[parameter]

    def tested_view(self, name: str) -> Descriptor:
        """A tensor as upstream tests it against its storage.

        Upstream doubles the C0 of a fractal FP4 weight, and may exchange two sizes of the weight's
        scale.
        """
        tensor = self.given[name]
        is_fractal = tensor.format in (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_32)
        if tensor.dtype in FP4_DTYPES and is_fractal and tensor.storage_shape[-1:] == (GROUP,):
            tensor = tensor.replace(storage_shape=(*tensor.storage_shape[:-1], 2 * GROUP))
        if split_item(name)[0] == WEIGHT_SCALE and self._exchanges_scale_sizes():
            return _with_sizes_exchanged(tensor, mx=self[WEIGHT_SCALE].dtype is E8M0)
        return tensor

    def _exchanges_scale_sizes(self) -> bool:
        if not self.nz or self.attrs["groupType"] == 2 or WEIGHT_SCALE not in self.known:
            return False
        return has_transposed_strides(self.given[self.name(WEIGHT)]) and self[
            WEIGHT_SCALE
        ].rank in (3, 4)


def _with_sizes_exchanged(scale: Descriptor, mx: bool) -> Descriptor:
    if scale.rank not in (3, 4):
        return scale
    if mx:
        axis = scale.rank - 3
        is_transposed = scale.strides[-3:] == (2, 2 * scale.shape[-3], 1)
    else:
        axis = scale.rank - 2
        is_transposed = has_transposed_strides(scale)
    if is_transposed or scale.strides[axis] >= scale.strides[axis + 1]:
        return scale
    return scale.replace(shape=(*swap_last(scale.shape[: axis + 2]), *scale.shape[axis + 2 :]))


def _unpacked(words: Descriptor) -> Descriptor:
    if has_transposed_strides(words):
        *stack, k, n = words.shape
        values = words.as_dense((*stack, n, k * VALUES_PER_WORD)).T
    else:
        values = words.as_dense(in_values(words.shape))
    storage = words.storage_shape
    if words.format in (Format.FRACTAL_NZ, *_CARRIER_FORMATS):
        storage = in_values(storage)
    return values.replace(dtype=FP4, storage_shape=storage, c0_axis=words.c0_axis)


def as_matrix(shape: Shape) -> Shape:
    """The shape with all its leading axes joined."""
    return prod(shape[:-1]), prod(shape[-1:])
