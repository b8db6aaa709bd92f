"""The matmul as a Python function."""

from davsim import AUTO, Argument, Descriptor, DType, Tensor
from davsim_ops.quant.operands import GROUP

from .modes import classify
from .op import QUANT_MATMUL_V5, QUANT_MATMUL_WEIGHT_NZ


class _Unstated(int):
    """The default of `group_size`. It can be told from a 32 that the caller passes."""


_OWN_GROUPS = _Unstated(GROUP)


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    x2_scale: Tensor,
    *,
    x1_scale: Tensor | None = None,
    y_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x2_offset: Tensor | None = None,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int = _OWN_GROUPS,
    out_dtype: DType | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `x1 @ x2` with their scales, as aclnnQuantMatmulV5 or, for NZ, WeightNz does.

    The result is a reference value. The dtypes pick the mode. T-CG takes `y_scale`, and the outputs
    of `preprocess` go in as they are. Left out, `group_size` is the one that the mode needs. Raises
    `Refused`, with `status` and `rule`, where upstream refuses.
    """
    op = QUANT_MATMUL_WEIGHT_NZ if x2.format.is_nz else QUANT_MATMUL_V5
    inputs = {
        "x1": x1,
        "x2": x2,
        "x1Scale": x1_scale,
        "x2Scale": x2_scale,
        "yScale": y_scale,
        "x2Offset": x2_offset,
        "bias": bias,
    }
    views = {name: each.descriptor for name, each in inputs.items() if each}
    _, mode = classify(views, op.name)
    if mode and group_size is _OWN_GROUPS:
        group_size = mode.groups.packed
    attrs = {"transposeX1": transpose_x1, "transposeX2": transpose_x2, "groupSize": int(group_size)}
    target: Argument = out or AUTO
    if out is None and out_dtype is not None:
        call = op.bind(views, attrs)
        target = Descriptor.of(out_dtype, op.auto_outputs(call)["out"].shape)
    return x1.device.call(op, {**inputs, "out": target}, attrs).outputs["out"]
