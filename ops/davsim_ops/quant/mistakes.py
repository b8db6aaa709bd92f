"""The mistakes that any quantised matmul can make. Each is the same product with one change."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from davsim import Array, Variant

from .affine import AffineWeight
from .product import BlockedProduct
from .weights import PackedWeight, Scales

AnyProduct = BlockedProduct[Any]
Changes = Iterator[tuple[str, AnyProduct]]
"""Each form of a mistake: what was seen if it fits, and the product that makes the mistake."""

_FRACTAL_WIDTHS = {4: (32, 16), 8: (32,)}
"""For the bits of a weight, the values of C0 that some matmul reads."""
_SAMPLE = 8


class Mistake(NamedTuple):
    """A known kernel bug, which the diagnosis tries against a wrong output."""

    id: str
    make: Callable[[AnyProduct, Array], Changes]
    """Takes the right product and the values found, to which it may fit a number."""
    advice: str


def variants(mistakes: Iterable[Mistake], product: AnyProduct, found: Array) -> Iterator[Variant]:
    """Yield the result that each form of each mistake would give in place of `product`."""
    for mistake in mistakes:
        for observation, changed in mistake.make(product, found):
            yield Variant(mistake.id, observation, changed.estimate, mistake.advice)


def _with_weight(product: AnyProduct, packed: PackedWeight) -> Changes:
    """Yield the product of the same bytes in another layout, if they can be read so."""
    rows, columns = packed.stored_shape
    if columns % packed.per_byte == 0:
        data = np.pad(packed.data, (0, max(0, packed.nbytes - packed.data.size)))
        weight = replace(product.weight, packed=replace(packed, data=data))
        outer, inner = ("K", "N") if packed.k_major else ("N", "K")
        layout = f"fractals with C0 along {inner}" if packed.c0 else f"row-major [{outer}, {inner}]"
        seen = f"The weight's bytes were read as {layout}, [{rows}, {columns}]."
        yield seen, replace(product, weight=weight)


def _read_as_nd(product: AnyProduct, _: Array) -> Changes:
    packed = product.weight.packed
    if packed.c0:
        for k_major in (packed.k_major, not packed.k_major):
            yield from _with_weight(product, replace(packed, c0=None, k_major=k_major))


def _read_as_nz(product: AnyProduct, _: Array) -> Changes:
    packed = product.weight.packed
    if not packed.c0:
        for k_major in (packed.k_major, not packed.k_major):
            for c0 in _FRACTAL_WIDTHS[packed.bits]:
                yield from _with_weight(product, replace(packed, c0=c0, k_major=k_major))


def _other_c0_axis(product: AnyProduct, _: Array) -> Changes:
    packed = product.weight.packed
    if packed.c0:
        yield from _with_weight(product, replace(packed, k_major=not packed.k_major))


def _read_transposed(product: AnyProduct, _: Array) -> Changes:
    packed = product.weight.packed
    if not packed.c0:
        yield from _with_weight(product, replace(packed, k_major=not packed.k_major))


def _nibbles_swapped(product: AnyProduct, _: Array) -> Changes:
    packed = product.weight.packed
    if packed.bits != 4:
        return
    swapped = replace(packed, data=np.asarray(packed.data << 4 | packed.data >> 4, np.uint8))
    weight = replace(product.weight, packed=swapped)
    yield "The halves of the weight's bytes were exchanged.", replace(product, weight=weight)


def _with_scales(
    product: AnyProduct, misread: Callable[[Scales], Iterator[tuple[str, Scales]]]
) -> Changes:
    """Yield the products in which the weight's scales, or those of x, are misread."""
    for how, scales in misread(product.weight.scales):
        weight = replace(product.weight, scales=scales)
        yield f"The weight's scales were read {how}.", replace(product, weight=weight)
    weight = product.weight
    if isinstance(weight, AffineWeight) and weight.offsets is not None:
        both = zip(misread(weight.scales), misread(weight.offsets), strict=True)
        for (how, scales), (_, offsets) in both:
            seen = f"The weight's scales and offsets were read {how}."
            yield seen, replace(product, weight=replace(weight, scales=scales, offsets=offsets))
    if product.x.scales is not None:
        for how, scales in misread(product.x.scales):
            x = replace(product.x, scales=scales)
            yield f"The scales of x were read {how}.", replace(product, x=x)


