"""Names the cause of a reference output that is outside its error bound.

As for bytes, a cause is named only if computing with it reproduces the output, here within the
bound. The kernel supplies the causes that need its inputs. The others need only the values.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from davsim.model import FRACTAL_ROWS, Array, listed

from ..results import WEAK_BYTES, Diagnosis
from ..values import Fit, Values
from . import batches, leftovers
from .diagnosis import diagnose
from .wording import spans

ADVICE = {
    "output-zero": "Check the launch, and whether a scale reaches the kernel as 0.",
    "output-not-finite": "Look for a scale that reaches the kernel as NaN, or far too large.",
    "constant-factor": "Look for a scale that is dropped, applied twice or misread.",
    "column-factors": "Look for a scale along N that is dropped, applied twice or misread.",
    "row-factors": "Look for a scale along M that is dropped, applied twice or misread.",
    "rows-wrong": "Check how M is cut among the cores, and the tail of M.",
    "columns-wrong": "Check how N is cut among the cores, and the tail of N.",
    "tiles-wrong": "Check the cores that write these tiles, and their synchronisation.",
}
_SAMPLE_COLUMNS = 8
_SPARE_ELEMENTS = 2
"""Fitted factors must mend at least this many more elements than there are factors."""
_WRONG_SHARE = 0.5
"""A wrong row, column or tile may have right elements by chance, but no more than this share."""
_WHOLE_SHARE = 0.9
"""Wrong tiles that fill this share of their rows, or columns, are named as those."""
_WRONG_PER_PART, _RIGHT_PER_PART = 4, 8
"""For each wrong part, a pattern needs this many wrong and right elements, or it may be chance."""


def diagnose_numbers(values: Values, fit: Fit) -> tuple[Diagnosis, ...]:
    """Return the findings on an output that fails its tolerance."""
    blank = _blank(values)
    if blank:
        return _tied(values, fit, blank)
    causes = [*_recomputed(values, fit), *_factors(values, fit)]
    if causes:
        return _tied(values, fit, causes)
    moved = _byte_faults(values)
    place = _place(values, fit)
    if place is not None:
        return (*moved, *_tied(values, fit, [place]))
    return moved or (_unexplained(values, fit),)


def _finding(id: str, observation: str, **details: Any) -> Diagnosis:
    return Diagnosis(id=id, observation=observation, advice=ADVICE[id], details=details)


def _tied(values: Values, fit: Fit, findings: list[Diagnosis]) -> tuple[Diagnosis, ...]:
    """Complete some findings, each of which accounts for the whole output."""
    ids = [finding.id for finding in findings]
    return tuple(
        msgspec.structs.replace(
            finding,
            explained_bytes=values.pair.differing,
            weak=values.dtype.nbytes(fit.failures) < WEAK_BYTES,
            ties=tuple(id for id in ids if id != finding.id),
        )
        for finding in findings
    )


def _blank(values: Values) -> list[Diagnosis]:
    """Name an output that is all zeros, NaN or unwritten. Many mistakes can give that."""
    findings = []
    if not values.found[values.counted].any():
        findings.append(_finding("output-zero", "Every element is zero."))
    if not np.isfinite(values.found[values.counted]).any():
        findings.append(_finding("output-not-finite", "Every element is NaN or infinite."))
    unwritten = leftovers.output_unwritten(values.pair)
    if unwritten is not None:
        findings.append(unwritten)
    return findings


def _recomputed(values: Values, fit: Fit) -> Iterator[Diagnosis]:
    """Try the kernel's mistakes on a few wrong columns, and the survivors on all."""
    if values.bound is None:
        return
    wrong = np.flatnonzero(fit.failing.any(axis=0))
    sample = np.unique(wrong[np.linspace(0, wrong.size - 1, _SAMPLE_COLUMNS, dtype=int)])
    named = set()
    for fault in values.bound.faults(values.found.reshape(values.shape)):
        if fault.id in named or values.fit_estimate(fault.estimate, sample).failures:
            continue
        whole = values.fit_estimate(fault.estimate, values.every_column)
        # A mistake that makes the bound wider than the values would reproduce anything.
        if not whole.failures and (np.abs(whole.reference) > whole.allowed).any():
            named.add(fault.id)
            yield Diagnosis(id=fault.id, observation=fault.observation, advice=fault.advice)


def _factors(values: Values, fit: Fit) -> Iterator[Diagnosis]:
    """Name an output that is the reference times one factor, or one for each column or row."""
    constant = _fitted(values, fit, None)
    if constant is not None:
        factor = float(constant.item())
        seen = f"Every element is {factor:.3g} times the reference."
        yield _finding("constant-factor", seen, factor=factor)
        return
    for line, axis in (("column", 0), ("row", 1)):
        factors = _fitted(values, fit, axis)
        if factors is not None:
            wrong = np.flatnonzero(fit.failing.any(axis=axis))
            low, high = (float(pick(factors.ravel()[wrong])) for pick in (np.min, np.max))
            seen = (
                f"Each of the {line}s {spans(wrong.tolist())} is the reference times a factor of "
                f"its own, from {low:.3g} to {high:.3g}."
            )
            yield _finding(f"{line}-factors", seen, lowest=low, highest=high)


