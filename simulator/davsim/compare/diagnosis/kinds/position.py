"""Faults that keep runs of bytes intact, but put them in another place or time."""

from collections.abc import Iterator
from functools import cache
from math import prod

import numpy as np

from davsim.model import FRACTAL_ROWS, Array, Bytes, map_blocks
from davsim.trace import digest

from ...pair import same, windows
from ..lazy_bytes import Shifted, Stored
from ..subject import Subject
from .registry import Guess, last_resort, layout, values
from .search import displacements

_NEAR_BYTES = 1 << 16
_SMALLEST_UNIT_BYTES = 2
_MOVES_SHOWN = 4
_UNITS_AT_ONCE = 1 << 14
_SMALL_BYTES = 1 << 22


def _lengths(subject: Subject) -> dict[str, int]:
    """Return the lengths, in elements, of the pieces that the storage is made of, largest first."""
    tensor, shape = subject.pair.tensor, subject.shape
    matrix = tensor.storage_numel // prod(shape[:-2])
    c0 = subject.c0
    if c0:
        column = subject.layout.axes[-1].stride
        fractals = {"fractal": FRACTAL_ROWS * c0, "fractal row": c0}
        return {"matrix": matrix, "fractal column": column, **fractals}
    if tensor.format.private:
        return {"fractal": prod(tensor.storage_shape[-2:])}
    parts = {f"1/{n} row": shape[-1] // n for n in (2, 3, 4, 8) if shape[-1] % n == 0}
    return {"matrix": matrix, "row": shape[-1], **parts, "32-byte block": 256 // subject.dtype.bits}


@layout(
    "shifted",
    "An offset was dropped, doubled or counted in the wrong unit, or a file header was left on.",
)
def shifted(subject: Subject) -> Iterator[Guess]:
    size, bits = subject.storage.size, subject.dtype.bits
    offset = subject.pair.tensor.offset * bits // 4
    moves = {2 * (subject.actual.size - size), offset, -offset}  # In nibbles.
    if bits == 4:
        moves |= {-1, 1}
    for start in (0, size // 2, _near_the_end(subject)):
        moves |= displacements(subject, start, _NEAR_BYTES)
    return _shifts(subject, moves)


@last_resort("shifted")
def shifted_far(subject: Subject) -> Iterator[Guess]:
    """Search the whole tensor. A forward shift keeps its start in sight, a backward one its end."""
    far = subject.storage.size + subject.actual.size
    if far > _NEAR_BYTES and not subject.repacked:
        moves = displacements(subject, 0, far) | displacements(subject, _near_the_end(subject), far)
        yield from _shifts(subject, {move for move in moves if abs(move) > 2 * _NEAR_BYTES})


def _near_the_end(subject: Subject) -> int:
    """Return a late byte that holds data. A run of padding would be found everywhere."""
    last = int(subject.layout.elements(np.subtract(subject.shape, 1))) * subject.dtype.bits // 8
    return max(last * 3 // 4, last - 96)


def _shifts(subject: Subject, moves: set[int]) -> Iterator[Guess]:
    """Yield the storage moved by each of these numbers of nibbles, the smallest move first."""
    found, bits, offset = subject.actual.size, subject.dtype.bits, subject.pair.tensor.offset
    names = {length: name for name, length in _lengths(subject).items()}
    for nibbles in sorted(moves - {0}, key=abs):
        elements, distance = nibbles * 4 / bits, abs(nibbles) / 2
        equals = ""
        if abs(elements) == offset:
            equals = ", the view's offset"
        elif abs(elements) in names:
            equals = f", one {names[int(abs(elements))]}"
        predicted = Shifted(subject.storage, nibbles, found)
        yield Guess(
            predicted,
            f"Everything lies {distance:,.12g} bytes ({abs(elements):,.12g} elements{equals}) "
            f"too {'late' if nibbles > 0 else 'early'}.",
            {"bytes": nibbles / 2 if nibbles % 2 else nibbles // 2},
            claims=predicted.overlap,
        )


@values("stale-data", "A reload may have gone to a new buffer while the reader kept the old one.")
def stale_data(subject: Subject) -> Iterator[Guess]:
    own = cache(lambda: digest(subject.actual))  # Cheaper than loading every candidate.
    for other in subject.pair.source.others:
        if other.size == subject.actual.size and (other.sha256 is None or other.sha256 == own()):
            when = "" if other.step is None else f" as it was at step {other.step}"
            details = {"tensor": other.name, "step": other.step}
            yield Guess(
                Stored(other.load()), f"The bytes are those of {other.name}{when}.", details
            )


@last_resort(
    "blocks-permuted", "Check the order of batches, experts, shards, and gate and up halves."
)
def blocks_permuted(subject: Subject) -> Iterator[Guess]:
    actual, size = subject.actual, subject.storage.size
    if actual.size != size or (subject.repacked and size > _SMALL_BYTES):
        return
    expected = subject.storage.build()
    if np.bitwise_xor.reduce(expected) != np.bitwise_xor.reduce(actual):
        return
    unequal = (w for w in windows(size) if not same(expected[w], actual[w]))
    window = next(unequal, None)
    if window is None:
        return
    first = window.start + int(np.argmax(expected[window] != actual[window]))
    for name, elements in _lengths(subject).items():
        width, odd = divmod(elements * subject.dtype.bits, 8)
        if odd or width < _SMALLEST_UNIT_BYTES or size % width or width == size:
            continue
        units = expected.reshape(-1, width)
        origins = _matched(units, actual.reshape(-1, width), first // width)
        if origins is None:
            continue
        moved = origins != np.arange(origins.size, dtype=np.uint32)
        moves = [(int(origins[to]), int(to)) for to in np.flatnonzero(moved)[:_MOVES_SHOWN]]
        count = np.count_nonzero(moved)
        listed = ", ".join(f"{origin} to {to}" for origin, to in moves)
        yield Guess(
            Stored(units.take(origins, axis=0).reshape(-1)),
            f"Every {name} is intact, but {count:,} of {origins.size:,} have moved: {listed}"
            + (", ..." if count > len(moves) else "."),
            {"unit": name, "moves": moves},
        )
        return


def _matched(expected: Bytes, actual: Bytes, moved_row: int) -> Array | None:
    """Find, for each actual row, an expected row with its hash. None unless that pairs them all."""
    alike = expected[expected[:, 0] == actual[moved_row, 0]]
    if not (alike == actual[moved_row]).all(axis=1).any():
        return None
    left, right = _hashes(expected), _hashes(actual)
    if left.sum() != right.sum():
        return None
    moved = left != right
    left = _sorting_order(left, moved)
    right = _sorting_order(right, moved)
    origins = np.arange(len(actual))
    origins[right] = left
    return origins


def _sorting_order(hashes: Array, among: Array) -> Array:
    """Argsort some hashes, several times faster: by their high bits, with the index below them."""
    low = np.uint64((1 << hashes.size.bit_length()) - 1)
    keys = hashes & ~low
    keys |= np.arange(hashes.size, dtype=np.uint32)
    keys = keys if among.all() else keys[among]
    keys.sort()
    alike = np.flatnonzero(keys[1:] - keys[:-1] <= low)
    keys &= low
    order, unsure = keys.view(np.int64), np.union1d(alike, alike + 1)
    order[unsure] = order[unsure][np.argsort(hashes[order[unsure]], kind="stable")]
    return order


def _hashes(rows: Bytes) -> Array:
    """Hash each row to 64 bits."""
    word = next(size for size in (8, 4, 2, 1) if rows.shape[1] % size == 0)
    words = rows.view(f"u{word}")
    keys = np.random.default_rng(0).integers(1 << 63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    step, hashes = max(1, 4 * _UNITS_AT_ONCE // words.shape[1]), np.empty(len(rows), np.uint64)

    def mix(start: int) -> None:
        mixed = words[start : start + step] * keys
        mixed ^= mixed >> np.uint64(29)
        total = mixed @ keys
        total ^= total >> np.uint64(31)
        hashes[start : start + step] = total * (total | np.uint64(1))

    map_blocks(mix, range(0, len(rows), step), rows.size)
    return hashes
