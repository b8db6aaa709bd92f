"""Which allocation a C pointer lies in."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from davsim import Allocation, Descriptor

from .diagnostics import RT_PARAM_INVALID, Failure


@dataclass(eq=False)
class MallocBlock:
    """What one `aclrtMalloc` or `aclrtMallocHost` returned."""

    address: int
    size: int
    """As the program asked for it."""
    reserved: range
    """The addresses that count as this block's, a guard on each side included."""
    allocation: Allocation | None = None
    """None for host memory."""
    freed_by: str | None = None
    tiled: dict[int, Descriptor] = field(default_factory=dict)
    """The NZ tensors that ops wrote here, by offset: only their writer knows the axis of C0."""

    def __str__(self) -> str:
        name = f"allocation {self.allocation.id}" if self.allocation else "the host buffer"
        return f"{name} ({self.size} bytes at {self.address:#x})"

    def violation(self, start: int, stop: int, who: str) -> Failure | None:
        """Why the bytes `[start, stop)` cannot be used, if they cannot."""
        what = f"{who} covers bytes [{start}, {stop}) of {self}"
        if self.freed_by:
            message = f"use after free: {what}, which was freed by {self.freed_by}"
            hint = "free the memory only after its last use"
            return Failure(RT_PARAM_INVALID, "use-after-free", message, hint)
        if start < 0 or stop > (self.allocation.size if self.allocation else self.size):
            hint = "allocate at least as many bytes as are used"
            return Failure(RT_PARAM_INVALID, "overrun", f"overrun: {what}", hint)
        return None


class MallocBlocks:
    """The blocks of a program, in the order of their addresses."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._blocks: dict[int, MallocBlock] = {}

    def __iter__(self) -> Iterator[MallocBlock]:
        return iter(list(self._blocks.values()))

    def add(self, block: MallocBlock) -> None:
        insort(self._addresses, block.reserved.start)
        self._blocks[block.reserved.start] = block

    def remove(self, block: MallocBlock) -> None:
        del self._addresses[bisect_left(self._addresses, block.reserved.start)]
        del self._blocks[block.reserved.start]

    def find(self, pointer: int) -> MallocBlock | None:
        after = bisect_right(self._addresses, pointer)
        if after == 0:
            return None
        block = self._blocks[self._addresses[after - 1]]
        return block if pointer in block.reserved else None
