"""Finds which dumped call is which expected call, and what is left over on either side."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from davsim.files import DumpedCall
from davsim.model import listed

from ..expected import ExpectedCall
from ..names import op_of
from ..tensors import can_hold
from ..verdict import Gap
from .by_order import pair_by_order
from .by_similarity import pair_by_similarity
from .manifest import InputRepair
from .pairs import Pairs

_MOST_READERS = 32
"""An input that more calls read than this, such as a yScale of ones, identifies none of them."""


class Pairing(NamedTuple):
    """The result of `pair_calls`: the pairs, and what is left over on either side."""

    pairs: list[tuple[ExpectedCall, DumpedCall]]
    """In the order of the expected calls."""
    missing: list[ExpectedCall]
    """The expected calls that are in scope and have no partner."""
    unpaired: list[DumpedCall]
    """The dumped calls that have no partner."""
    gaps: list[Gap]


def pair_calls(
    expected: Sequence[ExpectedCall],
    dumped: Sequence[DumpedCall],
    converted: Sequence[DumpedCall] = (),
) -> Pairing:
    """Pair dumped calls with expected calls of the same op: by their inputs, or else by order.

    An expected call that is still without a partner may then take a single kernel, or one of the
    `converted` calls that other tools wrote.
    """
    pairs = Pairs(expected, dumped)
    expected_by_op: dict[str, list[int]] = defaultdict(list)
    for index, call in enumerate(expected):
        expected_by_op[call.op].append(index)
    dumped_by_op: dict[str, list[DumpedCall]] = defaultdict(list)
    for each in sorted(dumped, key=lambda each: each.time):
        dumped_by_op[op_of(each)].append(each)
    for op, indices in expected_by_op.items():
        _pair_one_op(pairs, indices, dumped_by_op[op])

    rest = pairs.unpaired(dumped)
    outside_aclnn = [each for each in rest if not each.is_aclnn]
    in_other_ops = [k for each in rest if op_of(each) not in expected_by_op for k in each.kernels]
    for kernels in (outside_aclnn, in_other_ops):
        wrapped = [DumpedCall(name=None, label=each.label, kernels=(each,)) for each in kernels]
        pair_by_similarity(pairs, wrapped)
    pair_by_similarity(pairs, [each for each in converted if each.tensors("output")])
    pair_by_similarity(pairs, [each.as_consumer() for each in converted])

    taken = sorted(pairs.partners)
    return Pairing(
        pairs=[(expected[index], each) for index in taken for each in pairs.partners[index]],
        missing=_missing(pairs),
        unpaired=pairs.unpaired(dumped),
        gaps=[*pairs.repeats, *_incomplete_devices(pairs), *_mixed_devices(pairs)],
    )


def _pair_one_op(pairs: Pairs, indices: Sequence[int], dumped: Sequence[DumpedCall]) -> None:
    """Pair the calls of one op. Each step gets the dumped calls that the surer steps left."""
    repair = InputRepair(pairs.calls[index] for index in indices if pairs.calls[index].group)
    _pair_by_all_inputs(pairs, indices, dumped, lambda each: each.input_digests)
    _pair_by_all_inputs(pairs, indices, pairs.unpaired(dumped), repair.digests)
    _pair_by_some_inputs(pairs, indices, pairs.unpaired(dumped))
    _pair_by_all_inputs(pairs, indices, pairs.unpaired(dumped), repair.first_digest)
    ordered = [index for index in indices if pairs.calls[index].group is None]
    pair_by_order(pairs, ordered, pairs.unpaired(dumped))


def _missing(pairs: Pairs) -> list[ExpectedCall]:
    """Return the expected calls without a partner, except for groups in which none has one."""
    dumped_groups = {pairs.calls[index].group for index in pairs.partners}
    missing = []
    for index, call in enumerate(pairs.calls):
        in_scope = call.group is None or call.group in dumped_groups
        if in_scope and not pairs.is_taken(index):
            missing.append(call)
    return missing


def _pair_by_all_inputs(
    pairs: Pairs,
    indices: Sequence[int],
    dumped: Sequence[DumpedCall],
    digests_of: Callable[[DumpedCall], list[str]],
) -> None:
    """Pair each dumped call with an expected call that has all of its input digests.

    Among identical expected calls, it takes the first without a partner, or else the first that
    is open to its device. If there is none, it is a repeat of the last.
    """
    readers: dict[str, list[list[int]]] = defaultdict(list)
    for identical in _identical_calls(pairs, indices):
        for digest in pairs.calls[identical[0]].digests:
            readers[digest].append(identical)
    # These iterators never go back, so the time stays linear when one call is repeated many times.
    untaken: dict[int, Iterator[int]] = {}
    open_to_device: dict[tuple[int, Path], Iterator[int]] = {}
    for each in dumped:
        digests = digests_of(each)
        fewest = min((readers[digest] for digest in digests), key=len, default=[])
        fitting = [calls for calls in fewest if pairs.calls[calls[0]].digests.issuperset(digests)]
        if not fitting:
            continue
        identical = max(fitting, key=lambda calls: _fit(pairs, calls[0], each))
        rest = untaken.setdefault(identical[0], iter(identical))
        partner = next((index for index in rest if not pairs.is_taken(index)), None)
        if partner is None:
            rest = open_to_device.setdefault((identical[0], each.device), iter(identical))
            still_open = (index for index in rest if pairs.is_open_to(index, each.device))
            partner = next(still_open, identical[-1])
        pairs.add(partner, each)


def _identical_calls(pairs: Pairs, indices: Sequence[int]) -> list[list[int]]:
    """Group expected calls that have the same inputs, output formats and sizes, and device."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index in indices:
        call = pairs.calls[index]
        layouts = tuple((e.descriptor.format, e.descriptor.nbytes) for e in call.outputs.values())
        groups[call.digests, layouts, pairs.device_of(index)].append(index)
    return list(groups.values())


