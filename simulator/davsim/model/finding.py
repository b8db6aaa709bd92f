"""One thing that is wrong, or worth a warning, about a call."""

import msgspec


class Finding(msgspec.Struct, frozen=True, gc=False):
    op: str
    rule: str
    """A stable id, listed in the rule reference."""
    message: str
    """The value found and the value needed."""
    hint: str | None = None
    """What to do about it."""
    hazard: bool = False
    """A warning that upstream accepts the call and computes the wrong thing."""
