"""A checkpoint's result, as text. Weights that are alike share a row."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from davsim import ExitStatus, Shape
from davsim.report import Lines, finding_lines, plural, table, wrap
from davsim_ops.quant_batch_matmul_v4 import DATA_WARNINGS

from .losses import FLUSHED, OVERFLOW
from .results import CheckpointResult, WeightResult

Weights = Sequence[WeightResult]

_HEADLINES = {
    ExitStatus.FINE: "OK",
    ExitStatus.FINDING: "VIOLATIONS",
    ExitStatus.UNJUDGED: "INCOMPLETE",
}
_VERDICTS = {ExitStatus.FINE: "ok", ExitStatus.FINDING: "FAILS", ExitStatus.UNJUDGED: "not judged"}
_MOST_ROWS = 12
_LAYER_WIDTH = 24
_NOT_THE_LAYER = re.compile(r"\d+|weight(_packed)?|qweight|blocks")


def checkpoint_lines(result: CheckpointResult) -> Lines:
    yield from wrap(f"{_HEADLINES[result.exit_status]}: {_summary(result)}")
    rows = _grouped(result.weights, lambda w: (w.shape, w.shard, _flow(w), _verdict(w)))
    if rows:
        headers = ("weights", "layer", "K x N", "each call", "flow", "verdict")
        yield from table(map(_row, rows), headers)
    for alike in _grouped(result.weights, lambda weight: weight.violations):
        if alike[0].violations:
            yield from wrap(f"{_names(alike)}:")
        for violation in alike[0].violations:
            yield from finding_lines("violation", violation)
    yield from _losses(result.weights)
    for warning in dict.fromkeys(each for weight in result.weights for each in weight.warnings):
        yield from finding_lines("warning", warning, 0)
    for line in problem_lines(result):
        yield from wrap(line)
    if reasons := Counter(each.left_out for each in result.left_out):
        counts = "; ".join(f"{count:,} {reason}" for reason, count in reasons.most_common(8))
        yield from wrap(f"left out: {plural(reasons.total(), 'tensor')} ({counts}); see --left-out")
    if result.manifest:
        made = plural(sum(weight.sha256 is not None for weight in result.weights), "weight")
        earlier = f" ({result.resumed:,} by an earlier run)" * bool(result.resumed)
        yield from wrap(f"preprocessed {made}{earlier}: {result.manifest}")


def problem_lines(result: CheckpointResult) -> Lines:
    """What stood in the way of a verdict."""
    yield from (f"damaged: {message}" for message in result.damaged.values())
    failed = [weight for weight in result.weights if weight.error]
    yield from (f"not judged: {weight.name}: {weight.error}" for weight in failed[:_MOST_ROWS])
    if len(failed) > _MOST_ROWS:
        yield f"not judged: {len(failed) - _MOST_ROWS:,} more, which --json lists"
    yield from (f"warning: {warning}" for warning in result.warnings)
    if not result.weights:
        yield f"{result.path} holds no weight to check: see --left-out, and --pattern"


def _summary(result: CheckpointResult) -> str:
    weights = result.weights
    passing = sum(weight.exit_status is ExitStatus.FINE for weight in weights)
    families = ", ".join(dict.fromkeys(weight.family for weight in weights))
    over = f" over {result.tp} ranks" * (result.tp > 1)
    named = f" ({families})" * bool(families)
    damaged = f"; {plural(len(result.damaged), 'file')} damaged" * bool(result.damaged)
    verb = "passes" if len(weights) == 1 else "pass"
    return f"{passing:,} of {plural(len(weights), 'weight')} {verb}{over}{named}{damaged}"


def _grouped(weights: Weights, key: Callable[[WeightResult], Hashable]) -> list[Weights]:
    groups: dict[Hashable, list[WeightResult]] = {}
    for weight in weights:
        groups.setdefault(key(weight), []).append(weight)
    return list(groups.values())


def _row(alike: Weights) -> tuple[str, ...]:
    first, layers = alike[0], ", ".join(dict.fromkeys(_layer(weight.name) for weight in alike))
    layers = layers if len(layers) <= _LAYER_WIDTH else f"{layers[: _LAYER_WIDTH - 3]}..."
    shapes = _extents(first.shape), _extents(first.shard or ()) or "uneven"
    return f"{len(alike):,}", layers, *shapes, _flow(first), _verdict(first)


def _layer(name: str) -> str:
    """`model.layers.3.mlp.up_proj.weight` is an `up_proj`."""
    parts = reversed(name.split("."))
    return next((part for part in parts if not _NOT_THE_LAYER.fullmatch(part)), name)


def _extents(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _flow(weight: WeightResult) -> str:
    return f"{weight.flow} {weight.layout}" if weight.flow else "none"


def _verdict(weight: WeightResult) -> str:
    return _VERDICTS[weight.exit_status]


def _names(weights: Weights) -> str:
    return weights[0].name + f" and {len(weights) - 1:,} more" * (len(weights) > 1)


def _losses(weights: Iterable[WeightResult]) -> Lines:
    counted = [weight for weight in weights if weight.flushed is not None]
    lossy = [weight for weight in counted if weight.fp8_overflow or weight.flushed]
    if counted and not lossy:
        yield "FP8: no weight overflows, and none is flushed to 0"
    if not lossy:
        return
    lossy.sort(key=lambda weight: (-(weight.fp8_overflow or 0), -(weight.flushed or 0)))
    totals = {
        OVERFLOW: sum(weight.fp8_overflow or 0 for weight in lossy),
        FLUSHED: sum(weight.flushed or 0 for weight in lossy),
    }
    for rule, total in totals.items():
        if total:
            message, hint = DATA_WARNINGS[rule]
            yield from wrap(f"warning {rule}: {total:,} {message}")
            yield from wrap(f"fix: {hint}", 2)
    rows = [(f"{w.fp8_overflow:,}", f"{w.flushed:,}", w.name) for w in lossy[:_MOST_ROWS]]
    yield from table(rows, ("overflow", "flushed", "in"))
    if len(lossy) > _MOST_ROWS:
        yield f"  and {len(lossy) - _MOST_ROWS:,} more, which --json lists"
