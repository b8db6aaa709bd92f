"""The group list: which rows of x each expert takes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from davsim import Bytes, Descriptor, Layout

from .arguments import COUNTS, TOTALS

MEANING = {TOTALS: "running totals", COUNTS: "row counts"}


class Group(NamedTuple):
    """An expert that has rows."""

    expert: int
    rows: slice


class GroupList(NamedTuple):
    """The values of a group list, and the groupListType by which they are read."""

    values: tuple[int, ...]
    type: int

    @classmethod
    def read(cls, tensor: Descriptor, storage: Bytes, type: int) -> "GroupList":
        """Read the values that the kernel sees. It reads a tiled tensor as a dense one."""
        view = tensor.as_dense() if tensor.contiguous else tensor
        layout = Layout.strided(view.shape, view.strides, view.offset)
        codes = layout.read(storage[: view.dtype.nbytes(view.reach.stop)], view.dtype)
        return cls(tuple(codes.astype("int64").tolist()), type)

    @property
    def ends(self) -> Sequence[int]:
        """For each expert, the row after its last."""
        return self.values if self.type == TOTALS else list(accumulate(self.values))

    @property
    def groups(self) -> list[Group]:
        """The experts that have rows, each with its rows."""
        edges = enumerate(pairwise((0, *self.ends)))
        return [
            Group(expert, slice(start, stop)) for expert, (start, stop) in edges if start < stop
        ]

    @property
    def other(self) -> "GroupList":
        """The same values, read by the other type."""
        return GroupList(self.values, COUNTS if self.type == TOTALS else TOTALS)

    def problem(self, m: int) -> str | None:
        """Say why the list takes the kernel outside tensors of `m` rows. None if it does not."""
        for expert, (start, stop) in enumerate(pairwise((0, *self.ends))):
            if stop < start:
                return f"as {MEANING[self.type]}, it gives expert {expert} {stop - start} rows"
            if stop > m:
                return f"as {MEANING[self.type]}, it ends expert {expert} at row {stop} of {m}"
        return None

    def other_type_hint(self, m: int) -> str | None:
        """Name the other type, if by it the values cover all rows."""
        other = self.other
        if other.problem(m) or other.ends[-1] != m:
            return None
        return f"the values look like {MEANING[other.type]}: set groupListType to {other.type}"
