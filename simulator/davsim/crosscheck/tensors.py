"""Pairs dumped tensors with expected ones, and compares their bytes and their labels."""

from collections.abc import Iterable, Mapping, Sequence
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
    """Pair the inputs, or the outputs, of a dumped call with the expected ones.

    They go by position. If the counts differ, they go by their bytes and then by size, provided
    that this pairs every tensor of the shorter side.
    """
    if len(expected) != len(stored):
        found = pair_by_size(expected, stored, _pair_by_bytes(expected, stored))
        if len(found) == min(len(expected), len(stored)):
            return found
    return dict(zip(expected, stored, strict=False))


def _pair_by_bytes(
    expected: Mapping[str, Expected], stored: Sequence[StoredTensor]
) -> dict[str, StoredTensor]:
    """Pair each expected tensor with a stored one that has the same bytes, in any order."""
    found, waiting = {}, list(stored)
    for name, tensor in expected.items():
        for place, each in enumerate(waiting):
            if can_hold(each, tensor.descriptor) and _agrees(tensor, each):
                found[name] = waiting.pop(place)
                break
    return found


def _agrees(expected: Expected, stored: StoredTensor) -> bool:
    """Whether a payload has exactly the expected bytes."""
    return compare_tensor(replace(expected, exact=True), stored, diagnose=False).equal


def pair_by_size(
    expected: Mapping[str, Expected],
    stored: Sequence[StoredTensor],
    settled: Mapping[str, StoredTensor] | None = None,
) -> dict[str, StoredTensor]:
    """Pair each expected tensor with the first unused stored one that can hold it.

    The pairs in `settled` are kept. The result is in the order of `expected`.
    """
    found = dict(settled or {})
    taken = {id(each) for each in found.values()}
    waiting = [each for each in stored if id(each) not in taken]
    for name, tensor in expected.items():
        if name in found:
            continue
        for index, each in enumerate(waiting):
            if can_hold(each, tensor.descriptor):
                found[name] = waiting.pop(index)
                break
    return {name: found[name] for name in expected if name in found}


def can_hold(stored: StoredTensor, tensor: Descriptor) -> bool:
    """Whether a payload can be this tensor, by its size and its dtype.

    It may have the size of the storage or of the view. A dtype that NumPy lacks may also have been
    saved as a wider one, and then the shape must fit.
    """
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
    """Compare a payload with the expected bytes, within the user's tolerance.

    The payload begins at byte `start` of the storage. One that is cut short is `not_compared`.
    """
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
    """Return the result, changed to `different` if the header contradicts the descriptor."""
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


def each_with_note(results: Iterable[TensorComparison], note: str) -> tuple[TensorComparison, ...]:
    """Return the results, each with one more note."""
    return tuple(each.replace(notes=(*each.notes, note)) for each in results)


def without_step(result: TensorComparison) -> TensorComparison:
    """Drop the step of the first difference. Only a trace has steps to refer to."""
    if result.first is None:
        return result
    return result.replace(first=msgspec.structs.replace(result.first, step=None))


def leading(stored: StoredTensor, size: int) -> StoredTensor:
    """Return the first `size` bytes of a payload, or all of it if it is no longer."""
    load = stored.load
    if load is None or stored.size <= size:
        return stored
    return replace(stored, size=size, load=lambda: load()[:size], shape=None, stated=None)


def unlabelled(stored: StoredTensor) -> StoredTensor:
    """Return a payload without its dtype, format and shape.

    A kernel sees its inputs under labels of its own, so only their bytes can be compared.
    """
    return replace(stored, dtype=None, format=None, shape=None, stated=None)


def padded_to_storage(
    expected: Expected, stored: StoredTensor, start: int
) -> tuple[Expected, StoredTensor]:
    """Pad a payload that holds only a part of its storage, and return both sides.

    The missing bytes are marked as never written on the expected side, so they are not compared.
    """
    tensor, data = expected.descriptor, stored.payload()[: stored.used_size]
    unseen = expected.unwritten.adding(min(start + data.size, tensor.nbytes), tensor.nbytes)
    if unseen != expected.unwritten:  # The digests cover bytes that are missing.
        expected = replace(expected, unwritten=unseen, sha256=None, blocks=None)
    padded = np.pad(data, (0, tensor.nbytes - data.size))
    return expected, replace(stored, load=padded.view, size=padded.size, shape=None)
