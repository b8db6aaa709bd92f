"""One call, in the words that the judges, rules and processes use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from davsim import Call, Descriptor, DType, Finding

NAME = "aclnnWeightQuantPreprocess"


class Role(NamedTuple):
    """An input and the output that it goes to."""

    id: str
    source: str
    target: str


WEIGHT = Role("weight", "weight", "outWeight")
SCALE = Role("scale", "weightScale", "outWeightScale")
OFFSET = Role("offset", "weightOffsetOptional", "outWeightOffsetOptional")
BIAS = Role("bias", "biasOptional", "outBiasOptional")
ROLES = (WEIGHT, SCALE, OFFSET, BIAS)

MX_GROUP_PAIR = 64
"""The K extent of one pair of MX scales."""


@dataclass(frozen=True)
class Request:
    tensors: Mapping[str, Descriptor]
    x_dtype: DType
    x_scale_dtype: DType
    k_group_size: int

    @classmethod
    def of(cls, call: Call) -> "Request":
        x_dtype, x_scale_dtype = (DType.parse(call.attrs[a]) for a in ("xDtype", "xScaleDtype"))
        return cls(call.tensors, x_dtype, x_scale_dtype, int(call.attrs["kGroupSize"]))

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


def finding(rule: str, message: str, hint: str | None = None) -> Finding:
    return Finding(NAME, rule, message, hint)
