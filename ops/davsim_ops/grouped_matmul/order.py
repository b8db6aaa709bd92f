"""The order in which upstream checks and normalises. The first failure is its verdict."""

from davsim import Call, Violation
from davsim_ops.quant.checks import Step, StopChecks, run_checks

from .arguments import ALIGN, BY_EXPERT, OTHER, PAIRS, WEIGHT, Arguments, X
from .rules import ATTRIBUTES, ENTRY, GROUPS, MODE
from .weight_rules import EACH_WEIGHT, INNER

RULES = (*ENTRY, *ATTRIBUTES, *MODE, *EACH_WEIGHT, *GROUPS, *INNER)


def _stop_if_other_mode(a: Arguments) -> None:
    if a.mode == OTHER:
        raise StopChecks(
            f"{a[X].dtype} by {a[WEIGHT].dtype}: modes other than MX A8W4 are not modelled"
        )


def _read_sizes(a: Arguments) -> None:
    """Mark what the rules may rely on: that M, K and N exist, and that K is whole pairs."""
    tensors = (*a.every(X).values(), *a.every(WEIGHT).values())
    if "required-not-null" in a.known and all(each.rank >= 2 for each in tensors):
        a.known.add("sizes")
        if a.sizes.k % ALIGN == 0:
            a.known.add("whole-pairs")


def _check_each_weight(a: Arguments) -> None:
    """Run `EACH_WEIGHT` on every weight. Afterwards, only what holds for all of them is known."""
    before = a.known - {each.id for each in EACH_WEIGHT}
    if "sizes" not in before:
        a.known = before
        return
    known_by_weight = []
    for place in range(a.lengths[WEIGHT]):
        a.place = place
        missing = {each for each in BY_EXPERT if a.name(each) not in a.tensors}
        a.known = before - missing
        run_checks(EACH_WEIGHT, a)
        known_by_weight.append(a.known | (before & missing))
    a.place = 0
    a.known = set.intersection(*known_by_weight)


def _stop_before_inference(a: Arguments) -> None:
    if "sizes" not in a.known or 0 in (a.sizes.m, a.sizes.n):
        raise StopChecks
    if a.attrs["groupListType"] == PAIRS:
        raise StopChecks(
            "groupListType 2 is not modelled: the newest checks allow it, but no tiling for it "
            "is known; pass row counts with groupListType 1"
        )


# fmt: off
_ORDER: tuple[Step[Arguments], ...] = (
    _stop_if_other_mode, *ENTRY, Arguments.unpack_carrier, *ATTRIBUTES, Arguments.drop_blank_lists,
    _read_sizes, *MODE, _check_each_weight, *GROUPS, _stop_before_inference, *INNER,
)
# fmt: on


def check_arguments(call: Call) -> Arguments:
    """Normalise a call, and find each rule that it breaks. A rule is reported only once."""
    a = run_checks(_ORDER, Arguments(call))
    first_by_rule: dict[str, Violation] = {}
    for each in a.violations:
        first_by_rule.setdefault(each.finding.rule, each)
    a.violations = list(first_by_rule.values())
    return a
