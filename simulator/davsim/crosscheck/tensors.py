"""One dumped tensor against the expected one: which goes with which, its bytes, and its labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from davsim.compare import Expected, TensorComparison, compare_tensor, labels_agree, not_compared
from davsim.compare.labels import contradiction
from davsim.files import StoredTensor
from davsim.model import Descriptor

from .rebuilt import Options


def pair_tensors(
    expected: Mapping[str, Expected], stored: Sequence[StoredTensor]
) -> dict[str, StoredTensor]:
    """Pair a side of an operator dump: by position, or where some are absent, by size."""
    if len(expected) != len(stored):
        found = pair_by_size(expected, stored, _equals(expected, stored))
        if len(found) == min(len(expected), len(stored)):
            return found
    return dict(zip(expected, stored, strict=False))


def _equals(
    expected: Mapping[str, Expected], stored: Sequence[StoredTensor]
) -> dict[str, StoredTensor]:
    """Each expected tensor with a stored one that has its bytes, in any order."""
    found, waiting = {}, list(stored)
    for name, tensor in expected.items():
        for place, each in enumerate(waiting):
            if can_hold(each, tensor.descriptor) and _agrees(tensor, each):
                found[name] = waiting.pop(place)
                break
    return found


def _agrees(expected: Expected, stored: StoredTensor) -> bool:
    return compare_tensor(replace(expected, exact=True), stored, diagnose=False).equal


def pair_by_size(
    expected: Mapping[str, Expected],
    stored: Sequence[StoredTensor],
    settled: Mapping[str, StoredTensor] | None = None,
) -> dict[str, StoredTensor]:
    """Each expected tensor that is not `settled` with the next stored one that can hold it."""
    found = dict(settled or {})
    waiting = [each for each in stored if not any(each is taken for taken in found.values())]
    for name, tensor in expected.items():
        places = [p for p, each in enumerate(waiting) if can_hold(each, tensor.descriptor)]
        if places and name not in found:
            found[name] = waiting.pop(places[0])
    return {name: found[name] for name in expected if name in found}


def can_hold(stored: StoredTensor, tensor: Descriptor) -> bool:
    """Whether a payload has the size of the tensor's storage, of its view, or of either widened."""
    if stored.used_size in (tensor.nbytes, tensor.dtype.nbytes(tensor.numel)):
        return labels_agree(tensor.dtype, stored)
    widened = stored.dtype is not tensor.dtype and tensor.dtype.native is None
    shapes = (tensor.shape, tensor.storage_shape, (tensor.numel,), (tensor.storage_numel,))
    return widened and not stored.logical and stored.shape in shapes


def compare_bytes(
    expected: Expected,
    stored: StoredTensor,
    options: Options,
    start: int = 0,
    diagnose: bool = True,
) -> TensorComparison:
    """Compare a payload, with the user's tolerance. One that is cut short is not compared."""
    if stored.misshapen and stored.load and stored.size < expected.descriptor.nbytes:
        return not_compared(expected.name, f"{stored.label} is cut short: {stored.note}")
    if expected.load is None and stored.used_size == expected.descriptor.nbytes:
        stored = leading(stored, stored.used_size)  # No digest covers an allocator's padding.
    expected = replace(expected, rtol=options.rtol, atol=options.atol)
    diagnose = diagnose and options.diagnose
    if not (diagnose and options.blind_spots):
        # Most tensors of a dump agree, and only one that differs is worth a diagnosis.
        result = compare_tensor(expected, stored, start=start, diagnose=False)
        if result.verdict != "different" or not diagnose:
            return result
    return compare_tensor(expected, stored, start=start, picture=options.pictures)


def with_labels(
    result: TensorComparison, tensor: Descriptor, stored: StoredTensor
) -> TensorComparison:
    """The result, made a finding if the dump's header contradicts the descriptor."""
    wrong = contradiction(tensor, stored)
    if wrong is None or "dtype-mislabelled" in result.faults:
        return result
    return result.replace(
        verdict="different",
        equal=False,
        description=str(tensor),
        faults=(*result.faults, wrong.id),
        findings=(*result.findings, wrong),
    )


def without_step(result: TensorComparison) -> TensorComparison:
    """For an expected side that is no trace, and so has no steps to refer to."""
    return result.replace(first=result.first and msgspec.structs.replace(result.first, step=None))


def leading(stored: StoredTensor, size: int) -> StoredTensor:
    """The first `size` bytes of a payload that is longer."""
    load = stored.load
    if load is None or stored.size <= size:
        return stored
    return replace(stored, size=size, load=lambda: load()[:size], shape=None, stated=None)


def unlabelled(stored: StoredTensor) -> StoredTensor:
    """The bare bytes. A kernel sees its inputs under labels of its own."""
    return replace(stored, dtype=None, format=None, shape=None, stated=None)


def completed(
    expected: Expected, stored: StoredTensor, start: int
) -> tuple[Expected, StoredTensor]:
    """Both sides at the length of the storage, for a dump that holds only the view's part of it."""
    tensor, data = expected.descriptor, stored.payload()[: stored.used_size]
    unseen = expected.unwritten.adding(min(start + data.size, tensor.nbytes), tensor.nbytes)
    if unseen != expected.unwritten:  # The digests cover bytes that are missing.
        expected = replace(expected, unwritten=unseen, sha256=None, blocks=None)
    padded = np.pad(data, (0, tensor.nbytes - data.size))
    return expected, replace(stored, load=padded.view, size=padded.size, shape=None)
