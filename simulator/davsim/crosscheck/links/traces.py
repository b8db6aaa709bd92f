"""The calls of a trace, as links see them."""

from collections.abc import Iterator
from functools import partial

from davsim.runtime import MissingPlugin, find_op

from ..history import History
from .record import LinkedCall, Placed, linked_call, output_spans


def linked_calls_of(history: History) -> Iterator[LinkedCall]:
    """Describe each call of a trace for the links.

    Only the writes are known of a call that has no result, no plugin, or no bytes in the trace.
    """
    for traced in history.trace.calls:
        record, label = traced.record, f"call {traced.index}"
        try:
            op = find_op(record.op)
        except MissingPlugin:
            op = None
        placed = {
            each.name: Placed(history.address(each), partial(history.storage, each))
            for each in history.tensors_of(traced)
            if each.state.sha256
        }
        outputs = traced.result.outputs if traced.result else {}
        spans = output_spans(outputs, record.descriptors, placed)
        if op is None or not traced.result or history.trace.header.digest_only:
            yield LinkedCall(label=label, overwrites=tuple(spans))
        else:
            call = op.bind(record.arguments, record.attrs)
            yield linked_call(label, op, call, op.parts(call), placed, spans)
