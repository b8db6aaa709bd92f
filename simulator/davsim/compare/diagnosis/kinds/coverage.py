"""Faults in which bytes were written at all."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np

from davsim.model import FRACTAL_ROWS, Array, Axis, Bytes, Layout, Ranges, align, swap_last

from ...expected import Writers
from ...pair import windows
from ..remainder import Remainder
from ..wording import holding, spans
from .registry import Cover, coverage
from .search import leading_true

_PROBES = 1 << 18
_TRANSFER_BYTES = 32
_TILE_SIZES = (512, 256, 128, 64, 32, 16, 8)
_EXACT_CORES_BYTES = 1 << 20
_CORE_GRAIN_BYTES = 64
_FEWEST_ROWS, _SAMPLED_ROWS = 3, 64
_LONGEST_GAP = 128

Bits = Callable[[slice], Bytes]


def _within(ranges: Ranges) -> Bits:
    return lambda w: ranges.within(w.start, w.stop).mask(w.stop - w.start) * np.uint8(0xFF)


def _blank(left: Remainder, fill: Bytes | int, elements: Array) -> tuple[Array, Array]:
    """Say whether each storage element holds the fill, and whether it differs."""
    bits = left.subject.dtype.bits
    offsets = np.minimum(elements * bits // 8, left.flips.size - 1)
    own = np.where(elements % 2, 0xF0, 0x0F) if bits == 4 else 0xFF
    blank = (left.not_fill(fill, offsets) & own) == 0
    differs = (left.flips[offsets] & own) != 0
    for byte in range(1, bits // 8):
        offsets = np.minimum(elements * bits // 8 + byte, left.flips.size - 1)
        blank &= left.not_fill(fill, offsets) == 0
        differs |= left.flips[offsets] != 0
    return blank, differs


def _slice_of(layout: Layout, dim: int, start: int, stop: int) -> list[Layout]:
    """Return the part of a layout in which one index runs from `start` to `stop`."""
    axis, parts = layout.axes[dim], []
    border = min(stop, align(start, axis.block))
    for low, high in ((start, border), (border, stop)):
        axes = list(layout.axes)
        axes[dim] = axis._replace(size=high - low)
        skipped = low // axis.block * axis.stride + low % axis.block * axis.inner
        if high > low:
            parts.append(Layout(tuple(axes), layout.offset + skipped))
    return parts


def _blank_tail(left: Remainder, fill: Bytes | int, dim: int) -> int | None:
    """Find the index on one axis from which all is unwritten, by some elements of each slice."""
    (layout,) = left.layouts
    size, across = layout.shape[dim], (*layout.shape[:dim], 1, *layout.shape[dim + 1 :])
    count = min(prod(across), max(16, _PROBES // size))
    chosen = np.random.default_rng(0).choice(prod(across), count, replace=False)
    first = layout.elements(np.stack(np.unravel_index(chosen, across), -1))
    steps = Layout((layout.axes[dim],)).elements(np.arange(size)[:, None])
    if not _blank(left, fill, first + steps[-1])[0].all():
        return None
    blank, differs = _blank(left, fill, steps[:, None] + first)
    blank_to_the_end = np.logical_and.accumulate(np.flip(blank.all(axis=1)))[::-1]
    wrong_in_tail = np.flatnonzero(blank_to_the_end & differs.any(axis=1))
    return int(wrong_in_tail[0]) if wrong_in_tail.size else None


@coverage("tail-unwritten", "A tile count was probably rounded down.")
def tail_unwritten(left: Remainder) -> Iterator[Cover]:
    for fill in left.fills:
        if len(left.layouts) == 1:
            yield from _logical_tails(left, fill)
        yield from _storage_tail(left, fill)


def _storage_tail(left: Remainder, fill: Bytes | int) -> Iterator[Cover]:
    """Yield the end of the storage that holds the fill, from its first differing byte on."""
    size, start = left.flips.size, 0
    for window in reversed(windows(size)):
        written = np.flatnonzero(left.not_fill(fill, window))
        if written.size:
            start = window.start + int(written[-1]) + 1
            break
    differing = left.flips[start:] != 0
    if not differing.any():
        return
    start += int(np.argmax(differing))
    where = ""
    if left.in_place and left.pair.layout is not None:
        index, real = left.pair.layout.indices(start * 8 // left.subject.dtype.bits)
        if real:
            where = f", from element {index.tolist()} on,"
    seen = f"The last {size - start:,} bytes{where} hold {holding(fill, left.pair)}."
    yield Cover(_within(Ranges.span(start, size)), seen, {"from_byte": start}, fill)


def _logical_tails(left: Remainder, fill: Bytes | int) -> Iterator[Cover]:
    """Yield the end of each axis that holds the fill, with and without its padding."""
    (layout,), subject = left.layouts, left.subject
    rank, padded = len(layout.axes), layout
    if subject.c0 and left.in_place:
        *batch, rows, columns = layout.axes
        rows = rows._replace(size=align(rows.size, FRACTAL_ROWS))
        padded = replace(
            layout, axes=(*batch, rows, columns._replace(size=align(columns.size, subject.c0)))
        )
    logical_axes = swap_last(tuple(range(rank))) if subject.turned else range(rank)
    for dim in range(max(0, rank - 3), rank):
        start = _blank_tail(left, fill, dim)
        if not start:
            continue
        size = layout.shape[dim]
        axis = logical_axes[dim]
        seen = f"Indices {start} to {size - 1} of axis {axis} hold {holding(fill, left.pair)}"
        tiles = [tile for tile in _TILE_SIZES if size % tile == size - start]
        if tiles:
            seen += f": that is {size} mod {tiles[0]}"
        for whole in dict.fromkeys((layout, padded)):
            bits = left.mask_of(*_slice_of(whole, dim, start, whole.shape[dim]))
            yield Cover(bits, seen + ".", {"axis": axis, "from_index": start}, fill)


@coverage("scale-groups-wrong")
def last_group_unwritten(left: Remainder) -> Iterator[Cover]:
    subject = left.subject
    if not (subject.may_be_scale and left.in_place and subject.rank >= 2):
        return
    if subject.rank >= 3 and subject.shape[-1] == 2:  # MX: [group pair, N, 2].
        dim = subject.rank - 3
    elif subject.turned:
        dim = subject.rank - 1
    else:
        dim = subject.rank - 2
    groups = subject.shape[dim]
    for fill in left.fills:
        if groups > 1 and _blank_tail(left, fill, dim) == groups - 1:
            bits = left.mask_of(*_slice_of(subject.layout, dim, groups - 1, groups))
            seen = f"The last of {groups} groups holds {holding(fill, left.pair)}."
            yield Cover(bits, seen, {"needed": groups, "found": groups - 1}, fill)


def _written_by(writers: Callable[[Array], Writers], cores: Array, size: int) -> Bits:
    """Return the bits that some cores write."""
    grain = 1 if size <= _EXACT_CORES_BYTES else _CORE_GRAIN_BYTES

    @cache
    def packed(start: int, stop: int) -> Bytes:
        firsts = np.arange(start, stop, grain)
        owners = writers(firsts).core
        mine = np.repeat(np.isin(owners, cores), grain)[: stop - start]
        if grain > 1:  # A core's share is long runs, so only grains that hold a border need more.
            mixed = owners != writers(np.minimum(firsts + grain, stop) - 1).core
            offsets = (firsts[mixed, None] + np.arange(grain)).ravel()
            offsets = offsets[offsets < stop]
            if offsets.size:
                mine[offsets - start] = np.isin(writers(offsets).core, cores)
        return np.packbits(mine)

    return lambda w: np.unpackbits(packed(w.start, w.stop), count=w.stop - w.start) * np.uint8(0xFF)


@coverage(
    "core-share-missing",
    "Too few cores were launched, or one returned early. The split is the simulator's, which "
    "need not be the device's.",
)
def core_share_missing(left: Remainder) -> Iterator[Cover]:
    pair, size, writers = left.pair, left.flips.size, left.pair.source.writers
    if writers is None or size > pair.expected.size:
        return
    probes = np.append(left.probes, left.sample)
    owners = writers(probes).core
    for fill in left.fills:
        wrote = owners[left.not_fill(fill, probes) != 0]
        cores = np.unique(owners[left.flips[probes] != 0])
        cores = cores[(cores >= 0) & ~np.isin(cores, wrote)]
        if not cores.size:
            continue
        where = ""
        if left.in_place and pair.layout is not None:
            mine = probes[np.isin(owners, cores)] * 8 // pair.dtype.bits
            index, real = pair.layout.indices(np.append(mine, mine + (pair.dtype.bits == 4)))
            if real.any():
                low, high = index[real].min(axis=0).tolist(), index[real].max(axis=0).tolist()
                between = "about between" if size > left.probes.size else "between"
                where = f", {between} elements {low} and {high}"
        noun = "cores" if cores.size > 1 else "core"
        who = f"{noun} {spans(cores.tolist())}"
        seen = f"All that {who} should write holds {holding(fill, left.pair)}{where}."
        yield Cover(_written_by(writers, cores, size), seen, {"cores": cores.tolist()}, fill)


def _lie_in(left: Remainder, *layouts: Layout) -> Array:
    """Say whether the elements of the sampled differences lie in a layout. Each has one column."""
    bits = left.subject.dtype.bits
    elements = left.sample * 8 // bits + np.arange(2 if bits == 4 else 1)[:, None]
    return np.asarray(np.any([layout.indices(elements)[1] for layout in layouts], axis=0))


def _gaps(left: Remainder) -> Bits | None:
    """Return the bits that no element takes, if some differences seem to lie there."""
    if not left.layouts or _lie_in(left, *left.layouts).all():
        return None
    data = left.mask_of(*left.layouts)
    return lambda window: ~data(window)


@coverage(
    "padding-garbage",
    "The padding was never cleared. A consumer that reads whole fractals multiplies it in.",
)
def padding_garbage(left: Remainder) -> Iterator[Cover]:
    if left.pair.gaps == "outside" and left.in_place:
        return  # Those gaps are no padding: see `write_overrun`.
    gaps = _gaps(left)
    if gaps is not None:
        count = left.room * 8 // left.subject.dtype.bits - left.subject.numel
        seen = f"Bytes differ in the padding, which has {count:,} elements and holds no data."
        yield Cover(gaps, seen, {"padding_elements": count})


@coverage(
    "write-overrun", "A transfer was rounded up to 32 bytes, or a strided store filled the gaps."
)
def write_overrun(left: Remainder) -> Iterator[Cover]:
    subject = left.subject
    if left.pair.gaps != "outside" or not left.in_place:
        return
    *outer, row = subject.layout.axes
    bits, length = subject.dtype.bits, subject.dtype.nbytes(row.size)
    over = -length % _TRANSFER_BYTES
    gaps = _gaps(left)
    if gaps is not None and _follows_data(left, gaps):
        first = left.offsets(1)[0]
        ahead = gaps(slice(first, min(first + 4096, left.flips.size)))
        run = leading_true(ahead != 0)
        hit = int(np.flatnonzero(left.flips[first : first + max(1, run)])[-1]) + 1
        seen = f"Bytes outside the view were overwritten, {hit:,} of them in the first run."
        yield Cover(gaps, seen, {"bytes": hit})
    if subject.plain and outer and over and over < length:
        rows = prod(subject.shape[:-1])
        heads = Layout((Axis(rows - 1, row.size), Axis(over * 8 // bits, 1)), row.size)
        if rows > 1 and _only_there(left, heads):
            seen = f"Rows of {length} bytes run {over} bytes over, into the start of the next row."
            yield Cover(left.mask_of(heads), seen, {"bytes": over})


def _follows_data(left: Remainder, gaps: Bits) -> bool:
    """Whether the first difference lies just after an element, as an overrun's does."""
    first = left.offsets(1)[0]
    return bool((gaps(slice(max(0, first - 4), first + 1)) != 0xFF).any())


