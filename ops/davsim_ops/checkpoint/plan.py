"""Joins stored weights into what each matmul reads, and judges that. No data is read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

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
    expert_named,
    layer_named,
    path_of,
)
from .stored.weights import LeftOut, Weight, find_weights

SPLIT_ASSUMED = "split-assumed"


class Planner:
    """Makes the `Calls` of a checkpoint, and judges its forms over other ranks on request."""

    def __init__(self, headers: Headers, settings: Settings) -> None:
        self.headers, self.settings = headers, settings
        self.ranks = Ranks(settings.tp, settings.ep)
        self._sharded: dict[tuple[Form, Ranks], Sharded] = {}
        self._weights, self._left_out = find_weights(headers, settings)
        self._expert_counts = self._count_experts()
        self._heads_bind_all = self._attention_is_left_out()
        self._routes = {weight.name: self._route(weight) for weight in self._weights}
        self._matrices = {weight.name: self._matrix(weight) for weight in self._weights}

    def plan(self) -> tuple[list[Calls], list[LeftOut]]:
        """The calls of the chosen weights, and every other tensor, each in the order of names."""
        left_out = []
        for each in self._left_out:
            reason = self._why_not_named(each.name) if each.scheme else None
            left_out.append(LeftOut(each.name, reason) if reason else each)
        every = []
        for name, grid in self._grids().items():
            reasons = {weight.name: self._why_unwanted(weight) for row in grid for weight in row}
            if self.settings.server and not all(reasons.values()):
                every.append(self._served(name, grid))  # A server joins all parts, or none.
                continue
            for row in grid:
                joined = self._form(row) if self._can_join(row) else None
                for weight in row:
                    reason = reasons[weight.name]
                    if reason:
                        left_out += [LeftOut(tensor.name, reason) for tensor in weight.tensors]
                    else:
                        every.append(self._alone(weight, joined))
        every.sort(key=lambda calls: natural_key(calls.name))
        return every, sorted(left_out, key=lambda each: natural_key(each.name))

    def sharded(self, form: Form, ranks: Ranks) -> Sharded:
        """A form over some ranks. Each is judged once."""
        found = self._sharded.get((form, ranks))
        if found is None:
            found = self._sharded[form, ranks] = shard(form, ranks)
        return found

    def _why_not_named(self, name: str) -> str | None:
        if self.settings.only and not matches(name, self.settings.only):
            return "not named by --only"
        return "named by --skip" if matches(name, self.settings.skip) else None

    def _why_unwanted(self, weight: Weight) -> str | None:
        settings, reason = self.settings, self._why_not_named(weight.name)
        if reason or weight.violations:
            return reason
        if settings.flow == "mx" and weight.scale_dtype is not E8M0:
            return "no MX scale, for --flow mx"
        if settings.server and weight.family == FLOAT and settings.scale_dtype is not E8M0:
            return f"float, and {settings.server} leaves it so"
        return None

    def _count_experts(self) -> dict[str, int]:
        """For each layer whose experts are stored apart, how many it has."""
        counts: dict[str, int] = defaultdict(int)
        for weight in self._weights:
            expert = expert_named(weight.name)
            if expert:
                counts[expert.stack] = max(counts[expert.stack], expert.number + 1)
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

    def _grids(self) -> dict[str, list[list[Weight]]]:
        """By the name of what a server makes of them: the weights, by expert and by part."""
        found: dict[str, dict[int, list[Weight]]] = defaultdict(lambda: defaultdict(list))
        for weight in self._weights:
            layer = self._matrices[weight.name].layer
            expert = expert_named(weight.name) if weight.experts is None else None
            parent, _, own = path_of(weight.name).rpartition(".")
            if expert:
                stack = {GATE_UP: "w13", "down_proj": "w2"}.get(layer.fused or own, own)
                found[f"{expert.stack}.{stack}_weight"][expert.number].append(weight)
            elif layer.fused and (self.settings.server or weight.experts):
                found[f"{parent}.{layer.fused}.weight".lstrip(".")][0].append(weight)
            else:
                found[weight.name][0].append(weight)
        return {
            name: [sorted(rows[number], key=self._place) for number in sorted(rows)]
            for name, rows in found.items()
        }

    def _place(self, weight: Weight) -> tuple[int, str]:
        return self._matrices[weight.name].layer.place, weight.name

    def _route(self, weight: Weight) -> Route:
        settings, stored, mode = self.settings, weight.scale_dtype, weight.mode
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
        return Route(weight.dtype, dtype, mode, layout, nd_scale, served, Soc.named(settings.soc))

    def _matrix(self, weight: Weight) -> Matrix:
        config, name = self.headers.config, weight.name
        layer = layer_named(name, config.model_type) or ASSUMED
        if weight.family == "gpt-oss" and layer.content is Content.GATE_UP:
            layer = LAYERS["mlp1"]
        expert = expert_named(name)
        has_heads = layer.content in ATTENTION or self._heads_bind_all
        return Matrix(
            layer=layer,
            chosen=chosen_split(name, self.settings.splits),
            k=weight.k,
            n=weight.n,
            experts=weight.experts or (self._expert_counts[expert.stack] if expert else None),
            heads=config.heads_of(name) if has_heads else None,
            in_groups=config.model_type == GPT_OSS and weight.experts is not None,
        )

    def _form(self, row: Sequence[Weight]) -> Form:
        route, parts = self._routes[row[0].name], tuple(self._matrices[each.name] for each in row)
        return Form(route, parts, stacked=route.mx and parts[0].experts is not None)

    def _can_join(self, row: Sequence[Weight]) -> bool:
        """Whether the parts differ only in N."""
        kinds = {
            (self._routes[e.name], e.k, e.experts, self._matrices[e.name].split(self.ranks))
            for e in row
        }
        return len(kinds) == 1

    def _alone(self, weight: Weight, joined: Form | None) -> Calls:
        """A weight that is prepared by itself. An MX expert is still judged in its stack.

        `joined` is the form that it has with its fellow parts.
        """
        form = self._form([weight])
        own = form._replace(stacked=form.stacked and weight.experts is not None)
        if form.stacked and joined:
            form = joined
        sharded = self.sharded(own, self.ranks)
        verdict = self.sharded(form, self.ranks).verdict
        violations, runs = verdict.violations, verdict.runs and sharded.verdict.runs
        if not (runs or violations):  # The preprocessor may refuse a part, and take the whole.
            violations = sharded.verdict.violations
        verdict = verdict._replace(flow=sharded.verdict.flow, violations=violations, runs=runs)
        return self._calls(weight.name, [[weight]], sharded, verdict, form)

    def _served(self, name: str, grid: list[list[Weight]]) -> Calls:
        first, server = grid[0][0], self.settings.server
        form = self._form(grid[0])
        if len(grid) == len(grid[0]) == 1 and not (form.stacked and first.experts is None):
            name = first.name
        is_regular = self._can_join(grid[0]) and all(self._form(row) == form for row in grid)
        if not is_regular or self._has_unlike_sibling(first):
            message = f"{server} joins the parts of {name}, and they differ in scheme or in shape"
            verdict = Verdict(violations=(finding("fused-parts-differ", message),), runs=False)
            sharded = self.sharded(self._form([first]), self.ranks)._replace(shapes=())
            return self._calls(name, grid, sharded, verdict, None)
        sharded = self.sharded(form, self.ranks)
        verdict, experts = sharded.verdict, form.parts[0].experts
        if not form.route.mx:
            verdict = Verdict(error=f"{server} has no flow for 16-bit scales", runs=False)
        elif experts and first.experts is None and len(grid) < experts:
            error = f"only {len(grid)} of the {experts} experts of {name} could be read"
            verdict = verdict._replace(error=error, runs=False)
        return self._calls(name, grid, sharded, verdict, form)

    def _has_unlike_sibling(self, weight: Weight) -> bool:
        """Whether a part that would be joined with this one is stored, and is left out."""
        layer, parent = self._matrices[weight.name].layer, path_of(weight.name).rpartition(".")[0]
        return layer.fused is not None and (parent, layer.fused) in self._left_out_parts

    @cached_property
    def _left_out_parts(self) -> set[tuple[str, str | None]]:
        layers = {each.name: layer_named(each.name) for each in self._left_out}
        return {
            (path_of(name).rpartition(".")[0], layer.fused)
            for name, layer in layers.items()
            if layer
        }

    def _calls(
        self,
        name: str,
        grid: list[list[Weight]],
        sharded: Sharded,
        verdict: Verdict,
        form: Form | None,
    ) -> Calls:
        """Add what the stored weights themselves show."""
        weights = [weight for row in grid for weight in row]
        stored = tuple(dict.fromkeys(each for weight in weights for each in weight.violations))
        error = next((weight.error for weight in weights if weight.error), None)
        if stored:  # Its extents cannot be trusted.
            verdict, form = Verdict(violations=stored, runs=False), None
        route = sharded.whole.route
        warnings = [each for weight in grid[0] for each in self._warnings(weight, route)]
        paths = [tensor.path for weight in weights for tensor in weight.tensors]
        return Calls(
            name=name,
            grid=tuple(map(tuple, grid)),
            sharded=sharded,
            verdict=verdict._replace(
                warnings=tuple(dict.fromkeys((*verdict.warnings, *warnings))),
                error=error or verdict.error,
                runs=verdict.runs and not error,
            ),
            form=form,
            tp=self.ranks.tp,
            states={path: self.headers.states[path] for path in paths},
        )

    def _warnings(self, weight: Weight, route: Route) -> Iterator[Finding]:
        yield from weight.warnings
        matrix = self._matrices[weight.name]
        follows_table = matrix.chosen is None and matrix.split(self.ranks) in ("k", "n")
        if follows_table and matrix.layer is ASSUMED:
            own = path_of(weight.name).rpartition(".")[2]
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
