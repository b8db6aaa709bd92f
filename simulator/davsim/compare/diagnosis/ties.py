"""Lists the kinds that predict the same bytes together, the likeliest for the tensor first."""

import msgspec

from ..pair import Pair
from ..results import WEAK_BYTES, Diagnosis
from . import leftovers
from .blind_spots import revealing_shape
from .kinds import registry
from .subject import Subject

Explanation = list[list[Diagnosis]]
"""One list for each fault: the kinds that tie for it."""

_HIDDEN_BY = {"nd-not-converted": ("stale-data", "scale-transposed")}
"""A special case hides the general ones. A tensor left ND always has the bytes of its source."""
_YIELDS_TO = {
    "nz-not-converted": "scale-transposed",
    "packed-axis-wrong": "wrong-c0",
    "tail-unwritten": "odd-nibble-lost",
}
"""Where the two tie, the second fits the tensor better."""


def merge(explanations: list[Explanation]) -> Explanation:
    """Join explanations of the same bytes. Faults that share a kind go in the same list."""
    merged: Explanation = [[] for _ in range(max(map(len, explanations)))]
    for explanation in explanations:
        free, unplaced = list(range(len(merged))), []
        for tied in explanation:
            alike = [place for place in free if _ids(merged[place]) & _ids(tied)]
            if alike:
                merged[alike[0]] += tied
                free.remove(alike[0])
            else:
                unplaced.append(tied)
        for place, tied in zip(free, unplaced, strict=False):
            merged[place] += tied
    return merged


def order_by_role(subject: Subject, tied: list[Diagnosis]) -> list[Diagnosis]:
    """Sort the kinds that tie for one fault, and drop those that a special case hides."""
    ids = _ids(tied)
    hidden = {other for id in ids for other in _HIDDEN_BY.get(id, ())}

    def rank(finding: Diagnosis) -> int:
        if finding.id in leftovers.CAUSELESS:
            return 3
        if _YIELDS_TO.get(finding.id) in ids:
            return 2
        if subject.is_scale and finding.id == "nz-not-converted":
            return 2  # It is weights that are converted to NZ.
        if subject.is_scale and finding.id.startswith("scale-"):
            return 0
        return 1

    return sorted((finding for finding in tied if finding.id not in hidden), key=rank)


def as_findings(pair: Pair, explanation: Explanation) -> tuple[Diagnosis, ...]:
    """Return one finding for each kind, with its ties and whether it is weak."""
    is_cast = any("dtype-converted" in _ids(tied) for tied in explanation)
    if pair.actual_dtype and not is_cast:
        explanation = [*explanation, [leftovers.mislabelled(pair)]]
    depend_on_shape = {kind.id for kind in (*registry.packing.kinds, *registry.layout.kinds)}
    depend_on_shape.remove("scale-transposed")  # It is a transposed source at every shape.
    findings: dict[str, Diagnosis] = {}
    for tied in explanation:
        ids = list(dict.fromkeys(finding.id for finding in tied))
        better_shape = None
        if len(depend_on_shape.intersection(ids)) > 1:
            better_shape = revealing_shape(pair)
        for finding in tied:
            complete = msgspec.structs.replace(
                finding,
                ties=tuple(id for id in ids if id != finding.id),
                weak=_is_weak(pair, finding),
                better_shape=better_shape,
            )
            findings.setdefault(finding.id, complete)
    return tuple(findings.values())


def _is_weak(pair: Pair, finding: Diagnosis) -> bool:
    if finding.id in leftovers.CAUSELESS:
        return False
    if pair.actual.size != pair.expected.size and not finding.remaining_bytes:
        return False  # It explains the length too.
    return finding.explained_bytes < WEAK_BYTES


def _ids(tied: list[Diagnosis]) -> set[str]:
    return {finding.id for finding in tied}
