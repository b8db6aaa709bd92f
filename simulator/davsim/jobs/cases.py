"""What the commands that take cases share: making the call, and holding it against `expect`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from davsim.compare import within_one_ulp
from davsim.files import Case, TensorSpec
from davsim.model import Descriptor, InputError, Ranges, respell
from davsim.runtime import Device, Op, Outcome, Plan, Tensor, find_op
from davsim.trace import digest

from .exit_status import ExitStatus, Judged

_VERDICT_KEYS = ("status", "flow", "mode", "rule", "launched")


class CaseResult(Judged, frozen=True, kw_only=True):
    """The verdict on one case, as `run` and `check` both give it.

    From `status` to `quirks` it is the call's own verdict, as upstream gives it.
    """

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


@contextmanager
def naming_the_case(case: Case) -> Iterator[None]:
    """Make an error say which case it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{case.where}: {error}" if case.where else str(error)) from None


def tensor_specs(case: Case, op: Op) -> dict[str, TensorSpec]:
    specs = op.arguments(case.tensors)
    return {name: spec for name, spec in specs.items() if isinstance(spec, TensorSpec)}


def attempt_case(device: Device, case: Case) -> Outcome:
    """Make a case's call, with each storage filled as the case says."""
    op = find_op(case.op)
    given = {name: spec.given_storage() for name, spec in tensor_specs(case, op).items()}

    def place(name: str, descriptor: Descriptor) -> Tensor:
        tensor = device.empty(descriptor)
        storage = given.get(name)
        if storage is not None:
            tensor.allocation.host_write(0, storage)
        elif name in given:
            fill = Ranges.span(0, descriptor.nbytes if op.writes(name) else 0)
            tensor.allocation.host_write(0, case.generated(name, descriptor.nbytes), fill)
        return tensor

    return device.attempt(op, case.descriptors, case.attrs, place)


def quirk_ids(plan: Plan) -> tuple[str, ...]:
    return tuple(sorted({quirk.rule for quirk in plan.quirks}))


def expects_of_plan(case: Case) -> bool:
    """Whether `expect` says anything that can be judged without data."""
    expect = case.expect or {}
    return any(key in expect for key in _VERDICT_KEYS) or bool(expect.get("tiling"))


def unmet_by_plan(case: Case, plan: Plan) -> list[str]:
    """List the failed expectations that need no data. What is not modelled fails none."""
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
    """Return the digests in `expect`, under the proper names of the outputs."""
    items = filter(op.writes, op.arguments(case.tensors))
    names = dict.fromkeys((*op.outputs, *items))
    given = respell((case.expect or {}).get("sha256") or {}, names, "expect.sha256 output")
    return {name: str(sha256).lower() for name, sha256 in given.items()}


def unmet_by_outputs(case: Case, outcome: Outcome, sha256: Mapping[str, str]) -> list[str]:
    """List the failed expectations on the outputs' bytes. `sha256` has the outputs' digests."""
    expect = {} if outcome.plan.not_modelled else case.expect or {}
    digests = expected_digests(case, outcome.op) if expect else {}
    pairs = {f"sha256.{n}": (sha256.get(n), d) for n, d in digests.items()}
    unmet = _unequal(pairs)
    if expect.get("hex") is None:
        return unmet
    try:
        wanted = np.frombuffer(bytes.fromhex(expect["hex"]), np.uint8)
    except ValueError:
        raise InputError("expect.hex must be pairs of hexadecimal digits") from None
    output = next(iter(outcome.outputs.values()), None)
    if output is None:
        return [*unmet, "hex: there is no output"]
    exact = expect.get("exact") is not False
    found = output.raw()
    if np.array_equal(found, wanted) or (not exact and within_one_ulp(wanted, found, output.dtype)):
        first = next(iter(outcome.outputs))
        if digests.get(first) == digest(wanted):  # The digest of `hex` has the same tolerance.
            del pairs[f"sha256.{first}"]
        return _unequal(pairs)
    if exact:
        return [*unmet, "hex: the output differs"]
    return [*unmet, "hex: the output differs by more than one unit in the last place"]


def case_status(case: Case, plan: Plan, unmet: Sequence[str]) -> ExitStatus:
    """Judge a case. It passes when it meets its expectations, an expected refusal included."""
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
