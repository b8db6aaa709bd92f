"""How each writer names a quantised weight and its scale. A new naming is one row of `FAMILIES`."""

from typing import NamedTuple

from davsim import DType, Finding, Shape, StoredTensor, ceil_div
from davsim_ops.quant.causes import group_causes
from davsim_ops.quant.operands import GROUP, HALVES

from ..settings import finding

FP4, E8M0, E4M3 = DType.FLOAT4_E2M1, DType.FLOAT8_E8M0, DType.FLOAT8_E4M3FN
FP8 = (E4M3, DType.FLOAT8_E5M2)
MX_SCALES = (DType.UINT8, E8M0)
FLOAT, PATTERN = "float", "pattern"
"""The families of the weights that are not quantised, and of those that `--pattern` names."""


class Family(NamedTuple):
    """How a writer names a packed weight and its scale. `*` is the part that they share."""

    name: str
    weight: str
    scale: str
    containers: tuple[DType, ...] = (DType.UINT8, FP4)
    scales: tuple[DType, ...] = MX_SCALES
    certain: bool = True
    """No other kind of weight has such a name, so one without its scale is an error."""

    def scale_of(self, name: str) -> str | None:
        """The name of a weight's scale, or None if this writer would not name a weight so."""
        before, after = self.weight.split("*")
        if not (name.startswith(before) and name[len(before) :].endswith(after)):
            return None
        return self.scale.replace("*", name[len(before) : len(name) - len(after)])


FAMILIES = (
    Family("msmodelslim", "*weight", "*weight_scale", certain=False),
    Family("compressed-tensors", "*weight_packed", "*weight_scale"),
    Family("gpt-oss", "*_blocks", "*_scales"),
    Family("gpt-oss", "*.blocks", "*.scales"),
    Family("deepseek-v4", "*weight", "*scale", (DType.INT8, DType.UINT8, FP4), certain=False),
)
"""Those of FP4 weights."""
MXFP8_FAMILIES = tuple(
    Family("mxfp8", "*weight", scale, (*FP8, DType.UINT8), certain=False)
    for scale in ("*weight_scale", "*weight_scale_inv", "*scale")
)


def pattern_family(pattern: str) -> Family:
    """The family of a `--pattern`, which takes any container, and 16-bit scales too."""
    weight, scale = pattern.split("=")
    containers = (DType.UINT8, DType.INT8, DType.INT32, FP4)
    return Family(PATTERN, weight, scale, containers, (*MX_SCALES, *HALVES))


def scale_violation(family: Family, scale: StoredTensor, outer: Shape, k: int) -> Finding | None:
    """What is wrong with the scale of a weight [*outer, K], if anything."""
    shape, needed = scale.shape or (), (*outer, ceil_div(k, GROUP))
    if scale.dtype not in family.scales:
        return finding(
            "scale-dtype-wrong",
            f"the scale is {scale.dtype}, and must be {' or '.join(family.scales)}",
            "name FP4 weights that have FLOAT16 or BF16 scales with --pattern",
        )
    if shape == needed:
        return None
    message = f"the scale is {list(shape)}, and K = {k} in groups of {GROUP} needs {list(needed)}"
    if shape[:-1] == outer:
        for rule, hint, _ in group_causes(k, shape[-1], 1, ()):
            return finding(rule, message, hint)
    return finding("stored-scale-shape", message)
