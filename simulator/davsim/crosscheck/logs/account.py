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
    """The verdict depends on a value that no log has. Only the user can give it."""


class ModelVerdict(Protocol):
    """What the model says of a call: its status, and the rule that refuses it, if any."""

    @property
    def status(self) -> int | None: ...

    @property
    def rule(self) -> str | None: ...


def is_refusal(call: LoggedCall) -> bool:
    """Whether errors that name no op are the refusal of a call.

    The operator library also logs errors of its own, which belong to no call.
    """
    return call.raised or call.errno in (PARAM_NULLPTR, PARAM_INVALID)


class LogAccount(msgspec.Struct, frozen=True, kw_only=True):
    """What a log says about one call: where it is, how it ended, and its arguments."""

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
        """Make the account of a logged call, without its arguments."""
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
        arguments: LoggedArguments,
        verdict: ModelVerdict,
        judge: Callable[[LoggedArguments], ModelVerdict],
    ) -> "LogAccount":
        """Add a call's arguments, and any disagreement with the model's `verdict`.

        Raises `NotLogged` if the verdict depends on a value that the log lacks. `judge` gives the
        model's verdict for other values.
        """
        for name in arguments.unnamed:
            for dtype in UNNAMED_DTYPES:
                if judge(arguments.having(name, dtype)).rule != verdict.rule:
                    raise NotLogged(f"the log has no name for {name}; add --given {name}=DTYPE")
        disagreement = self._disagreement(verdict)
        # The inferred value is the one that fits. The caller's own may be the fault.
        if disagreement and arguments.inferred and verdict.rule is None:
            name = arguments.inferred[0]
            raise NotLogged(
                f"{name} is not logged, and may be the fault: davsim accepts the call with "
                f"{arguments.attrs[name]}; add --given {name}=VALUE"
            )
        if disagreement:
            for flag in arguments.op.version_flags:
                if not self._disagreement(judge(arguments.having(flag, True))):
                    disagreement += f"; --given {flag}=true follows this version of CANN"
        return replace(
            self,
            disagreement=disagreement,
            tensors=arguments.tensors,
            attrs=dict(arguments.values),
            possible_rules=self._possible_rules(arguments.op) if verdict.status is None else (),
        )

    def without_arguments(self, ops: Sequence[Op], reason: InputError) -> "LogAccount":
        """Add what can be said of a call that cannot be rebuilt."""
        return replace(
            self,
            possible_rules=self._possible_rules(ops[-1]) if ops else (),
            advice=None if isinstance(reason, NotLogged) else ADVICE,
        )

    def _possible_rules(self, op: Op) -> tuple[PossibleRule, ...]:
        """Rank the rules that the log's error may mean, if the log refuses the call."""
        if not self.refused or self.failed_at_launch:
            return ()
        return possible_rules(op, self.status, self.error or "")

    def _disagreement(self, verdict: ModelVerdict) -> str | None:
        """Say how the log and the model disagree. None if they agree, or if one has no verdict."""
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
