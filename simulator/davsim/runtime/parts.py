"""What an op tells of its operands, so that they can be followed from call to call."""

from typing import NamedTuple

import msgspec

from davsim.model import Descriptor


class Part(NamedTuple):
    """An operand that one call prepares and others read, such as a weight or its scale.

    The parts that one call writes belong together, and a reader must take them together.
    """

    kind: str
    """Writer and reader use the same word for it, such as `weight`."""
    layout: str | None = None
    """The order of its bytes, in words, as it is written or as it is read. None if unknown."""
    view: Descriptor | None = None
    """For a reader: the dense tensor that it reads the bytes as. The diagnosis uses this view."""
    item: int | None = None
    """For a reader of lists: its place in them. Only the parts at one place belong together."""


class Link(msgspec.Struct, frozen=True):
    """A problem with a call's operand: with the call that it came from, or with its bytes."""

    rule: str
    message: str
    hint: str
    proven: bool = True
    """False where the run only suggests it. Such a link is a note, and decides nothing."""
