"""Transposes packed matrices. For 4-bit data, transposing the bytes would be wrong."""

from itertools import product

import numpy as np

from .arith import Array, Bytes, Shape, ceil_div
from .codecs import pack, unpack
from .dtypes import DType
from .threads import map_blocks

_WORD = np.dtype("<u8")
_SIDE = 2 * _WORD.itemsize
"""The nibbles in a word. So many words, one from each row, are a square."""
_LOW_HALVES = {
    8: 0x00000000_FFFFFFFF,
    4: 0x0000FFFF_0000FFFF,
    2: 0x00FF00FF_00FF00FF,
    1: 0x0F0F0F0F_0F0F0F0F,
}
_TILE_ROWS, _TILE_BYTES = 2048, 256  # With its scratch copy, a tile stays in the L2 cache.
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
    """Transposes every square in place by swapping its quarters, then moves whole words."""
    rows, width = source.shape
    squares, words = ceil_div(rows, _SIDE), ceil_div(width, _WORD.itemsize)
    ragged = (rows, width) != (squares * _SIDE, words * _WORD.itemsize)
    if ragged:
        source = np.pad(source, ((0, -rows % _SIDE), (0, -width % _WORD.itemsize)))
    # One long run for each row of the squares, so that every step below is a flat loop.
    lanes = source.reshape(squares, _SIDE, -1).swapaxes(0, 1).copy().view(_WORD)
    scratch = np.empty(lanes.size // 2, _WORD)
    for half, mask in _LOW_HALVES.items():
        upper, lower = lanes.reshape(-1, 2, half * squares * words).swapaxes(0, 1)
        shift = np.uint64(4 * half)
        change = np.right_shift(upper, shift, out=scratch.reshape(upper.shape))
        change ^= lower
        change &= np.uint64(mask)
        lower ^= change
        change <<= shift
        upper ^= change
    turned = lanes.transpose(2, 0, 1)
    if ragged:
        whole = turned.copy().view(np.uint8).reshape(words * _SIDE, -1)
        target[:] = whole[: 2 * width, : rows // 2]
    else:
        target.view(_WORD).reshape(turned.shape)[:] = turned
