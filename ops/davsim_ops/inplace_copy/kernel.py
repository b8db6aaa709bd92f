"""The kernels that prepare the source of a copy: Contiguous, Cast and BroadcastTo."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from davsim import Array, Bytes, DType, Finding, Operand, decode, encode, unpack
from davsim_ops.contiguous import Gather
from davsim_ops.quant.dense_kernel import DenseKernel

OP = "aclnnInplaceCopy"
OUT_OF_RANGE = "cast-out-of-range"


@dataclass(frozen=True, kw_only=True)
class Contiguous(Gather):
    """Gathers a strided source. Even where it writes selfRef, a dump shows a dense view."""

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()


@dataclass(frozen=True, kw_only=True)
class BroadcastTo(Contiguous):
    """Repeats the source. Its input has stride 0 on each axis that is repeated."""

    name = "BroadcastTo"


@dataclass(frozen=True, kw_only=True)
class Cast(DenseKernel):
    """Converts the dtype as C does: floats round, floats truncate to integers, integers wrap."""

    name = "Cast"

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
