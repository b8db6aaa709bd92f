"""The names of operands and layouts, by which a call's outputs are linked to the next call."""

WEIGHT_PART, SCALE_PART, Y_SCALE_PART = "weight", "scale", "yScale"
OFFSET_PART = "offset"
ACTIVATION_PART, ACTIVATION_SCALE_PART = "activation", "activation scale"

SCALE_BY_GROUP, SCALE_BY_COLUMN = "as [groups, N]", "as [N, groups]"


def scale_layout(by_group: bool) -> str:
    """Name the order of a table of scales or offsets: the outer axis is the groups, or N."""
    return SCALE_BY_GROUP if by_group else SCALE_BY_COLUMN


def plain_layout(along_k: bool) -> str:
    """Name the order of an ND weight, whose rows run along K or else along N."""
    return "as a plain [N, K]" if along_k else "as a plain [K, N]"


def fractal_layout(c0: int, along_k: bool) -> str:
    """Name the order of an NZ weight.

    The format tag is the same for both axes of C0, and when K = N so is the storage shape.
    """
    if along_k:
        return f"with C0 = {c0} along K (the MX layout)"
    return f"with C0 = {c0} along N (the T-CG and A16 layout)"
