"""Chooses the cases of one data flow, and says what they cover and what they cannot."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from davsim import Call, natural_key
from davsim_ops.weight_quant_preprocess import WEIGHT, DataFlowEntry
from davsim_ops.weight_quant_preprocess.plugins import installed_entries
from davsim_ops.weight_quant_preprocess.registry import ND_MX_SCALE
from davsim_ops.weight_quant_preprocess.tools.forms import Form, forms_of

from .choosing import TAIL_IN_K, TAIL_IN_N, Candidate, Feature, features_of, fewest
from .matmuls import MATMUL, matmul_calls
from .moves import NOT_BLIND, ROUTES, TENSORS, blind_kinds, large_calls, layout_of, small_calls
from .refusals import refused_calls

_SHARED_TOPICS = (ROUTES, TENSORS, MATMUL)


@dataclass
class FlowPlan:
    """The calls that are chosen for one flow."""

    calls: list[Candidate] = field(default_factory=list)
    matmuls: list[Candidate] = field(default_factory=list)
    refusals: dict[str, Call] = field(default_factory=dict)
    """By the rule that refuses each."""
    not_covered: list[str] = field(default_factory=list)

    @property
    def covers(self) -> dict[str, list[str]]:
        """What the calls and the matmuls test, by topic."""
        topics: dict[str, set[str]] = defaultdict(set)
        for topic, name in features_of(self.calls + self.matmuls):
            topics[topic].add(name)
        in_order = sorted(topics, key=topic_order)
        return {topic: sorted(topics[topic], key=natural_key) for topic in in_order}

    @property
    def shared_features(self) -> set[Feature]:
        """What the flow's next entry need not cover again."""
        features = features_of(self.calls + self.matmuls)
        return {each for each in features if each.topic in _SHARED_TOPICS}


def topic_order(topic: str) -> tuple[bool, bool, str]:
    """Sort the layouts before what they share, and the preprocess calls before the matmuls."""
    return topic.startswith(MATMUL), topic in _SHARED_TOPICS, topic


def plan_flow(name: str, max_bytes: int) -> FlowPlan:
    """Choose the cases of a flow. No case that runs has more than `max_bytes` of tensors."""
    entries = [entry for entry in (*installed_entries(), ND_MX_SCALE) if entry.name == name]
    plan, too_large = FlowPlan(), list[Candidate]()
    for number, entry in enumerate(entries, 1):
        forms = _distinct(forms_of(entry))
        if not forms:
            plan.not_covered.append(
                f"entry {number} of {len(entries)}: it runs none of the calls that were tried, "
                "or an earlier entry takes them; davsim run says which for a call of yours"
            )
            continue
        too_large += _add_entry(plan, entry, forms, max_bytes)
        plan.refusals = refused_calls(entry, forms) | plan.refusals
    plan.not_covered += _beyond_limit(too_large, features_of(plan.calls + plan.matmuls))
    rules = dict.fromkeys(check.id for entry in entries for check in entry.checks)
    unreached = [rule for rule in rules if rule not in plan.refusals]
    if unreached and plan.calls:
        plan.not_covered.append(f"no call was found that is refused by {', '.join(unreached)}")
    return plan


def _distinct(forms: Sequence[Form]) -> list[Form]:
    """Keep the forms that bring a new dtype to their layout."""
    seen, kept = set[object](), []
    for form in forms:
        dtypes = enumerate((form.x_dtype, form.weight_dtype, form.scale_dtype))
        brings = {(form.transposed, place, dtype) for place, dtype in dtypes}
        if not brings <= seen:
            seen |= brings
            kept.append(form)
    return kept


def _add_entry(
    plan: FlowPlan, entry: DataFlowEntry, forms: Sequence[Form], max_bytes: int
) -> list[Candidate]:
    """Add an entry's calls and matmuls to the plan. Return the candidates that are too large."""
    small, large = small_calls(entry, forms), large_calls(entry, forms)
    # Both versions of the MX flow feed the same matmul.
    matmuls = [] if entry is ND_MX_SCALE else matmul_calls(entry, forms)
    known = plan.shared_features
    for chosen, candidates in ((plan.calls, small), (plan.calls, large), (plan.matmuls, matmuls)):
        taken = fewest([each for each in candidates if each.size <= max_bytes], known)
        known |= features_of(taken)
        chosen += taken
    for layout in dict.fromkeys(map(layout_of, forms)):
        plan.not_covered += _missing_edges(layout, small + large)
        plan.not_covered += _blind_spots(layout, small)
        if entry is not ND_MX_SCALE:
            plan.not_covered += _missing_matmul(entry, layout, matmuls)
    return [each for each in (*small, *large, *matmuls) if each.size > max_bytes]


def _missing_edges(layout: str, calls: Sequence[Candidate]) -> Iterator[str]:
    """Name the extents that a layout has no call for."""
    found = features_of(calls)
    for name in (TAIL_IN_K, TAIL_IN_N, "large"):
        if Feature(layout, name) not in found:
            yield f"{layout}: {name}, as the flow takes no such weight of those that were tried"


def _blind_spots(layout: str, calls: Sequence[Candidate]) -> Iterator[str]:
    """Name the fault kinds that hide even in the best shape of a layout."""
    own = [each for each in calls if any(topic == layout for topic, _ in each.features)]
    if Feature(layout, NOT_BLIND) not in features_of(own):
        kinds = [blind_kinds(each.call.tensors[WEIGHT.target]) for each in own]
        hidden = min(kinds, key=len)
        yield f"{layout}: the shapes that the flow takes hide {', '.join(sorted(hidden))}"


def _missing_matmul(
    entry: DataFlowEntry, layout: str, matmuls: Sequence[Candidate]
) -> Iterator[str]:
    if entry.consumer is None:
        yield f"{layout}: no matmul, as the entry names no consumer"
    elif not any(each.topic == f"{MATMUL}, {layout}" for each in features_of(matmuls)):
        yield f"{layout}: no matmul, as its consumer refuses the outputs or has no exact data"


def _beyond_limit(candidates: Sequence[Candidate], covered: set[Feature]) -> Iterator[str]:
    """Name what only a case above the size limit has, under a power of two that would do."""
    named = set(covered)
    by_limit: dict[int, list[str]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda each: each.size):
        for feature in candidate.features:
            if feature not in named:
                named.add(feature)
                by_limit[1 << candidate.size.bit_length()].append(feature.name)
    for limit, names in by_limit.items():
        yield f"{', '.join(dict.fromkeys(names))}: add --max-bytes {limit}"
