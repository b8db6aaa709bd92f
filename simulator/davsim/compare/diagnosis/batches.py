"""Finds experts or batches that are wrong as a whole while the others are right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np

from davsim.model import Array, Bytes, Descriptor, listed

from ..expected import Expected
from ..pair import Pair, same
from ..results import WEAK_BYTES, Diagnosis
from . import leftovers
from .remainder import Remainder
from .subject import Subject
from .ties import Explanation
from .wording import holding, spans

ID = "batches-wrong"
_ADVICE = (
    "Check how each expert or batch is indexed, loaded and moved. A weight and its scale must move "
    "together."
)
_MOST_BATCHES = 4096
_SMALLEST_BYTES = 32
_PARTS = 16
_WRONG_SHARE = 0.25
"""Other data differs in at least this share of the bytes. Real scales often agree by chance."""
_PROBES = 64
_MOST_CONTENTS = 8
"""How many other tensors of a trace are searched for a batch's bytes."""
_MOST_DIAGNOSED = 3
_MOST_TOLD = 4


class _Held(NamedTuple):
    """What a wrong batch holds."""

    kind: str
    text: str


_OTHER_DATA = _Held("other-data", "other data")


@dataclass(frozen=True)
class _Batches:
    """Both storages, cut into batches along the leading axes."""

    pair: Pair
    one: Descriptor
    """A single batch."""
    flips: Bytes
    """The bits that differ, with one row for each batch."""

    def rows(self, storage: Bytes) -> Bytes:
        return storage.reshape(self.flips.shape)

    @cached_property
    def wrong(self) -> list[int]:
        return [int(number) for number in np.flatnonzero(self.flips.max(axis=1))]

    def pair_of(self, number: int) -> Pair:
        """Return one batch as a pair of its own."""
        pair, size = self.pair, self.one.nbytes
        expected = self.rows(pair.expected)[number]
        source = Expected(
            name=pair.source.name,
            descriptor=self.one,
            load=expected.view,
            unwritten=pair.source.unwritten.within(number * size, (number + 1) * size),
        )
        if pair.prior is not None:
            source = replace(source, prior=self.rows(pair.prior)[number].view)
        return Pair(source, expected, self.rows(pair.actual)[number])

    @cached_property
    def _data_in_parts(self) -> Array:
        mask = self.pair_of(0).data_mask()
        return _count_in_parts(np.ones(self.one.nbytes, np.uint8) if mask is None else mask)

    def differs_all_over(self, number: int) -> bool:
        """Whether many bytes of a batch differ, and some in each part of it that holds data."""
        differing, data = _count_in_parts(self.flips[number]), self._data_in_parts
        enough = differing.sum() >= _WRONG_SHARE * data.sum()
        return bool(enough and differing[2 * data > data.max()].all())

    def held(self, number: int) -> _Held:
        """Say where the bytes of a wrong batch come from."""
        pair = self.pair
        found = self.rows(pair.actual)[number]
        if pair.prior is not None and same(self.rows(pair.prior)[number], found):
            return _Held("unwritten", holding(pair.prior, pair))
        if found.min() == found.max():
            return _Held("unwritten", holding(int(found[0]), pair))
        origin = _find_row(self.rows(pair.expected), found)
        if origin is not None:
            return _Held("another-batch", f"what {origin} should hold")
        for name, rows in self._other_tensors:
            origin = _find_row(rows, found)
            if origin is not None:
                return _Held("stale", f"the bytes of {origin} in {name}")
        return _OTHER_DATA

    @cached_property
    def _other_tensors(self) -> list[tuple[str, Bytes]]:
        size = self.pair.expected.size
        others = [other for other in self.pair.source.others if other.size == size]
        return [(other.name, self.rows(other.load())) for other in others[-_MOST_CONTENTS:]]

    def twin_of(self, number: int) -> int | None:
        """Find a right batch whose expected bytes are the same as this one's."""
        expected = self.rows(self.pair.expected)
        twins = _equal_rows(expected, expected[number])
        return next((twin for twin in twins if twin not in self.wrong), None)


def _count_in_parts(data: Bytes) -> Array:
    return np.array([np.count_nonzero(part) for part in np.array_split(data, _PARTS)])


def _equal_rows(rows: Bytes, wanted: Bytes) -> Iterator[int]:
    probes = np.linspace(0, wanted.size - 1, _PROBES, dtype=int)
    alike = np.flatnonzero((rows[:, probes] == wanted[probes]).all(axis=1))
    return (int(number) for number in alike if same(rows[number], wanted))


def _find_row(rows: Bytes, wanted: Bytes) -> int | None:
    return next(_equal_rows(rows, wanted), None)


