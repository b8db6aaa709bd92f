"""What each rank takes of one stored weight. No data is read."""

from collections.abc import Iterator
from typing import NamedTuple

from davsim import Finding, align, ceil_div
from davsim_ops.quant.operands import GROUP

from .settings import finding
from .stored.config import Heads
from .stored.layers import Content, Layer, Split

_VOCABULARY_UNIT = 64
"""vLLM pads a vocabulary to a multiple of this."""
_WITH_KV_HEADS = (Content.KV_HEADS, Content.QKV, Content.QKV_BY_GROUP)


class Ranks(NamedTuple):
    """How many ranks share the model, and whether they take whole experts."""

    tp: int
    ep: bool = False


class Matrix(NamedTuple):
    """All that a weight's shards depend on."""

    layer: Layer
    chosen: Split | None
    """What `--split` says."""
    k: int
    n: int
    experts: int | None
    """How many its layer has, whether they are stored in one stack or apart."""
    heads: Heads | None
    """Those that the ranks must divide for its sake."""
    in_groups: bool
    """The ranks take whole groups of 32, and the last what is left. vLLM cuts gpt-oss so."""

    def split(self, ranks: Ranks) -> Split:
        if ranks.tp == 1:
            return "none"
        if self.chosen:
            return self.chosen
        return "experts" if ranks.ep and self.experts else self.layer.split


class RankCut(NamedTuple):
    """One rank's shard. Rows past the weight's end are zeros."""

    experts: range
    rows: tuple[range, ...]
    """Along N, in the order in which they are joined."""
    k: range

    @property
    def n(self) -> int:
        return sum(map(len, self.rows))


class Shards(NamedTuple):
    split: Split
    cuts: tuple[RankCut, ...]
    """One for each rank, or one for all. There is none if the ranks do not divide the weight."""
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()


class _Uneven(Exception):
    """The ranks do not divide something. The argument says what."""


def shards_of(matrix: Matrix, ranks: Ranks, as_served: bool) -> Shards:
    """Cut a weight as vLLM does. Unless `as_served`, a rank's rows stay in the stored order."""
    split = matrix.split(ranks)
    count = 1 if split == "none" else ranks.tp
    of_heads = tuple(_head_violations(matrix, count))
    try:
        cuts = [_cut(matrix, split, rank, count) for rank in range(count)]
    except _Uneven as error:
        uneven = finding("shard-uneven", f"{count} ranks do not divide {error}")
        return Shards(split, (), of_heads or (uneven,))
    cuts = [cut._replace(rows=_joined(cut.rows, keep_order=as_served)) for cut in cuts]
    violations, warnings, k = list(of_heads), [], len(cuts[0].k)
    if split == "k" and k % GROUP:
        message = f"K = {matrix.k} over {count} ranks is {k}, which cuts a group of {GROUP}"
        violations.append(finding("shard-splits-group", message))
    if cuts[-1].rows[-1].stop > matrix.n:
        message = f"N = {matrix.n} is padded with zeros to {cuts[-1].rows[-1].stop}, as vLLM does"
        warnings.append(finding("vocabulary-padded", message))
    return Shards(split, tuple(cuts), tuple(violations), tuple(warnings))


def _head_violations(matrix: Matrix, ranks: int) -> Iterator[Finding]:
    heads = matrix.heads
    if heads is None:
        return
    if heads.query % ranks:
        message = f"{ranks} ranks do not divide the {heads.query} attention heads"
        yield finding("heads-uneven", f"{message}, so the model does not load")
    elif heads.output_groups > 1 and heads.output_groups % ranks:
        message = f"{ranks} ranks do not divide the {heads.output_groups} groups of heads"
        yield finding("heads-uneven", f"{message}, so the model does not load")
    elif heads.kv % ranks and ranks % heads.kv:
        message = f"{ranks} ranks can neither share nor copy the {heads.kv} key and value heads"
        yield finding("kv-heads-uneven", f"{message}, so the model does not load")


