"""The comparison of one tensor: the verdict, and on what basis."""

from dataclasses import replace

import numpy as np

from davsim.files import StoredTensor
from davsim.model import Bytes, InputError

from .blind_spots import blind_spots
from .diagnosis import diagnose
from .digests import compare_hashed
from .expected import Expected
from .reading import Reading, labels_agree, readings
from .results import TensorComparison, Verdict, not_compared
from .tolerance import distance


def compare_tensor(
    expected: Expected, actual: StoredTensor, *, start: int = 0, diagnose: bool = True
) -> TensorComparison:
    """Compare a file's payload with what it should be, and name the fault if they differ.

    `start` is the storage byte at which the payload begins: a device dump starts at the view's
    offset, and its tail, which then lies past the storage, is left out.
    """
    name, tensor = expected.name, expected.descriptor
    if actual.load is None:
        return not_compared(name, f"{actual.path.name} holds no bytes for it")
    if tensor.nbytes == 0 and actual.size == 0:
        return not_compared(name, "it is empty")
    if start:
        expected, actual = _from_start(expected, actual, actual.load(), start)
    assert actual.load is not None
    if expected.load is None:
        result = compare_hashed(expected, actual.load())
        if labels_agree(tensor.dtype, actual) or result.verdict != "equal":
            return result
        note = f"the bytes agree, but are labelled {actual.dtype} and not {tensor.dtype}"
        faults = ("dtype-mislabelled",)
        return result.replace(verdict="different", equal=False, faults=faults, notes=(note,))
    storage = expected.load()
    if storage.size != tensor.nbytes:
        raise InputError(f"{name}: {tensor} takes {tensor.nbytes:,} bytes, not {storage.size:,}")
    reading = min(readings(expected, storage, actual), key=lambda one: one.pair.differing)
    return _judge(reading, diagnose)


def _from_start(
    expected: Expected, actual: StoredTensor, payload: Bytes, start: int
) -> tuple[Expected, StoredTensor]:
    size = expected.descriptor.nbytes
    storage = np.concatenate([np.zeros(start, np.uint8), payload[: size - start]])
    skipped = replace(expected, unwritten=expected.unwritten.adding(0, start))
    if expected.load is not None:
        storage[:start] = expected.load()[:start]
    return skipped, replace(actual, load=lambda: storage, size=storage.size)


def _judge(reading: Reading, explain: bool) -> TensorComparison:
    pair, basis, notes = reading
    source, written = pair.source, pair.written.size
    agrees = pair.expected.size == pair.actual.size and pair.actual_dtype is None
    if agrees and not written:
        return not_compared(source.name, "no byte of it was written")
    verdict: Verdict = "equal" if agrees and not pair.differing else "different"
    apart = None if source.exact or verdict == "equal" else distance(pair)
    if apart is not None:
        basis, verdict = "tolerance", "close" if apart.failing <= apart.allowed else "different"
    findings = diagnose(pair) if explain and verdict == "different" else ()
    return TensorComparison(
        faults=tuple(finding.id for finding in findings),
        findings=findings,
        blind_spots=blind_spots(pair)
        if explain and verdict == "equal" and basis == "bytes"
        else (),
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
        first=next(iter(pair.differences(1)), None),
        distance=apart,
        notes=notes,
    )
