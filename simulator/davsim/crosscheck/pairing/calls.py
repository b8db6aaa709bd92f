"""Finds which dumped call is which expected call, and what is left over on either side."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, permutations
from pathlib import Path
from typing import NamedTuple

from davsim.files import DumpedCall
from davsim.model import listed, name_key

from ..expected import ExpectedCall
from ..kernels import launches_like
from ..names import op_of
from ..tensors import can_hold, pair_by_size
from ..verdict import Gap
from .manifest import Mender

_MOST_READERS = 32
"""An input that more calls share than this, as a yScale of ones is, tells none of them apart."""


class Pairing(NamedTuple):
    pairs: list[tuple[ExpectedCall, DumpedCall]]
    """In the order of the expected calls."""
    missing: list[ExpectedCall]
    """In scope, and without a partner."""
    unpaired: list[DumpedCall]
    gaps: list[Gap]


@dataclass
class _Board:
    """The pairs so far. On one device, an expected call has at most one partner."""

    calls: Sequence[ExpectedCall]
    homes: dict[Path, Path]
    """Between two dumps: for a device of the actual one, its likeliest counterpart."""
    partners: dict[int, list[DumpedCall]] = field(default_factory=lambda: defaultdict(list))
    """By the expected call's place."""
    on_device: dict[Path, set[int]] = field(default_factory=lambda: defaultdict(set))
    paired: set[int] = field(default_factory=set)
    """The `id` of each dumped call that has a partner."""
    repeats: list[Gap] = field(default_factory=list)

    def is_taken(self, place: int) -> bool:
        return place in self.partners

    def is_open_to(self, place: int, device: Path) -> bool:
        """Several devices may each run a call, unless it comes from a dump itself."""
        if self.calls[place].source:
            return not self.is_taken(place)
        return place not in self.on_device[device]

    def device_of(self, place: int) -> Path | None:
        source = self.calls[place].source
        return source.device if source else None

    def is_at_home(self, place: int, device: Path) -> bool:
        return self.device_of(place) == self.homes.get(device)

    def pair(self, place: int, dumped: DumpedCall) -> None:
        if not self.is_open_to(place, dumped.device):
            self.repeats.append(Gap(f"{dumped.label} repeats {self.calls[place].label}"))
        self.partners[place].append(dumped)
        self.on_device[dumped.device].add(place)
        self.paired.update(map(id, (dumped, *dumped.kernels)))

    def unanswered(self) -> list[int]:
        """The places of the calls that have no partner, and need one."""
        every = enumerate(self.calls)
        return [place for place, call in every if not (self.is_taken(place) or call.group)]

    def has_paired(self, dumped: DumpedCall) -> bool:
        """Whether the call, or one of its kernels, has a partner."""
        return any(id(each) in self.paired for each in (dumped, *dumped.kernels))

    def waiting(self, dumped: Iterable[DumpedCall]) -> list[DumpedCall]:
        return [each for each in dumped if id(each) not in self.paired]


def pair_calls(
    expected: Sequence[ExpectedCall],
    dumped: Sequence[DumpedCall],
    converted: Sequence[DumpedCall] = (),
) -> Pairing:
    """A dumped call that was fed an expected call's inputs is that call. The rest go by order.

    A call that is still without a partner may then take a lone kernel, or one of the `converted`
    calls that other tools wrote.
    """
    board = _Board(expected, _homes(expected, dumped))
    by_op: dict[str, list[int]] = defaultdict(list)
    for place, call in enumerate(expected):
        by_op[call.op].append(place)
    named: dict[str, list[DumpedCall]] = defaultdict(list)
    for each in sorted(dumped, key=lambda each: each.time):
        named[op_of(each)].append(each)
    for op, places in by_op.items():
        mender = Mender(expected[place] for place in places if expected[place].group)
        _by_inputs(board, places, named[op], lambda each: each.input_digests)
        _by_inputs(board, places, board.waiting(named[op]), mender.mended)
        _by_some_inputs(board, places, board.waiting(named[op]))
        _by_inputs(board, places, board.waiting(named[op]), mender.first_alone)
        required = [place for place in places if expected[place].group is None]
        _by_order(board, required, board.waiting(named[op]))

    rest = board.waiting(dumped)
    lone = [each for each in rest if not each.is_aclnn]
    inner = [kernel for each in rest if op_of(each) not in by_op for kernel in each.kernels]
    for kernels in (lone, inner):
        wrapped = [DumpedCall(name=None, label=each.label, kernels=(each,)) for each in kernels]
        _by_likeness(board, wrapped)
    _by_likeness(board, [each for each in converted if each.tensors("output")])
    _by_likeness(board, [each.as_consumer() for each in converted])

    places = sorted(board.partners)
    touched = {expected[place].group for place in places}
    return Pairing(
        pairs=[(expected[place], each) for place in places for each in board.partners[place]],
        missing=[
            call
            for place, call in enumerate(expected)
            if not board.is_taken(place) and (call.group is None or call.group in touched)
        ],
        unpaired=board.waiting(dumped),
        gaps=[*board.repeats, *_incomplete_devices(board), *_mixed_devices(board)],
    )