def _cut(matrix: Matrix, split: Split, rank: int, ranks: int) -> RankCut:
    experts, k = range(matrix.experts or 1), range(matrix.k)
    if split == "n":
        return RankCut(experts, _rows(matrix, rank, ranks), k)
    if split == "experts":
        experts = _share(experts, rank, ranks, f"the {len(experts)} experts")
    elif split == "k" and matrix.in_groups:
        k = _share_in_groups(k, GROUP, rank, ranks, "K")
    elif split == "k":
        k = _share(k, rank, ranks, f"K = {matrix.k}")
    return RankCut(experts, _rows(matrix, 0, 1), k)


def _rows(matrix: Matrix, rank: int, ranks: int) -> tuple[range, ...]:
    """A rank's rows. Each part of a fused layer is cut alone."""
    n, content, heads = matrix.n, matrix.layer.content, matrix.heads
    every, what = range(n), f"N = {n}"
    if content in _WITH_KV_HEADS:
        rows = _attention_rows(matrix, heads, rank, ranks)
        if rows:
            return rows
    if content is Content.GATE_UP and n % 2 == 0:
        halves = every[: n // 2], every[n // 2 :]
        return tuple(_share(half, rank, ranks, f"half of {what}") for half in halves)
    if content is Content.GATE_UP_BY_ROW and n % 2 == 0:
        if matrix.in_groups:
            return (_share_in_groups(every, 2 * GROUP, rank, ranks, "N"),)
        pairs = _share(range(n // 2), rank, ranks, f"half of {what}")
        return (range(2 * pairs.start, 2 * pairs.stop),)
    if content is Content.VOCABULARY and n % ranks:
        every = range(align(n, _VOCABULARY_UNIT))
        what = f"{what}, even when it is padded to {len(every)}"
    return (_share(every, rank, ranks, what),)


def _attention_rows(
    matrix: Matrix, heads: Heads | None, rank: int, ranks: int
) -> tuple[range, ...]:
    """A rank's query, key and value rows. None where the heads do not fit the layer."""
    n, content = matrix.n, matrix.layer.content
    if heads is None:
        kv_rows, odd = divmod(n - matrix.k, 2)
        if content is not Content.QKV or odd or kv_rows <= 0:
            return ()
        parts = range(matrix.k), range(matrix.k, n - kv_rows), range(n - kv_rows, n)
        return tuple(_share(part, rank, ranks, f"each part of N = {n}") for part in parts)
    stored_heads = heads.kv if content is Content.KV_HEADS else heads.query + 2 * heads.kv
    size, rest = divmod(n, stored_heads)
    if rest or heads.query % heads.kv:
        return ()
    if ranks > heads.kv and ranks % heads.kv == 0:  # Neighbouring ranks hold copies of one head.
        kv = _share(range(heads.kv), rank * heads.kv // ranks, heads.kv, "")
    else:
        kv = _share(range(heads.kv), rank, ranks, "the key and value heads")
    if content is Content.KV_HEADS:
        return (range(kv.start * size, kv.stop * size),)
    query = _share(range(heads.query), rank, ranks, "the heads")
    if content is Content.QKV:
        keys = [heads.query + head for head in kv]
        places = [*query, *keys, *(key + heads.kv for key in keys)]
    else:
        per_group = heads.query // heads.kv
        keys = [head * (per_group + 2) + per_group for head in kv]
        queries = [head + 2 * (head // per_group) for head in query]
        places = [*queries, *keys, *(key + 1 for key in keys)]
    return tuple(range(place * size, (place + 1) * size) for place in places)


def _share(items: range, rank: int, ranks: int, what: str) -> range:
    size, rest = divmod(len(items), ranks)
    if rest:
        raise _Uneven(what)
    return items[rank * size : (rank + 1) * size]


def _share_in_groups(items: range, unit: int, rank: int, ranks: int, axis: str) -> range:
    size = unit * ceil_div(len(items), unit * ranks)
    share = items[rank * size : (rank + 1) * size]
    if not share:
        raise _Uneven(f"{axis} = {len(items)}: with {size} for each, the last rank gets nothing")
    return share


def _joined(spans: tuple[range, ...], keep_order: bool) -> tuple[range, ...]:
    """Merge the spans that follow each other."""
    merged: list[range] = []
    for span in spans if keep_order else sorted(spans, key=lambda span: span.start):
        if merged and merged[-1].stop == span.start:
            merged[-1] = range(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return tuple(merged)
