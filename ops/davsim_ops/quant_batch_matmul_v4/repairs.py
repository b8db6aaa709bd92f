"""Reports several broken rules as one mistake, if one change to the call mends them all."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import msgspec

from davsim import Call, Descriptor, DType, Finding, nz_storage_shape, row_major
from davsim_ops.quant.operands import HALVES, restrided

from . import fixes
from .arguments import Arguments
from .modes import A8W4_MX, E4M3, E8M0, FP4, INT8_GB, SCALE_OF, V5, WEIGHT_NZ, WORDS, Flags, Sizes
from .order import check_arguments


class Repair(NamedTuple):
    """A change to one argument."""

    fix: str
    """In the words of the rules' own fixes, where one of them makes this change."""
    call: Call


_Broken = set[str]
_OPTIONAL = ("bias", "yScale", "x2Offset", "yOffset")
_DTYPES = {"x1": (E4M3,), "out": HALVES, "x2Scale": (*HALVES, DType.FLOAT)}
"""The dtypes that a repair tries for each tensor."""


def _with_attr(call: Call, name: str, value: int) -> Call:
    return Call(call.op, call.tensors, {**call.attrs, name: value})


def _with_tensor(call: Call, name: str, tensor: Descriptor) -> Call:
    return Call(call.op, {**call.tensors, name: tensor}, call.attrs)


def _without(call: Call, name: str) -> Call:
    rest = {other: each for other, each in call.tensors.items() if other != name}
    return Call(call.op, rest, call.attrs)


def _is_about(broken: _Broken, *words: str) -> bool:
    """Whether the id of any broken rule contains one of some words."""
    return any(word in rule for rule in broken for word in words)


