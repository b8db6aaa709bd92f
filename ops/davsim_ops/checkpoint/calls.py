"""The preprocess calls that a weight takes, and what the contracts say of them. No data is read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from davsim import Case, CheckResult, DType, Finding, Shape, Soc, check_case
from davsim_ops.quant.operands import GROUP
from davsim_ops.weight_quant_preprocess import weight_case

from .families import E8M0, Weight
from .settings import Settings, Split, WeightLayout, finding

_MOST_SUGGESTED_RANKS = 16


class CallShape(NamedTuple):
    """All that the contracts depend on. A model has few of these, however many weights it has."""

    k: int
    n: int
    experts: int | None
    scale_dtype: DType
    layout: WeightLayout
    nd_mx_scale: bool
    soc: Soc

    @property
    def mx(self) -> bool:
        return self.scale_dtype is E8M0


class Piece(NamedTuple):
    """The part of a weight that one call takes."""

    rank: int | None
    expert: int | None
    experts: slice
    n: slice
    k: slice


@dataclass(frozen=True, kw_only=True)
class Calls:
    """Every rank's shard has one shape, so one verdict holds for all."""

    weight: Weight
    split: Split
    ranks: int
    shape: CallShape
    shard: Shape | None
    """None where the ranks do not divide the weight. `shape` then has its whole extents."""
    flow: str | None
    violations: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    error: str | None
    """Why the weight could not be read, or its calls not judged."""
    runs: bool
    """The shards can be cut, and the preprocessor takes them. The matmul still may not."""

    def pieces(self) -> Iterator[Piece]:
        """T-CG has no batch axis, so it takes a stack's experts one by one."""
        one_by_one = self.weight.experts is not None and not self.shape.mx
        for rank, expert in product(
            range(self.ranks) if self.ranks > 1 else [None],
            range(self.weight.experts or 0) if one_by_one else [None],
        ):
            n = _nth(rank if self.split == "n" else None, self.shape.n)
            k = _nth(rank if self.split == "k" else None, self.shape.k)
            yield Piece(rank, expert, _nth(expert, self.shape.experts or 1), n, k)


def _nth(index: int | None, size: int) -> slice:
    start = (index or 0) * size
    return slice(start, start + size)


def calls_for(weight: Weight, settings: Settings) -> Calls:
    stored = weight.scale_dtype
    widened = stored is E8M0 and settings.flow == "tcg"
    dtype = DType.parse(settings.scale_dtype) if stored is None or widened else stored
    mx, split = dtype is E8M0, settings.split_of(weight.name)
    ranks = 1 if split == "none" else settings.tp
    sizes = {"k": weight.k, "n": weight.n}
    of_shards = _shard_violations(split, sizes[split], ranks) if ranks > 1 else ()
    if divides := ranks == 1 or sizes[split] % ranks == 0:
        sizes = {axis: size // ranks if axis == split else size for axis, size in sizes.items()}
    shape = CallShape(
        sizes["k"],
        sizes["n"],
        weight.experts if mx else None,
        dtype,
        "nz" if mx else settings.layout or "nd",
        settings.nd_mx_scale and mx,
        Soc.named(settings.soc),
    )
    verdict = _verdict(shape)
    judged = divides and not weight.violations
    return Calls(
        weight=weight,
        split=split,
        ranks=ranks,
        shape=shape,
        shard=(*weight.shape[:-2] * mx, shape.k, shape.n) if divides else None,
        flow=None if weight.violations else verdict.flow,
        violations=weight.violations + of_shards + verdict.violations * judged,
        warnings=verdict.warnings * judged,
        error=weight.error or (_why_unjudged(verdict) if judged else None),
        runs=bool(judged and verdict.launched and not (of_shards or weight.error or verdict.fault)),
    )


def _why_unjudged(verdict: CheckResult) -> str | None:
    """What keeps a call that breaks no rule from passing, if that is not a hazard."""
    if verdict.violations:
        return None
    of_consumer = verdict.consumer.not_modelled if verdict.consumer else None
    return verdict.fault or verdict.not_modelled or of_consumer


@lru_cache(maxsize=4096)
def case_of(shape: CallShape) -> Case:
    case = weight_case(shape.k, shape.n, shape.layout, shape.scale_dtype, experts=shape.experts)
    return replace(case, attrs={**case.attrs, "ndMxScale": shape.nd_mx_scale})


@lru_cache(maxsize=4096)
def _verdict(shape: CallShape) -> CheckResult:
    return check_case(case_of(shape), soc=shape.soc)


@lru_cache(maxsize=4096)
def _shard_violations(split: Split, size: int, ranks: int) -> tuple[Finding, ...]:
    unit = GROUP if split == "k" else 1
    if size % (ranks * unit) == 0:
        return ()
    counts = range(1, max(ranks, _MOST_SUGGESTED_RANKS) + 1)
    fitting = [count for count in counts if count == 1 or size % (count * unit) == 0]
    hint = f"use --tp {' or '.join(map(str, sorted(fitting, key=lambda c: abs(c - ranks))[:2]))}"
    if size % ranks:
        message = f"{ranks} ranks do not divide {split.upper()} = {size}"
        return (finding("shard-uneven", message, hint),)
    groups, larger = divmod(size // GROUP, ranks)
    if groups and size % GROUP == 0:
        low = groups * GROUP
        hint = f"split K as {larger} x {low + GROUP} and {ranks - larger} x {low}, or {hint}"
    message = f"K = {size} over {ranks} ranks is {size // ranks}, which cuts a group of {GROUP}"
    return (finding("shard-splits-group", message, hint),)
