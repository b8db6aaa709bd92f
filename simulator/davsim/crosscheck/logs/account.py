"""What the log itself says of a call, to stand beside the model's verdict."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec
from msgspec.structs import replace

from davsim.files.logs.record import LoggedCall
from davsim.files.logs.values import UNNAMED_DTYPES
from davsim.model import Descriptor, InputError
from davsim.runtime import PARAM_INVALID, PARAM_NULLPTR, Op

from .guess import PossibleRule, possible_rules
from .rebuild import LoggedArguments

VARIABLES = (
    "ASCEND_GLOBAL_LOG_LEVEL=1",
    "ASCEND_LOG_PRINT_TO_STDOUT=1",
    "ASCEND_SLOG_PRINT_TO_STDOUT=1",
    "ASCEND_LOG_SYNC_SAVE=1",
    "DISABLE_L2_CACHE=1",
)
"""With these, CANN prints every call's arguments to standard output."""
ADVICE = f"run again with {' '.join(VARIABLES)}, and give the output to davsim check"


class NotLogged(InputError):
    """The verdict turns on a value that no log has. Only the user can give it."""


class Verdict(Protocol):
    @property
    def status(self) -> int | None: ...

    @property
    def rule(self) -> str | None: ...


def is_refusal(call: LoggedCall) -> bool:
    """Whether errors that name no op are a call's. The library also reports troubles of its own."""
    return call.raised or call.errno in (PARAM_NULLPTR, PARAM_INVALID)


class LogAccount(msgspec.Struct, frozen=True, kw_only=True):
    """A call as its log tells it."""

    where: str
    pid: int | None
    tid: int | None
    refused: bool | None
    """Whether it has error lines or an exception. None if the log ends before it returns."""
    failed_at_launch: bool
    error: str | None
    """The first error sentence."""
    errno: int | None
    status: int | None
    """From Python's exception. No line of CANN's states it."""
    disagreement: str | None = None
    tensors: Mapping[str, Descriptor] | None = None
    attrs: Mapping[str, object] | None = None
    possible_rules: tuple[PossibleRule, ...] = ()
    """For a refusal that cannot be judged, the likeliest first."""
    advice: str | None = None
    """How to get the arguments, where they are missing."""

    @classmethod
    def of(cls, call: LoggedCall) -> "LogAccount":
        has_ended = call.failed or call.returned or bool(call.added)
        return cls(
            where=call.where,
            pid=int(call.pid) if call.pid else None,
            tid=int(call.tid) if call.tid else None,
            refused=call.failed if has_ended else None,
            failed_at_launch=call.failed_later,
            error=call.error,
            errno=call.errno,
            status=call.status,
        )

    def with_arguments(
        self,
        reading: LoggedArguments,
        verdict: Verdict,
        judge: Callable[[LoggedArguments], Verdict],
    ) -> "LogAccount":
        """Add a call's arguments, and any disagreement with the model's `verdict`.

        Raises `NotLogged` if the verdict turns on a value that the log lacks. `judge` tries others.
        """
        for name in reading.unnamed:
            if any(judge(reading.having(name, e)).rule != verdict.rule for e in UNNAMED_DTYPES):
                raise NotLogged(f"the log has no name for {name}; add --given {name}=DTYPE")
        disagreement = self._disagreement(verdict)
        # The inferred value is the one that fits. The caller's own may be the fault.
        if disagreement and reading.inferred and verdict.rule is None:
            name = reading.inferred[0]
            raise NotLogged(
                f"{name} is not logged, and may be the fault: davsim accepts the call with "
                f"{reading.attrs[name]}; add --given {name}=VALUE"
            )
        for flag in reading.op.version_flags if disagreement else ():
            if not self._disagreement(judge(reading.having(flag, True))):
                disagreement = f"{disagreement}; --given {flag}=true follows this version of CANN"
        return replace(
            self,
            disagreement=disagreement,
            tensors=reading.tensors,
            attrs=dict(reading.values),
            possible_rules=self._possible_rules(reading.op) if verdict.status is None else (),
        )

    def without_arguments(self, ops: Sequence[Op], reason: InputError) -> "LogAccount":
        """Add what can be said of a call that cannot be rebuilt."""
        return replace(
            self,
            possible_rules=self._possible_rules(ops[-1]) if ops else (),
            advice=None if isinstance(reason, NotLogged) else ADVICE,
        )

    def _possible_rules(self, op: Op) -> tuple[PossibleRule, ...]:
        if not self.refused or self.failed_at_launch:
            return ()
        return possible_rules(op, self.status, self.error or "")

    def _disagreement(self, verdict: Verdict) -> str | None:
        status, rule = verdict.status, verdict.rule
        if status is None or self.refused is None:
            return None
        if rule is None and self.failed_at_launch:
            return "the call fails after GetWorkspaceSize, and davsim finds no broken rule"
        if rule is None:
            return "the log refuses this call, and davsim accepts it" if self.refused else None
        if not self.refused or self.failed_at_launch:
            return "the log accepts this call, and davsim refuses it"
        if self.status not in (None, status):
            return f"the exception has the status {self.status}, and davsim gives {status}"
        return None
