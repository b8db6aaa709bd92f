"""A mismatch as two grids of bounded size: one in logical order and one in storage order."""

from dataclasses import dataclass
from math import isqrt, prod

import numpy as np

from davsim.model import FRACTAL_ROWS, Array, Axis, Bytes, Layout, align, ceil_div, unpack

from .diagnosis.subject import dense
from .pair import Pair, windows
from .relayout import relayout
from .results import ErrorMap, Grid, Picture
from .tolerance import ToleranceCheck

MOST_PICTURES = 4
"""The most tensors that an HTML report draws: about as many as fit a page."""
_MOST_CELLS = 9216
"""Fewer where long codes or indices make each take more room in a page."""
_MOST_COLUMNS = 256


@dataclass(frozen=True)
class _Arrangement:
    """A layout whose last axis runs across the grid, and whose others run down it."""

    layout: Layout
    fractal: tuple[int, int] | None = None


def picture_of(pair: Pair, tolerance: ToleranceCheck | None = None) -> Picture:
    """Draw where the bytes differ and, for a reference output, by how much."""
    elements = pair.expected.size * 8 // pair.dtype.bits
    storage = _in_storage_order(pair, elements)
    flips = np.zeros(pair.dtype.nbytes(max(elements, prod(storage.layout.shape))), np.uint8)
    for window in windows(pair.common):
        flips[window] = pair.flips(window)
    flips[pair.common : pair.expected.size] = 0xFF
    logical = _in_logical_order(pair)
    return Picture(
        _grid(pair, logical, flips) if logical else None,
        _grid(pair, storage, flips),
        _error_map(tolerance) if tolerance else None,
    )


def _error_map(tolerance: ToleranceCheck) -> ErrorMap:
    """Cut the errors into cells, and keep the worst of each."""
    ratio = tolerance.fit.ratio
    rows, columns = ratio.shape
    height, width = _cell_size(rows, columns, _MOST_CELLS // 2)
    down, across = ceil_div(rows, height), ceil_div(columns, width)
    padded = np.pad(ratio, ((0, -rows % height), (0, -columns % width)), constant_values=-1)
    cells = padded.reshape(down, height, across, width).swapaxes(1, 2).reshape(down, across, -1)
    row, column = np.divmod(cells.argmax(axis=2), width)
    top, left = np.indices((down, across))
    at = (top * height + row).ravel(), (left * width + column).ravel()
    fields = (*at, tolerance.fit.reference[at], tolerance.values.found[at])
    worst = list(zip(*(field.tolist() for field in fields), strict=True))
    return ErrorMap((rows, columns), (height, width), ratio[at].tolist(), worst)


def _wrapped(elements: int) -> Layout:
    """Lay elements out in a roughly square matrix whose width is a power of two."""
    width = 1 << min(max(elements - 1, 1).bit_length(), max(6, isqrt(elements).bit_length()))
    return dense((ceil_div(elements, width), width))


def _in_storage_order(pair: Pair, elements: int) -> _Arrangement:
    stored = pair.tensor.storage_shape
    if pair.tensor.format.is_nz and len(stored) >= 4 and prod(stored) == elements:
        *columns, count, rows, c0 = stored  # Each line of tiles is one fractal column.
        down = Axis(prod(columns) * rows, count * rows * c0, rows, c0)
        return _Arrangement(Layout((down, Axis(count * c0, rows * c0, c0, 1))), (rows, c0))
    axes = pair.layout.axes if pair.layout else ()
    pitches = sorted({abs(axis.stride) for axis in axes if axis.size > 1})
    if len(pitches) > 1 and 1 < pitches[1] < elements:
        return _Arrangement(dense((ceil_div(elements, pitches[1]), pitches[1])))
    return _Arrangement(_wrapped(elements))


def _in_logical_order(pair: Pair) -> _Arrangement | None:
    layout = pair.layout
    if layout is None or not layout.axes:
        return None
    *outer, across = layout.axes
    if not outer:
        return _Arrangement(Layout((Axis(1, 0), across), layout.offset))
    *batch, down = outer
    if not pair.tensor.format.is_nz or 1 not in (down.inner, across.inner):
        return _Arrangement(layout)
    height, width = (a.block if a.inner == 1 else FRACTAL_ROWS for a in (down, across))
    down, across = (a._replace(size=align(a.size, n)) for a, n in ((down, height), (across, width)))
    padded = Layout((*batch, down, across), layout.offset)
    fits = padded.elements(np.subtract(padded.shape, 1)) < pair.tensor.storage_numel
    return _Arrangement(padded, (height, width)) if fits else _Arrangement(layout)


def _cell_size(rows: int, columns: int, cells: int) -> tuple[int, int]:
    """Choose the height and width of a cell: powers of two, so that none straddles fractals."""
    height = width = 1
    while True:
        down, across = ceil_div(rows, height), ceil_div(columns, width)
        if down * across <= cells and max(down, across) <= _MOST_COLUMNS:
            return height, width
        height, width = (height, 2 * width) if across > down else (2 * height, width)


def _grid(pair: Pair, arrangement: _Arrangement, flips: Bytes) -> Grid:
    """Count the differing elements in each cell, and describe one element of it."""
    layout, dtype = arrangement.layout, pair.dtype
    rows, columns = prod(layout.shape[:-1]), layout.shape[-1]
    room_per_cell = max(dtype.bits // 16, 2 if dtype.bits > 8 else 1, ceil_div(pair.tensor.rank, 3))
    height, width = _cell_size(rows, columns, _MOST_CELLS // room_per_cell)
    pitch = align(columns, max(2, width))
    strides = dense((*layout.shape[:-1], pitch)).axes
    flat = np.zeros(dtype.nbytes(rows * pitch), np.uint8)
    relayout(
        flips, layout, flat, Layout.strided(layout.shape, tuple(a.stride for a in strides)), dtype
    )
    across, counts, places = ceil_div(columns, width), [], []
    for top in range(0, rows, height):
        band = flat[dtype.nbytes(top * pitch) : dtype.nbytes((top + height) * pitch)]
        differs = unpack(band, dtype).reshape(-1, pitch)[:, : across * width] != 0
        per_column = differs.sum(axis=0, dtype=np.uint32).reshape(across, width)
        column = np.arange(across) * width + (per_column != 0).argmax(axis=1)
        counts.append(per_column.sum(axis=1))
        places.append((top + differs[:, column].argmax(axis=0)) * columns + column)
    # A cell stands for an element that differs, or else for its first.
    shown: Array = layout.elements(
        np.stack(np.unravel_index(np.concatenate(places), layout.shape), -1)
    )
    inside = shown < pair.expected.size * 8 // dtype.bits
    described = iter(pair.describe(shown[inside]))
    return Grid(
        shape=(rows, columns),
        cell=(height, width),
        fractal=arrangement.fractal,
        differing=np.concatenate(counts).tolist(),
        elements=[next(described) if real else None for real in inside],
        unwritten=pair.source.unwritten.contains(shown * dtype.bits // 8).tolist(),
    )