def _homes(expected: Sequence[ExpectedCall], dumped: Sequence[DumpedCall]) -> dict[Path, Path]:
    """Devices go by their order, or by their numbers if one dump has more of them."""
    ours = sorted({call.source.device for call in expected if call.source})
    theirs = sorted({call.device for call in dumped if call.files or call.kernels})
    if len(ours) == len(theirs):
        return dict(zip(theirs, ours, strict=True))
    by_number = {device.name: device for device in ours}
    return {device: by_number[device.name] for device in theirs if device.name in by_number}


def _by_inputs(
    board: _Board,
    places: Sequence[int],
    dumped: Sequence[DumpedCall],
    digests_of: Callable[[DumpedCall], list[str]],
) -> None:
    """Pair the calls of which every dumped input is known. Equal calls go by their order."""
    twins: dict[Hashable, list[int]] = defaultdict(list)
    for place in places:
        call = board.calls[place]
        layouts = tuple((e.descriptor.format, e.descriptor.nbytes) for e in call.outputs.values())
        twins[call.digests, layouts, board.device_of(place)].append(place)
    readers: dict[str, list[list[int]]] = defaultdict(list)
    for alike in twins.values():
        for digest in board.calls[alike[0]].digests:
            readers[digest].append(alike)
    # Each cursor only moves on, so a call that is repeated many times costs no more than others.
    untaken: dict[int, Iterator[int]] = {}
    open_here: dict[tuple[int, Path], Iterator[int]] = {}
    for each in dumped:
        fed = digests_of(each)
        rarest = min((readers[digest] for digest in fed), key=len, default=[])
        fitting = [alike for alike in rarest if board.calls[alike[0]].digests.issuperset(fed)]
        if not fitting:
            continue
        alike = max(fitting, key=lambda alike: _fit(board, alike[0], each))
        first = untaken.setdefault(alike[0], iter(alike))
        again = open_here.setdefault((alike[0], each.device), iter(alike))
        partner = next((place for place in first if not board.is_taken(place)), None)
        if partner is None:
            partner = next((p for p in again if board.is_open_to(p, each.device)), alike[-1])
        board.pair(partner, each)


def _fit(board: _Board, place: int, dumped: DumpedCall) -> tuple[int, int, bool]:
    """How many outputs have the call's sizes and formats, how few inputs it lacks, and where."""
    call = board.calls[place]
    pairs = list(zip(call.outputs.values(), dumped.sides()[1], strict=False))
    sized = sum(can_hold(stored, tensor.descriptor) for tensor, stored in pairs)
    tagged = sum(stored.format is tensor.descriptor.format for tensor, stored in pairs)
    lacking = abs(len(call.inputs) - len(dumped.input_digests))
    return sized + tagged, -lacking, board.is_at_home(place, dumped.device)


def _by_some_inputs(board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]) -> None:
    """Pair a call that was fed other data with the one that shares most of its inputs."""
    readers: dict[str, list[int]] = defaultdict(list)
    for place in places:
        for digest in board.calls[place].digests:
            readers[digest].append(place)
    for each in dumped:
        telling = [readers[d] for d in each.input_digests if len(readers[d]) <= _MOST_READERS]
        shared = Counter(place for group in telling for place in group)
        ranked = [
            (count, board.is_at_home(place, each.device), not board.is_taken(place), -place)
            for place, count in shared.items()
            if board.is_open_to(place, each.device)
        ]
        if not ranked:
            continue
        best = max(ranked)
        place = -best[-1]
        is_a_guess = sum(other[:-1] == best[:-1] for other in ranked) > 1
        if board.calls[place].group is None or not is_a_guess:  # A group's calls have no order.
            board.pair(place, each)


