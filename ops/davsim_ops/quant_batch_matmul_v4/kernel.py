"""The two kernels, QuantBatchMatmulV3 and V4: what they read, and how a dump shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from davsim import Bytes, DType, ErrorBound, Finding, Format, Kernel, Operand
from davsim_ops.quant.integers import ACCUMULATOR_OVERFLOW

from .formulas import FORMULAS, Inputs
from .modes import KERNEL_V3, KERNEL_V4, Flags, Mode, Sizes
from .numerics import FP8_LIMIT

DUMP_ORDER = {
    KERNEL_V3: ("x1", "x2", "x2Scale", "bias", "x1Scale"),
    KERNEL_V4: ("x1", "x2", "bias", "x1Scale", "x2Scale", "yScale", "x2Offset"),
}
"""The order of the inputs in an L0 dump."""

DATA_WARNINGS = {
    "fp8-overflow": (
        f"weights exceed {FP8_LIMIT} once scaled: NaN here, and NaN or 448 on a device",
        "move a power of two from x2Scale into yScale",
    ),
    "weights-flushed": (
        "non-zero weights are at most 2^-10 once scaled, and become 0 in FP8",
        "move a power of two from yScale into x2Scale",
    ),
    "yscale-truncated": (
        "yScale words have more than 10 fraction bits, and the rest is dropped",
        "use powers of two, or aclnnTransQuantParamV3 with roundMode 1",
    ),
    ACCUMULATOR_OVERFLOW: (
        "integer sums, with any INT32 bias, do not fit in INT32: exact here, unknown on a device",
        "split K over several calls, or pass the bias as FLOAT",
    ),
    "scale-not-finite": ("scales are infinite or NaN", "replace them with finite values"),
    "nz-padding-not-zero": (
        "padding bytes of x2 are not 0, as upstream's documents demand; they are ignored here",
        "make x2 with aclnnWeightQuantPreprocess or aclnnNpuFormatCast",
    ),
}
"""The matmul's warnings that depend on values: by id, the message and the fix."""


@dataclass(frozen=True, kw_only=True)
class QuantMatmul(Kernel):
    """One launch of the quantised matmul. Its inputs are dense and normalised."""

    name = KERNEL_V4

    op: str
    mode: Mode
    sizes: Sizes
    flags: Flags
    fractal: bool
    parameters: tuple[str, ...]
    """Which parameter each input is."""

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        read = self._read(inputs)
        product = FORMULAS[self.mode].product(read)
        counts = product.write(output.view(product.dtype.code_type).reshape(product.shape))
        counts["nz-padding-not-zero"] = product.weight.packed.dirty_padding()
        counts.update(FORMULAS[self.mode].scale_warnings(read, product))
        return [
            Finding(self.op, rule, f"{counts[rule]} {message}", hint)
            for rule, (message, hint) in DATA_WARNINGS.items()
            if counts[rule]
        ]

    def error_bound(self, inputs: Sequence[Bytes]) -> ErrorBound:
        formula = FORMULAS[self.mode]
        product = cache(partial(formula.product, self._read(inputs)))
        return ErrorBound(
            shape=self.output.descriptor.shape,
            dtype=self.output.descriptor.dtype,
            estimate=lambda columns: product().estimate(columns),
            behaviours=lambda: formula.behaviours(product()),
            faults=lambda found: formula.faults(product(), found.reshape(product().shape)),
        )

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        named = dict(zip(self.parameters, self.inputs, strict=True))
        present = [name for name in DUMP_ORDER[self.name] if name in named]
        return tuple(self._as_dumped(name, named[name]) for name in present)

    @property
    def dumped_output(self) -> Operand:
        matrix = self.output.descriptor.as_dense((self.sizes.m, self.sizes.n))
        return self.output._replace(descriptor=matrix)

    def _as_dumped(self, name: str, operand: Operand) -> Operand:
        """The op's own view of a tensor. WeightNz makes none of yScale."""
        tensor = operand.descriptor
        if name == "yScale":
            tensor = tensor.replace(dtype=DType.UINT64)
        if self.fractal and name == "x2":
            tensor = tensor.replace(format=Format.FRACTAL_NZ, c0_axis=-1)
        elif self.fractal and name == "yScale":
            tensor = tensor.replace(format=Format.ND)
        else:
            tensor = tensor.as_dense().replace(format=Format.ND, c0_axis=None)
        return operand._replace(descriptor=tensor)

    def _read(self, inputs: Sequence[Bytes]) -> Inputs:
        dtypes = (each.descriptor.dtype for each in self.inputs)
        return Inputs(
            mode=self.mode,
            sizes=self.sizes,
            flags=self.flags,
            fractal=self.fractal,
            dtypes=dict(zip(self.parameters, dtypes, strict=True)),
            data=dict(zip(self.parameters, inputs, strict=True)),
            out=self.output.descriptor.dtype,
        )


@dataclass(frozen=True, kw_only=True)
class QuantMatmulV3(QuantMatmul):
    """The kernel of MXFP8, MXFP4 and the INT8 modes that have no groups."""

    name = KERNEL_V3


KERNELS = {each.name: each for each in (QuantMatmul, QuantMatmulV3)}