def _transposed(scales: Scales) -> Iterator[tuple[str, Scales]]:
    stored = scales.stored
    exchanged = stored.swapaxes(0, 1)
    read_so = stored.reshape(exchanged.shape).swapaxes(0, 1)
    yield "with their axes exchanged", replace(scales, stored=read_so)
    yield "from a transposed copy", replace(scales, stored=exchanged.reshape(stored.shape))


def _shifted(scales: Scales) -> Iterator[tuple[str, Scales]]:
    codes = scales.by_line
    groups = np.arange(codes.shape[1])
    for step, how in ((1, "from the next group"), (-1, "from the group before")):
        # The group at the edge has no such neighbour, and there are several things to give it.
        yield how, Scales(codes.take(groups + step, axis=1, mode="wrap"))
        yield how, Scales(codes.take(groups + step, axis=1, mode="clip"))
        if not scales.k_major:
            yield how, Scales(np.roll(codes, -step))


def _tail_dropped(product: AnyProduct, found: Array) -> Changes:
    """Find the length at which the running sums of a few outputs come nearest to those found."""
    rows, columns = (np.unique(np.linspace(0, n - 1, _SAMPLE, dtype=int)) for n in product.shape)
    with np.errstate(all="ignore"):
        tiles = [tile for _, tile in product.weight.tiles(columns, product.depth)]
        terms = product.x.values(rows).T[:, :, None] * np.vstack(tiles)[:, None, :]
        running = product.finish(terms.cumsum(axis=0), columns)
        errors = np.nansum(np.abs(running - found[np.ix_(rows, columns)]), axis=(1, 2))
    kept = int(errors.argmin()) + 1
    if kept < product.depth:
        seen = f"Only the first {kept:,} of the {product.depth:,} terms along K were summed."
        yield seen, replace(product, depth=kept)


def _factors_dropped(product: AnyProduct, _: Array) -> Changes:
    if product.factors is not None:
        yield "The sums were not multiplied by yScale.", replace(product, factors=None)


def _factors_twice(product: AnyProduct, _: Array) -> Changes:
    if product.factors is not None:
        twice = replace(product, factors=product.factors**2)
        yield "The sums were multiplied by yScale twice.", twice


def _bias_missing(product: AnyProduct, _: Array) -> Changes:
    if product.bias is not None:
        yield "The bias was not added.", replace(product, bias=None, bias_error=None)


def _bias_doubled(product: AnyProduct, _: Array) -> Changes:
    if product.bias is not None:
        yield "The bias was added twice.", replace(product, bias=2 * product.bias)


MISTAKES = (
    Mistake("yscale-dropped", _factors_dropped, "Check that yScale reaches the fixpipe."),
    Mistake("yscale-applied-twice", _factors_twice, "Apply yScale in one place only."),
    Mistake("bias-missing", _bias_missing, "Check that the bias reaches the kernel."),
    Mistake("bias-doubled", _bias_doubled, "Where K is split, add the bias to one part only."),
    Mistake("weight-read-as-nd", _read_as_nd, "Check the format tag that the kernel is given."),
    Mistake("weight-read-as-nz", _read_as_nz, "Check the format tag that the kernel is given."),
    Mistake(
        "weight-c0-axis-wrong",
        _other_c0_axis,
        "T-CG has C0 along N, and MX along K. The format tag does not say which.",
    ),
    Mistake("weight-read-transposed", _read_transposed, "Check the weight's transpose flag."),
    Mistake("weight-nibbles-swapped", _nibbles_swapped, "The even element is the low nibble."),
    Mistake(
        "scale-read-transposed",
        lambda product, _: _with_scales(product, _transposed),
        "A scale has the axis order of its matrix.",
    ),
    Mistake(
        "scale-off-by-a-group",
        lambda product, _: _with_scales(product, _shifted),
        "Row k takes the scale of group k // (group size), counted from 0.",
    ),
    Mistake("k-tail-dropped", _tail_dropped, "Round the number of K blocks up, and not down."),
)
