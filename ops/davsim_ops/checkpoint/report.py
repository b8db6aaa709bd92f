"""A checkpoint's result, as text. Weights that are alike share a row."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from davsim import ExitStatus, Finding, Shape
from davsim.report import Lines, finding_lines, plural, table, wrap
from davsim_ops.quant_batch_matmul_v4 import DATA_WARNINGS

from .calls import EXPERTS_NOT_MODELLED, GROUPED_ASSUMED
from .output.losses import FLUSHED, OVERFLOW
from .plan import SPLIT_ASSUMED
from .results import CheckpointResult, WeightResult

Weights = Sequence[WeightResult]

_HEADLINES = {
    ExitStatus.FINE: "OK",
    ExitStatus.FINDING: "VIOLATIONS",
    ExitStatus.UNJUDGED: "INCOMPLETE",
}
_VERDICTS = {ExitStatus.FINE: "ok", ExitStatus.FINDING: "FAILS", ExitStatus.UNJUDGED: "not judged"}
_MOST_ROWS, _MOST_ERROR_ROWS = 12, 5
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
    if result.advice:
        yield from wrap(f"advice: {result.advice}")
    yield from _errors(result.weights)
    yield from _losses(result.weights)
    yield from _warnings(result.weights)
    for line in problem_lines(result):
        yield from wrap(line)
    reasons = Counter(each.left_out for each in result.left_out)
    if reasons:
        counts = "; ".join(f"{count:,} {reason}" for reason, count in reasons.most_common(8))
        yield from wrap(f"left out: {plural(reasons.total(), 'tensor')} ({counts}); see --left-out")
    if result.manifest:
        made = plural(sum(weight.sha256 is not None for weight in result.weights), "weight")
        if result.resumed:
            made += f" ({result.resumed:,} by an earlier run)"
        yield from wrap(f"preprocessed {made}: {result.manifest}")


def problem_lines(result: CheckpointResult) -> Lines:
    """Say what stood in the way of a verdict."""
    yield from (f"damaged: {message}" for message in result.damaged.values())
    for scheme, names in _by_scheme(result).items():
        yield f"not judged: {_some(names)}: {scheme} is not modelled"
    failed = _grouped([weight for weight in result.weights if weight.error], lambda w: w.error)
    for alike in failed[:_MOST_ROWS]:
        yield f"not judged: {_names(alike)}: {alike[0].error}"
    if len(failed) > _MOST_ROWS:
        yield f"not judged: {sum(map(len, failed[_MOST_ROWS:])):,} more, which --json lists"
    yield from (f"warning: {warning}" for warning in result.warnings)
    if not result.weights:
        yield f"{result.path} holds no weight to check: see --left-out, and --pattern"


def _by_scheme(result: CheckpointResult) -> dict[str, list[str]]:
    """The names of the weights whose schemes are not modelled."""
    names: dict[str, list[str]] = {}
    for each in result.left_out:
        if each.scheme:
            names.setdefault(each.scheme, []).append(each.name)
    return names


def _summary(result: CheckpointResult) -> str:
    """The headline. What is not modelled comes first, so that its name is on the first line."""
    weights, schemes = result.weights, _by_scheme(result)
    unmodelled = sum(map(len, schemes.values()))
    passing = sum(weight.exit_status is ExitStatus.FINE for weight in weights)
    total = len(weights) + unmodelled
    text = f"{passing:,} of {plural(total, 'weight')} {'passes' if total == 1 else 'pass'}"
    if result.tp > 1:
        text += f" over {result.tp} ranks"
    if weights:
        text += f" ({', '.join(dict.fromkeys(weight.family for weight in weights))})"
    errors = {weight.error for weight in weights if not weight.violations}
    parts = [*(each for each in EXPERTS_NOT_MODELLED.values() if each in errors), text]
    if schemes:
        verb = "is" if len(schemes) == 1 else "are"
        parts.insert(0, f"{', '.join(schemes)} {verb} not modelled")
    if result.damaged:
        parts.append(f"{plural(len(result.damaged), 'file')} damaged")
    warned = Counter(warning.rule for weight in weights for warning in weight.warnings)
    if warned[SPLIT_ASSUMED]:
        parts.append(f"{plural(warned[SPLIT_ASSUMED], 'split')} assumed")
    if warned[GROUPED_ASSUMED]:
        parts.append("grouped matmul assumed")
    return "; ".join(parts)


def _warnings(weights: Weights) -> Lines:
    """Each warning once, with the weights that it is about unless those are all."""
    about: dict[Finding, list[WeightResult]] = {}
    for weight in weights:
        for warning in weight.warnings:
            about.setdefault(warning, []).append(weight)
    for warning, alike in about.items():
        yield from finding_lines("warning", warning, 0)
        if len(alike) < len(weights):
            yield from wrap(f"in {_names(alike)}", 2)


def _grouped(weights: Weights, key: Callable[[WeightResult], Hashable]) -> list[Weights]:
    groups: dict[Hashable, list[WeightResult]] = {}
    for weight in weights:
        groups.setdefault(key(weight), []).append(weight)
    return list(groups.values())


def _row(alike: Weights) -> tuple[str, ...]:
    first, layers = alike[0], ", ".join(dict.fromkeys(_layer(weight.name) for weight in alike))
    if len(layers) > _LAYER_WIDTH:
        layers = f"{layers[: _LAYER_WIDTH - 3]}..."
    shapes = _extents(first.shape), _extents(first.shard or ()) or "uneven"
    return f"{len(alike):,}", layers, *shapes, _flow(first), _verdict(first)


def _layer(name: str) -> str:
    """The kind of a layer: `model.layers.3.mlp.up_proj.weight` is an `up_proj`."""
    parts = reversed(name.split("."))
    return next((part for part in parts if not _NOT_THE_LAYER.fullmatch(part)), name)


def _extents(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _flow(weight: WeightResult) -> str:
    return f"{weight.flow} {weight.layout}" if weight.flow else "none"


def _verdict(weight: WeightResult) -> str:
    return _VERDICTS[weight.exit_status]


def _names(weights: Weights) -> str:
    return _some([weight.name for weight in weights])


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def _errors(weights: Weights) -> Lines:
    """The relative errors of the weights that rounding changed most."""
    rounded = [weight for weight in weights if weight.relative_error]
    if not rounded:
        return
    rounded.sort(key=lambda weight: -(weight.relative_error or 0))
    yield "relative error, the worst first:"
    rows = [
        (_percent(weight.relative_error_fp4), _percent(weight.relative_error), weight.name)
        for weight in rounded[:_MOST_ERROR_ROWS]
    ]
    yield from table(rows, ("after FP4", "in the matmul", "of"))
    if len(rounded) > _MOST_ERROR_ROWS:
        yield f"  and {len(rounded) - _MOST_ERROR_ROWS:,} more, which --json lists"


def _percent(error: float | None) -> str:
    return "as stored" if error is None else f"{error:.2%}"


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
