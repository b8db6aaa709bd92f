"""The registry of fault kinds. A kind is one function that yields what it would look like."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from davsim.model import Bytes

from ..lazy_bytes import LazyBytes
from ..remainder import Remainder
from ..subject import Repack, Subject

_Given = TypeVar("_Given")
_Yielded = TypeVar("_Yielded")


@dataclass(frozen=True)
class Guess:
    """The bytes that a fault would give."""

    predicted: LazyBytes
    observation: str
    details: Mapping[str, Any] = field(default_factory=dict)
    claims: slice | None = None
    """The only bytes that it speaks for, where that is not all of them."""


class Repacking(NamedTuple):
    """A fault in the packing, which may come before the layout step or after it."""

    change: Repack
    observation: str
    source_only: bool = False
    """Whether it needs the rows of the source, and so cannot come after the layout step."""


@dataclass(frozen=True)
class Cover:
    """A part of the storage that was left unwritten, or that may hold anything."""

    bits: Callable[[slice], Bytes]
    """The bits of a window of the storage that belong to it."""
    observation: str
    details: Mapping[str, Any] = field(default_factory=dict)
    fill: Bytes | int | None = None
    """What it must hold: the prior contents or one byte. None for anything."""


class Kind(NamedTuple):
    """A fault kind: its stable id, and how to fix it."""

    id: str
    advice: str


class Stage(Generic[_Given, _Yielded]):
    """The kinds that are tried at one point of a diagnosis. Use it as a decorator to add one."""

    def __init__(self) -> None:
        self.kinds: dict[Kind, Callable[[_Given], Iterator[_Yielded]]] = {}

    def __call__(
        self, id: str, advice: str = ""
    ) -> Callable[[Callable[[_Given], Iterator[_Yielded]]], Callable[[_Given], Iterator[_Yielded]]]:
        """Register a function for the kind `id`. A kind in two stages gives its advice once."""
        ADVICE.setdefault(id, advice)
        return lambda find: self.kinds.setdefault(Kind(id, ADVICE[id]), find)

    def tried_on(
        self, given: _Given, only: tuple[str, ...] = ()
    ) -> Iterator[tuple[Kind, _Yielded]]:
        """Yield all that each kind offers, or each of those whose ids are in `only`."""
        for kind, find in self.kinds.items():
            if not only or kind.id in only:
                for found in find(given):
                    yield kind, found


ADVICE: dict[str, str] = {}
"""The advice for each id, in the order in which the kinds were registered."""

packing: Stage[Subject, Repacking] = Stage()
"""Tried alone, and then two at once."""
rare_packing: Stage[Subject, Repacking] = Stage()
"""Tried when no two of the other kinds fit."""
layout: Stage[Subject, Guess] = Stage()
"""Tried alone, and then with each packing fault."""
values: Stage[Subject, Guess] = Stage()
last_resort: Stage[Subject, Guess] = Stage()
coverage: Stage[Remainder, Cover] = Stage()
"""Tried on what the other stages leave."""