def _by_order(board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]) -> None:
    """Pair each device's calls in their order, with those that no device has, or else with all."""
    by_device: dict[Path, list[DumpedCall]] = defaultdict(list)
    for each in dumped:
        by_device[each.device].append(each)
    for device in sorted(by_device, key=lambda device: (device not in board.homes, device)):
        own = by_device[device]
        available = [place for place in places if board.is_open_to(place, device)]
        available = [place for place in available if board.is_at_home(place, device)] or available
        untaken = [place for place in available if not board.is_taken(place)]
        pool = untaken or available
        if len(pool) < len(available):  # Its outputs tell a rank from a replica.
            pool = max(pool, available, key=lambda places: len(_anchors(board, places, own)))
        for place, each in _aligned(board, pool, own):
            board.pair(place, each)


def _aligned(
    board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]
) -> Iterator[tuple[int, DumpedCall]]:
    """The nth with the nth. If the counts differ, equal outputs show where a call is absent.

    Equal outputs keep their order too, so outputs that changed places cannot pass.
    """
    anchors = [] if len(places) == len(dumped) else _anchors(board, places, dumped)
    yield from ((places[ours], dumped[theirs]) for ours, theirs in anchors)
    edges = [(-1, -1), *anchors, (len(places), len(dumped))]
    for (start, first), (stop, last) in pairwise(edges):
        yield from _by_size(board, places[start + 1 : stop], dumped[first + 1 : last])


def _anchors(
    board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]
) -> list[tuple[int, int]]:
    """Positions in both lists, in order, at which the first outputs have the same bytes."""
    ours = [_first_output(board.calls[place]) for place in places]
    theirs = [next(iter(each.output_digests), None) for each in dumped]
    if len(theirs) <= len(ours):
        return [(there, here) for here, there in _found_in_order(theirs, ours)]
    return list(_found_in_order(ours, theirs))


def _found_in_order(
    few: Sequence[str | None], many: Sequence[str | None]
) -> Iterator[tuple[int, int]]:
    """Each digest of the shorter list, with its next place in the longer one."""
    places: dict[str | None, deque[int]] = defaultdict(deque)
    for place, digest in enumerate(many):
        places[digest].append(place)
    last = -1
    for place, digest in enumerate(few):
        later = places[digest]
        while later and later[0] <= last:
            later.popleft()
        if digest and later:
            last = later.popleft()
            yield place, last


def _first_output(call: ExpectedCall) -> str | None:
    if call.source:
        return next(iter(call.source.output_digests), None)
    return next((each.sha256 for each in call.outputs.values()), None)


def _by_size(
    board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]
) -> Iterator[tuple[int, DumpedCall]]:
    """In order: all calls if the counts agree, or else those of each size whose counts agree.

    Any other pair would be a guess, and a guess must not make a finding.
    """
    if len(places) == len(dumped):
        yield from zip(places, dumped, strict=True)
        return
    sizes: dict[Hashable, tuple[list[int], list[DumpedCall]]] = defaultdict(lambda: ([], []))
    for place in places:
        outputs = board.calls[place].outputs.values()
        sizes[tuple(each.descriptor.nbytes for each in outputs)][0].append(place)
    for each in dumped:
        sizes[tuple(tensor.used_size for tensor in each.sides()[1])][1].append(each)
    for ours, theirs in sizes.values():
        if len(ours) == len(theirs):
            yield from zip(ours, theirs, strict=True)


def _by_likeness(board: _Board, others: Sequence[DumpedCall]) -> None:
    """Give each call without a partner the likeliest on each device: first those with its data."""
    readers: dict[str, list[DumpedCall]] = defaultdict(list)
    for each in others:
        for digest in each.input_digests:
            readers[digest].append(each)
    with_data = {
        digest: _Candidates(alike, lambda each: (_headers(each), *each.input_digests))
        for digest, alike in readers.items()
    }
    for place in board.unanswered():
        digests = sorted(board.calls[place].digests & with_data.keys())
        sharing = [each for digest in digests for each in with_data[digest].waiting(board)]
        _take_likeliest(board, place, sharing)
    rest = _Candidates(others, _headers)
    for place in board.unanswered():
        _take_likeliest(board, place, rest.waiting(board))


