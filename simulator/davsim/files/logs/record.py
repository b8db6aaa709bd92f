"""One call, as a log tells of it."""

import re
from dataclasses import dataclass, field

_LONGEST_SENTENCE = 1000
# Every refusal ends in these lines, whatever its reason.
_SAYS_NOTHING = re.compile(r"check .* failed\.?$|When \w+ do success, ReleaseTo")


@dataclass(slots=True)
class LoggedCall:
    """The texts that a log has for one call. The reader fills them in as its lines come."""

    op: str | None
    """The aclnn op, or for a generated entry its kernel. None where nothing names it."""
    where: str
    """The file and the number of its first line."""
    number: int
    """Its place among the log's calls."""
    pid: str | None = None
    tid: str | None = None
    tag: str | None = None
    """Such as `aclnnCast_7`. A dump of the same run has it in its file names."""

    entered: bool = False
    pieces: list[str] = field(default_factory=list)
    """The list of inputs and then that of outputs, which make one list when joined."""
    lists_ended: int = 0
    steps: dict[str, list[str]] = field(default_factory=dict)
    """The pieces of the inner steps that were asked for, once each step's list has ended."""
    added: dict[tuple[str, int], str] = field(default_factory=dict)
    """In place of lists, a generated entry has `Input`, `Output` and `Attr` lines by number."""
    damage: str | None = None
    """Why the arguments cannot be trusted."""
    returned: bool = False

    error: str | None = None
    """The first error sentence that gives a reason, or else the first."""
    errno: int | None = None
    """The first one. It need not be the status."""
    failed_later: bool = False
    """Whether the errors began after `GetWorkspaceSize` had returned."""
    raised: bool = False
    status: int | None = None
    """Only Python's exception has it."""
    is_part_of_another: bool = False

    @property
    def failed(self) -> bool:
        """Whether the log has an error line or an exception for it."""
        return self.raised or self.error is not None

    def add_error(self, sentence: str, errno: int | None = None) -> None:
        """Keep an error sentence if it is the first, or the first that gives a reason."""
        sentence = sentence[:_LONGEST_SENTENCE]
        if self.error is None:
            self.error, self.errno, self.failed_later = sentence, errno, self.returned
        elif _SAYS_NOTHING.match(self.error) and not _SAYS_NOTHING.match(sentence):
            self.error = sentence

    def take_in(self, other: "LoggedCall") -> None:
        """Add the errors of a record that has turned out to be of this same call."""
        if other.error is not None:
            self.add_error(other.error, other.errno)
        self.raised |= other.raised
        if self.status is None:
            self.status = other.status
        other.is_part_of_another = True
