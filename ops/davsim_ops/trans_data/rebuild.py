"""A conversion between ND and NZ, from a dump of it."""

from dataclasses import replace
from math import prod

from davsim import (
    FRACTAL_ROWS,
    CannotRebuild,
    Descriptor,
    Evidence,
    Format,
    Rebuilt,
    nz_storage_shape,
)

_NZ_FORMATS = [Format.FRACTAL_NZ, *(format for format in Format if format.named_c0)]


def rebuild_conversion(evidence: Evidence, source: str, target: str) -> Rebuilt:
    """Rebuild a conversion between ND and NZ from its dump.

    The ND side gives the logical shape, which the NZ side's storage has lost.
    """
    rebuilt = evidence.in_order([source], [target], moves_bytes=True)
    stored = {source: evidence.inputs[0], target: evidence.outputs[0]}
    tensors = dict(rebuilt.tensors)
    for tiled, plain in ((source, target), (target, source)):
        unlabelled = stored[tiled].format is None and f"{tiled}.format" not in evidence.given
        format = _format_by_shape(tensors[tiled], tensors[plain]) if unlabelled else None
        if format:
            evidence.assumptions.append(
                f"{tiled} has no format in the dump; its shape is {format}'s"
            )
            tensors[tiled] = tensors[tiled].replace(format=format)
        if not tensors[tiled].format.is_nz or tensors[plain].format.private:
            continue
        shape = tensors[plain].shape
        if len(shape) == 1 and f"{plain}.shape" not in evidence.given:
            originals = (stored[name].original_shape or () for name in (plain, tiled))
            matrices = (s for s in originals if prod(s) == shape[0] and s != tensors[tiled].shape)
            shape = max((shape, *matrices), key=len)
            if len(shape) == 1 and tensors[tiled].storage_shape[-3:-2] != (1,):
                raise CannotRebuild(f"{plain} is flat in the dump; add --given {plain}.shape=KxN")
        tensors[plain] = tensors[plain].as_dense(shape)
        tensors[tiled] = (
            tensors[tiled]
            .as_dense(shape)
            .replace(storage_shape=tensors[tiled].storage_shape, c0_axis=-1)
        )
    unchecked = _false_storage(target, tensors[source], tensors[target])
    return replace(rebuilt, tensors=tensors, unchecked=unchecked)


def _false_storage(name: str, src: Descriptor, dst: Descriptor) -> list[str]:
    """Give a reason if an NZ output's storage is not the one that is written.

    Tiling looks only at its last dim, so the dump does not show who is at fault.
    """
    if src.format.private or not dst.format.is_nz or not dst.storage_numel:
        return []
    stated = (1, 1, 1, 1, *dst.storage_shape)
    written = nz_storage_shape(src.storage_shape, stated[-1])
    if stated[-4:] == written[-4:] and prod(stated) == prod(written):
        return []
    return [
        f"{name} has the storage {list(dst.storage_shape)}, and {list(written)} is written: either "
        "the caller passed it so, which is accepted but wrong, or the header is wrong"
    ]


def _format_by_shape(tiled: Descriptor, plain: Descriptor) -> Format | None:
    """The NZ format that a storage shape suggests, or None if it is not a fractal one."""
    storage = tiled.storage_shape
    if len(storage) != max(plain.rank, 2) + 2 or storage[-2] != FRACTAL_ROWS:
        return None
    return next((format for format in _NZ_FORMATS if format.c0(tiled.dtype) == storage[-1]), None)
