"""The grouped matmul as a Python function."""

from collections.abc import Sequence

from davsim import AUTO, Argument, DType, Tensor, item_name

from .arguments import BIAS, COUNTS, GROUP_LIST, OUT, WEIGHT, WEIGHT_SCALE, X_SCALE, X
from .op import GROUPED_MATMUL_WEIGHT_NZ


def grouped_matmul(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    weight_scale: Tensor | Sequence[Tensor],
    *,
    x_scale: Tensor,
    group_list: Tensor,
    group_list_type: int = COUNTS,
    bias: Tensor | Sequence[Tensor] | None = None,
    out_dtype: DType | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of rows of `x` by its expert's weight. The result is a reference value.

    `weight`, `weight_scale` and `bias` are one stack each, or lists with a tensor for each expert.
    `group_list` has row counts, or with `group_list_type=0` running totals. The outputs of
    `preprocess` go in as they are.
    """
    op, attrs = GROUPED_MATMUL_WEIGHT_NZ, {"groupListType": group_list_type}
    given = {X: x, WEIGHT: weight, BIAS: bias, WEIGHT_SCALE: weight_scale, X_SCALE: x_scale}
    inputs = op.arguments({**given, GROUP_LIST: group_list})
    target: Argument = out or AUTO
    if out is None and out_dtype is not None:
        call = op.bind({name: each and each.descriptor for name, each in inputs.items()}, attrs)
        for auto in op.auto_outputs(call).values():
            target = auto.replace(dtype=DType.parse(out_dtype))
    return x.device.call(op, {**inputs, OUT: target}, attrs).outputs[item_name(OUT, 0)]
