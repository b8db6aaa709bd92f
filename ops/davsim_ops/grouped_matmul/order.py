"""The order in which upstream checks and normalises. The first failure is its verdict."""

from collections.abc import Callable

from davsim import Call
from davsim_ops.quant.checks import Check, Unmodelled, walk

from .arguments import ALIGN, BY_EXPERT, OTHER, PAIRS, WEIGHT, Arguments, X
from .rules import ATTRIBUTES, ENTRY, GROUPS, MODE
from .weight_rules import EACH_WEIGHT, INNER

RULES = (*ENTRY, *ATTRIBUTES, *MODE, *EACH_WEIGHT, *GROUPS, *INNER)


def _only_mx_a8w4(a: Arguments) -> None:
    if a.mode == OTHER:
        raise Unmodelled(
            f"{a[X].dtype} by {a[WEIGHT].dtype}: modes other than MX A8W4 are not modelled"
        )


def _read_sizes(a: Arguments) -> None:
    """Say what the rules may rely on: that M, K and N exist, and that K is whole pairs."""
    tensors = (*a.every(X).values(), *a.every(WEIGHT).values())
    if "required-not-null" in a.known and all(each.rank >= 2 for each in tensors):
        a.known.add("sizes")
        if a.sizes.k % ALIGN == 0:
            a.known.add("whole-pairs")


def _check_each_weight(a: Arguments) -> None:
    """Afterwards, only what holds for all of them is known."""
    before = a.known - {each.id for each in EACH_WEIGHT}
    each_knows = []
    for place in range(a.lengths[WEIGHT] if "sizes" in before else 0):
        a.place = place
        missing = {each for each in BY_EXPERT if a.name(each) not in a.tensors}
        a.known = before - missing
        each_knows.append(walk(EACH_WEIGHT, a).known | (before & missing))
    a.place = 0
    a.known = set.intersection(*each_knows) if each_knows else before


def _leave_before_inference(a: Arguments) -> None:
    if "sizes" not in a.known or 0 in (a.sizes.m, a.sizes.n):
        raise Unmodelled
    if a.attrs["groupListType"] == PAIRS:
        raise Unmodelled(
            "groupListType 2 is not modelled: the newest checks allow it, but no tiling for it "
            "is known; pass row counts with groupListType 1"
        )


# fmt: off
_ORDER: tuple[Check[Arguments] | Callable[[Arguments], None], ...] = (
    _only_mx_a8w4, *ENTRY, Arguments.unpack_carrier, *ATTRIBUTES, Arguments.drop_blank_lists,
    _read_sizes, *MODE, _check_each_weight, *GROUPS, _leave_before_inference, *INNER,
)
# fmt: on


def judge(call: Call) -> Arguments:
    """The call as normalised, with each rule that it breaks once: for the first such weight."""
    a = walk(_ORDER, Arguments(call))
    first = {each.finding.rule: each for each in reversed(a.violations)}
    a.violations = [each for each in a.violations if first[each.finding.rule] is each]
    return a
