"""What the user may say of the call that consumes the outputs."""

from dataclasses import dataclass
from typing import Literal

from davsim import DType, Shape


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the outputs leave open of the matmul call. The defaults are well-formed."""

    m: int = 16
    out_dtype: DType | str | None = None
    """By default the scale's; for MX the bias's if that has 16 bits, and otherwise BF16."""
    entry: Literal["nz", "v5"] | None = None
    """By default the one that suits outWeight's format. "v5" is any family's entry for ND."""
    transpose_x2: bool = False
    matmul_group_size: int | None = None
    """By default kGroupSize, or if that is 0 what the scale suggests; 0 if it has no groups."""
    y_scale: Shape | Literal["none"] | None = None
    """Its shape; by default [1, N] for T-CG, and none for MX."""
