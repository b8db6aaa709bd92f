"""One call, in the words that the judges, rules and processes use."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from davsim import Call, Descriptor, DType, Finding

NAME = "aclnnWeightQuantPreprocess"


class Role(NamedTuple):
    """An input and the output that it goes to."""

    id: str
    source: str
    target: str


WEIGHT = Role("weight", "weight", "outWeight")
"""For a check or a process: weight, which goes to outWeight."""
SCALE = Role("scale", "weightScale", "outWeightScale")
"""For a check or a process: weightScale, which goes to outWeightScale."""
OFFSET = Role("offset", "weightOffsetOptional", "outWeightOffsetOptional")
"""For a check or a process: weightOffsetOptional, which goes to outWeightOffsetOptional."""
BIAS = Role("bias", "biasOptional", "outBiasOptional")
"""For a check or a process: biasOptional, which goes to outBiasOptional."""
ROLES = (WEIGHT, SCALE, OFFSET, BIAS)

MX_GROUP_PAIR = 64
"""The K extent of one pair of MX scales."""


class Request(msgspec.Struct, frozen=True):
    """The descriptors and attributes of one call, as a flow's checks and processes get them.

    `request[name]` is a tensor by its aclnn name, and `name in request` says that it is not null.
    """

    tensors: Mapping[str, Descriptor]
    x_dtype: DType
    x_scale_dtype: DType
    k_group_size: int
    nd_mx_scale: bool

    @classmethod
    def of(cls, call: Call) -> "Request":
        attrs = call.attrs
        x_dtype, x_scale_dtype = DType.parse(attrs["xDtype"]), DType.parse(attrs["xScaleDtype"])
        group_size, nd_mx_scale = int(attrs["kGroupSize"]), bool(attrs["ndMxScale"])
        return cls(call.tensors, x_dtype, x_scale_dtype, group_size, nd_mx_scale)

    def having(self, tensors: Mapping[str, Descriptor]) -> "Request":
        """The same call, with these tensors added or in place of its own."""
        return msgspec.structs.replace(self, tensors={**self.tensors, **tensors})

    def __getitem__(self, name: str) -> Descriptor:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def weight(self) -> Descriptor:
        return self.tensors[WEIGHT.source]

    @property
    def scale(self) -> Descriptor:
        return self.tensors[SCALE.source]

    @property
    def out_weight(self) -> Descriptor:
        return self.tensors[WEIGHT.target]

    @property
    def out_scale(self) -> Descriptor:
        return self.tensors[SCALE.target]

    @property
    def k(self) -> int:
        return self.weight.shape[-2]

    @property
    def n(self) -> int:
        return self.weight.shape[-1]

    # Both tests are literal, as upstream's are: a dim of size 1 is not excused.
    @property
    def transposed(self) -> bool:
        return self.weight.rank >= 2 and self.weight.strides[-2:] == (1, self.k)

    @property
    def row_major(self) -> bool:
        return self.weight.rank >= 2 and self.weight.strides[-2:] == (self.n, 1)

    @property
    def packs_along_k(self) -> bool:
        return self.weight.strides[-2] == 1 and self.k > 1

    @property
    def packed_dim(self) -> tuple[str, int]:
        """The name and size of the dim along which two 4-bit values share a byte."""
        return ("K", self.k) if self.packs_along_k else ("N", self.n)


def usual_x_scale_dtype(x_dtype: DType | str, scale_dtype: DType) -> DType:
    """An E8M0 scale beside 8-bit activations means MX, in which x has such a scale too."""
    is_mx = scale_dtype is DType.FLOAT8_E8M0 and DType.parse(x_dtype).bits == 8
    return scale_dtype if is_mx else DType.UNDEFINED


def finding(rule: str, message: str, hint: str | None = None) -> Finding:
    return Finding(NAME, rule, message, hint)
