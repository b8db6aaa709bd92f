"""The two steps between gathering the source and copying it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from davsim import Array, Bytes, DType, Finding, Kernel, Operand, decode, encode, unpack
from davsim_ops.contiguous import Gather

OP = "aclnnInplaceCopy"
OUT_OF_RANGE = "cast-out-of-range"


@dataclass(frozen=True, kw_only=True)
class Contiguous(Gather):
    """It may write selfRef itself. A dump still shows the op's own view, and not that storage."""

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()


@dataclass(frozen=True, kw_only=True)
class BroadcastTo(Contiguous):
    """Its input is the source, with stride 0 on each axis that is repeated."""

    name = "BroadcastTo"


@dataclass(frozen=True, kw_only=True)
class Cast(Kernel):
    """As in C: to nearest for floats, towards zero from floats to integers, and integers wrap."""

    name = "Cast"

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        return tuple(each.as_dense() for each in self.inputs)

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        source, target = self.inputs[0].descriptor.dtype, self.output.descriptor.dtype
        codes, outside = convert(unpack(inputs[0], source), source, target)
        lost = np.count_nonzero(outside)
        output.view(target.code_type)[:] = codes
        message = f"{lost} values do not fit {target}, and what a device makes of them is not known"
        return [Finding(OP, OUT_OF_RANGE, message)] if lost else []


def convert(codes: Array, source: DType, target: DType) -> tuple[Array, Array]:
    """Cast some codes. Return the new ones, and which values lie outside the target's range."""
    with np.errstate(all="ignore"):
        return _convert(decode(codes, source), target)


def _convert(values: Array, target: DType) -> tuple[Array, Array]:
    kind = "f" if target.native is None else target.native.kind
    if values.dtype.kind == "c" and kind not in "bc":
        values = values.real
    if target.native is None or kind not in "iu":
        codes = encode(values, target)
        fits = np.isfinite(decode(codes, target)) | ~np.isfinite(values)
    elif values.dtype.kind == "f":
        limits, whole = np.iinfo(target.native), np.trunc(values.astype(np.float64))
        fits = (whole >= limits.min) & (whole < float(limits.max + 1))
        codes = np.where(fits, whole, 0).astype(target.native).view(target.code_type)
    else:
        return values.astype(target.native).view(target.code_type), np.zeros(values.shape, bool)
    return codes, ~fits
