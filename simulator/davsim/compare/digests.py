"""Comparison when one side, or both, is known only by digests."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

import numpy as np

from davsim.files import Digest, StoredTensor, storage_for
from davsim.model import (
    Bytes,
    DavsimError,
    DType,
    InputError,
    Layout,
    NotModelled,
    Ranges,
    pack,
    widen,
)
from davsim.trace import digest

from .expected import Expected
from .reading import LAYOUT_UNSEEN, holds_values
from .results import Block, TensorComparison, not_compared, nothing_to_compare

_UNKNOWN = "neither its bytes nor a digest of them is known"


def _xor(data: Bytes) -> int:
    words = np.pad(data, (0, -data.size % 8)).view("<u8")
    return int(np.bitwise_xor.reduce(words))


_CHECKSUMS: dict[str, tuple[str, Callable[[Bytes], int]]] = {
    "crc32": ("CRC-32", lambda data: zlib.crc32(data.data)),
    "xor": ("XOR", _xor),
}


def compare_checksum(expected: Expected, actual: Digest) -> TensorComparison:
    """Compare with a checksum of the logical tensor."""
    name, (title, checksum) = expected.name, _CHECKSUMS[actual.kind]
    own = expected.checksum
    if expected.load is None and (own is None or own.kind != actual.kind):
        return not_compared(name, f"its bytes are not stored, so its {title} is not known")
    if expected.load is None:
        agrees = own == actual
    else:
        try:
            agrees = actual.value in map(checksum, _logical_forms(expected))
        except (InputError, NotModelled) as error:
            return not_compared(name, str(error))
    if agrees and actual.kind == "xor":
        return not_compared(name, "the XOR digests agree, but XOR cannot see reordered words")
    result = _digest_result(expected, agrees, title, all_written=view_is_written(expected))
    if result.equal and expected.descriptor.format.private:
        return result.replace(notes=(*result.notes, LAYOUT_UNSEEN))
    return result


def compare_hashed(expected: Expected, actual: StoredTensor) -> TensorComparison:
    """Compare bytes with a tensor of which only digests were kept."""
    tensor, payload = expected.descriptor, actual.payload()
    if expected.checksum is not None:
        found = replace(expected, load=lambda: storage_for(actual, tensor))
        return compare_checksum(found, expected.checksum)
    if expected.sha256 is None and expected.blocks is None:
        return not_compared(expected.name, _UNKNOWN)
    if holds_values(tensor, actual):
        try:
            result = _compare_bytes(expected, storage_for(actual, tensor))
        except InputError as error:
            return not_compared(expected.name, str(error))
        if result.equal or actual.logical or payload.size != tensor.nbytes:
            return result.replace(notes=(*result.notes, LAYOUT_UNSEEN))
    return _compare_bytes(expected, payload)


def _compare_bytes(expected: Expected, actual: Bytes) -> TensorComparison:
    size, blocks = expected.descriptor.nbytes, expected.blocks
    if actual.size != size:
        prefix = actual.size > size and _compare_bytes(expected, actual[:size]).equal
        return _other_length(expected, actual.size, prefix)
    if blocks is None:
        return compare_digests(expected, replace(expected, sha256=digest(actual)))
    found = blocks.alike(actual, expected.unwritten)
    return compare_digests(expected, replace(expected, sha256=None, blocks=found))


def compare_digests(expected: Expected, actual: Expected) -> TensorComparison:
    """Compare two tensors by their block digests, or failing those by their SHA-256."""
    size, own, other = expected.descriptor.nbytes, expected.blocks, actual.blocks
    if actual.descriptor.nbytes != size:
        return _other_length(expected, actual.descriptor.nbytes, False)
    if own is None or other is None:
        return _compare_sha256(expected, actual)
    if own.size != other.size or expected.unwritten != actual.unwritten:
        return _compare_sha256(expected, actual)  # The blocks do not cover the same bytes.
    wrong = Ranges()
    for span, left, right in zip(own.spans(size), own.sha256, other.sha256, strict=False):
        if left != right:
            wrong = wrong.adding(*span)
    result = _digest_result(expected, own == other, "block", all_written=True)
    return result.replace(blocks=tuple(_differing_range(expected, *run) for run in wrong))


def _compare_sha256(expected: Expected, actual: Expected) -> TensorComparison:
    if expected.sha256 is None or actual.sha256 is None:
        return not_compared(expected.name, _UNKNOWN)
    agrees = expected.sha256 == actual.sha256
    return _digest_result(expected, agrees, "SHA-256", all_written=not expected.unwritten)


def _other_length(expected: Expected, size: int, prefix_agrees: bool) -> TensorComparison:
    """Make the result for an actual side whose length is wrong."""
    return TensorComparison(
        name=expected.name,
        verdict="different",
        basis="digest",
        description=str(expected.descriptor),
        expected_size=expected.descriptor.nbytes,
        actual_size=size,
        faults=("size-mismatch",) if prefix_agrees else (),
        notes=("the expected bytes are all there, and more follow",) if prefix_agrees else (),
    )


def view_is_written(expected: Expected) -> bool:
    """Whether every element of the view was written. Padding and gaps need not be."""
    if not expected.unwritten:
        return True
    tensor = expected.descriptor
    holes = expected.unwritten.mask(tensor.nbytes) * np.uint8(0xFF)
    return not Layout.of(tensor).read(holes, tensor.dtype).any()


def _digest_result(
    expected: Expected, agrees: bool, title: str, all_written: bool
) -> TensorComparison:
    """Give the verdict from whether two digests agree.

    Digests that differ prove nothing for a reference value, or unless `all_written` says that they
    cover no never-written byte.
    """
    tensor = expected.descriptor
    if expected.unwritten.size >= tensor.nbytes:
        return nothing_to_compare(expected.name)
    if not agrees and not expected.exact:
        reason = "a digest cannot say whether a result is within tolerance of its reference value"
        return not_compared(expected.name, f"the digests differ, but {reason}")
    if not agrees and not all_written:
        return not_compared(expected.name, "the digests differ, but cover never-written bytes")
    return TensorComparison(
        name=expected.name,
        verdict="equal" if agrees else "different",
        equal=agrees,
        basis="digest",
        description=str(tensor),
        expected_size=tensor.nbytes,
        actual_size=tensor.nbytes,
        compared_bytes=tensor.nbytes - expected.unwritten.size,
        differing_bytes=0 if agrees else None,
        notes=(f"the {title} digests {'agree' if agrees else 'differ'}",),
    )


def _logical_forms(expected: Expected) -> Iterator[Bytes]:
    """Yield each form of the logical tensor that a framework may have hashed."""
    assert expected.load is not None
    tensor = expected.descriptor
    codes = Layout.of(tensor).read(expected.load(), tensor.dtype)
    yield pack(codes, tensor.dtype)
    if tensor.dtype is DType.BF16:  # Older tools widen it first.
        yield np.ascontiguousarray(widen(codes, tensor.dtype)).reshape(-1).view(np.uint8)
    if tensor.dtype.bits == 4 and tensor.rank >= 2 and not tensor.dense and tensor.T.dense:
        # A framework sees packed bytes, whose pairs still run along the transposed axis.
        packed = pack(codes.swapaxes(-1, -2), tensor.dtype)
        if tensor.shape[-2] % 2 == 0:
            yield packed.reshape(*tensor.T.shape[:-1], -1).swapaxes(-1, -2).flatten()


def _differing_range(expected: Expected, start: int, stop: int) -> Block:
    """Describe some storage bytes by the elements, and the fractal columns, that they hold."""
    tensor = expected.descriptor
    try:
        layout = Layout.of(tensor)
    except DavsimError:
        return Block(start, stop)
    first, last = start * 8 // tensor.dtype.bits, stop * 8 // tensor.dtype.bits - 1
    ends, real = layout.indices([first, last])
    if not tensor.format.is_nz:
        low, high = (tuple(i) if ok else None for i, ok in zip(ends.tolist(), real, strict=True))
        return Block(start, stop, None, low, high)
    column = prod(tensor.storage_shape[-3:])
    low, high = map(tuple, np.minimum(ends, np.subtract(layout.shape, 1)).tolist())
    return Block(start, stop, (first // column, last // column), low, high)
