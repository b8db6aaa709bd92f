"""Pairs expected calls with single kernels, and with calls that other tools dumped."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from davsim.compare import Expected
from davsim.files import DumpedCall, StoredTensor
from davsim.model import name_key

from ..expected import ExpectedCall
from ..kernels import launches_like
from ..names import op_of
from ..tensors import can_hold, pair_by_size
from .pairs import Pairs


def pair_by_similarity(pairs: Pairs, others: Sequence[DumpedCall]) -> None:
    """Give each expected call that has no partner the most similar of `others`, on each device.

    Those that share an input's bytes with it are tried first.
    """
    readers: dict[str, list[DumpedCall]] = defaultdict(list)
    for each in others:
        for digest in each.input_digests:
            readers[digest].append(each)
    with_data = {
        digest: _Candidates(alike, lambda each: (_headers(each), *each.input_digests))
        for digest, alike in readers.items()
    }
    for index in pairs.needing_partner():
        digests = sorted(pairs.calls[index].digests & with_data.keys())
        sharing = [each for digest in digests for each in with_data[digest].heads_of_queues(pairs)]
        _pair_most_similar(pairs, index, sharing)
    rest = _Candidates(others, _headers)
    for index in pairs.needing_partner():
        _pair_most_similar(pairs, index, rest.heads_of_queues(pairs))


class _Candidates:
    """Dumped calls in queues of equal `key`. Only the first of each queue needs to be tried."""

    def __init__(self, calls: Sequence[DumpedCall], key: Callable[[DumpedCall], Hashable]) -> None:
        self._queues: dict[Hashable, deque[tuple[int, DumpedCall]]] = defaultdict(deque)
        for position, each in enumerate(calls):
            self._queues[key(each)].append((position, each))

    def heads_of_queues(self, pairs: Pairs) -> list[DumpedCall]:
        """Return the first call without a partner of each queue, in their original order."""
        for queue in self._queues.values():
            while queue and pairs.has_paired(queue[0][1]):
                queue.popleft()
        heads = dict(queue[0] for queue in self._queues.values() if queue)
        return [heads[position] for position in sorted(heads)]


def _headers(call: DumpedCall) -> Hashable:
    """Return all that this pairing sees of a call but its bytes: device, names and labels."""
    parts = (call, *call.kernels)
    tensors = [each for part in parts for side in part.sides() for each in side]
    labels = [(e.role, e.size, e.dtype, e.format, e.shape, e.logical) for e in tensors]
    # A framework numbers its calls, and the numbers mean nothing here.
    names = [re.sub(r"\.\d+\b", "", part.name or "") for part in parts]
    return call.device, *names, *labels


def _pair_most_similar(pairs: Pairs, index: int, others: Sequence[DumpedCall]) -> None:
    """Pair an expected call with the most similar of `others` on each device.

    A device is left out if its best call shares fewer inputs than that of another device.
    """
    call = pairs.calls[index]
    best: dict[Path, DumpedCall] = {}
    for each in others:
        if not _can_be(call, each):
            continue
        if each.device not in best or _score(call, each) > _score(call, best[each.device]):
            best[each.device] = each
    shared = {device: _score(call, each).shared_inputs for device, each in best.items()}
    for device, each in best.items():
        if shared[device] == max(shared.values()):
            pairs.add(index, each)


def _can_be(call: ExpectedCall, other: DumpedCall) -> bool:
    """Whether a single kernel, or a call that another tool dumped, can be the expected call.

    A kernel must be like one of the call's launches. A call must have a tensor that can hold the
    first expected output and, if it has inputs, one that can hold the first expected input.
    """
    if other.kernels:
        kernel = other.kernels[0]
        if op_of(kernel) == call.op:  # It was tried with the other calls of its op.
            return False
        return bool(launches_like(kernel, call.launches or ()))
    inputs, outputs = other.sides()
    if inputs and not _holds_first(inputs, call.inputs):
        return False
    return _holds_first(outputs, call.outputs)


def _holds_first(stored: Sequence[StoredTensor], expected: Mapping[str, Expected]) -> bool:
    """Whether any stored tensor can hold the first of the expected ones."""
    first = next(iter(expected.values()), None)
    return first is not None and any(can_hold(each, first.descriptor) for each in stored)


class _Score(NamedTuple):
    """How similar a dumped call is to an expected one. The earlier fields count first."""

    shared_inputs: int
    tensors_of_right_size: int
    has_the_ops_name: bool


def _score(call: ExpectedCall, other: DumpedCall) -> _Score:
    """Measure how similar a dumped call is to an expected one."""
    inputs, outputs = other.sides()
    sized = len(pair_by_size(call.inputs, inputs)) + len(pair_by_size(call.outputs, outputs))
    op = name_key(call.op).removeprefix("aclnn").removeprefix("npu")
    shared = sum(digest in call.digests for digest in other.input_digests)
    return _Score(shared, sized, op in name_key(other.name or ""))
