"""Small pieces of wording that findings share."""

from collections.abc import Iterable

from davsim.model import Bytes, listed

from ..pair import Pair


def spans(numbers: Iterable[int], most: int = 12) -> str:
    """Write rising numbers as runs: `0-3, 7` for 0, 1, 2, 3 and 7."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return listed((str(low) if low == high else f"{low}-{high}" for low, high in runs), most)


def holding(fill: Bytes | int, pair: Pair) -> str:
    """Say what unwritten bytes hold."""
    if not isinstance(fill, int):
        return "the prior contents"
    if pair.prior is None:
        return f"the byte {fill:#04x} (the prior contents are unknown)"
    return f"the byte {fill:#04x}"
