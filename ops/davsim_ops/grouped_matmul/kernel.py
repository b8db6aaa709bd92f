"""The grouped kernel: which bytes it reads and writes, and how a dump shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from davsim import (
    Array,
    Bytes,
    Descriptor,
    ErrorBound,
    Finding,
    Kernel,
    Operand,
    Provenance,
    Ranges,
)

from .arguments import BIAS, GROUP_LIST, WEIGHT, WEIGHT_SCALE, X_SCALE, Sizes, X
from .experts import Experts
from .groups import GroupList

INPUT_ORDER = (X, WEIGHT, BIAS, WEIGHT_SCALE, GROUP_LIST, X_SCALE)
"""The order of the kernel's inputs, which is that of an L0 dump."""

DATA_WARNINGS = {
    "rows-not-covered": "the groups leave some rows of out unwritten",
    "scale-not-finite": "some scales in use are NaN",
}
_NAN_SCALE = 255


@dataclass(frozen=True, kw_only=True)
class GroupedMatmul(Kernel):
    """The grouped matmul's kernel.

    Its inputs are dense, in `INPUT_ORDER`, with lists spread out.
    """

    name = "GroupedMatmul"

    op: str
    sizes: Sizes
    roles: tuple[str, ...]
    """The parameter of each input."""
    group_list: GroupList | None = None
    """None until the plan is steered by the list's values."""

    @property
    def _list(self) -> GroupList:
        assert self.group_list is not None, "a device steers the plan before it launches"
        return self.group_list

    @property
    def _row_bytes(self) -> int:
        return self.output.size // self.sizes.m

    @property
    def _written_bytes(self) -> int:
        return self.group_list.ends[-1] * self._row_bytes if self.group_list else self.output.size

    @property
    def fills_output(self) -> bool:
        return self._written_bytes == self.output.size

    def provenance(self, at: Array) -> Provenance:
        return Provenance(np.asarray(at < self._written_bytes))

    def _pieces(self, role: str) -> list[tuple[int, int, int]]:
        """For each expert: which input has its part of a parameter, from which byte to which."""
        places = [place for place, each in enumerate(self.roles) if each == role]
        if not (places and self.sizes.stacked):
            return [(place, 0, self.inputs[place].size) for place in places]
        size = self.inputs[places[0]].size // self.sizes.experts
        return [(places[0], each * size, (each + 1) * size) for each in range(self.sizes.experts)]

    def _experts(self, inputs: Sequence[Bytes]) -> Experts:
        weights, biases, scales = (
            [inputs[place][start:stop] for place, start, stop in self._pieces(role)]
            for role in (WEIGHT, BIAS, WEIGHT_SCALE)
        )
        return Experts(
            x=inputs[0].reshape(self.sizes.m, -1),
            x_scales=inputs[-1].reshape(self.sizes.m, -1, 2),
            weights=weights,
            scales=scales,
            biases=biases,
            n=self.sizes.n,
            weight_dtype=self.inputs[1].descriptor.dtype,
            dtype=self.output.descriptor.dtype,
        )

    def run(self, inputs: Sequence[Bytes], output: Bytes) -> list[Finding]:
        experts = self._experts(inputs)
        result = output.view(experts.dtype.code_type).reshape(self.sizes.m, self.sizes.n)
        for group in self._list.groups:
            experts.product(group).write(result[group.rows])
        return list(self._warnings(experts))

    def _warnings(self, experts: Experts) -> Iterator[Finding]:
        m, covered = self.sizes.m, self._list.ends[-1]
        if covered < m:
            message = f"the groups cover {covered} of the {m} rows, and the rest are not written"
            hint = self._list.other_type_hint(m) or f"read only the first {covered} rows of out"
            yield Finding(self.op, "rows-not-covered", message, hint)
        used = [experts.x_scales[:covered], *(experts.scales[e] for e, _ in self._list.groups)]
        count = sum(np.count_nonzero(each == _NAN_SCALE) for each in used)
        if count:
            hint = "replace them with finite values"
            yield Finding(self.op, "scale-not-finite", f"{count} scales are NaN", hint)

    def error_bound(self, inputs: Sequence[Bytes]) -> ErrorBound:
        experts = self._experts(inputs)
        return ErrorBound(
            shape=self.output.descriptor.shape,
            dtype=experts.dtype,
            estimate=partial(experts.estimate, self._list.groups),
            faults=partial(experts.faults, self._list),
        )

    def carry(self, inputs: Sequence[Ranges], before: Ranges) -> Ranges:
        """Mark a row as never written if it reads a never-written byte. Uncovered rows stay."""
        if inputs[self.roles.index(GROUP_LIST)]:
            return Ranges.span(0, self.output.size)
        arbitrary = np.zeros(self.sizes.m, bool)
        for place in (0, -1):  # x and its scale
            if inputs[place]:
                holes = inputs[place].mask(self.inputs[place].size)
                arbitrary |= holes.reshape(self.sizes.m, -1).any(axis=1)
        for role in (WEIGHT, BIAS, WEIGHT_SCALE):
            if role not in self.roles:
                continue
            pieces = self._pieces(role)
            for expert, rows in self._list.groups:
                place, start, stop = pieces[expert]
                if inputs[place].within(start, stop):
                    arbitrary[rows] = True
        edges = Ranges.from_mask(arbitrary[: self._list.ends[-1]]).edges
        written = Ranges(tuple(row * self._row_bytes for row in edges))
        return before.spliced(0, self._written_bytes, written)

    @property
    def dumped_inputs(self) -> tuple[Operand, ...]:
        pairs = zip(self.roles, self.inputs, strict=True)
        return tuple(each._replace(descriptor=self._as_dumped(r, each)) for r, each in pairs)

    def _as_dumped(self, role: str, operand: Operand) -> Descriptor:
        """An input as L0 files show it: a weight in its storage, the others in memory order."""
        tensor = operand.descriptor
        if role == WEIGHT:
            return tensor.replace(c0_axis=-2)
        shape = self.sizes.tensors(self.output.descriptor.dtype)[role].storage_shape
        return Descriptor.of(tensor.dtype, shape, offset=tensor.offset)

    @property
    def dumped_output(self) -> Operand:
        return self.output.as_dense()
