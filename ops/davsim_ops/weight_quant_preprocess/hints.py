"""For a refused call: every check that fails, the fixes that need the flow, and likely causes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile
from math import inf

from msgspec.structs import replace

from davsim import Call, DType, Finding, align, ceil_div, row_major
from davsim_ops.quant.causes import Cause, container_cause, group_causes, with_causes
from davsim_ops.quant.operands import CONTAINERS, GROUP, restrided

from .judges import PER_GROUP, SCALE_DTYPE, Condition
from .registry import DataFlowEntry
from .request import NAME, ROLES, SCALE, WEIGHT, Request
from .rules import Check

_NO_FLOW = ("flow-supported",)
_FOUR_BIT = (DType.FLOAT4_E2M1, DType.INT4)

# The checks that cannot be judged once another has failed, by the start of their ids.
_BLOCKS = {
    "out-offset-paired": ("out-offset-",),
    "out-bias-paired": ("out-bias-",),
    "scale-mx-rank": ("scale-mx-",),
    "out-weight-nz-rank": ("out-weight-nz-storage",),
}

# The rules that can fail for a tensor's transposition alone.
_TURNED_BY = {
    "flow-supported": (WEIGHT,),
    "weight-transposed": (WEIGHT,),
    "weight-row-major": (WEIGHT,),
    "weight-packed-dim-even": (WEIGHT,),
    "scale-mx-transposed": (SCALE,),
}


def nearest(r: Request, entries: Iterable[DataFlowEntry]) -> tuple[DataFlowEntry, list[Condition]]:
    """The entry whose judge a call misses least, and the conditions that it misses."""
    least = inf
    for entry in entries:
        cost, missed = 0, []
        for condition in entry.judge:
            if not condition.holds(r):
                missed.append(condition)
                cost += condition.cost
                if cost >= least:
                    break
        if cost < least:
            least, best = cost, (entry, missed)
    return best


def _fix(rule: str, r: Request, as_needed: Request, entries: Sequence[DataFlowEntry]) -> str:
    """The fix of a rule that has none of its own, because it depends on the whole flow."""
    for role in ROLES:
        if rule.startswith(f"out-{role.id}-"):
            if role.target not in as_needed:
                return f"pass null for {role.target}"
            return f"describe {role.target} as {as_needed[role.target]}"
    return " and ".join(_how_to_meet(each, r) for each in nearest(r, entries)[1])


def _how_to_meet(condition: Condition, r: Request) -> str:
    if condition is PER_GROUP and r.weight.rank == 2:
        size_is_free = r.x_dtype.bits == 16 and 0 < r.k_group_size < r.k
        size = r.k_group_size if size_is_free else GROUP
        if r.k > size:
            return f"pass weightScale as {[ceil_div(r.k, size), r.n]}, in groups of {size}"
    return f"make {condition.subject} {condition.needed}"


def surely_fails(check: Check, r: Request) -> bool:
    """Whether a check fails, for a call that may have failed one that this check relies on."""
    try:
        return not check.holds(r)
    except (ArithmeticError, LookupError, ValueError):
        return False


def _failures(r: Request, entry: DataFlowEntry, refused: str) -> Iterator[Finding]:
    """The checks that fail after the one that refused."""
    blocked = (refused, *_BLOCKS.get(refused, ()))
    for check in dropwhile(lambda check: check.id != refused, entry.checks):
        if not check.id.startswith(blocked) and surely_fails(check, r):
            blocked += _BLOCKS.get(check.id, ())
            yield check.violation(NAME, r).finding


def _container(r: Request) -> Iterator[Cause]:
    """Find 4-bit data in a wider dtype: N or K is then too small for the scale."""
    weight, scale = r.weight, r.scale
    if weight.dtype not in CONTAINERS or weight.rank < 2 or not scale.rank:
        return
    shape, groups_per_row = scale.shape, 1
    if scale.dtype is DType.FLOAT8_E8M0 and scale.rank > 2:  # MX keeps its groups in pairs.
        shape, groups_per_row = scale.shape[:-1], 2
    factor, n = CONTAINERS[weight.dtype], shape[-1]
    rows = shape[-2] if len(shape) > 1 else 0
    integers = weight.dtype is DType.INT32 and r.x_dtype.bits == 16
    held = DType.INT4 if integers else DType.FLOAT4_E2M1
    if r.n * factor == n:
        yield container_cause(WEIGHT.source, weight, -1, _NO_FLOW, held)
    elif rows == ceil_div(r.k * factor, (r.k_group_size or GROUP) * groups_per_row):
        yield container_cause(WEIGHT.source, weight, -2, _NO_FLOW, held)


def _scale_dtype(r: Request, entries: Sequence[DataFlowEntry]) -> Iterator[Cause]:
    entry, missed = nearest(r, entries)
    if [each.subject for each in missed] == [SCALE_DTYPE]:
        text = f"the nearest flow, {entry.name}, takes a {missed[0].needed} weightScale"
        yield Cause("scale-dtype-wrong", text, _NO_FLOW)


def _extents(r: Request) -> Iterator[Cause]:
    tcg = r.x_dtype is DType.FLOAT8_E4M3FN and r.x_scale_dtype is DType.UNDEFINED
    if tcg and r.weight.dtype is DType.FLOAT4_E2M1 and r.k <= GROUP:
        text = f"K = {r.k} is too short for the two groups that T-CG needs; pad K to {2 * GROUP}"
        yield Cause("extent-unsupported", text, _NO_FLOW)
    name, size = r.packed_dim
    text = f"the nearest accepted {name} is {size + 1}"
    if tcg and name == "N":
        text = f"the matmul needs N = {align(size, 8)}; the ND route, transposed, takes any N"
    yield Cause("extent-unsupported", text, ("weight-packed-dim-even",))


def _groups(r: Request) -> Iterator[Cause]:
    if r.scale.rank == 3 and r.scale.shape[1] == r.n:
        rules = ("scale-mx-shape", "group-size-32")
        yield from group_causes(r.k, r.scale.shape[0], 2, rules, r.k_group_size)
    elif r.scale.shape == (1, r.n) and r.x_dtype.bits == 8 and r.weight.dtype in _FOUR_BIT:
        yield from group_causes(r.k, 1, 1, _NO_FLOW, r.k_group_size)


def _label(r: Request, as_needed: Request) -> Iterator[Cause]:
    needed = as_needed.out_weight
    if WEIGHT.target not in r or not needed.format.is_nz:
        return
    found = f"outWeight is labelled {r.out_weight.format}"
    if len(r.out_weight.storage_shape) <= r.weight.rank:
        found = "outWeight's storage is flat, as it is before a cast"
    text = f"{found}; it needs {needed.format} with the storage {list(needed.storage_shape)}"
    rules = ("out-weight-nz-rank", "out-weight-nz-format")
    yield Cause("format-label-wrong", text, (*rules, *_NO_FLOW))


def _transposition(call: Call, rule: str, accepts: Callable[[Call], bool]) -> Iterator[Cause]:
    for role in _TURNED_BY.get(rule, ()):
        tensor = call.tensors[role.source]
        mx = role is SCALE and tensor.rank > 2
        if tensor.rank < 2:
            continue
        other = restrided(tensor, tensor.strides != row_major(tensor.shape), mx)
        trial = {**call.tensors, role.source: other}
        out = trial[role.target]
        if out.rank == other.rank:
            trial[role.target] = out.replace(strides=other.strides)
        if accepts(Call(call.op, trial, call.attrs)):
            text = f"the call passes once {role.source} has the strides {list(other.strides)}"
            yield Cause("transpose-mismatch", text, (rule,))
            return


def all_violations(
    call: Call,
    refusal: Finding,
    entry: DataFlowEntry | None,
    entries: Sequence[DataFlowEntry],
    as_needed: Request,
    accepts: Callable[[Call], bool],
) -> tuple[Finding, ...]:
    """List every check that a refused call fails, each with its fix and its likely causes.

    `as_needed` is the call with the outputs that it should have.
    """
    r = Request.of(call)
    complete = all(name in r for role in (WEIGHT, SCALE) for name in role[1:])
    others = _failures(r, entry, refusal.rule) if entry and complete else ()
    findings = [
        each if each.hint else replace(each, hint=_fix(each.rule, r, as_needed, entries))
        for each in (refusal, *others)
    ]
    if not complete or r.weight.rank < 2:
        return tuple(findings)
    causes = [*_extents(r), *_groups(r), *_label(r, as_needed)]
    if entry is None:
        causes += (*_container(r), *_scale_dtype(r, entries))
    return with_causes(findings, [*causes, *_transposition(call, refusal.rule, accepts)])
