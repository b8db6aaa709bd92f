"""Digests of an output block by block, which place a difference without giving the bytes away."""

import hashlib
from math import prod
from typing import Annotated

import msgspec

from davsim.model import Bytes, Descriptor, Ranges, align, ceil_div, map_blocks

_FEWEST_BYTES = 256  # One FP4 fractal. The bytes behind a shorter block could be guessed.
_MOST_BLOCKS = 1 << 16
_HEX_DIGITS = 16


class BlockDigests(msgspec.Struct, frozen=True):
    """Digests of a storage block by block, which show where it differs without its bytes.

    The start of each block's SHA-256. A block is whole fractal columns, or else whole rows.
    """

    size: Annotated[int, msgspec.Meta(ge=1)]
    """The bytes in a block. The last one also takes what is left over."""
    sha256: tuple[str, ...]

    @classmethod
    def of(cls, tensor: Descriptor, storage: Bytes, unwritten: Ranges) -> "BlockDigests":
        """The digests of a storage, in blocks of a size that suits its layout."""
        inner = tensor.storage_shape[-3 if tensor.format.is_nz else -1 :]
        unit = max(1, tensor.dtype.nbytes(prod(inner)))
        if unit >= storage.size and not tensor.format.is_nz:
            unit = 16 * _FEWEST_BYTES
        size = align(max(_FEWEST_BYTES, ceil_div(storage.size, _MOST_BLOCKS)), unit)
        return cls(size, _digests(storage, unwritten, size))

    def spans(self, nbytes: int) -> list[tuple[int, int]]:
        """The start and the stop of each block, in a storage of this size."""
        return _spans(nbytes, self.size)

    def alike(self, storage: Bytes, unwritten: Ranges) -> "BlockDigests":
        """The digests of other bytes, in the same blocks."""
        return BlockDigests(self.size, _digests(storage, unwritten, self.size))


def _spans(nbytes: int, size: int) -> list[tuple[int, int]]:
    starts = [block * size for block in range(max(1, nbytes // size))]
    return list(zip(starts, [*starts[1:], nbytes], strict=True))


def _digests(storage: Bytes, unwritten: Ranges, size: int) -> tuple[str, ...]:
    def digest(span: tuple[int, int]) -> str:
        block = storage[slice(*span)]
        holes = unwritten.within(*span)
        if holes:  # Arbitrary on a device, so they count as zeros.
            block = block * ~holes.mask(block.size)
        return hashlib.sha256(block.data).hexdigest()[:_HEX_DIGITS]

    return tuple(map_blocks(digest, _spans(storage.size, size), storage.size))
