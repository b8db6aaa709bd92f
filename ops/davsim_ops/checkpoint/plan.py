"""Joins stored weights into what each matmul reads, and judges that. No data is read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from davsim import DType, Finding, Soc, natural_key
from davsim_ops.quant_batch_matmul_v4.modes import MX_A4W4, MX_A8W8

from .calls import Route, Verdict
from .pieces import Calls, Form, Sharded, shard
from .settings import Settings, chosen_split, finding, matches
from .shards import Matrix, Ranks
from .stored.families import E8M0, FLOAT
from .stored.headers import Headers
from .stored.layers import (
    ASSUMED,
    ATTENTION,
    GATE_UP,
    GPT_OSS,
    LAYERS,
    Content,
    Expert,
    ending_of,
    expert_named,
    layer_named,
    path_of,
)
from .stored.weights import LeftOut, Weight, find_weights

SPLIT_ASSUMED = "split-assumed"
_PARTS_ABSENT = "fused-parts-absent"
_STACKS = {GATE_UP: "w13", "down_proj": "w2"}
"""What vLLM calls a stack of these layers."""
_NEVER_WITHOUT = (
    ("gate_proj", "up_proj"),
    ("k_proj", "q_proj"),
    ("v_proj", "k_proj"),
    ("k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""Some models have an up_proj, a q_proj or a kv_a_proj_with_mqa alone."""


@dataclass(frozen=True, eq=False)
class _Kind:
    """What a weight's verdict depends on. Like weights share one, and it is judged once."""

    route: Route
    matrix: Matrix


class _Part(NamedTuple):
    """A stored weight, with what its name says."""

    weight: Weight
    kind: _Kind
    expert: Expert | None


_Grid = list[list[_Part]]
"""The parts of what a server makes one tensor: a row of fused parts for each expert."""


class _Judgement(NamedTuple):
    sharded: Sharded
    verdict: Verdict
    form: Form | None


