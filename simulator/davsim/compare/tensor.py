"""Compares one tensor, and gives the verdict with its basis."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from davsim.files import StoredTensor
from davsim.model import Bytes, InputError

from .diagnosis.blind_spots import blind_spots
from .diagnosis.diagnosis import diagnose
from .diagnosis.numbers import diagnose_numbers
from .digests import compare_checksum, compare_digests, compare_hashed
from .expected import Expected
from .pair import Pair
from .picture import picture_of
from .reading import Reading, best_reading, labels_agree
from .results import (
    Diagnosis,
    Difference,
    TensorComparison,
    Verdict,
    not_compared,
    nothing_to_compare,
)
from .tolerance import ToleranceCheck, check_tolerance


def compare_tensor(
    expected: Expected,
    actual: StoredTensor,
    *,
    start: int = 0,
    diagnose: bool = True,
    picture: bool = False,
) -> TensorComparison:
    """Compare a file's payload with what it should be, and name the fault if they differ.

    `start` is the storage byte at which the payload begins: a device dump starts at the view's
    offset, and its tail, which then lies past the storage, is left out. `picture` keeps what an
    HTML report draws of a mismatch.
    """
    name, tensor = expected.name, expected.descriptor
    if actual.load is None and actual.digest is not None:
        return _labelled(compare_checksum(expected, actual.digest), expected, actual)
    if actual.load is None:
        reason = actual.note or "none were saved"
        return not_compared(name, f"{actual.path.name} holds no bytes for it: {reason}")
    if tensor.nbytes == 0 and actual.size == 0:
        return nothing_to_compare(name, "it is empty")
    if start:
        expected, actual = _from_start(expected, actual, actual.load(), start)
    if expected.load is None:
        return _labelled(compare_hashed(expected, actual), expected, actual)
    storage = expected.load()
    if storage.size != tensor.nbytes:
        raise InputError(f"{name}: {tensor} takes {tensor.nbytes:,} bytes, not {storage.size:,}")
    return _compare_reading(best_reading(expected, storage, actual), diagnose, picture)


def compare_traced(
    expected: Expected, actual: Expected, *, picture: bool = False, diagnose: bool = True
) -> TensorComparison:
    """Compare the tensors of two traces, either of which may hold only digests."""
    if actual.load is not None:
        result = compare_tensor(expected, as_stored(actual), picture=picture, diagnose=diagnose)
    elif expected.load is not None:
        hashed = replace(actual, name=expected.name, exact=expected.exact)
        result = compare_tensor(hashed, as_stored(expected))
        result = result.replace(expected_size=result.actual_size, actual_size=result.expected_size)
    else:
        result = _labelled(compare_digests(expected, actual), expected, as_stored(actual))
    if actual.descriptor == expected.descriptor:
        return result
    return result.replace(notes=(*result.notes, f"the other trace has it as {actual.descriptor}"))


def as_stored(tensor: Expected) -> StoredTensor:
    """Describe a tensor's storage as a device dump would, so that it can be the actual side."""
    return StoredTensor(
        name=tensor.name,
        path=Path(),
        size=tensor.descriptor.nbytes,
        load=tensor.load,
        dtype=tensor.descriptor.dtype,
        format=tensor.descriptor.format,
        shape=tensor.descriptor.storage_shape,
    )


def _labelled(
    result: TensorComparison, expected: Expected, actual: StoredTensor
) -> TensorComparison:
    """Return the result of a digest comparison, made `different` if the dtypes disagree."""
    dtype = expected.descriptor.dtype
    if not result.equal or labels_agree(dtype, actual) or result.basis != "digest":
        return result
    if actual.load is not None and actual.size != expected.descriptor.nbytes:
        return result  # Widened values, which were narrowed before they were hashed.
    note = f"the bytes agree, but are labelled {actual.dtype} and not {dtype}"
    faults = ("dtype-mislabelled",)
    return result.replace(verdict="different", equal=False, faults=faults, notes=(note,))


def _from_start(
    expected: Expected, actual: StoredTensor, payload: Bytes, start: int
) -> tuple[Expected, StoredTensor]:
    """Prepare both sides for a payload that begins at byte `start`. Earlier bytes are ignored."""
    size = expected.descriptor.nbytes
    before = expected.load()[:start] if expected.load else np.zeros(start, np.uint8)
    storage = np.concatenate([before, payload[: size - start]])
    if expected.unwritten.within(0, start).size < start:
        # The digests cover bytes that are missing.
        expected = replace(expected, sha256=None, blocks=None)
    skipped = replace(expected, unwritten=expected.unwritten.adding(0, start))
    return skipped, replace(actual, load=lambda: storage, size=storage.size)


def _compare_reading(reading: Reading, explain: bool, draw: bool) -> TensorComparison:
    """Give the verdict on two storages: by their bytes, or else by a reference value's bound."""
    pair, basis, notes = reading
    source, written = pair.source, pair.written_bytes
    same_form = pair.expected.size == pair.actual.size and pair.actual_dtype is None
    if same_form and not written:
        return nothing_to_compare(source.name)
    verdict: Verdict = "equal" if same_form and not pair.differing else "different"
    tolerance = None
    if verdict == "different" and not source.exact:
        tolerance = check_tolerance(pair, every_bound=draw)
    if tolerance is not None:
        basis, verdict, notes = "tolerance", tolerance.verdict, (*tolerance.notes, *notes)

    result = TensorComparison(
        name=source.name,
        verdict=verdict,
        equal=verdict == "equal",
        basis=basis,
        description=str(pair.tensor),
        expected_size=pair.expected.size,
        actual_size=pair.actual.size,
        compared_bytes=written,
        differing_bytes=pair.differing,
        counts=pair.counts,
        first=_first_difference(pair, tolerance),
        distance=tolerance.distance if tolerance else None,
        notes=notes,
    )
    if explain and verdict == "different":
        findings = _findings(pair, tolerance)
        result = result.replace(findings=findings, faults=tuple(each.id for each in findings))
    if explain and verdict == "equal" and basis == "bytes":
        result = result.replace(blind_spots=blind_spots(pair))
    if draw and verdict != "equal" and pair.common:
        result = result.replace(picture=picture_of(pair, tolerance))
    return result


def _findings(pair: Pair, tolerance: ToleranceCheck | None) -> tuple[Diagnosis, ...]:
    if tolerance is None:
        return diagnose(pair)
    return diagnose_numbers(tolerance.values, tolerance.fit)


def _first_difference(pair: Pair, tolerance: ToleranceCheck | None) -> Difference | None:
    """Locate the first difference. In a wrong reference output, the first out of tolerance."""
    if tolerance is not None and tolerance.verdict == "different":
        return tolerance.values.describe(int(tolerance.fit.failing.argmax()))
    return next(iter(pair.differences(1)), None)
