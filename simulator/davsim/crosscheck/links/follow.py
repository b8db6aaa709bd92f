"""Finds operands that are not what an earlier call wrote. One of unknown origin is no finding."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.compare import Diagnosis, Expected, compare_tensor
from davsim.files import StoredTensor
from davsim.model import NEVER_WRITTEN, Bytes
from davsim.runtime import Link

from .record import LinkedCall, PartBytes

_NO_CAUSE = {"unexplained", "isolated-bits", "equal-values", "size-mismatch"}
_TRANSPOSITIONS = {"scale-transposed", "source-transposed"}
_MOST_SUSPECTS = 4
"""How many writers of a sibling are tried. Many calls write one scale if it is constant."""
_ABOVE_CHANCE = 0.25
"""Two tensors are related if the share of equal elements is this much greater than by chance."""
_SHIFT = 37
"""A side is moved by so many elements to see how far two unrelated tensors would agree."""


class Written(NamedTuple):
    """A part, and the call that wrote it or was given it."""

    part: PartBytes
    call: LinkedCall


class LinkFollower:
    """Remembers what the calls on one device wrote, and checks each later call's operands.

    A part is an operand such as a weight or a scale. Its siblings are the parts that belong with
    it.
    """

    def __init__(self) -> None:
        self._by_digest: dict[tuple[str, str], dict[Hashable, Written]] = defaultdict(dict)
        self._by_address: dict[int, Written] = {}
        self._addresses: list[int] = []
        self._diagnosed: dict[Hashable, list[Diagnosis]] = {}

    def follow(self, call: LinkedCall) -> list[Link]:
        """Take the device's next call, and return what is wrong with its operands."""
        links = list(call.own)
        if call.reads and not call.writes:
            for item in dict.fromkeys(each.part.item for each in call.reads):
                links += self._check_operands(
                    [each for each in call.reads if each.part.item == item]
                )
        for span in call.overwrites:
            self._forget(span)
        if call.writes:
            self._remember(call)
        return links

    def _remember(self, call: LinkedCall) -> None:
        """Record the parts of a call by their digests, and its outputs by their addresses.

        Its inputs are recorded too, because a reader may take a scale as it was given.
        """
        result = tuple((each.part, each.dtype, each.sha256) for each in call.writes)
        for each in (*call.reads, *call.writes):
            # A call that is made again with the same result takes the earlier one's place.
            self._by_digest[each.part.kind, each.sha256][result] = Written(each, call)
        for each in call.writes:
            if each.address is not None:
                self._forget(range(each.address, each.address + each.size))
                self._by_address[each.address] = Written(each, call)
                insort(self._addresses, each.address)

    def _forget(self, span: range) -> None:
        """Forget the addresses of all parts that overlap a range of addresses."""
        first = bisect_left(self._addresses, span.start)
        last = bisect_left(self._addresses, span.stop)
        if first > 0:
            previous = self._addresses[first - 1]
            if previous + self._by_address[previous].part.size > span.start:
                first -= 1
        for address in self._addresses[first:last]:
            del self._by_address[address]
        del self._addresses[first:last]

    def _check_operands(self, reads: Sequence[PartBytes]) -> Iterator[Link]:
        """Check the parts that one call reads together: each alone, and then each two of them."""
        sources = {
            each.name: list(self._by_digest.get((each.part.kind, each.sha256), {}).values())
            for each in reads
        }
        for each in reads:
            if sources[each.name]:
                yield from _read_otherwise(each, sources[each.name])
            else:
                siblings = [source for found in sources.values() for source in found]
                yield from self._check_unknown_bytes(each, siblings)
        for one, other in combinations(reads, 2):
            ours, theirs = sources[one.name], sources[other.name]
            if ours and theirs:
                yield from _of_different_calls(one, ours, other, theirs)

    def _check_unknown_bytes(self, read: PartBytes, siblings: Sequence[Written]) -> Iterator[Link]:
        """Give a link if bytes that no call wrote are a damaged form of some that a call did write.

        They are compared with the part that was written at their address. If there is none, they
        are compared with the parts that were written together with their `siblings`.
        """
        in_place = self._by_address.get(read.address or 0)
        if in_place and not _can_be(read, in_place.part):
            in_place = None
        related = [
            Written(part, sibling.call)
            for sibling in reversed(siblings)
            for part in sibling.call.writes
            if _can_be(read, part)
        ]
        suspects = [in_place] if in_place else related[:_MOST_SUSPECTS]
        for source in suspects:
            # A model reads the same weights at every step, and a diagnosis takes time.
            key = (read.part, read.sha256, source.part.sha256)
            if key not in self._diagnosed:
                self._diagnosed[key] = _faults(read, source.part)
            faults = self._diagnosed[key]
            # A loader may reorder the columns of a weight, if it does so with its sibling too.
            is_reordered = not related and any(each.id == "blocks-permuted" for each in faults)
            if is_reordered or _is_transposed_on_purpose(read, source.part, faults):
                return
            if faults:
                yield _damaged_link(read, source, faults)
                return
        if in_place:
            has_its_sibling = any(each.call is in_place.call for each in related)
            yield from _changed_links(read, in_place, has_its_sibling)


def _can_be(read: PartBytes, written: PartBytes) -> bool:
    """Whether a part that is read can be one that was written: same kind, same size.

    Bytes of another float type were converted on purpose, so they cannot.
    """
    is_alike = (read.part.kind, read.size) == (written.part.kind, written.size)
    return is_alike and not _is_other_float_type(read, written)


