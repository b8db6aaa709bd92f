"""Faults in how 4-bit values share bytes."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np

from davsim.model import Array, Axis, Bytes, DType, Layout, codes_at, listed, pack, unpack

from ..lazy_bytes import LazyBytes, Mapped, Moved, Shifted, bytewise
from ..subject import Repack, Subject, dense
from .registry import Repacking, packing, rare_packing

_EVENS_FIRST = np.array([0, 2, 4, 6, 1, 3, 5, 7])
_PACKED_UNITS = {2: "two values of a byte", 8: "eight values of a 32-bit word (GPTQ)"}
_RUN_LENGTHS = (8, 16, 32, 64, 128)
_FEWEST_RUNS, _SAMPLED_RUNS = 8, 64
_AGREEING_SHARE = 0.6
"""An order is read from the data if it fits this share of the runs. The proof holds it to all."""


def _half_blocks(length: int) -> Array:
    """Return the order in which byte j of a run holds element j of each of its halves."""
    return np.arange(length).reshape(2, -1).T.ravel()


def _reordered(order: Array) -> Repack:
    """Return the change after which place `i` of each run holds element `order[i]`."""
    nibbles, width = DType.INT4, order.size // 2
    return partial(
        Mapped,
        convert=lambda runs, _: pack(
            unpack(runs, nibbles).reshape(-1, order.size).take(order, axis=1), nibbles
        ),
        width=width,
        new_width=width,
    )


def _moved(subject: Subject, read: Layout, write: Layout) -> Repack:
    return lambda base: Moved(base, subject.dtype, ((read, write),), base.size)


@packing("nibbles-swapped", "The packer put the first of a pair high. Repack with it low.")
def nibbles_swapped(subject: Subject) -> Iterator[Repacking]:
    yield Repacking(
        bytewise(lambda byte: (byte * np.uint8(16)) | (byte >> 4)),
        "The halves of every byte are exchanged, and with them neighbours along the packed axis.",
    )
    if subject.rank >= 2 and subject.shape[-2] % 2 == 0:
        rows, columns = prod(subject.shape[:-1]), subject.shape[-1]
        shape = (rows // 2, 2, columns)
        exchanged = Layout.strided(shape, (2 * columns, -columns, 1), columns)
        yield Repacking(
            _moved(subject, exchanged, dense(shape)),
            "Rows are exchanged in pairs: the halves of every byte were, before a transposition.",
            source_only=True,
        )


@packing(
    "nibbles-split",
    "Half-block (GGML) packing and pairs were confused. Unpack by the rule that the source "
    "uses, and repack in pairs.",
)
def nibbles_split(subject: Subject) -> Iterator[Repacking]:
    yield Repacking(
        _reordered(_half_blocks(32)),
        "In each run of 32 elements, byte j holds elements j and j+16.",
    )
    yield Repacking(
        _reordered(np.argsort(_half_blocks(32))),
        "In each run of 32 elements, the 16 even ones come first and then the 16 odd ones.",
    )


@packing(
    "nibbles-interleaved",
    "Another word order, such as AWQ's, was taken as linear. Repack linearly.",
)
def nibbles_interleaved(subject: Subject) -> Iterator[Repacking]:
    for order in (_EVENS_FIRST, np.argsort(_EVENS_FIRST)):
        yield Repacking(
            _reordered(order),
            f"Each 32-bit word holds elements {', '.join(map(str, order))}; 0 to 7 are needed.",
        )


@packing(
    "nibbles-unpacked",
    "The tensor is not packed; ml_dtypes arrays never are. Put two values in each byte.",
)
def nibbles_unpacked(subject: Subject) -> Iterator[Repacking]:
    need = f"packed, the tensor takes {subject.pair.expected.size:,} bytes"

    def spread(base: LazyBytes, signed: bool) -> LazyBytes:
        def convert(packed: Bytes, _: object) -> Bytes:
            codes = unpack(packed, subject.dtype)
            return np.asarray((codes ^ 8) - np.uint8(8)) if signed else codes

        return Mapped(base, convert, 1, 2)

    yield Repacking(partial(spread, signed=False), f"Each byte holds one value; {need}.")
    yield Repacking(partial(spread, signed=True), f"Each byte holds one signed value; {need}.")
    yield Repacking(
        bytewise(lambda byte: byte & 15), f"Every odd element is 0; {need}.", source_only=True
    )


@packing(
    "packed-axis-wrong",
    "Packed bytes were transposed as if they were 8-bit values. Keep the transposed view, or "
    "unpack, transpose and repack.",
)
def packed_axis_wrong(subject: Subject) -> Iterator[Repacking]:
    if subject.rank < 2:
        return
    height, columns = subject.shape[-2:]
    rows = prod(subject.shape[:-1])
    for count, unit in _PACKED_UNITS.items():
        if height % count == 0:
            down_the_columns = Layout((Axis(rows, count * columns, count, 1), Axis(columns, count)))
            yield Repacking(
                _moved(subject, dense((rows, columns)), down_the_columns),
                f"The {unit} are neighbours in a column, but were read as in a row.",
                source_only=True,
            )
        if columns % count == 0 and columns > count and height > 1:
            matrices = Axis(rows // height, height * columns)
            axes = (matrices, Axis(height, count), Axis(columns, height * count, count, 1))
            yield Repacking(
                _moved(subject, dense((matrices.size, height, columns)), Layout(axes)),
                f"The matrix was transposed with the {unit} kept together.",
                source_only=True,
            )


@packing(
    "sign-bit-flipped",
    "Values stored plus 8, as in AWQ, GPTQ and compressed-tensors, and two's complement were "
    "confused. Flip the top bit of each nibble.",
)
def sign_bit_flipped(subject: Subject) -> Iterator[Repacking]:
    effect = "off by 8" if subject.dtype is DType.INT4 else "negated"
    yield Repacking(
        bytewise(lambda byte: byte ^ 0x88),
        f"The top bit of each nibble is flipped, so every value is {effect}.",
    )


@packing(
    "odd-nibble-lost",
    "An odd count or offset of 4-bit values was halved and rounded down. Make it even.",
)
def odd_nibble_lost(subject: Subject) -> Iterator[Repacking]:
    for by, way in ((1, "later"), (-1, "earlier")):
        yield Repacking(
            partial(_displaced, subject, by),
            f"Every element lies one nibble {way}, as after an odd offset.",
        )
    rows, columns = prod(subject.shape[:-1]), subject.shape[-1]
    shape = (rows, columns)
    if columns % 2 and columns > 1 and rows > 1:
        short = Layout.strided(shape, (columns - 1, 1))
        yield Repacking(
            _moved(subject, short, dense(shape)),
            f"Rows of {columns} elements were read {columns - 1} apart.",
            source_only=True,
        )
        floored = Layout((Axis(rows, 2 * columns, 2, columns - 1), Axis(columns, 1)))
        yield Repacking(
            _moved(subject, floored, dense(shape)),
            f"Every other row of {columns} elements was read from one nibble too early.",
            source_only=True,
        )


@rare_packing("nibbles-split")
def halves_of_other_runs(subject: Subject) -> Iterator[Repacking]:
    """Half-block packing with runs of another length than 32, or with whole rows."""
    rows, columns = prod(subject.shape[:-1]), subject.shape[-1]
    for length in (16, 64, 128):
        seen = f"In each run of {length} elements, byte j holds elements j and j+{length // 2}."
        yield Repacking(_reordered(_half_blocks(length)), seen)
    if columns % 2 == 0:
        shape = (rows, 2, columns // 2)
        yield Repacking(
            _moved(subject, dense(shape), Layout.strided(shape, (columns, 1, 2))),
            f"In each row, byte j holds elements j and j+{columns // 2}.",
            source_only=True,
        )


@rare_packing("nibbles-interleaved")
def order_from_the_data(subject: Subject) -> Iterator[Repacking]:
    """Any other order that is the same in every word, or in every run of a few words."""
    if subject.actual.size != subject.storage.size:
        return
    order = _find_order(subject.expected_codes, subject.actual_codes, subject.numel)
    if order is None and not subject.plain:
        expected = partial(subject.storage.codes, dtype=subject.dtype)
        actual = partial(codes_at, subject.actual, dtype=subject.dtype)
        order = _find_order(expected, actual, 2 * subject.actual.size)
    if order is None or (order.size > 8 and np.array_equal(order, _half_blocks(order.size))):
        return
    unit = "32-bit word" if order.size == 8 else f"run of {order.size}"
    seen = f"Each {unit} holds elements {listed(order, 32)}; 0 to {order.size - 1} are needed."
    yield Repacking(_reordered(order), seen)


def _find_order(
    expected: Callable[[Array], Array], actual: Callable[[Array], Array], count: int
) -> Array | None:
    """Find which element each place of a run holds, for the shortest run that has one order."""
    for length in _RUN_LENGTHS:
        runs = count // length
        if runs < _FEWEST_RUNS:
            break
        chosen = np.linspace(0, runs - 1, min(runs, _SAMPLED_RUNS), dtype=int)
        elements = (chosen[:, None] * length + np.arange(length)).ravel()
        wanted, found = (codes(elements).reshape(-1, length) for codes in (expected, actual))
        agreement = (found[:, :, None] == wanted[:, None, :]).mean(axis=0)
        order = agreement.argmax(axis=1)
        is_an_order = np.unique(order).size == length
        if is_an_order and agreement.max(axis=1).min() >= _AGREEING_SHARE:
            return None if np.array_equal(order, np.arange(length)) else order
    return None


def _displaced(subject: Subject, by: int, base: LazyBytes) -> LazyBytes:
    """Move everything one nibble later or earlier. The nibble at the edge may hold anything."""
    is_source = base.size == subject.source.size
    count = subject.numel if is_source else 2 * base.size
    edge = 0 if by > 0 else count - 1
    stored = edge
    if is_source:
        stored = int(subject.layout.elements(np.unravel_index(edge, subject.shape)))
    byte = int(subject.actual[min(stored // 2, subject.actual.size - 1)])
    found = byte >> 4 if stored % 2 else byte & 15
    edge_bits = np.uint8(found << 4 if edge % 2 else found)

    def convert(units: Bytes, numbers: Array | slice) -> Bytes:
        is_edge = np.r_[numbers] == edge // 2
        return np.where(is_edge[:, None], units | edge_bits, units)

    return Mapped(Shifted(base, by, base.size), convert)
