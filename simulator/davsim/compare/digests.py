"""Comparison when one side, or both, is known only by digests."""

import zlib
from collections.abc import Callable, Iterator
from math import prod
from typing import Literal

import numpy as np

from davsim.model import Bytes, DavsimError, DType, Layout, Ranges, pack, widen
from davsim.trace import digest
from davsim.trace.blocks import BlockDigests

from .expected import Expected
from .results import Block, TensorComparison, not_compared

DigestKind = Literal["crc32", "xor", "sha256"]


def _xor(data: Bytes) -> int:
    words = np.pad(data, (0, -data.size % 8)).view("<u8")
    return int(np.bitwise_xor.reduce(words))


_LOGICAL_DIGESTS: dict[str, Callable[[Bytes], int]] = {
    "crc32": lambda data: zlib.crc32(data.data),
    "xor": _xor,
}


def compare_digest(expected: Expected, kind: DigestKind, value: str) -> TensorComparison:
    """Compare with a digest in hex: SHA-256 of the storage, CRC-32 or XOR of the logical tensor."""
    name = expected.name
    if expected.unwritten.size >= expected.descriptor.nbytes:
        return not_compared(name, "no byte of it was written")
    if kind == "sha256":
        own = expected.sha256 or (expected.load and digest(expected.load()))
        if not own:
            return not_compared(name, "neither its bytes nor its SHA-256 are known")
        return _judged(expected, own == value.lower(), "SHA-256")
    if expected.load is None:
        return not_compared(name, f"its bytes are not stored, so its {kind} is not known")
    try:
        agrees = int(value, 16) in map(_LOGICAL_DIGESTS[kind], _logical_forms(expected))
    except DavsimError as error:
        return not_compared(name, str(error))
    except ValueError:
        return not_compared(name, f"{value!r:.40} is not a digest in hex")
    if agrees and kind == "xor":
        return not_compared(name, "the XOR digests agree, but XOR cannot see reordered words")
    result = _judged(expected, agrees, "CRC-32" if kind == "crc32" else "XOR")
    if agrees and expected.descriptor.format.private:
        note = "the digest covers logical values, so the layout and the padding were not compared"
        return result.replace(notes=(*result.notes, note))
    return result


def compare_hashed(expected: Expected, actual: Bytes) -> TensorComparison:
    """Compare bytes with a tensor of which only digests were kept."""
    size, blocks = expected.descriptor.nbytes, expected.blocks
    if actual.size != size:
        prefix = actual.size > size and compare_hashed(expected, actual[:size]).equal
        note = f"expected {size:,} bytes, found {actual.size:,}"
        return _judged(expected, False, "length", sure=True).replace(
            actual_size=actual.size,
            faults=("size-mismatch",) * prefix,
            notes=(note + "; the common part agrees" * prefix,),
        )
    if blocks is None:
        return compare_digest(expected, "sha256", digest(actual)).replace(actual_size=size)
    return compare_blocks(expected, blocks.alike(actual, expected.unwritten))


def compare_blocks(expected: Expected, actual: BlockDigests) -> TensorComparison:
    """Compare block digests that were taken over the same blocks."""
    assert expected.blocks is not None
    size = expected.descriptor.nbytes
    if expected.unwritten.size >= size:
        return not_compared(expected.name, "no byte of it was written")
    own, wrong = expected.blocks, Ranges()
    agrees = own == actual
    for span, left, right in zip(own.spans(size), own.sha256, actual.sha256, strict=False):
        if left != right:
            wrong = wrong.adding(*span)
    result = _judged(expected, agrees, "block", sure=True)
    return result.replace(actual_size=size, blocks=tuple(_block(expected, *run) for run in wrong))


def _judged(expected: Expected, agrees: bool, digest: str, sure: bool = False) -> TensorComparison:
    tensor = expected.descriptor
    if not agrees and not expected.exact and digest != "length":
        reason = "a digest cannot say whether a result is within tolerance of its reference value"
        return not_compared(expected.name, f"the digests differ, but {reason}")
    if not agrees and expected.unwritten and not sure:
        return not_compared(expected.name, "the digests differ, but cover never-written bytes")
    return TensorComparison(
        name=expected.name,
        verdict="equal" if agrees else "different",
        equal=agrees,
        basis="digest",
        description=str(tensor),
        expected_size=tensor.nbytes,
        compared_bytes=tensor.nbytes - expected.unwritten.size,
        differing_bytes=0 if agrees else None,
        notes=(f"the {digest} digests {'agree' if agrees else 'differ'}",),
    )


def _logical_forms(expected: Expected) -> Iterator[Bytes]:
    """The bytes that a framework hashes."""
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


def _block(expected: Expected, start: int, stop: int) -> Block:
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