def _read_otherwise(read: PartBytes, sources: Sequence[Written]) -> Iterator[Link]:
    """Give a link if a part is read in another layout or float type than it was written in.

    Several calls may have written these bytes. There is no link if any one of them agrees.
    """
    layouts = {each.part.part.layout for each in sources}
    written, call = sources[-1]
    if read.part.layout and not layouts & {None, read.part.layout}:
        as_written, as_read = written.part.layout, read.part.layout
        hint = "prepare it for the call that reads it"
    elif all(_is_other_float_type(read, each.part) for each in sources):
        as_written, as_read = f"as {written.dtype}", f"as {read.dtype}"
        hint = "convert it, and do not relabel it"
    else:
        return
    message = f"{call.label} wrote {written.name} {as_written}, and {read.name} reads it {as_read}"
    yield Link("part-read-otherwise", message, hint)


def _is_other_float_type(read: PartBytes, written: PartBytes) -> bool:
    """Whether two parts have different float types of one width. An integer may hold any bits."""
    both_floats = not any(each.dtype.name.startswith(("INT", "UINT")) for each in (read, written))
    return both_floats and read.dtype is not written.dtype and read.dtype.bits == written.dtype.bits


def _of_different_calls(
    one: PartBytes, ours: Sequence[Written], other: PartBytes, theirs: Sequence[Written]
) -> Iterator[Link]:
    """Give a link if two parts were each written with a sibling, but no call wrote both."""

    def each_wrote(sources: Sequence[Written], kind: str) -> bool:
        return all(any(p.part.kind == kind for p in each.call.writes) for each in sources)

    belong_together = each_wrote(ours, other.part.kind) and each_wrote(theirs, one.part.kind)
    if belong_together and not {id(e.call) for e in ours} & {id(e.call) for e in theirs}:
        yield Link(
            "parts-of-different-calls",
            f"{one.name} is the {one.part.kind} of {ours[-1].call.label}, and {other.name} is the "
            f"{other.part.kind} of {theirs[-1].call.label}",
            f"pass the {one.part.kind} and the {other.part.kind} that one call wrote",
        )


def _faults(read: PartBytes, written: PartBytes) -> list[Diagnosis]:
    """Return the known faults that turn the written bytes into those read.

    The list is empty unless they explain the whole difference.
    """
    view, before, now = read.part.view, written.load(), read.load()
    if view is None or before is None or now is None or view.nbytes != read.size:
        return []
    if now.min() == now.max() and now[0] not in (0, NEVER_WRITTEN):
        return []  # A scale that is 1 throughout would pass for memory that was never written.
    expected = Expected(name=written.name, descriptor=view, load=before.view)
    actual = StoredTensor(name=read.name, path=Path(), size=read.size, load=now.view, address=1)
    findings = compare_tensor(expected, actual).findings
    is_explained = not any(each.id in _NO_CAUSE or each.weak for each in findings)
    return list(findings) if is_explained else []


def _is_transposed_on_purpose(
    read: PartBytes, written: PartBytes, faults: Sequence[Diagnosis]
) -> bool:
    """Whether a part was transposed, and its writer and its reader do use different layouts."""
    layouts = {read.part.layout, written.part.layout}
    is_transposed = any(each.id in _TRANSPOSITIONS for each in faults)
    return is_transposed and len(layouts - {None}) == 2


def _damaged_link(read: PartBytes, source: Written, faults: Sequence[Diagnosis]) -> Link:
    """Make the link for a part with known faults. One that is named after its kind goes first."""
    first = min(faults, key=lambda each: not each.id.startswith(read.part.kind))
    others = [each.id for each in faults if each is not first]
    message = f"{read.name} is {source.part.name} of {source.call.label}, but {first.id}. "
    message += first.observation.removesuffix(".")
    if others:
        message += f" (also named: {', '.join(others)})"
    return Link("part-damaged", message, f"pass {source.part.name} on as it was written")


def _changed_links(read: PartBytes, source: Written, has_its_sibling: bool) -> Iterator[Link]:
    """Give a link for other bytes that lie where a call wrote a part.

    It is a finding if they still resemble the old bytes. If they do not, the memory was reused or
    the part was replaced. That gets a note, but only if the sibling is still the old one.
    """
    before, now = source.part.load(), read.load()
    message = f"{read.name} lies where {source.call.label} wrote {source.part.name}, and "
    hint = "find what writes there between the two calls, or what freed that memory"
    if before is not None and now is not None:
        same, by_chance = _agreement(before, now, max(1, read.dtype.bits // 8))
        changed = np.flatnonzero(before != now)
        message += f"{changed.size:,} of its {read.size:,} bytes have changed"
        message += f", from byte {changed[0]:,} to {changed[-1]:,}"
        if same - by_chance >= _ABOVE_CHANCE or (has_its_sibling and same >= 0.5):
            yield Link("part-changed", message, hint)
            return
    else:
        message += "its bytes have changed"
    if has_its_sibling:
        yield Link("part-changed", f"{message}; its sibling has not", hint, proven=False)


def _agreement(before: Bytes, now: Bytes, width: int) -> tuple[float, float]:
    """Return the share of elements that are the same, and the share that would be by chance."""
    old = before[: before.size // width * width].view(f"V{width}")
    new = now[: now.size // width * width].view(f"V{width}")
    return float(np.mean(old == new)), float(np.mean(old == np.roll(new, _SHIFT)))