def _only_there(left: Remainder, part: Layout) -> bool:
    """Whether the differences lie in a part and fill much of it, which chance would not do."""
    needed = max(3, left.subject.dtype.nbytes(prod(part.shape)) // 2)
    return left.count >= needed and bool(_lie_in(left, part).any(axis=0).all())


@coverage("odd-nibble-lost")
def odd_edges(left: Remainder) -> Iterator[Cover]:
    subject = left.subject
    if subject.dtype.bits != 4 or not left.in_place:
        return
    gaps = _gaps(left)
    if gaps is not None:
        seen = "The other nibble of the bytes at the tensor's odd edges was overwritten."
        yield Cover(lambda window: _half_bytes(gaps(window)), seen)
    length = _row_length(left)
    if length % 2 == 0 or length == 1:
        return
    (ends,) = _slice_of(subject.layout, subject.rank - 1, length - 1, length)
    if not _lie_in(left, ends).any(axis=0).all():
        return
    seen = f"The last element of the rows, whose length {length} is odd, is lost."
    if length != subject.shape[-1]:
        seen += f" They lie {subject.shape[-1]} apart, with blank elements between them."
    bits = left.mask_of(ends)
    for fill in (*left.fills, 0):
        yield Cover(bits, seen, {"extent": length}, fill)
    if left.count >= max(3, prod(ends.shape) // 2):
        yield Cover(bits, seen, {"extent": length})


def _half_bytes(mask: Bytes) -> Bytes:
    """Keep only the bytes of a mask that are partly set."""
    return np.where(mask == 0xFF, np.uint8(0), mask)


def _row_length(left: Remainder) -> int:
    """Return the length of the rows, less the blank columns at their end.

    A raw file is often described by its pitch. A column is blank if the expected rows all hold the
    same code in it as in the last one.
    """
    subject, columns = left.subject, left.subject.shape[-1]
    rows = subject.numel // columns
    if not subject.plain or rows < _FEWEST_ROWS:
        return columns
    starts = np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), dtype=int) * columns
    last = np.arange(max(0, columns - _LONGEST_GAP), columns)
    codes = subject.expected_codes((starts[:, None] + last).ravel()).reshape(starts.size, -1)
    used = last[(codes != codes[0, -1]).any(axis=0)]
    return int(used[-1]) + 1 if used.size else columns
