"""What one matmul reads: stored weights that are cut for each rank, joined and stacked."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from .calls import CallShape, Route, Verdict, verdict_on
from .shards import Matrix, RankCut, Ranks, Shards, shards_of
from .stored.headers import FileState
from .stored.layers import Split, expert_named
from .stored.weights import Weight


class Form(NamedTuple):
    """All that the verdict on one matmul's weight depends on, but for the ranks."""

    route: Route
    parts: tuple[Matrix, ...]
    """They are joined along N."""
    stacked: bool
    """One call takes all experts of a rank. T-CG has no batch axis, and takes them one by one."""


class Sharded(NamedTuple):
    """A form over some ranks."""

    whole: CallShape
    """As if there were one rank."""
    parts: tuple[Shards, ...]
    shapes: tuple[CallShape, ...]
    """Each rank's. There is none if the ranks do not divide a part."""
    verdict: Verdict


class Source(NamedTuple):
    """The rows that a call takes from one stored weight. `cut.experts` index its own stack."""

    weight: Weight
    cut: RankCut


class Piece(NamedTuple):
    """One call."""

    rank: int | None
    expert: int | None
    shape: CallShape
    sources: list[list[Source]]
    """The inner lists are joined along N, and then stacked."""


class Calls(msgspec.Struct, frozen=True, kw_only=True):
    """One line of the manifest: the stored weights that are prepared together, and the verdict."""

    name: str
    grid: tuple[tuple[Weight, ...], ...]
    """A row of fused parts for each expert that is stored apart, or one row."""
    sharded: Sharded
    verdict: Verdict
    """It holds for every rank."""
    form: Form | None
    """What was judged. None for a weight that is stored wrongly, and fails over any ranks."""
    tp: int
    states: Mapping[Path, FileState]
    """Its files, as they were when their headers were read."""

    @property
    def weights(self) -> list[Weight]:
        return [weight for row in self.grid for weight in row]

    @property
    def nbytes(self) -> int:
        return sum(tensor.size for weight in self.weights for tensor in weight.tensors)

    @property
    def route(self) -> Route:
        return self.sharded.whole.route

    @property
    def split(self) -> Split:
        return self.sharded.parts[0].split

    @property
    def ranks(self) -> int:
        """How many share it."""
        return 1 if self.split == "none" else self.tp

    def pieces(self) -> Iterator[Piece]:
        first = self.grid[0][0]
        own = expert_named(first.name) if first.experts is None else None
        for rank, shape in enumerate(self.sharded.shapes):
            cuts = [shards.cuts[rank] for shards in self.sharded.parts]
            label, experts = None if self.split == "none" else rank, cuts[0].experts
            if shape.experts is not None and own:
                rows = [self._row(self.grid[expert], cuts, range(1)) for expert in experts]
                yield Piece(label, None, shape, rows)
            elif shape.experts is not None:
                yield Piece(label, None, shape, [self._row(self.grid[0], cuts, experts)])
            elif first.experts is not None:
                for expert in experts:
                    row = self._row(self.grid[0], cuts, range(expert, expert + 1))
                    yield Piece(label, expert, shape, [row])
            elif own is None or own.number in experts:
                yield Piece(label, None, shape, [self._row(self.grid[0], cuts, range(1))])

    @staticmethod
    def _row(weights: Sequence[Weight], cuts: Sequence[RankCut], experts: range) -> list[Source]:
        pairs = zip(weights, cuts, strict=True)
        return [Source(weight, cut._replace(experts=experts)) for weight, cut in pairs]


def shard(form: Form, ranks: Ranks) -> Sharded:
    """Cut each part, join the shards of each rank, and judge those."""
    parts = tuple(shards_of(matrix, ranks, form.route.served) for matrix in form.parts)
    shapes = []
    for cuts in zip(*(shards.cuts for shards in parts), strict=False):
        experts = len(cuts[0].experts) if form.stacked else None
        shapes.append(CallShape(form.route, len(cuts[0].k), sum(cut.n for cut in cuts), experts))
    verdicts = [verdict_on(shape) for shape in dict.fromkeys(shapes)]
    own = [each for shards in parts for each in shards.violations]
    violations = own + [each for verdict in verdicts for each in verdict.violations]
    warnings = [each for shards in parts for each in shards.warnings]
    warnings += [each for verdict in verdicts for each in verdict.warnings]
    first, n = form.parts[0], sum(part.n for part in form.parts)
    whole = CallShape(form.route, first.k, n, first.experts if form.stacked else None)
    verdict = Verdict(
        flow=(verdicts[0] if verdicts else verdict_on(whole)).flow,
        violations=tuple(dict.fromkeys(violations)),
        warnings=tuple(dict.fromkeys(warnings)),
        error=next((each.error for each in verdicts if each.error), None),
        runs=not own and all(each.runs for each in verdicts),
    )
    return Sharded(whole, parts, tuple(shapes), verdict)
