"""The calls of a trace, as links see them."""

from collections.abc import Iterator
from functools import partial

from davsim.runtime import MissingPlugin, find_op

from ..history import History
from .record import LinkedCall, Placed, linked_call, output_spans


def linked_calls_of(history: History) -> Iterator[LinkedCall]:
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
        spans = output_spans(
            traced.result.outputs if traced.result else (), record.descriptors, placed
        )
        if not has_bytes:
            yield LinkedCall(label=label, overwrites=tuple(spans))
            continue
        call = op.bind(record.arguments, record.attrs)
        yield linked_call(label, op, call, op.parts(call), placed, spans)
