"""What the consumers share that are known only from upstream's documents."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from davsim import Chain, Descriptor, Finding, Rule

from ..request import BIAS, OFFSET, Request

ON_DOCUMENTS = "rests-on-documents"


@dataclass(frozen=True)
class Fed:
    """The outputs, as the consumer's inputs."""

    request: Request

    @property
    def scale(self) -> Descriptor:
        return self.request.out_scale

    @property
    def offset(self) -> Descriptor | None:
        return self.request.tensors.get(OFFSET.target)

    @property
    def bias(self) -> Descriptor | None:
        return self.request.tensors.get(BIAS.target)


_Fed = TypeVar("_Fed", bound=Fed)


def documented_rule(
    id: str,
    requires: str,
    holds: Callable[[_Fed], object],
    found: Callable[[_Fed], str],
    hint: Callable[[_Fed], str],
) -> Rule[_Fed]:
    def message(fed: _Fed) -> str:
        return f"{found(fed)}; by upstream's documents, {requires}"

    return Rule(id, requires, holds, message, hint=hint)


def documented_chain(
    consumer: str, rules: Iterable[Rule[_Fed]], fed: _Fed, caveat: str = ""
) -> Chain:
    """The rules that `fed` breaks, and a note of what they rest on, which ends in `caveat`."""
    broken = (rule.violation(consumer, fed).finding for rule in rules if not rule.holds(fed))
    note = (
        f"{consumer} takes these outputs; its code is not modelled, and these checks rest on "
        f"upstream's documents{caveat}"
    )
    return Chain(consumer, violations=tuple(broken), notes=(Finding(consumer, ON_DOCUMENTS, note),))