def _cuts(subject: Subject) -> Iterator[_Batches]:
    """Yield the tensor cut along its first axis, then its first two, as far as batches go."""
    pair, tensor = subject.pair, subject.pair.tensor
    if pair.actual.size != pair.expected.size or tensor.offset or subject.dtype is not tensor.dtype:
        return
    matrix_rank = 3 if subject.has_paired_groups else 2
    count, flips = 1, None
    for depth, axis in enumerate(subject.layout.axes[: max(0, subject.rank - matrix_rank)], 1):
        count *= axis.size
        if count == 1:
            continue
        elements = tensor.storage_numel // count
        stored = tensor.storage_shape[depth:] if tensor.format.private else (elements,)
        one = tensor.replace(
            shape=tensor.shape[depth:], strides=tensor.strides[depth:], storage_shape=stored
        )
        lie_in_order = axis.size == 1 or axis.stride == elements
        if not lie_in_order or prod(stored) != elements or one.nbytes * count != tensor.nbytes:
            return
        if count > _MOST_BATCHES or one.nbytes < _SMALLEST_BYTES:
            return
        if flips is None:
            flips = Remainder.of(subject).flips
        yield _Batches(pair, one, flips.reshape(count, -1))


def _wrong_as_a_whole(subject: Subject) -> tuple[_Batches, dict[int, _Held]] | None:
    """Find the cut at which some batches are right, and each other one is wrong as a whole."""
    for batches in _cuts(subject):
        if not 0 < len(batches.wrong) < len(batches.flips):
            continue
        held = {}
        for number in batches.wrong:
            if np.count_nonzero(batches.flips[number]) < WEAK_BYTES:
                break
            held[number] = batches.held(number)
            if held[number] is _OTHER_DATA and not batches.differs_all_over(number):
                break
        else:
            return batches, held
    return None


def known_batches(subject: Subject) -> list[Diagnosis]:
    """Return the finding on wrong batches, but only if it is known what each of them holds."""
    found = _wrong_as_a_whole(subject)
    if found is None or _OTHER_DATA in found[1].values():
        return []
    return [_finding(*found)]


def diagnose_batches(
    subject: Subject, diagnose: Callable[[Pair], tuple[Diagnosis, ...]]
) -> Explanation:
    """Return the finding on wrong batches, then the faults that `diagnose` finds within them."""
    found = _wrong_as_a_whole(subject)
    if found is None:
        return []
    batches, held = found
    inner: Explanation = []
    unknown = [number for number in held if held[number] is _OTHER_DATA]
    for number in unknown[:_MOST_DIAGNOSED]:
        findings = diagnose(batches.pair_of(number))
        if any(each.weak or each.id in leftovers.CAUSELESS for each in findings):
            break  # The next one is probably other data too, and a search takes long.
        faults = ", ".join(each.id for each in findings)
        held[number] = _Held("fault", f"its own values, with a fault ({faults})")
        inner += _within(number, findings)
    return [[_finding(batches, held)], *inner]


def _within(number: int, findings: tuple[Diagnosis, ...]) -> Explanation:
    """Group the findings on one batch by their ties, and make each name the batch."""
    groups: dict[frozenset[str], list[Diagnosis]] = {}
    for finding in findings:
        observation = f"In expert or batch {number}: {finding.observation}"
        tied = groups.setdefault(frozenset((finding.id, *finding.ties)), [])
        tied.append(msgspec.structs.replace(finding, observation=observation))
    return list(groups.values())


def _finding(batches: _Batches, held: dict[int, _Held]) -> Diagnosis:
    count = len(batches.flips)
    right = [number for number in range(count) if number not in held]
    if len(held) == 1:
        wrong_text = f"Expert or batch {spans(held)} of {count} is wrong as a whole"
    else:
        wrong_text = f"Experts or batches {spans(held)} of {count} are wrong as a whole"
    verb = "is" if len(right) == 1 else "are"
    sentences = [f"{wrong_text}; {spans(right)} {verb} right."]
    contents = (f"{number} holds {each.text}" for number, each in held.items())
    sentences.append(f"Number {listed(contents, _MOST_TOLD)}.")
    first = batches.wrong[0]
    twin = batches.twin_of(first)
    if twin is not None:
        sentences.append(f"{first} should be a copy of {twin}, so that copy may have been missed.")
    return Diagnosis(
        id=ID,
        observation=" ".join(sentences),
        advice=_ADVICE,
        explained_bytes=batches.pair.differing,
        details={"wrong": list(held), "right": right, "holds": [h.kind for h in held.values()]},
    )