def _fitted(values: Values, fit: Fit, axis: int | None) -> Array | None:
    """Fit factors, constant along `axis`, that turn the reference into the values found."""
    fitted = np.asarray(fit.failing.any(axis=axis, keepdims=True))
    count = np.count_nonzero(fitted)
    if fit.failures - count < max(_SPARE_ELEMENTS, count / 2):
        return None
    with np.errstate(all="ignore"):
        usable = values.counted & np.isfinite(fit.reference) & np.isfinite(values.found)
        # Least squares, in which each element weighs as much as it is precise.
        wanted, found = (
            np.where(usable, each / fit.allowed, 0) for each in (fit.reference, values.found)
        )
        factors = (wanted * found).sum(axis, keepdims=True) / (wanted**2).sum(axis, keepdims=True)
        factors = np.where(fitted, factors, 1)
        scaled = values.fit_values(fit.reference * factors, fit.allowed * np.abs(factors))
    # Zeros are not a multiple of anything in particular.
    if scaled.failures or not np.isfinite(factors).all() or not factors.all():
        return None
    return np.asarray(factors)


def _byte_faults(values: Values) -> tuple[Diagnosis, ...]:
    """Return the faults that move or lose bytes, if they account for every bit of the output."""
    findings = diagnose(values.pair)
    if any(finding.id in leftovers.CAUSELESS for finding in findings):
        return ()
    # A result is no scale, though it has the shape of one.
    kept = {finding.id for finding in findings if not finding.id.startswith("scale-")}
    kept.discard(batches.ID)  # `_place` names the wrong rows, and allows for rounding.
    return tuple(
        msgspec.structs.replace(finding, ties=tuple(id for id in finding.ties if id in kept))
        for finding in findings
        if finding.id in kept
    )


def _place(values: Values, fit: Fit) -> Diagnosis | None:
    """Name the rows, columns or tiles that are wrong, if everything else is right."""
    failing = fit.failing
    holding = _holding(values.found[failing])
    boxes = _boxes(failing)
    tiles = np.zeros(failing.shape, bool)
    for (top, bottom), (left, right) in boxes:
        tiles[top : bottom + 1, left : right + 1] = True
    tiled = _stands_out(values, failing, tiles, len(boxes))
    for line, axis in (("row", 1), ("column", 0)):
        wrong = failing.max(axis=axis)
        region = np.broadcast_to(np.expand_dims(wrong, axis), failing.shape)
        if tiled and tiles[region].mean() < _WHOLE_SHARE:
            continue
        if _stands_out(values, failing, region, len(_runs(wrong))):
            seen = f"Only the {line}s {spans(np.flatnonzero(wrong).tolist())} are wrong{holding}."
            return _finding(f"{line}s-wrong", seen, **{f"{line}s": _runs(wrong)})
    if not tiled:
        return None
    where = listed(f"rows {r[0]}-{r[1]} of columns {c[0]}-{c[1]}" for r, c in boxes)
    return _finding("tiles-wrong", f"Only {where} are wrong{holding}.", tiles=boxes)


def _stands_out(values: Values, failing: Array, region: Array, parts: int) -> bool:
    """Whether a region of some parts, which holds every wrong element, is more than chance."""
    wrong = np.count_nonzero(failing)
    inside, outside = (np.count_nonzero(values.counted & each) for each in (region, ~region))
    enough = wrong >= _WRONG_PER_PART * parts and outside >= _RIGHT_PER_PART * parts
    return bool(enough and wrong > _WRONG_SHARE * inside)


def _runs(marked: Array) -> list[list[int]]:
    """Return the first and the last index of each run of True."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    return [[start, stop - 1] for start, stop in edges.tolist()]


def _boxes(failing: Array) -> list[tuple[list[int], list[int]]]:
    """Find rectangles around the wrong elements: the first and last row, and column, of each."""
    boxes: list[tuple[list[int], list[int]]] = []
    open_boxes: dict[tuple[int, ...], list[int]] = {}
    for top in range(0, len(failing), FRACTAL_ROWS):
        band = failing[top : top + FRACTAL_ROWS]
        for left, right in _runs(band.max(axis=0)):
            rows = (top + np.flatnonzero(band[:, left : right + 1].any(axis=1))).tolist()
            above = open_boxes.get((left, right))
            if above and above[1] == rows[0] - 1:
                above[1] = rows[-1]
            else:
                open_boxes[left, right] = [rows[0], rows[-1]]
                boxes.append((open_boxes[left, right], [left, right]))
    return boxes


def _holding(wrong: Array) -> str:
    if not wrong.any():
        return ", and they hold zeros"
    return "" if np.isfinite(wrong).any() else ", and they hold NaN or infinity"


def _unexplained(values: Values, fit: Fit) -> Diagnosis:
    where = np.unravel_index(np.flatnonzero(fit.failing), values.shape or (1,))
    box = [[int(pick(axis)) for axis in where] for pick in (np.min, np.max)]
    seen = (
        f"No known cause reproduces the output. The wrong elements lie between {box[0]} and "
        f"{box[1]}{_holding(values.found[fit.failing])}."
    )
    remaining = values.pair.differing
    return Diagnosis(
        id="unexplained", observation=seen, remaining_bytes=remaining, details={"box": box}
    )
