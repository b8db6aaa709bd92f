"""Finds which dumped call is which expected call, and what is left over on either side."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from davsim.files import DumpedCall
from davsim.model import listed, name_key

from .expected import ExpectedCall
from .kernels import launches_like
from .names import op_of
from .tensors import can_hold, pair_by_size
from .verdict import Gap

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
        if self.calls[place].device is not None:
            return not self.is_taken(place)
        return place not in self.on_device[device]

    def pair(self, place: int, dumped: DumpedCall) -> None:
        if not self.is_open_to(place, dumped.device):
            self.repeats.append(Gap(f"{dumped.label} repeats {self.calls[place].label}"))
        self.partners[place].append(dumped)
        self.on_device[dumped.device].add(place)
        self.paired.update(map(id, (dumped, *dumped.kernels)))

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
    board = _Board(expected)
    by_op: dict[str, list[int]] = defaultdict(list)
    for place, call in enumerate(expected):
        by_op[call.op].append(place)
    named: dict[str, list[DumpedCall]] = defaultdict(list)
    for each in sorted(dumped, key=lambda each: each.time):
        named[op_of(each)].append(each)
    for op, places in by_op.items():
        _by_inputs(board, places, named[op])
        _by_some_inputs(board, places, board.waiting(named[op]))
        required = [place for place in places if expected[place].group is None]
        _by_order(board, required, board.waiting(named[op]))

    rest = board.waiting(dumped)
    lone = [each for each in rest if not each.is_aclnn]
    inner = [kernel for each in rest for kernel in each.kernels]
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


def _by_inputs(board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]) -> None:
    """Pair the calls of which every dumped input is known. Equal calls go by their order."""
    twins: dict[Hashable, list[int]] = defaultdict(list)
    for place in places:
        call = board.calls[place]
        layouts = tuple((e.descriptor.format, e.descriptor.nbytes) for e in call.outputs.values())
        twins[call.digests, layouts].append(place)
    readers: dict[str, list[list[int]]] = defaultdict(list)
    for alike in twins.values():
        for digest in board.calls[alike[0]].digests:
            readers[digest].append(alike)
    # Each cursor only moves on, so a call that is repeated many times costs no more than others.
    untaken: dict[int, Iterator[int]] = {}
    open_here: dict[tuple[int, Path], Iterator[int]] = {}
    for each in dumped:
        fed = each.input_digests
        rarest = min((readers[digest] for digest in fed), key=len, default=[])
        fitting = [alike for alike in rarest if board.calls[alike[0]].digests.issuperset(fed)]
        if not fitting:
            continue
        alike = max(fitting, key=lambda alike: _fit(board.calls[alike[0]], each))
        first = untaken.setdefault(alike[0], iter(alike))
        again = open_here.setdefault((alike[0], each.device), iter(alike))
        partner = next((place for place in first if not board.is_taken(place)), None)
        if partner is None:
            partner = next((p for p in again if board.is_open_to(p, each.device)), alike[-1])
        board.pair(partner, each)


def _fit(call: ExpectedCall, dumped: DumpedCall) -> tuple[int, int]:
    """How many outputs have the call's sizes and its formats, and how few inputs it lacks."""
    pairs = list(zip(call.outputs.values(), dumped.sides()[1], strict=False))
    sized = sum(can_hold(stored, tensor.descriptor) for tensor, stored in pairs)
    tagged = sum(stored.format is tensor.descriptor.format for tensor, stored in pairs)
    return sized + tagged, -abs(len(call.inputs) - len(dumped.input_digests))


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
            (count, not board.is_taken(place), -place)
            for place, count in shared.items()
            if board.is_open_to(place, each.device)
        ]
        if not ranked:
            continue
        best = max(ranked)
        place = -best[2]
        is_a_guess = sum(other[:2] == best[:2] for other in ranked) > 1
        if board.calls[place].group is None or not is_a_guess:  # A group's calls have no order.
            board.pair(place, each)


def _by_order(board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]) -> None:
    """Pair each device's calls in their order, with those that no device has, or else with all."""
    by_device: dict[Path, list[DumpedCall]] = defaultdict(list)
    for each in dumped:
        by_device[each.device].append(each)
    for device in sorted(by_device):
        own = by_device[device]
        available = [place for place in places if board.is_open_to(place, device)]
        namesakes = [p for p in available if (board.calls[p].device or Path()).name == device.name]
        untaken = [place for place in namesakes or available if not board.is_taken(place)]
        pool = untaken if len(untaken) >= len(own) or namesakes else available
        for place, each in _aligned(board, pool, own):
            board.pair(place, each)


def _aligned(
    board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]
) -> Iterator[tuple[int, DumpedCall]]:
    """The nth with the nth. If the counts differ, equal outputs show where a call is absent.

    The order is always kept, so outputs that changed places cannot pass.
    """
    if len(places) == len(dumped):
        yield from zip(places, dumped, strict=True)
        return
    ours = [_first_output(board.calls[place]) or place for place in places]
    theirs = [next(iter(each.output_digests), each.label) for each in dumped]
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    for _, start, stop, first, last in blocks:
        yield from _by_size(board, places[start:stop], dumped[first:last])


def _first_output(call: ExpectedCall) -> str | None:
    return next((each.sha256 for each in call.outputs.values()), None)


def _by_size(
    board: _Board, places: Sequence[int], dumped: Sequence[DumpedCall]
) -> Iterator[tuple[int, DumpedCall]]:
    """In order. The longer side passes over calls of other sizes, as far as it has any to spare."""
    ours = theirs = 0
    while ours < len(places) and theirs < len(dumped):
        surplus = (len(places) - ours) - (len(dumped) - theirs)
        if not surplus or _fit(board.calls[places[ours]], dumped[theirs])[0] > 1:
            yield places[ours], dumped[theirs]
            ours, theirs = ours + 1, theirs + 1
        elif surplus > 0:
            ours += 1
        else:
            theirs += 1


def _by_likeness(board: _Board, others: Sequence[DumpedCall]) -> None:
    """Give each call without a partner the likeliest on each device: first those with its data."""
    for least_shared in (1, 0):
        for place, call in enumerate(board.calls):
            if board.is_taken(place) or call.group is not None:
                continue
            best: dict[Path, DumpedCall] = {}
            for each in board.waiting(others):
                if _can_be(call, each) and board.waiting(each.kernels) == list(each.kernels):
                    rivals = (best.get(each.device, each), each)
                    best[each.device] = max(rivals, key=lambda one: _likeness(call, one))
            shared = {device: _likeness(call, each)[0] for device, each in best.items()}
            for device, each in best.items():
                if shared[device] == max(least_shared, *shared.values()):
                    board.pair(place, each)


def _can_be(call: ExpectedCall, other: DumpedCall) -> bool:
    if other.kernels:
        return bool(launches_like(other.kernels[0], call.launches or ()))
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
        (board.calls[place].device, each.device)
        for place, partners in board.partners.items()
        for each in partners
        if board.calls[place].device is not None
    }
    if not len(links) == len(dict(links)) == len({theirs for _, theirs in links}):
        yield Gap("the two dumps do not share their calls out among their devices alike")
