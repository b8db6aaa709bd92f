"""Transposes packed matrices. For 4-bit data, transposing the bytes would be wrong."""

from itertools import product

import numpy as np

from .arith import Array, Bytes, Shape
from .codecs import pack, unpack
from .dtypes import DType
from .threads import map_blocks

_WORD = np.dtype("<u8")
_SIDE = 2 * _WORD.itemsize
"""The nibbles in a word. So many words, one from each row, are a square."""
_LOW_BYTES = {4: 0x00000000_FFFFFFFF, 2: 0x0000FFFF_0000FFFF, 1: 0x00FF00FF_00FF00FF}
"""For runs of 4, 2 and 1 bytes: the first of each two runs in a word."""
_LOW_NIBBLES = np.uint64(0x0F0F0F0F_0F0F0F0F)
_TILE_ROWS, _TILE_BYTES = 2048, 512
_BAND_ROWS = 64


def transpose(storage: Bytes, shape: Shape, dtype: DType) -> Bytes:
    """The storage of row-major [..., C, R], from that of row-major [..., R, C]."""
    *_, rows, columns = shape
    if 0 in shape:
        return np.empty(0, np.uint8)
    if dtype.bits != 4 or rows % 2 or columns % 2:
        codes = unpack(storage, dtype)[: np.prod(shape)].reshape(-1, rows, columns)
        return pack(_by_bands(codes), dtype)
    source = storage.reshape(-1, rows, columns // 2)
    target = np.empty((len(source), columns, rows // 2), np.uint8)

    def turn(tile: tuple[int, int, int]) -> None:
        matrix, row, byte = tile
        _turn_nibbles(
            source[matrix, row : row + _TILE_ROWS, byte : byte + _TILE_BYTES],
            target[matrix, 2 * byte : 2 * (byte + _TILE_BYTES), row // 2 : (row + _TILE_ROWS) // 2],
        )

    corners = range(0, rows, _TILE_ROWS), range(0, columns // 2, _TILE_BYTES)
    map_blocks(turn, list(product(range(len(source)), *corners)), storage.size)
    return target.reshape(-1)


def _by_bands(codes: Array) -> Array:
    """A few rows at a time, which stay in the cache while their columns are read."""
    turned = np.empty(codes.swapaxes(1, 2).shape, codes.dtype)
    for row in range(0, codes.shape[1], _BAND_ROWS):
        turned[:, :, row : row + _BAND_ROWS] = codes[:, row : row + _BAND_ROWS].swapaxes(1, 2)
    return turned


def _turn_nibbles(source: Bytes, target: Bytes) -> None:
    """Transpose every square in place by swapping ever smaller quarters, then move whole words."""
    rows, width = source.shape
    if rows % _SIDE or width % _WORD.itemsize:
        padded = np.pad(source, ((0, -rows % _SIDE), (0, -width % _WORD.itemsize)))
        turned = np.empty((2 * padded.shape[1], len(padded) // 2), np.uint8)
        _turn_nibbles(padded, turned)
        target[:] = turned[: 2 * width, : rows // 2]
        return
    # One long run for each row of the squares, so that every step is a flat loop.
    lanes = source.reshape(-1, _SIDE, width).swapaxes(0, 1).copy().reshape(_SIDE, -1)
    scratch = np.empty(lanes.size // 2, np.uint8)
    for run in _LOW_BYTES:
        _swap_runs(lanes, run, scratch)
    _swap_nibbles(lanes.view(_WORD), scratch.view(_WORD))
    for row, lane in enumerate(lanes):
        target.view(_WORD)[row::_SIDE] = lane.reshape(-1, width).view(_WORD).T


def _swap_runs(lanes: Bytes, run: int, scratch: Bytes) -> None:
    """In each square that is `2 * run` bytes wide, swap the upper right and lower left quarters.

    Two values are swapped by an exclusive or of each with the bits in which they differ.
    """
    upper, lower = lanes.reshape(-1, 2, 2 * run * lanes.shape[1]).swapaxes(0, 1)
    change, words = scratch.reshape(upper.shape)[:, :-run], scratch.view(_WORD)
    upper, lower = upper[:, run:], lower[:, :-run]  # A shift by whole bytes costs nothing.
    np.bitwise_xor(upper, lower, out=change)
    words &= np.uint64(_LOW_BYTES[run])
    upper ^= change
    lower ^= change


def _swap_nibbles(lanes: Array, scratch: Array) -> None:
    """Do the same in each square of two by two nibbles. Both arrays are of words."""
    upper, lower = lanes[0::2], lanes[1::2]
    change = np.right_shift(upper, np.uint64(4), out=scratch.reshape(upper.shape))
    change ^= lower
    change &= _LOW_NIBBLES
    lower ^= change
    change <<= np.uint64(4)
    upper ^= change
