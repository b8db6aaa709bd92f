"""One thing that is wrong, or worth a warning, about a call."""

import re
from typing import NamedTuple

import msgspec

_CAUSE = "likely cause "


class Hint(NamedTuple):
    """The parts of a finding's hint: the fix, and then any likely causes.

    Traces and JSON keep a hint as one text. Only this class joins the parts, or takes them apart.
    """

    fix: str
    causes: tuple[str, ...]
    """Each reads `likely cause ID: TEXT`."""

    @classmethod
    def parse(cls, text: str | None) -> "Hint":
        """Split a hint's text into its parts."""
        fix, *causes = re.split(f"(?:^|; )(?={_CAUSE})", text or "")
        return cls(fix, tuple(causes))

    def with_cause(self, id: str, text: str) -> "Hint":
        """The same hint with one more likely cause."""
        return Hint(self.fix, (*self.causes, f"{_CAUSE}{id}: {text}"))

    def __str__(self) -> str:
        return "; ".join(part for part in (self.fix, *self.causes) if part)


class Finding(msgspec.Struct, frozen=True, gc=False):
    """A broken rule, or a warning, about one call."""

    op: str
    rule: str
    """A stable id, listed in the rule reference."""
    message: str
    """The value found and the value needed."""
    hint: str | None = None
    """What to do about it."""
    hazard: bool = False
    """A warning that upstream accepts the call and computes the wrong thing."""

    def with_cause(self, id: str, text: str) -> "Finding":
        """The same finding, with one more likely cause at the end of its hint."""
        hint = Hint.parse(self.hint).with_cause(id, text)
        return msgspec.structs.replace(self, hint=str(hint))
