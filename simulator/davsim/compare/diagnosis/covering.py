"""Explains what a guess leaves wrong by the coverage kinds: unwritten parts, padding, overruns."""

from typing import NamedTuple

from davsim.model import NEVER_WRITTEN, Bytes

from ..results import WEAK_BYTES, Diagnosis
from . import leftovers
from .kinds import registry
from .kinds.registry import Cover
from .remainder import Remainder
from .spot_check import STRAY_BYTES
from .ties import Explanation

_MOST_COVERS = 4


class Covered(NamedTuple):
    """The coverage faults in a remainder."""

    faults: Explanation
    complete: bool
    """Whether they leave nothing unexplained. If not, `faults` has only the certain ones."""


def cover(left: Remainder, size: int) -> Covered:
    """Find the coverage faults in a remainder, the largest first. `size` is the right length."""
    found: Explanation = []
    certain: Explanation = []
    as_stray_bytes = None
    if 0 < left.count <= STRAY_BYTES:
        as_stray_bytes = leftovers.isolated_bits(left)
    while left.count and len(found) < _MOST_COVERS:
        tied, part = _largest_part(left)
        if part is None:
            break
        is_certain = part.fill is not None and tied[0].explained_bytes >= WEAK_BYTES
        if is_certain and found == certain:
            certain.append(tied)
        found.append(tied)
        left = left.without(part.bits)

    if left.count > STRAY_BYTES:
        return Covered(certain, False)
    if as_stray_bytes is not None and (left.count or len(found) > 1):
        found = [[as_stray_bytes]]  # Several causes for so few bytes would be chance.
    elif left.count:
        if any(tied[0].explained_bytes < WEAK_BYTES for tied in found):
            return Covered(certain, False)
        found.append([leftovers.isolated_bits(left)])
    if left.pair.actual.size != size:
        found.append([leftovers.size_mismatch(left.pair, size)])
    return Covered(found, True)


def _largest_part(left: Remainder) -> tuple[list[Diagnosis], Cover | None]:
    """Find the part that explains the most bytes, and every kind that explains the same ones."""
    tied: dict[str, Diagnosis] = {}
    best, most = None, 1
    for kind, part in registry.coverage.tried_on(left):
        explained = left.explained_by(part.bits, part.fill)
        if explained < max(most, _least_evidence(part.fill)):
            continue
        if best is None or explained > most:
            best, most, tied = part, explained, {}
        elif explained < left.count and _explained_by_both(left, best, part) < explained:
            continue  # As many bytes, but other ones.
        finding = Diagnosis(
            id=kind.id,
            observation=part.observation,
            advice=kind.advice,
            explained_bytes=explained,
            remaining_bytes=left.count - explained,
            details=dict(part.details),
        )
        tied.setdefault(kind.id, finding)
    return list(tied.values()), best


def _explained_by_both(left: Remainder, one: Cover, other: Cover) -> int:
    return left.explained_by(lambda window: one.bits(window) & other.bits(window), None)


def _least_evidence(fill: Bytes | int | None) -> int:
    """Return how many differing bytes a part must hold. Any single byte is a "repeated byte"."""
    if not isinstance(fill, int):
        return 1
    return 2 if fill in (0, NEVER_WRITTEN) else 4
