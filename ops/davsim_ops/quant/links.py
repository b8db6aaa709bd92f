"""The words by which the preprocessor and the matmuls know each other's operands."""

WEIGHT_PART, SCALE_PART, Y_SCALE_PART = "weight", "scale", "yScale"

SCALE_BY_GROUP, SCALE_BY_COLUMN = "as [groups, N]", "as [N, groups]"


def fractal_layout(c0: int, along_k: bool) -> str:
    """One tag serves both axes, and when K = N so does one storage shape."""
    if along_k:
        return f"with C0 = {c0} along K (the MX layout)"
    return f"with C0 = {c0} along N (the T-CG and A16 layout)"