class Planner:
    """Makes the `Calls` of a checkpoint, and judges its forms over other ranks on request."""

    def __init__(self, headers: Headers, settings: Settings) -> None:
        self.headers, self.settings = headers, settings
        self.ranks = Ranks(settings.tp, settings.ep)
        # A model has many weights and few kinds of them.
        self.sharded, self._kind = cache(shard), cache(_Kind)
        self._route, self._alone = cache(self._route_of), cache(self._judge_alone)
        self._states = cache(lambda *paths: {path: headers.states[path] for path in paths})
        self._weights, self._left_out = find_weights(headers, settings)
        if settings.flow == "mx" and self._is_all_float():
            self.settings = replace(settings, scale_dtype=E8M0)
        self._heads_bind_all = self._attention_is_left_out()

    def plan(self) -> tuple[list[Calls], list[LeftOut]]:
        """The calls of the chosen weights, and every other tensor, each in the order of names."""
        left_out = []
        for each in self._left_out:
            reason = self._why_not_named(each.name) if each.scheme else None
            left_out.append(LeftOut(each.name, reason) if reason else each)
        every = []
        for name, grid in self._grids().items():
            weights = (part.weight for row in grid for part in row)
            if self.settings.server and not all(map(self._why_unwanted, weights)):
                every.append(self._served(name, grid))  # A server joins all parts, or none.
                continue
            for row in grid:
                kinds = tuple(part.kind for part in row)
                for part in row:
                    weight, reason = part.weight, self._why_unwanted(part.weight)
                    if reason:
                        left_out += [LeftOut(tensor.name, reason) for tensor in weight.tensors]
                    else:
                        judged = self._alone(part.kind, kinds, weight.experts is not None)
                        every.append(self._calls(weight.name, [[part]], judged))
        every.sort(key=lambda calls: natural_key(calls.name))
        return every, sorted(left_out, key=lambda each: natural_key(each.name))

    def _is_all_float(self) -> bool:
        has_scheme = any(each.scheme for each in self._left_out)
        return not has_scheme and all(weight.family == FLOAT for weight in self._weights)

    def _why_not_named(self, name: str) -> str | None:
        if self.settings.only and not matches(name, self.settings.only):
            return "not named by --only"
        return "named by --skip" if matches(name, self.settings.skip) else None

    def _why_unwanted(self, weight: Weight) -> str | None:
        settings, reason = self.settings, self._why_not_named(weight.name)
        if reason or weight.violations:
            return reason
        if settings.flow == "mx" and (weight.scale_dtype or settings.scale_dtype) is not E8M0:
            return "no MX scale, for --flow mx"
        if settings.server and weight.family == FLOAT and settings.scale_dtype is not E8M0:
            return f"float, and {settings.server} leaves it so"
        return None

    def _count_experts(self, experts: Iterable[Expert | None]) -> dict[str, int]:
        """For each layer whose experts are stored apart, how many it has."""
        counts: dict[str, int] = defaultdict(int)
        for stack, number in filter(None, experts):
            counts[stack] = max(counts[stack], number + 1)
        if self.settings.server:
            return counts
        # One file of a sharded model has only some of them.
        return {name: max(n, self.headers.config.experts or 0) for name, n in counts.items()}

    def _attention_is_left_out(self) -> bool:
        """Whether no chosen weight can answer for the heads, which still decide what loads."""

        def has_heads(name: str) -> bool:
            layer, config = layer_named(name), self.headers.config
            return bool(
                layer and layer.content in ATTENTION and config.heads_of(name) is config.heads
            )

        if any(has_heads(e.name) and not self._why_unwanted(e) for e in self._weights):
            return False
        names = filter(has_heads, self.headers.tensors)
        return {chosen_split(name, self.settings.splits) for name in names} != {"none"}

    def _parts(self) -> Iterator[_Part]:
        experts = [None if each.experts else expert_named(each.name) for each in self._weights]
        counts = self._count_experts(experts)
        for weight, expert in zip(self._weights, experts, strict=True):
            route = self._route(weight.dtype, weight.scale_dtype, weight.mode)
            matrix = self._matrix(weight, counts[expert.stack] if expert else weight.experts)
            yield _Part(weight, self._kind(route, matrix), expert)

    def _grids(self) -> dict[str, _Grid]:
        """Group the weights, by the name of what a server makes of them."""
        found: dict[str, dict[int, list[_Part]]] = defaultdict(lambda: defaultdict(list))
        for part in self._parts():
            name, fused = part.weight.name, part.kind.matrix.layer.fused
            if part.expert:
                own = fused or _own_name(name)
                name = f"{part.expert.stack}.{_STACKS.get(own, own)}_weight"
            elif fused and (self.settings.server or part.weight.experts):
                name = f"{_parent(name)}.{fused}.weight".lstrip(".")
            found[name][part.expert.number if part.expert else 0].append(part)
        return {
            name: [sorted(rows[number], key=_place) for number in sorted(rows)]
            for name, rows in found.items()
        }

    def _route_of(self, codes: DType, stored: DType | None, mode: str | None) -> Route:
        """The route of a weight with these codes, this stored scale and this `Weight.mode`."""
        settings = self.settings
        widened = stored is E8M0 and settings.flow == "tcg" and mode != MX_A8W8.name
        dtype = DType.parse(settings.scale_dtype) if stored is None or widened else stored
        if dtype is not E8M0:
            mode, layout = None, settings.layout or "nd"
        elif mode == MX_A4W4.name or (mode and not settings.server):
            layout = "nd"
        else:
            layout = "nz"
        served = settings.server is not None and dtype is E8M0
        nd_scale = dtype is E8M0 and (settings.nd_mx_scale or served)
        return Route(codes, dtype, mode, layout, nd_scale, served, Soc.named(settings.soc))

    def _matrix(self, weight: Weight, experts: int | None) -> Matrix:
        config, name = self.headers.config, weight.name
        layer = layer_named(name, config.model_type) or ASSUMED
        has_blocks = weight.family == "gpt-oss"
        is_gpt_oss = config.model_type == GPT_OSS or (
            has_blocks and self.headers.schemes.method == "mxfp4"
        )
        if has_blocks and layer.content is Content.GATE_UP:
            layer = LAYERS["mlp1"]
        has_heads = layer.content in ATTENTION or self._heads_bind_all
        return Matrix(
            layer=layer,
            chosen=chosen_split(name, self.settings.splits),
            k=weight.k,
            n=weight.n,
            experts=experts,
            heads=config.heads_of(name) if has_heads else None,
            in_groups=is_gpt_oss and weight.experts is not None,
        )

    def _can_join(self, row: Sequence[_Kind]) -> bool:
        """Whether the parts differ only in N."""
        alike = {(e.route, e.matrix.k, e.matrix.experts, e.matrix.split(self.ranks)) for e in row}
        return len(alike) == 1

    def _judge_alone(self, kind: _Kind, row: tuple[_Kind, ...], is_stack: bool) -> _Judgement:
        """A weight that is prepared by itself. An MX expert is still judged in its stack.

        `row` has the weight and the parts that a server joins it with.
        """
        form = _form([kind])
        own = form._replace(stacked=form.stacked and is_stack)
        if form.stacked and self._can_join(row):
            form = _form(row)
        sharded = self.sharded(own, self.ranks)
        verdict = self.sharded(form, self.ranks).verdict
        violations, runs = verdict.violations, verdict.runs and sharded.verdict.runs
        if not (runs or violations):  # The preprocessor may refuse a part, and take the whole.
            violations = sharded.verdict.violations
        verdict = verdict._replace(flow=sharded.verdict.flow, violations=violations, runs=runs)
        return _Judgement(sharded, verdict, form)

    def _served(self, name: str, grid: _Grid) -> Calls:
        first, server = grid[0][0], self.settings.server
        kinds = [[part.kind for part in row] for row in grid]
        form = _form(kinds[0])
        if len(grid) == len(grid[0]) == 1 and not (form.stacked and first.expert):
            name = first.weight.name
        is_regular = self._can_join(kinds[0]) and all(row == kinds[0] for row in kinds)
        if not is_regular or self._has_unlike_sibling(first):
            message = f"{server} joins the parts of {name}, and they differ in scheme or in shape"
            verdict = Verdict(violations=(finding("fused-parts-differ", message),), runs=False)
            sharded = self.sharded(_form([first.kind]), self.ranks)._replace(shapes=())
            return self._calls(name, grid, _Judgement(sharded, verdict, None))
        sharded = self.sharded(form, self.ranks)
        verdict, experts = sharded.verdict, form.parts[0].experts
        verdict = verdict._replace(warnings=(*verdict.warnings, *self._absent_parts(grid)))
        if not form.route.mx:
            verdict = Verdict(error=f"{server} has no flow for 16-bit scales", runs=False)
        elif experts and first.expert and len(grid) < experts:
            error = f"only {len(grid)} of the {experts} experts of {name} could be read"
            verdict = verdict._replace(error=error, runs=False)
        return self._calls(name, grid, _Judgement(sharded, verdict, form))

    def _absent_parts(self, grid: _Grid) -> Iterator[Finding]:
        """Warn where the server's tensor has more than these files. They may be part of a model."""
        first, hint = grid[0][0], "name the folder of the whole model"
        declared = self.headers.config.experts or 0
        if first.expert and len(grid) < declared:
            message = f"config.json has {declared} experts, and only {len(grid)} are stacked"
            yield finding(_PARTS_ABSENT, message, hint)
        layers = {part.kind.matrix.layer for part in grid[0]}
        for present, absent in _NEVER_WITHOUT:
            if LAYERS[present] in layers and LAYERS[absent] not in layers:
                message = f"{present} is prepared without {absent}, which a server joins it with"
                yield finding(_PARTS_ABSENT, message, hint)

    def _has_unlike_sibling(self, part: _Part) -> bool:
        """Whether a part that would be joined with this one is stored, and is left out."""
        fused = part.kind.matrix.layer.fused
        return fused is not None and (_parent(part.weight.name), fused) in self._left_out_parts

    @cached_property
    def _left_out_parts(self) -> set[tuple[str, str | None]]:
        layers = {each.name: layer_named(each.name) for each in self._left_out}
        return {(_parent(name), layer.fused) for name, layer in layers.items() if layer}

    def _calls(self, name: str, grid: _Grid, judged: _Judgement) -> Calls:
        """Add what the stored weights themselves show."""
        sharded, verdict, form = judged
        weights = [part.weight for row in grid for part in row]
        stored = [each for weight in weights for each in weight.violations]
        if stored:  # Its extents cannot be trusted.
            verdict, form = Verdict(violations=tuple(dict.fromkeys(stored)), runs=False), None
        errors = [weight.error for weight in weights if weight.error]
        if errors:
            verdict = verdict._replace(error=errors[0], runs=False)
        warnings = [each for part in grid[0] for each in self._warnings(part)]
        if warnings:
            warnings[:0] = verdict.warnings
            verdict = verdict._replace(warnings=tuple(dict.fromkeys(warnings)))
        return Calls(
            name=name,
            grid=tuple([tuple([part.weight for part in row]) for row in grid]),
            sharded=sharded,
            verdict=verdict,
            form=form,
            tp=self.ranks.tp,
            states=self._states(*[tensor.path for weight in weights for tensor in weight.tensors]),
        )

    def _warnings(self, part: _Part) -> Iterator[Finding]:
        weight, route, matrix = part.weight, part.kind.route, part.kind.matrix
        yield from weight.warnings
        follows_table = matrix.chosen is None and matrix.split(self.ranks) in ("k", "n")
        if follows_table and matrix.layer is ASSUMED:
            own = _own_name(weight.name)
            message = f"the table of layers lacks {own}, so a split along N is assumed"
            yield finding(SPLIT_ASSUMED, message, "say how it is split, with --split")
        if follows_table and matrix.layer.content in ATTENTION and matrix.heads is None:
            message = "no config.json gives the heads, so it is assumed that the ranks divide them"
            yield finding("heads-assumed", message, "put the model's config.json beside it")
        if route.mx:
            return
        path = path_of(weight.name)
        if any(f"{path}{suffix}" in self.headers.tensors for suffix in (".bias", "_bias")):
            message = "the layer has a bias, and the T-CG matmul takes none"
            yield finding("tcg-bias", message, "add the bias after the matmul")
        if matrix.experts:
            message = "the grouped matmul has no T-CG mode, so each expert is a call of its own"
            yield finding("experts-one-by-one", message, "make them MX, to judge them as a stack")


def _form(row: Sequence[_Kind]) -> Form:
    route, parts = row[0].route, tuple(kind.matrix for kind in row)
    return Form(route, parts, stacked=route.mx and parts[0].experts is not None)


def _place(part: _Part) -> tuple[int, str]:
    return part.kind.matrix.layer.place, part.weight.name


def _parent(name: str) -> str:
    return path_of(name).rpartition(".")[0]


def _own_name(name: str) -> str:
    return path_of(ending_of(name)).rpartition(".")[2]
