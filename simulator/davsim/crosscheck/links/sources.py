"""The calls of a trace and of a running program, as links see them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from davsim.model import Bytes, Descriptor
from davsim.runtime import Link, MissingPlugin, Observer, Outcome, Tensor, find_op

from ..history import History
from .follow import Writers
from .record import LinkedCall, Placed, extent, linked_call

MOST_KEPT_BYTES = 256 << 20
"""A running program keeps a copy of so much of what its calls wrote, to name a change by."""


def of_trace(history: History) -> Iterator[LinkedCall]:
    """One for each call. Those of a digest-only trace have no bytes to follow."""
    for traced in history.trace.calls:
        record, label = traced.record, f"call {traced.index}"
        has_bytes = traced.result and not history.trace.header.digest_only
        try:
            op = find_op(record.op)
        except MissingPlugin:
            has_bytes = False
        placed = {
            each.name: Placed(history.address(each), partial(history.storage, each))
            for each in history.tensors_of(traced)
            if each.state.sha256
        }
        spans = _spans(traced.result.outputs if traced.result else (), record.descriptors, placed)
        if not has_bytes:
            yield LinkedCall(label=label, overwrites=tuple(spans))
            continue
        call = op.bind(record.arguments, record.attrs)
        yield linked_call(label, op, call, op.parts(call), placed, spans)


def _spans(
    outputs: Iterable[str], views: Mapping[str, Descriptor], placed: Mapping[str, Placed]
) -> Iterator[range]:
    for name in outputs:
        if name in placed and (address := placed[name].address) is not None:
            span = extent(views[name])
            yield range(address + span.start, address + span.stop)


class LinkWatcher(Observer):
    """Follows the operands of a running program. Give it to a `Device` as an observer.

    After each call, `report` gets each link that is wrong.
    """

    def __init__(self, report: Callable[[Link], None]) -> None:
        self._report, self._writers = report, Writers()
        self._calls = 0
        self._kept: OrderedDict[str, Bytes] = OrderedDict()
        self._kept_bytes = 0

    def call_ended(self, outcome: Outcome) -> None:
        op, call, label = outcome.op, outcome.call, f"call {self._calls} ({outcome.op.name})"
        self._calls += 1
        if not outcome.plan.runs:
            return
        placed = {name: _in_memory(each) for name, each in outcome.tensors.items()}
        spans = _spans(outcome.outputs, call.tensors, placed)
        linked = linked_call(label, op, call, op.parts(call), placed, spans)
        if linked.writes:  # The memory may change or be freed, so only copies are held on to.
            for each in linked.writes:
                self._keep(each.sha256, each.load())
            reads, writes = (
                tuple(replace(each, load=partial(self._kept.get, each.sha256)) for each in side)
                for side in (linked.reads, linked.writes)
            )
            linked = replace(linked, reads=reads, writes=writes)
        for link in self._writers.follow(linked):
            self._report(link)

    def _keep(self, sha256: str, data: Bytes | None) -> None:
        if data is None or sha256 in self._kept or data.size > MOST_KEPT_BYTES // 4:
            return
        self._kept[sha256] = data.copy()
        self._kept_bytes += data.size
        while self._kept_bytes > MOST_KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].size


def _in_memory(tensor: Tensor) -> Placed:
    return Placed(tensor.address, tensor.raw)