def _fit(pairs: Pairs, index: int, dumped: DumpedCall) -> tuple[int, int, bool]:
    """Score how well a dumped call fits an expected one. A greater tuple is a better fit.

    The sizes and formats of the outputs count first, then the number of inputs, then the device.
    """
    call = pairs.calls[index]
    outputs = list(zip(call.outputs.values(), dumped.sides()[1], strict=False))
    sized = sum(can_hold(stored, tensor.descriptor) for tensor, stored in outputs)
    tagged = sum(stored.format is tensor.descriptor.format for tensor, stored in outputs)
    lacking = abs(len(call.inputs) - len(dumped.input_digests))
    return sized + tagged, -lacking, pairs.devices_match(index, dumped.device)


def _pair_by_some_inputs(
    pairs: Pairs, indices: Sequence[int], dumped: Sequence[DumpedCall]
) -> None:
    """Pair each dumped call with the expected call that shares the most inputs with it.

    A tie goes to the matching device, then to a call without a partner, then to the earliest call.
    """
    readers: dict[str, list[int]] = defaultdict(list)
    for index in indices:
        for digest in pairs.calls[index].digests:
            readers[digest].append(index)
    for each in dumped:
        shared: Counter[int] = Counter()
        for digest in each.input_digests:
            if len(readers[digest]) <= _MOST_READERS:
                shared.update(readers[digest])
        scores = {
            index: (count, pairs.devices_match(index, each.device), not pairs.is_taken(index))
            for index, count in shared.items()
            if pairs.is_open_to(index, each.device)
        }
        if not scores:
            continue
        best_score = max(scores.values())
        best = sorted(index for index, score in scores.items() if score == best_score)
        # The calls of a group have no order, so the earliest of several would be a guess.
        if len(best) == 1 or pairs.calls[best[0]].group is None:
            pairs.add(best[0], each)


def _incomplete_devices(pairs: Pairs) -> Iterator[Gap]:
    """Give a gap for the first device that repeats another, but lacks some of its calls.

    Devices may share the calls out between them, as ranks do. They are compared call by call, and
    then group by group.
    """
    is_whole_program = all(call.group is None for call in pairs.calls)
    labels = [call.label for call in pairs.calls]
    groups = [call.group or call.label for call in pairs.calls]
    for names in (labels, groups):
        ran = {device: {names[i] for i in indices} for device, indices in pairs.on_device.items()}
        for device, other in permutations(ran, 2):
            ours, theirs = ran[device], ran[other]
            # The ranks of a model share some weights, and each has others of its own. So among
            # groups, a device repeats another only if it has no call of its own.
            repeats = ours & theirs and (is_whole_program or ours <= theirs)
            if repeats and theirs - ours:
                yield Gap(f"{device} repeats {other}, but lacks {listed(sorted(theirs - ours), 3)}")
                return


def _mixed_devices(pairs: Pairs) -> Iterator[Gap]:
    """Give a gap if the pairs do not match the devices of two dumps one to one."""
    device_pairs = {
        (pairs.device_of(index), each.device)
        for index, partners in pairs.partners.items()
        for each in partners
        if pairs.calls[index].source
    }
    expected_devices = {expected for expected, _ in device_pairs}
    actual_devices = {actual for _, actual in device_pairs}
    if not len(device_pairs) == len(expected_devices) == len(actual_devices):
        yield Gap("the two dumps do not share their calls out among their devices alike")