def _other_entry(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    if broken & {"v5-x2-not-nz", "nz-x2-format"}:
        entry = V5 if a.nz else WEIGHT_NZ
        yield Repair(f"call {entry}", Call(entry, call.tensors, call.attrs))


def _left_out(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    for name in _OPTIONAL:
        if _is_about(broken, f"{name.lower()}-null", f"{name.lower()}-absent"):
            yield Repair(f"pass null for {name}", _without(call, name))


def _group_size(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    if _is_about(broken, "group-size"):
        yield Repair(fixes.set_group_size(a), _with_attr(call, "groupSize", a.mode.groups.packed))


def _dtype(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    about_dtypes = [
        rule for rule in broken if _is_about({rule}, "dtype", "matches-out", "scale-mode")
    ]
    if len(about_dtypes) < 2:
        return
    for name, dtypes in _DTYPES.items():
        if name not in call.tensors:
            continue
        for dtype in dtypes:
            changed = call.tensors[name].replace(dtype=dtype)
            yield Repair(fixes.retype(name, dtype), _with_tensor(call, name, changed))


def _companion_shape(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    for name, shape in a.shapes.items():
        own = {rule for rule in broken if name.lower() in rule}
        # A shape can also break a rule on the groups, which are inferred from it.
        is_shared = len(own) > 1 or _is_about(broken, "group-size")
        if name not in SCALE_OF and is_shared and _is_about(own, "-shape", "-rank"):
            dense = call.tensors[name].as_dense(shape).replace(offset=0)
            yield Repair(fixes.reshape(a, name), _with_tensor(call, name, dense))


def _scale_of_another_mode(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    """Repair a scale that is missing, spare or of another rank, and so selects another mode."""
    x2_scale = call.tensors.get("x2Scale")
    has_sizes = a.is_matrix("x1") and a.is_matrix("x2")
    if x2_scale is None or not has_sizes or not _is_about(broken, "scale-dtype", "scale-rank"):
        return
    if x2_scale.dtype in WORDS and "x1Scale" in call.tensors:
        yield Repair("pass null for x1Scale", _without(call, "x1Scale"))
    dtype = E8M0 if a.mode.a8w4 or a.mx else DType.FLOAT
    modes = [A8W4_MX] if a.mode.a8w4 else dict.fromkeys((a.mode, INT8_GB))
    for mode, name in product(modes, SCALE_OF.values()):
        shape = mode.shapes(Sizes(a.m, a.k, a.n), a.flags)[name]
        fix = f"pass {name} as dense {list(shape)} and make {name} {dtype}"
        yield Repair(fix, _with_tensor(call, name, Descriptor.of(dtype, shape)))


def _carrier(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    """Relabel a FLOAT x2 as FP4, in case its shape counts values and not words."""
    if "carrier" in a.known:
        relabelled = call.tensors["x2"].replace(dtype=FP4)
        yield Repair(f"make x2 {FP4}", _with_tensor(call, "x2", relabelled))


def _flag(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    # In A8W4 a wrong flag always breaks a rule of its own.
    signs = ("transpos",) if a.mode.a8w4 else ("transpos", "k-match", "-shape")
    if _is_about(broken, *signs):
        for name, is_set in a.given_flags.items():
            flag = f"transpose{name.upper()}"
            fix = f"set {flag} to {fixes.flag_text(not is_set)}"
            yield Repair(fix, _with_attr(call, flag, not is_set))


def _strides(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    for name in SCALE_OF:
        if a.is_matrix(name) and _is_about(broken, "transpos", "nz-storage-size"):
            other = restrided(call.tensors[name], name in a.exchanged)
            fix = f"give {name} the strides {list(other.strides)}"
            yield Repair(fix, _with_tensor(call, name, other))


def _operand_shape(call: Call, a: Arguments, broken: _Broken) -> Iterator[Repair]:
    """Give x1 or x2 the sizes that out and the other operand have."""
    out = call.tensors.get("out")
    if out is None or out.rank < 2 or "carrier" in a.known:
        return
    flags = Flags(*a.given_flags.values())
    for name, k in (("x1", a.k2), ("x2", a.k)):
        shape = a.mode.shapes(Sizes(out.shape[0], k, out.shape[-1]), flags)[name]
        if name not in call.tensors or shape == call.tensors[name].shape or 0 in shape:
            continue
        tensor = call.tensors[name].as_dense(shape).replace(offset=0)
        if name in a.exchanged:
            tensor = restrided(tensor, transposed=False)
        if name == "x2" and a.nz:
            stored = tensor.T if name in a.exchanged else tensor
            tensor = tensor.replace(storage_shape=nz_storage_shape(stored.shape, a.c0))
        yield Repair(_pass_as(name, tensor), _with_tensor(call, name, tensor))


def _pass_as(name: str, tensor: Descriptor) -> str:
    fix = f"pass {name} as {list(tensor.shape)}"
    if tensor.strides != row_major(tensor.shape):
        fix += f" with strides {list(tensor.strides)}"
    if tensor.storage_shape != tensor.shape:
        fix += f" in the storage {list(tensor.storage_shape)}"
    return fix


_KINDS: tuple[Callable[[Call, Arguments, _Broken], Iterator[Repair]], ...] = (
    _other_entry,
    _left_out,
    _group_size,
    _dtype,
    _companion_shape,
    _scale_of_another_mode,
    _carrier,
    _flag,
    _strides,
    _operand_shape,
)
"""Of two repairs that mend as much, the earlier is taken."""


def _symptom(finding: Finding) -> tuple[str, str]:
    return finding.rule, finding.message


def _mended(repair: Repair, findings: Sequence[Finding]) -> list[Finding]:
    """List the findings that a repair clears. The list is empty if it changes or adds another."""
    trial = check_arguments(repair.call)
    left = {_symptom(each.finding) for each in trial.violations}
    if trial.not_modelled or trial.is_empty or not left <= set(map(_symptom, findings)):
        return []
    return [each for each in findings if _symptom(each) not in left]


def _as_one(repair: Repair, mended: Sequence[Finding]) -> Finding:
    """Return the first finding, with the fix that clears them all."""
    first, *others = mended
    for each in mended:
        if each.hint and each.hint.startswith(repair.fix):  # A rule's own wording says more.
            return msgspec.structs.replace(first, hint=each.hint)
    hint = f"{repair.fix}, which also mends {', '.join(each.rule for each in others)}"
    return msgspec.structs.replace(first, hint=hint)


def _without_repeats(findings: Sequence[Finding]) -> list[Finding]:
    """Keep the first of the findings with one rule and one fix. Upstream tests some twice."""
    firsts: dict[tuple[str, str], Finding] = {}
    for each in findings:
        fix = (each.hint or "").partition(";")[0]
        firsts.setdefault((each.rule, fix), each)
    return list(firsts.values())


def merge_by_mistake(call: Call, a: Arguments, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Keep one finding for each mistake. The first, which is upstream's verdict, stays first."""
    reported = _without_repeats(findings)
    if len(reported) < 2:
        return tuple(reported)
    broken = {each.rule for each in reported}
    repairs = (repair for kind in _KINDS for repair in kind(call, a, broken))
    options = []
    for repair in repairs:
        cleared = _mended(repair, findings)
        mended = [each for each in reported if each in cleared]
        options.append((repair, mended))
        if len(mended) == len(reported):
            break
    unmerged = set(reported)
    options.sort(key=lambda option: len(option[1]), reverse=True)  # What mends most comes first.
    for repair, mended in options:
        if len(mended) > 1 and unmerged.issuperset(mended):
            unmerged -= set(mended)
            reported[reported.index(mended[0])] = _as_one(repair, mended)
            reported = [each for each in reported if each not in mended[1:]]
    return tuple(reported)
