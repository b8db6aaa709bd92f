"""What each link of the core means, and its fix, for `davsim rules`."""

LINKS = {
    "parts-of-different-calls": (
        "a weight and its scale were each written with a sibling, and no call wrote both",
        "pass the weight and the scale that one call wrote",
    ),
    "part-damaged": (
        "an operand is a known fault, such as a transposition, of what an earlier call wrote",
        "pass the operand on as it was written",
    ),
    "part-changed": (
        "other bytes lie where an earlier call wrote an operand",
        "find what writes there between the two calls, or what freed that memory",
    ),
    "part-read-otherwise": (
        "an operand's bytes are read in another layout, or as another float type, than written",
        "prepare it for the call that reads it; convert it, and do not relabel it",
    ),
}
