"""The matmul as a Python function."""

from davsim import AUTO, Argument, Descriptor, DType, Tensor
from davsim_ops.quant.operands import GROUP

from .op import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    x2_scale: Tensor,
    *,
    x1_scale: Tensor | None = None,
    y_scale: Tensor | None = None,
    bias: Tensor | None = None,
    transpose_x2: bool = False,
    group_size: int = GROUP,
    out_dtype: DType | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x1 @ x2`, through the entry that suits x2's format. The result is a reference value.

    T-CG takes `y_scale`, and MX takes `x1_scale`. The outputs of `preprocess` go in as they are.
    """
    op = QUANT_MATMUL_WEIGHT_NZ if x2.format.is_nz else QUANT_MATMUL_V5
    inputs = {
        "x1": x1,
        "x2": x2,
        "x1Scale": x1_scale,
        "x2Scale": x2_scale,
        "yScale": y_scale,
        "bias": bias,
    }
    attrs = {"transposeX2": transpose_x2, "groupSize": group_size}
    target: Argument = out or AUTO
    if out is None and out_dtype is not None:
        call = op.bind({name: each.descriptor for name, each in inputs.items() if each}, attrs)
        target = Descriptor.of(out_dtype, op.auto_outputs(call)["out"].shape)
    return x1.device.call(op, {**inputs, "out": target}, attrs).outputs["out"]
