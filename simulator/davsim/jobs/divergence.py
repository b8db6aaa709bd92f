"""What differs between the records of a call and those of its replay."""

from collections.abc import Iterator, Sequence

import msgspec

from davsim.trace import CallRecord, Ending, FaultRecord, LaunchRecord, Record, Refusal, Result

Facts = dict[str, object]


class Change(msgspec.Struct, frozen=True):
    step: int
    what: str
    of_bytes: bool
    """False for tiling, which another SoC changes without changing any byte."""


def differences(
    recorded: Sequence[Record], replayed: Sequence[Record], whole: bool
) -> Iterator[Change]:
    """Messages are left out: their wording is free to improve."""
    exact = not isinstance(recorded[0], CallRecord) or recorded[0].exact
    ours = [each for each in replayed if isinstance(each, CallRecord | LaunchRecord | Ending)]
    for old, new in zip(recorded, ours, strict=False):
        if _title(old) != _title(new):
            yield Change(
                old.step, f"the trace has {_title(old)}, and the replay {_title(new)}", True
            )
            if not (whole and isinstance(recorded[-1], Result) and isinstance(ours[-1], Result)):
                return
            yield from _changed(recorded[-1], ours[-1], exact)
            return
        yield from _changed(old, new, exact)


def _changed(old: Record, new: Record, exact: bool) -> Iterator[Change]:
    before, after = _facts(old, exact), _facts(new, exact)
    for key in before | after:
        if (was := before.get(key)) != (now := after.get(key)):
            what = f"{_title(old)}: {key} was {was!s:.16}, and is now {now!s:.16}"
            yield Change(old.step, what, not key.startswith("tiling"))


def _title(record: Record) -> str:
    match record:
        case CallRecord():
            return record.op
        case LaunchRecord():
            return record.kernel
        case Refusal():
            return f"a refusal ({record.status}, {record.rule})"
        case FaultRecord():
            return "a fault" if record.kind == "fault" else "a call that is not modelled"
    return "the result"


def _facts(record: Record, exact: bool) -> Facts:
    facts: Facts = {}
    if isinstance(record, LaunchRecord):
        facts |= {f"tiling {name}": value for name, value in (record.tiling or {}).items()}
        for verb, accesses in (("read from", record.reads), ("written to", record.writes)):
            for access in accesses:
                facts[f"the range {verb} {access.tensor}"] = (access.offset, access.size)
                if exact or accesses is record.reads:
                    facts[f"the SHA-256 of the bytes {verb} {access.tensor}"] = access.sha256
    if isinstance(record, CallRecord):
        facts |= {"the flow": record.flow, "the mode": record.mode}
    if isinstance(record, CallRecord | Result):
        inputs = record.inputs if isinstance(record, CallRecord) else {}
        for name, state in (inputs | record.outputs).items():
            facts[f"the SHA-256 of {name}"] = state.sha256
            facts[f"the never-written part of {name}"] = state.unwritten
    return facts