class _Candidates:
    """Dumped calls in queues of look-alikes. Only the first of a queue needs to be tried."""

    def __init__(self, calls: Sequence[DumpedCall], look: Callable[[DumpedCall], Hashable]) -> None:
        self._queues: dict[Hashable, deque[tuple[int, DumpedCall]]] = defaultdict(deque)
        for position, each in enumerate(calls):
            self._queues[look(each)].append((position, each))

    def waiting(self, board: _Board) -> list[DumpedCall]:
        """Return the first call without a partner of each queue, in their original order."""
        for queue in self._queues.values():
            while queue and board.has_paired(queue[0][1]):
                queue.popleft()
        heads = dict(queue[0] for queue in self._queues.values() if queue)
        return [heads[position] for position in sorted(heads)]


def _headers(call: DumpedCall) -> Hashable:
    """Return all that pairing by likeness sees of a call, but for its bytes."""
    parts = (call, *call.kernels)
    tensors = [each for part in parts for side in part.sides() for each in side]
    labels = [(e.role, e.size, e.dtype, e.format, e.shape, e.logical) for e in tensors]
    # A framework numbers its calls, and the numbers mean nothing here.
    names = [re.sub(r"\.\d+\b", "", part.name or "") for part in parts]
    return call.device, *names, *labels


def _take_likeliest(board: _Board, place: int, others: Sequence[DumpedCall]) -> None:
    call, best = board.calls[place], dict[Path, DumpedCall]()
    for each in others:
        if _can_be(call, each):
            rivals = (best.get(each.device, each), each)
            best[each.device] = max(rivals, key=lambda one: _likeness(call, one))
    shared = {device: _likeness(call, each)[0] for device, each in best.items()}
    for device, each in best.items():
        if shared[device] == max(shared.values()):
            board.pair(place, each)


def _can_be(call: ExpectedCall, other: DumpedCall) -> bool:
    if other.kernels:
        kernel = other.kernels[0]  # One of the call's own op has had its turn.
        return op_of(kernel) != call.op and bool(launches_like(kernel, call.launches or ()))
    for tensors, stored in zip((call.inputs, call.outputs), other.sides(), strict=True):
        first = next(iter(tensors.values()), None)
        if stored and not (first and any(can_hold(each, first.descriptor) for each in stored)):
            return False
    return bool(other.sides()[1])


def _likeness(call: ExpectedCall, other: DumpedCall) -> tuple[int, int, bool]:
    """The inputs with the call's bytes, the tensors of its sizes, and whether names agree."""
    inputs, outputs = other.sides()
    sized = len(pair_by_size(call.inputs, inputs)) + len(pair_by_size(call.outputs, outputs))
    op = name_key(call.op).removeprefix("aclnn").removeprefix("npu")
    shared = sum(digest in call.digests for digest in other.input_digests)
    return shared, sized, op in name_key(other.name or "")


def _incomplete_devices(board: _Board) -> Iterator[Gap]:
    """Devices may share the calls out. One that repeats another must repeat all of it."""
    units: list[Callable[[int], str]] = [
        lambda place: board.calls[place].label,
        lambda place: board.calls[place].group or board.calls[place].label,
    ]
    is_whole_program = all(call.group is None for call in board.calls)
    for unit in units:
        ran = {device: set(map(unit, places)) for device, places in board.on_device.items()}
        for device, other in permutations(ran, 2):
            ours, theirs = ran[device], ran[other]
            # The ranks of a model share some weights, and each has others of its own.
            repeats = ours & theirs if is_whole_program else ours and ours <= theirs
            if repeats and theirs - ours:
                yield Gap(f"{device} repeats {other}, but lacks {listed(sorted(theirs - ours), 3)}")
                return


def _mixed_devices(board: _Board) -> Iterator[Gap]:
    """Between two dumps, each device must answer to one device of the other."""
    links = {
        (board.device_of(place), each.device)
        for place, partners in board.partners.items()
        for each in partners
        if board.calls[place].source
    }
    if not len(links) == len(dict(links)) == len({theirs for _, theirs in links}):
        yield Gap("the two dumps do not share their calls out among their devices alike")
