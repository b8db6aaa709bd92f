"""The formula of the grouped matmul, and the mistakes that only a grouped kernel can make."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from davsim import Array, Bytes, DType, Variant, unpack
from davsim_ops.quant.mistakes import MISTAKES, variants
from davsim_ops.quant.operands import GROUP
from davsim_ops.quant.product import Activations, Product, mx_bias_error
from davsim_ops.quant.weights import PackedWeight, ScaledWeight, Scales, ScaleTable, values_of

from .arguments import E4M3, E8M0
from .groups import MEANING, Group, GroupList

Estimate = Callable[[Array], tuple[Array, Array]]
_FP4_CODES = np.arange(16, dtype=np.uint8)

ADVICE = {
    "group-list-misread": "groupListType 0 means running totals, and 1 row counts.",
    "empty-groups-not-skipped": "An expert with no rows still takes its place in the weights.",
    "expert-off-by-one": "Group e takes expert e, counted from 0.",
    "first-expert-for-all": "Advance the weight, its scale and the bias with each group.",
}


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The bytes of one launch. Nothing of an expert is read until its product is asked for."""

    x: Bytes
    """[M, K]"""
    x_scales: Bytes
    """[M, K / 64, 2]"""
    weights: Sequence[Bytes]
    scales: Sequence[Bytes]
    biases: Sequence[Bytes]
    """These three have the bytes of each expert. There may be no biases."""
    n: int
    weight_dtype: DType
    dtype: DType

    def product(self, group: Group) -> Product:
        """`x[rows] @ weight[expert] + bias[expert]`, each factor times its MX scales."""
        expert, rows = group
        k = self.x.shape[1]
        scales = Scales(self.scales[expert].reshape(self.n, -1, 2))
        codes = scales.distinct()
        values = np.outer(values_of(codes, E8M0), values_of(_FP4_CODES, self.weight_dtype))
        packed = PackedWeight(self.weights[expert], k, self.n, k_major=False, c0=GROUP)
        weight = ScaledWeight(packed, scales, ScaleTable.of(codes, values, {}))
        x = Activations(self.x[rows], E4M3, Scales(self.x_scales[rows]))
        product = Product(x=x, weight=weight, dtype=self.dtype, depth=k)
        if not self.biases:
            return product
        with np.errstate(invalid="ignore"):  # The product quiets signalling NaNs.
            bias = values_of(unpack(self.biases[expert], self.dtype), self.dtype) * 1.0
        return replace(product, bias=bias, bias_error=mx_bias_error(bias, self.dtype))

    def estimate(self, groups: Iterable[Group], columns: Array) -> tuple[Array, Array]:
        """The unrounded values of some columns, and how far a device may be from each."""
        return self._joined(((each, self.product(each).estimate) for each in groups), columns)

    def _joined(
        self, estimates: Iterable[tuple[Group, Estimate]], columns: Array
    ) -> tuple[Array, Array]:
        values, slack = np.zeros((2, len(self.x), len(columns)))
        for (_, rows), estimate in estimates:
            values[rows], slack[rows] = estimate(columns)
        return values, slack

    def faults(self, group_list: GroupList, found: Array) -> Iterator[Variant]:
        """Yield what known mistakes would give: in the grouping, then in every group's matmul."""
        for id, seen, experts, groups in self._regrouped(group_list):
            yield Variant(id, seen, partial(experts.estimate, groups), ADVICE[id])
        groups = group_list.groups
        products = [self.product(each) for each in groups]
        for mistake in MISTAKES:
            forms = [
                variants([mistake], product, found[rows])
                for product, (_, rows) in zip(products, groups, strict=True)
            ]
            for by_group in zip(*forms, strict=False):  # One form of the mistake, in every group.
                pairs = zip(groups, by_group, strict=True)
                estimates = [(group, variant.estimate) for group, variant in pairs]
                yield by_group[0]._replace(estimate=partial(self._joined, estimates))

    def _regrouped(
        self, group_list: GroupList
    ) -> Iterator[tuple[str, str, "Experts", Sequence[Group]]]:
        """Yield each mistake of grouping: its id, what was seen, and its experts and groups."""
        groups, other, count = group_list.groups, group_list.other, len(self.weights)
        # A kernel that misreads the list may run past the last row. Only the rows of out show.
        clipped = [each for each in other.groups if 0 <= each.rows.start < len(self.x)]
        yield "group-list-misread", f"The list was read as {MEANING[other.type]}.", self, clipped
        packed = [Group(place, rows) for place, (_, rows) in enumerate(groups)]
        seen = "The groups that have rows took the experts 0, 1, 2, ... in turn."
        yield "empty-groups-not-skipped", seen, self, packed
        for step, which in ((1, "next expert"), (-1, "expert before")):
            shifted = [Group((expert + step) % count, rows) for expert, rows in groups]
            yield "expert-off-by-one", f"Each group took the {which}.", self, shifted
        firsts = {
            "weight, scale and bias": self._with_first("weights", "scales", "biases"),
            "weight": self._with_first("weights"),
            "scale": self._with_first("scales"),
            "bias": self._with_first("biases"),
        }
        for what, experts in firsts.items():
            yield "first-expert-for-all", f"Every group took the first {what}.", experts, groups

    def _with_first(self, *fields: str) -> "Experts":
        """The same launch, with the first expert's bytes for every expert in some fields."""
        firsts: dict[str, Any] = {}
        for name in fields:
            first = list(getattr(self, name)[:1])  # It is empty if there are no biases.
            firsts[name] = first * len(self.weights)
        return replace(self, **firsts)
