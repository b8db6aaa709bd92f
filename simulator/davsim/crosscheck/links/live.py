"""Follows the operands of a running program, at a cost that does not grow with their size."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from davsim.model import Allocation, Bytes
from davsim.runtime import Link, Observer, Outcome, Tensor
from davsim.trace import digest

from .follow import LinkFollower
from .record import PartBytes, Placed, linked_call, output_spans

SMALL_BYTES = 1 << 20
"""A part up to this size is hashed whole and copied. A larger one is known by a sample."""
MOST_KEPT_BYTES = 64 << 20
_SAMPLE_RUNS = 4096


class LinkWatcher(Observer):
    """Follows the operands of a running program. Give it to a `Device` as an observer.

    After each call, `report` gets each link that is wrong.
    """

    def __init__(self, report: Callable[[Link], None]) -> None:
        self._report, self._follower = report, LinkFollower()
        self._calls = 0
        self._kept: OrderedDict[str, Bytes] = OrderedDict()
        self._kept_bytes = 0

    def call_ended(self, outcome: Outcome) -> None:
        """Check the operands of a call that ran, and remember what it wrote."""
        op, call, label = outcome.op, outcome.call, f"call {self._calls} ({outcome.op.name})"
        self._calls += 1
        if not outcome.plan.runs:
            return
        placed = {name: Placed(each.address, each.raw) for name, each in outcome.tensors.items()}
        spans = output_spans(outcome.outputs, call.tensors, placed)
        linked = linked_call(label, op, call, op.parts(call), placed, spans, _fingerprint)
        if linked.writes:
            tensors = outcome.tensors
            reads = tuple(self._remembered(each, tensors[each.name]) for each in linked.reads)
            writes = tuple(self._remembered(each, tensors[each.name]) for each in linked.writes)
            linked = replace(linked, reads=reads, writes=writes)
        for link in self._follower.follow(linked):
            self._report(link)

    def _remembered(self, part: PartBytes, tensor: Tensor) -> PartBytes:
        """Return the part with a loader of its present bytes that keeps no GM alive.

        A small part is copied. A large one is read from GM for as long as it is unchanged.
        """
        if part.size > SMALL_BYTES:
            start = (part.address or 0) - tensor.allocation.address
            memory = weakref.ref(tensor.allocation)
            return replace(part, load=partial(_if_unchanged, memory, start, part.size, part.sha256))
        data = None if part.sha256 in self._kept else part.load()
        if data is not None:
            self._kept[part.sha256] = data.copy()
            self._kept_bytes += data.size
        while self._kept_bytes > MOST_KEPT_BYTES:
            _, oldest = self._kept.popitem(last=False)
            self._kept_bytes -= oldest.size
        return replace(part, load=partial(self._kept.get, part.sha256))


def _fingerprint(data: Bytes) -> str:
    """Return a digest of small data, or of evenly spread samples of large data.

    Hashing all of a large weight would take several times as long as preprocessing it.
    """
    if data.size <= SMALL_BYTES:
        return digest(data)
    runs = data[: data.size - data.size % _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, -1)
    return f"{data.size}:{digest(runs[:, : SMALL_BYTES // _SAMPLE_RUNS].ravel())}"


def _if_unchanged(
    memory: "weakref.ref[Allocation]", start: int, size: int, fingerprint: str
) -> Bytes | None:
    """Read a part from GM, or return None if it was freed or has another fingerprint now."""
    allocation = memory()
    if allocation is None or allocation.freed:
        return None
    data = allocation.read(start, start + size)
    return data if _fingerprint(data) == fingerprint else None
