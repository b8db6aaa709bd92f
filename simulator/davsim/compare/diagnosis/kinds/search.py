"""Finding where a run of the expected bytes went."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from davsim.model import Array, Bytes

from ..lazy_bytes import Shifted
from ..subject import Subject

_NEEDLE_BYTES = 12
_SHORTEST_NEEDLE = 3
_LOOK_AHEAD = 96
_PIECE_BYTES = 1 << 22
_MOST_MATCHES = 3


def displacements(subject: Subject, start: int, reach: int) -> set[int]:
    """Find by how many nibbles a distinctive run at or soon after `start` may have moved."""
    storage, moves = subject.storage, set()
    length = max(_SHORTEST_NEEDLE, min(_NEEDLE_BYTES, storage.size // 4))
    nibble_shifts = (0, 1) if subject.dtype.bits == 4 else (0,)
    for half in nibble_shifts:
        ahead = np.arange(start + half, min(start + _LOOK_AHEAD, storage.size))
        if ahead.size < length:
            continue
        run = Shifted(storage, half, storage.size).at(ahead)
        # The first run that is about as varied as any: zeros and padding are found everywhere.
        changes = np.convolve(run[1:] != run[:-1], np.ones(length - 1, int), "valid")
        best = int(np.argmax(changes >= changes.max() - 1 - length // 4))
        if changes[best]:
            origin = int(ahead[best])
            low, high = max(0, origin - reach), origin + reach + length
            found = _find(subject.actual[low:high], run[best : best + length].tobytes())
            moves |= {2 * (low + at - origin) + half for at in islice(found, _MOST_MATCHES)}
    return moves


def _find(data: Bytes, needle: bytes) -> Iterator[int]:
    for start in range(0, data.size, _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES + len(needle) - 1].tobytes()
        at = piece.find(needle)
        while at >= 0:
            yield start + at
            at = piece.find(needle, at + 1)


def leading_true(flags: Array) -> int:
    """Count the true values before the first false one."""
    return int(np.argmin(np.append(flags, False)))
