"""Takes faults back, for a tensor whose right bytes are known only by their digest.

Each of these kinds is its own inverse, or offers its inverse too. So what it predicts from the
faulty bytes includes the right ones, and a digest tells which those are.
"""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from davsim.model import Bytes, Descriptor, DType, decode, encode, pack, transpose, unpack

from ..expected import Expected
from ..pair import Pair
from .kinds import layout, packing
from .kinds.registry import Repacking
from .subject import Subject

_PACKINGS = (
    packing.nibbles_swapped,
    packing.sign_bit_flipped,
    packing.nibbles_split,
    packing.nibbles_interleaved,
)
_LAYOUTS = (layout.scale_transposed, layout.source_transposed)


def undone(name: str, tensor: Descriptor, faulty: Bytes) -> Iterator[Bytes]:
    """Yield the storage as it would be without each fault that loses nothing, likeliest first."""
    source = Expected(name=name, descriptor=tensor, load=faulty.view)
    subject = Subject.of(Pair(source, faulty, faulty))
    if subject.dtype.bits == 4:
        for kind in _PACKINGS:
            yield from (each.storage.build() for each in _repacked(subject, kind))
    if subject.is_scale and subject.dtype in (DType.BF16, DType.FLOAT16, DType.FLOAT):
        yield from _as_exponents(faulty, subject.dtype)
    for find in _LAYOUTS:
        yield from (guess.predicted.build() for guess in find(subject))
    if subject.dtype in (DType.FLOAT4_E2M1, DType.FLOAT8_E8M0) and not tensor.format.private:
        yield from _bytes_turned_back(tensor, faulty)
    if subject.dtype is DType.INT4:  # Real formats store it plus 8, besides their own order.
        (signed,) = _repacked(subject, packing.sign_bit_flipped)
        for kind in _PACKINGS:
            if kind is not packing.sign_bit_flipped:
                yield from (each.storage.build() for each in _repacked(signed, kind))


def _repacked(
    subject: Subject, kind: Callable[[Subject], Iterator[Repacking]]
) -> Iterator[Subject]:
    for change, _, source_only in kind(subject):
        yield subject.before(change) if source_only else subject.after(change)


def _bytes_turned_back(tensor: Descriptor, faulty: Bytes) -> Iterator[Bytes]:
    """Undo a transposition of the byte matrix in which a checkpoint keeps a weight or MX scale.

    Its rows lie along the axis before the last. A loader may also have moved the scales in pairs.
    """
    is_scale = tensor.dtype is DType.FLOAT8_E8M0
    if len(tensor.shape) < 2 or faulty.size == 0:
        return
    rows, matrices = tensor.shape[-2], prod(tensor.shape[: -3 if is_scale else -2])
    for unit in (DType.UINT8, DType.UINT16) if is_scale else (DType.UINT8,):
        columns, rest = divmod(faulty.size, matrices * rows * unit.bits // 8)
        if not rest:
            yield transpose(faulty, (matrices, columns, rows), unit)


def _as_exponents(faulty: Bytes, dtype: DType) -> Iterator[Bytes]:
    """If every value could be an E8M0 code, yield the scales that those codes stand for."""
    numbers = decode(unpack(faulty, dtype), dtype)
    if np.isin(numbers, np.arange(255)).all():
        with np.errstate(all="ignore"):
            yield pack(encode(2.0 ** (numbers.astype(np.float64) - 127), dtype), dtype)
