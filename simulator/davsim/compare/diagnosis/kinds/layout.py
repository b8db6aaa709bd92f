"""Faults in where the elements were put."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from math import prod

from davsim.model import (
    FRACTAL_ROWS,
    Axis,
    Descriptor,
    Format,
    Layout,
    Shape,
    ceil_div,
    nz_storage_shape,
    row_major,
    swap_last,
)

from ...expected import Content
from ..lazy_bytes import Moved, Stored
from ..subject import Subject, dense, mx_scale_fractals
from .registry import Guess, layout

_WIDTHS = (2, 4, 8, 16, 32, 64)


def matrices(subject: Subject, rows: Axis, columns: Axis, elements: int) -> tuple[Layout, int]:
    """Return a layout that repeats one matrix, `elements` apart, and the storage that it takes."""
    batch = subject.shape[:-2]
    outer = (Axis(n, stride * elements) for n, stride in zip(batch, row_major(batch), strict=True))
    return Layout((*outer, rows, columns)), prod(batch) * elements


def _nz(shape: Shape, c0: int, axis: int = -1) -> tuple[Layout, int]:
    stored = shape if axis == -1 else swap_last(shape)
    return Layout.nz(shape, c0, axis), prod(nz_storage_shape(stored, c0))


def _column_major(subject: Subject) -> tuple[Layout, int]:
    rows, columns = subject.shape[-2:]
    return matrices(subject, Axis(rows, 1), Axis(columns, rows), rows * columns)


def _storage_turned(subject: Subject, dim: int, which: str) -> Iterator[Guess]:
    """Exchange two neighbouring storage axes, for an NZ storage that is no plain matrix."""
    tensor = subject.pair.tensor
    if tensor.format.is_nz and len(tensor.storage_shape) >= 4 and subject.dtype is tensor.dtype:
        order = list(range(len(tensor.storage_shape)))
        order[dim], order[dim + 1] = order[dim + 1], order[dim]
        moves = ((dense(tensor.storage_shape), _reordered(tensor.storage_shape, order)),)
        turned = Moved(subject.storage, subject.dtype, moves, tensor.nbytes)
        yield Guess(turned, f"{which} are exchanged.")


def _reordered(shape: Shape, order: Sequence[int]) -> Layout:
    """Return the row-major layout for the dims taken in another order."""
    strides = row_major(tuple(shape[dim] for dim in order))
    return Layout.strided(shape, tuple(strides[order.index(dim)] for dim in range(len(shape))))


def _width_name(subject: Subject, c0: int) -> str:
    tags = (tag for tag in reversed(Format) if tag.is_nz and tag.c0(subject.dtype) == c0)
    return f"C0 = {c0} ({next(tags, 'no format')})"


@layout(
    "nd-not-converted",
    "The format cast did nothing, or ND bytes were loaded into an NZ buffer. If a framework "
    "copied the tensor to the host, the capture converted it back: dump the raw storage.",
)
def nd_not_converted(subject: Subject) -> Iterator[Guess]:
    pair = subject.pair
    if not pair.tensor.format.private:
        return
    seen = "The values are right, but in row-major (ND) order and not in fractals."
    other_way = "The values are right, but in ND order, transposed, and not in fractals."
    is_mx_scale = subject.has_paired_groups and not subject.c0
    remark = " Older CANN keeps this scale ND, and the newest does not." if is_mx_scale else ""
    yield Guess(subject.written_as(dense(subject.shape), subject.numel), seen + remark)
    if is_mx_scale:
        by_column = _reordered(subject.shape, (1, 0, 2))
        yield Guess(subject.written_as(by_column, subject.numel), other_way + remark)
    elif subject.turned:  # The subject is the transpose, so this is the logical tensor's order.
        yield Guess(subject.written_as(*_column_major(subject)), seen)
    elif subject.rank >= 2 and subject.shape[-2] != subject.c0:  # Else it is `source-transposed`.
        yield Guess(subject.written_as(*_column_major(subject)), other_way)
    for other, view in _source_views(subject):
        if pair.layout and view.in_bounds and other.size == subject.actual.size:
            moves = ((pair.layout, Layout.of(view)),)
            predicted = Moved(subject.storage, subject.dtype, moves, other.size, other.load())
            yield Guess(predicted, f"The bytes are those of {other.name}, an ND view.{remark}")


def _source_views(subject: Subject) -> Iterator[tuple[Content, Descriptor]]:
    """Yield the strided ND inputs that the tensor may have been copied from."""
    if subject.repacked:
        return
    for other in subject.pair.source.others:
        view = other.descriptor
        if view is None or view.format.private:
            continue
        if (view.dtype, view.shape) == (subject.dtype, subject.pair.tensor.shape):
            yield other, view


@layout("nz-not-converted", "Convert the tensor back to ND, or declare its format.")
def nz_not_converted(subject: Subject) -> Iterator[Guess]:
    if subject.pair.tensor.format.private or subject.rank < 2:
        return
    for axis, way in ((-1, "rows"), (-2, "columns")):
        for c0 in _WIDTHS:
            yield Guess(
                subject.written_as(*_nz(subject.shape, c0, axis)),
                f"The bytes are NZ with {_width_name(subject, c0)} along the stored {way}.",
                {"c0": c0},
            )
    if subject.has_paired_groups and subject.rank == 3:
        fractals = mx_scale_fractals(*subject.shape[:2])
        yield Guess(
            subject.written_as(Layout.of(fractals), fractals.storage_numel),
            f"The bytes are an MX scale in {fractals.format}, as the newest CANN writes it.",
            {"c0": 2},
        )


@layout("converted-twice", "Post-load processing probably ran again on a converted weight.")
def converted_twice(subject: Subject) -> Iterator[Guess]:
    if subject.c0:
        once, whole = subject.storage, dense(subject.shape)
        if subject.repacked:
            once = subject.unfinished.reread(subject.source, whole)
        one_by_one = Layout((*subject.layout.axes[:-2], *whole.axes[-2:]))
        for read in dict.fromkeys((whole, one_by_one)):
            yield Guess(
                subject.reread(once, read),
                "The NZ bytes were read as a row-major matrix and converted again.",
            )


@layout("blocks-swapped", "Emit the fractals down each column of blocks, not along each row.")
def blocks_swapped(subject: Subject) -> Iterator[Guess]:
    c0 = subject.c0
    if c0:
        rows, columns = subject.shape[-2:]
        needed = list(nz_storage_shape((rows, columns), c0))
        across, down = needed[:2]
        fractal, found = FRACTAL_ROWS * c0, [down, across, FRACTAL_ROWS, c0]
        axes = Axis(rows, across * fractal, FRACTAL_ROWS, c0), Axis(columns, fractal, c0, 1)
        yield Guess(
            subject.written_as(*matrices(subject, *axes, prod(needed))),
            f"Every fractal is intact, but the K and N block axes are exchanged: the storage is "
            f"{found}, and {needed} is needed.",
            {"found": found, "needed": needed},
        )
    else:
        yield from _storage_turned(subject, -4, "Every fractal is intact, but the block axes")


@layout("wrong-c0", "The width was hard-coded, or taken from the container's dtype.")
def wrong_c0(subject: Subject) -> Iterator[Guess]:
    for c0 in _WIDTHS:
        if subject.c0 and c0 != subject.c0:
            yield Guess(
                subject.written_as(*_nz(subject.shape, c0)),
                f"The fractals have {_width_name(subject, c0)}; "
                f"{_width_name(subject, subject.c0)} is needed.",
                {"found": c0, "needed": subject.c0},
            )


@layout("fractal-transposed", "The two inner axes of the storage were exchanged.")
def fractal_transposed(subject: Subject) -> Iterator[Guess]:
    c0 = subject.c0
    if c0:
        *batch, rows, columns = subject.layout.axes
        rows = Axis(rows.size, FRACTAL_ROWS * c0, FRACTAL_ROWS, 1)
        turned = Layout((*batch, rows, columns._replace(inner=FRACTAL_ROWS)))
        yield Guess(
            subject.written_as(turned, subject.pair.tensor.storage_numel),
            f"Each fractal holds its own elements, but column by column, as [{c0}, 16].",
        )
    else:
        yield from _storage_turned(subject, -2, "Each fractal holds its own elements, but its axes")


@layout(
    "scale-transposed",
    "The scale was reshaped where it had to be transposed, so weights get the wrong scales "
    "although the sizes match.",
)
def scale_transposed(subject: Subject) -> Iterator[Guess]:
    shape, rank = subject.shape, subject.rank
    if not subject.may_be_scale or rank < 2:
        return
    last = 3 if rank >= 3 and 2 in shape[-2:] else 2  # MX scales pair their groups on an axis.
    for tail in list(permutations(range(rank - last, rank)))[1:]:
        order = (*range(rank - last), *tail)
        sizes = tuple(shape[dim] for dim in order)
        other = _reordered(shape, order)
        seen = f"The values lie in the order of shape {list(sizes)}; {list(shape)} is needed."
        yield Guess(subject.written_as(other, subject.numel), seen, {"found": list(sizes)})
        yield Guess(
            subject.reread(subject.source, other),
            f"The values of {list(shape)} were read as {list(sizes)} and then transposed.",
        )
    rows, columns = prod(shape[:-1]), shape[-1]
    if rank == 2 and rows % 2 == 0:
        paired = Layout((Axis(rows, 2 * columns, 2, 1), Axis(columns, 2)))
        yield Guess(
            subject.written_as(paired, subject.numel),
            f"The groups are paired, as {[rows // 2, columns, 2]}; {list(shape)} is needed.",
        )


@layout("source-transposed", "[N, K] was given where [K, N] was meant. Check the strides.")
def source_transposed(subject: Subject) -> Iterator[Guess]:
    if subject.rank < 2:
        return
    if subject.c0:
        stored = list(nz_storage_shape(swap_last(subject.shape), subject.c0))
        yield Guess(
            subject.written_as(*_nz(subject.shape, subject.c0, -2)),
            f"The transpose was converted: C0 lies on the other axis, in storage {stored}.",
            {"found": stored},
        )
    elif subject.plain:
        yield Guess(subject.written_as(*_column_major(subject)), "The bytes are the transpose.")
    has_gaps = subject.pair.gaps == "outside" and not subject.plain
    if has_gaps or ((subject.c0 or subject.plain) and subject.shape[-1] != subject.shape[-2]):
        rows, columns = subject.shape[-2:]
        transposed = subject.unfinished.written_as(*_column_major(subject))
        yield Guess(
            subject.reread(transposed, dense(subject.shape)),
            f"The memory of the transpose, [{columns}, {rows}], was read as [{rows}, {columns}].",
        )


def _simplified(view: Layout) -> Iterator[tuple[Layout, str]]:
    """Yield a strided view with its strides, its offset or both dropped, and what was dropped."""
    strides = f"strides {[axis.stride for axis in view.axes]}"
    offset, whole = f"offset {view.offset}", dense(view.shape, view.offset)
    if view != whole:
        yield whole, strides
    if view.offset:
        dropped = offset if view == whole else f"{strides} and {offset}"
        yield dense(view.shape), dropped
    if view.offset and view != whole and all(axis.stride >= 0 for axis in view.axes):
        yield replace(view, offset=0), offset


@layout("strides-ignored", "A view was taken as contiguous. Honour its strides and offset.")
def strides_ignored(subject: Subject) -> Iterator[Guess]:
    own = subject.pair.layout
    if own is None or not own.nested or own.shape == ():
        return
    if not subject.pair.tensor.format.private and not subject.plain:
        yield from _written_as_dense(subject, own)
    logical = replace(subject, layout=own)
    for other, view in _source_views(subject):
        if view.rank >= 2 and view.T.dense and not view.offset:
            continue  # A plain transpose has its own kind.
        for wrong, dropped in _simplified(Layout.of(view)):
            if view.in_bounds and wrong.offset + view.numel <= view.storage_numel:
                seen = f"{other.name} was read without its {dropped}."
                yield Guess(logical.reread(Stored(other.load()), wrong), seen)


def _written_as_dense(subject: Subject, view: Layout) -> Iterator[Guess]:
    """The tensor is itself a strided view, and its writer took it as contiguous."""
    pair, elements = subject.pair, subject.pair.tensor.storage_numel
    stored = replace(subject, source=Stored(pair.expected))
    backgrounds = [
        old
        for old in (pair.prior, pair.actual)
        if old is not None and old.size == pair.expected.size
    ]
    for wrong, dropped in _simplified(view):
        if wrong.offset + subject.numel <= elements:
            for background in backgrounds:
                seen = f"The view was written without its {dropped}."
                yield Guess(stored.moved(((view, wrong),), elements, background), seen)
    if pair.actual.size == subject.source.size:
        alone = stored.moved(((view, dense(view.shape)),), subject.numel)
        yield Guess(alone, "The file holds the view's elements alone, without the gaps.")


def _chunk_heights(subject: Subject, c0: int) -> set[int]:
    """Return the numbers of rows that a chunk may have had."""
    rows = subject.shape[-2]
    heights = {h for h in range(32, rows, 16) if h <= 256 or rows % h == 0 or h.bit_count() == 1}
    for parts in (2, 3, 4, 8):
        heights |= {rows // parts, ceil_div(rows, parts)}
    for first in subject.pair.first_offsets:  # The first chunk's first column is in place.
        row = first * 8 // subject.dtype.bits // c0
        heights |= {row, row - 1, row // 16 * 16}
    return {h for h in heights if 0 < h < rows and h != FRACTAL_ROWS}


@layout("converted-in-chunks", "Join the rows first, and convert once.")
def converted_in_chunks(subject: Subject) -> Iterator[Guess]:
    c0 = subject.c0
    if not c0:
        return
    (rows, columns), count = subject.shape[-2:], prod(subject.shape[:-2])
    for height in sorted(_chunk_heights(subject, c0), reverse=True):
        chunks, rest = divmod(rows, height)
        chunk, chunk_size = _nz((height, columns), c0)
        last, last_size = _nz((rest, columns), c0)
        matrix, whole = chunks * chunk_size + last_size, Axis(count, rows * columns)
        moves = (
            (
                Layout((whole, *dense((chunks, height, columns)).axes)),
                Layout((Axis(count, matrix), Axis(chunks, chunk_size), *chunk.axes)),
            ),
            (
                Layout((whole, *dense((rest, columns)).axes), chunks * height * columns),
                Layout((Axis(count, matrix), *last.axes), chunks * chunk_size),
            ),
        )
        yield Guess(
            subject.moved(moves if rest else moves[:1], count * matrix),
            f"Chunks of {height} rows were converted one by one and joined.",
            {"rows": height},
        )
