"""Holds a call against the `expect` and `quirks` of its case."""

from collections.abc import Mapping, Sequence

import numpy as np

from davsim.compare import within_one_ulp
from davsim.files import Case
from davsim.model import InputError, respell
from davsim.runtime import Op, Outcome, Plan

from .exit_status import ExitStatus

_VERDICT_KEYS = ("status", "flow", "mode", "rule", "launched")


def quirk_ids(plan: Plan) -> tuple[str, ...]:
    return tuple(sorted({quirk.rule for quirk in plan.quirks}))


def unmet_by_plan(case: Case, plan: Plan) -> list[str]:
    """The expectations that need no data. What is not modelled neither meets nor fails them."""
    expect = case.expect or {}
    keys = ("flow", "mode") if plan.status is None else _VERDICT_KEYS
    pairs = {key: (getattr(plan, key), expect[key]) for key in keys if key in expect}
    if not plan.not_modelled:
        tiling = next((kernel.tiling for kernel in plan.launches if kernel.tiling), None) or {}
        for field, value in (expect.get("tiling") or {}).items():
            pairs[f"tiling.{field}"] = (tiling.get(field), value)
        if case.quirks is not None:
            pairs["quirks"] = (list(quirk_ids(plan)), sorted(set(case.quirks)))
    return _unequal(pairs)


def expected_digests(case: Case, op: Op) -> dict[str, str]:
    given = respell((case.expect or {}).get("sha256") or {}, op.outputs, "expect.sha256 output")
    return {name: str(sha256).lower() for name, sha256 in given.items()}


def unmet_by_outputs(case: Case, outcome: Outcome, sha256: Mapping[str, str]) -> list[str]:
    expect = {} if outcome.plan.not_modelled else case.expect or {}
    digests = expected_digests(case, outcome.op) if expect else {}
    unmet = _unequal({f"sha256.{n}": (sha256.get(n), d) for n, d in digests.items()})
    if expect.get("hex") is None:
        return unmet
    try:
        wanted = np.frombuffer(bytes.fromhex(expect["hex"]), np.uint8)
    except ValueError:
        raise InputError("expect.hex must be pairs of hexadecimal digits") from None
    if (output := next(iter(outcome.outputs.values()), None)) is None:
        return [*unmet, "hex: there is no output"]
    exact = expect.get("exact") is not False
    found = output.raw()
    if np.array_equal(found, wanted) or (not exact and within_one_ulp(wanted, found, output.dtype)):
        return unmet
    return [
        *unmet,
        "hex: the output differs" + " by more than one unit in the last place" * (not exact),
    ]


def judge(case: Case, plan: Plan, unmet: Sequence[str]) -> ExitStatus:
    """A case passes when it meets its expectations, a refusal that it expects included."""
    expect = case.expect or {}
    refusal_expected = expect.get("status") or expect.get("rule") or expect.get("launched") is False
    if unmet or plan.fault or (plan.refusal and not refusal_expected):
        return ExitStatus.FINDING
    return ExitStatus.UNJUDGED if plan.not_modelled else ExitStatus.FINE


def _unequal(pairs: Mapping[str, tuple[object, object]]) -> list[str]:
    return [
        f"{key} is {found}, and {wanted} was expected"
        for key, (found, wanted) in pairs.items()
        if found != wanted
    ]
