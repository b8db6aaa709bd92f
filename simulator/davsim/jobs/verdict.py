"""What `run` and `check` both say of a case."""

from collections.abc import Sequence
from typing import Any

import msgspec

from davsim.files import Case
from davsim.runtime import Plan

from .exit_status import ExitStatus
from .expectations import quirk_ids


class CaseResult(msgspec.Struct, frozen=True, kw_only=True):
    """From `status` to `quirks` it is the call's own verdict, as upstream gives it."""

    id: str
    op: str
    exit_status: ExitStatus
    status: int | None
    flow: str | None
    mode: str | None
    rule: str | None
    launched: bool | None
    fault: str | None
    not_modelled: str | None
    quirks: tuple[str, ...]
    unmet: tuple[str, ...] | None
    """The expectations that do not hold; None when the case has none."""


def verdict_fields(case: Case, plan: Plan, unmet: Sequence[str]) -> dict[str, Any]:
    """The fields of a `CaseResult`, but for `op` and `exit_status`."""
    copied = ("status", "flow", "mode", "rule", "launched", "fault", "not_modelled")
    return {
        "id": case.id,
        **{name: getattr(plan, name) for name in copied},
        "quirks": quirk_ids(plan),
        "unmet": None if case.expect is None and case.quirks is None else tuple(unmet),
    }
