"""Pairs the calls of one op by their order, where their inputs do not identify them."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from davsim.files import DumpedCall

from ..expected import ExpectedCall
from .pairs import Pairs


def pair_by_order(pairs: Pairs, indices: Sequence[int], dumped: Sequence[DumpedCall]) -> None:
    """Pair the dumped calls of each device, in their order, with some expected calls."""
    by_device: dict[Path, list[DumpedCall]] = defaultdict(list)
    for each in dumped:
        by_device[each.device].append(each)
    # A device that matches one of the expected dump chooses first.
    devices = sorted(by_device, key=lambda device: (device not in pairs.expected_devices, device))
    for device in devices:
        own = _without_copies(pairs, indices, device, by_device[device])
        for index, each in _aligned(pairs, _candidates(pairs, indices, device, own), own):
            pairs.add(index, each)


def _without_copies(
    pairs: Pairs, indices: Sequence[int], device: Path, dumped: Sequence[DumpedCall]
) -> list[DumpedCall]:
    """Leave out each call that has no inputs, and only repeats the outputs of a paired call.

    That is a second copy of a file, unless another expected call has those outputs too.
    """
    if device not in pairs.on_device or all(each.input_digests for each in dumped):
        return list(dumped)
    repeated, still_expected = set(), set()
    for index in indices:
        for partner in pairs.partners.get(index, ()):
            if partner.device == device:
                repeated.update(partner.output_digests[:1])
        if pairs.is_open_to(index, device):
            still_expected.add(_first_output_digest(pairs.calls[index]))
    copies = repeated - still_expected
    return [e for e in dumped if e.input_digests or copies.isdisjoint(e.output_digests[:1])]


def _candidates(
    pairs: Pairs, indices: Sequence[int], device: Path, dumped: Sequence[DumpedCall]
) -> list[int]:
    """Return the expected calls that one device's `dumped` calls are aligned with.

    A rank runs the calls that no other device has, and a replica runs all of them again. The
    device counts as a replica only if more of its outputs agree that way.
    """
    available = [index for index in indices if pairs.is_open_to(index, device)]
    on_matching_device = [index for index in available if pairs.devices_match(index, device)]
    available = on_matching_device or available
    untaken = [index for index in available if not pairs.is_taken(index)]
    if not untaken or len(untaken) == len(available):
        return available
    as_rank = len(_equal_outputs(pairs, untaken, dumped))
    as_replica = len(_equal_outputs(pairs, available, dumped))
    return available if as_replica > as_rank else untaken


def _aligned(
    pairs: Pairs, indices: Sequence[int], dumped: Sequence[DumpedCall]
) -> Iterator[tuple[int, DumpedCall]]:
    """Yield the nth expected call with the nth dumped call.

    If the counts differ, calls with equal outputs are paired first, and then those between them.
    The order is kept, so outputs that changed places cannot pass.
    """
    anchors = [] if len(indices) == len(dumped) else _equal_outputs(pairs, indices, dumped)
    for ours, theirs in anchors:
        yield indices[ours], dumped[theirs]
    edges = [(-1, -1), *anchors, (len(indices), len(dumped))]
    for (our_start, their_start), (our_stop, their_stop) in pairwise(edges):
        our_calls = indices[our_start + 1 : our_stop]
        their_calls = dumped[their_start + 1 : their_stop]
        yield from _in_order_by_size(pairs, our_calls, their_calls)


def _equal_outputs(
    pairs: Pairs, indices: Sequence[int], dumped: Sequence[DumpedCall]
) -> list[tuple[int, int]]:
    """Return the pairs of positions, in order, at which the first outputs have the same bytes."""
    ours = [_first_output_digest(pairs.calls[index]) for index in indices]
    theirs = [next(iter(each.output_digests), None) for each in dumped]
    if len(theirs) <= len(ours):
        return [(our_at, their_at) for their_at, our_at in _found_in_order(theirs, ours)]
    return list(_found_in_order(ours, theirs))


def _found_in_order(
    few: Sequence[str | None], many: Sequence[str | None]
) -> Iterator[tuple[int, int]]:
    """Search the longer list for each digest of the shorter one, and never go back.

    Yields the position in `few` and the position in `many` of each digest that is found.
    """
    indices: dict[str | None, deque[int]] = defaultdict(deque)
    for index, digest in enumerate(many):
        indices[digest].append(index)
    last = -1
    for index, digest in enumerate(few):
        later = indices[digest]
        while later and later[0] <= last:
            later.popleft()
        if digest and later:
            last = later.popleft()
            yield index, last


def _first_output_digest(call: ExpectedCall) -> str | None:
    """Return the SHA-256 of a call's first output, if it is known."""
    if call.source:
        return next(iter(call.source.output_digests), None)
    return next((each.sha256 for each in call.outputs.values()), None)


def _in_order_by_size(
    pairs: Pairs, indices: Sequence[int], dumped: Sequence[DumpedCall]
) -> Iterator[tuple[int, DumpedCall]]:
    """Pair all calls in order if the counts agree, or else those of each size whose counts agree.

    Any other pair would be a guess, and a guess must not make a finding.
    """
    if len(indices) == len(dumped):
        yield from zip(indices, dumped, strict=True)
        return
    sizes: dict[Hashable, tuple[list[int], list[DumpedCall]]] = defaultdict(lambda: ([], []))
    for index in indices:
        outputs = pairs.calls[index].outputs.values()
        sizes[tuple(each.descriptor.nbytes for each in outputs)][0].append(index)
    for each in dumped:
        sizes[tuple(tensor.used_size for tensor in each.sides()[1])][1].append(each)
    for ours, theirs in sizes.values():
        if len(ours) == len(theirs):
            yield from zip(ours, theirs, strict=True)
