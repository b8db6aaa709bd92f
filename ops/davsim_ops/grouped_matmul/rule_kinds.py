"""Makes the kinds of rule that `rules.py` and `weight_rules.py` use."""

from collections.abc import Callable

from davsim import PARAM_INVALID, DType
from davsim_ops.quant.checks import Check, check

from .arguments import (
    Arguments,
)

GroupedCheck = Check[Arguments]
Text = Callable[[Arguments], str]


def rule(
    id: str,
    needs: str,
    requires: str,
    holds: Callable[[Arguments], object],
    message: Text,
    hint: Text,
    status: int = PARAM_INVALID,
) -> GroupedCheck:
    """Make a rule. `needs` names the lists that must be present, and the rules that must hold."""
    return check(id, needs, requires, holds, message, hint, status, gives=id)


def pass_wanted(a: Arguments, parameter: str, **sizes: int) -> str:
    """Advise the well-formed tensor for a parameter, with the call's sizes or with others."""
    return f"pass {a.name(parameter)} as {a.wanted(parameter, **sizes)}"


def shape_rule(
    id: str, parameter: str, needs: str, requires: str, holds: Callable[[Arguments], object]
) -> GroupedCheck:
    """Make a rule on a tensor's shape. Its fix is the well-formed tensor."""
    return rule(
        id, f"{parameter} sizes {needs}", requires, holds,
        lambda a: f"{a.name(parameter)} is {list(a[parameter].shape)}; it must be "
        f"{list(a.wanted(parameter).shape)}",
        lambda a: pass_wanted(a, parameter),
    )  # fmt: skip


def dtype_rule(
    id: str, parameter: str, needs: str, what: str, dtypes: Callable[[Arguments], tuple[DType, ...]]
) -> GroupedCheck:
    """Make a rule on a tensor's dtype. Its fix is the first of `dtypes`."""
    return rule(
        id, f"{parameter} {needs}", f"{parameter} has {what}",
        lambda a: a[parameter].dtype in dtypes(a),
        lambda a: f"{a.name(parameter)} is {a[parameter].dtype}; it must have {what}",
        lambda a: f"make {a.name(parameter)} {dtypes(a)[0]}",
    )  # fmt: skip


def attribute_rule(
    id: str, name: str, needs: str, requires: str, holds: Callable[[Arguments, int], bool], fix: int
) -> GroupedCheck:
    """Make a rule on an integer attribute. Its fix is to set the value `fix`."""
    return rule(
        id, needs, f"{name} is {requires}",
        lambda a: holds(a, a.attrs[name]),
        lambda a: f"{name} is {a.attrs[name]}; it must be {requires}",
        lambda a: f"set {name} to {fix}",
    )  # fmt: skip


def absent_rule(id: str, *parameters: str) -> GroupedCheck:
    """Make the rule that some lists are null."""

    def passed(a: Arguments) -> list[str]:
        return [each for each in parameters if each in a.known]

    return rule(
        id, "", f"null: {', '.join(parameters)}",
        lambda a: not passed(a),
        lambda a: f"MX A8W4 takes no {' and no '.join(passed(a))}",
        lambda a: " and ".join(f"pass null for {each}" for each in passed(a)),
    )  # fmt: skip


def present_rule(id: str, parameter: str, what: str) -> GroupedCheck:
    """Make the rule that a list is not null. `what` says what it must hold."""
    return rule(
        id, "required-not-null", f"{parameter} is not null",
        lambda a: parameter in a.known,
        lambda a: f"{parameter} is null or empty; it must hold {what}",
        lambda a: pass_wanted(a, parameter),
    )  # fmt: skip
