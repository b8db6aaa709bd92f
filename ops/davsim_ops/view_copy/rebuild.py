"""A ViewCopy, from a dump of it. Its bytes depend on strides, which few dumps hold."""

from dataclasses import replace

from davsim import CannotRebuild, Descriptor, DType, Evidence, Rebuilt, StoredTensor, decode, unpack

_VIEW_FIELDS = 3
"""In graph mode, each of dst and src is followed by its sizes, strides and offset as tensors."""


def rebuild(evidence: Evidence) -> Rebuilt:
    """Rebuild a ViewCopy. Its views come from a graph-mode dump, or else from the user."""
    has_views = len(evidence.inputs) == 2 * (1 + _VIEW_FIELDS)
    step = 1 + _VIEW_FIELDS if has_views else 1
    evidence.require(2 * step, 1)
    sides = {"dst": evidence.inputs[:step], "src": evidence.inputs[step:]}
    shape = evidence.given.get("src.shape") or evidence.given.get("dst.shape")
    if shape:
        evidence = replace(
            evidence, given={"src.shape": shape, "dst.shape": shape, **evidence.given}
        )
    tensors = {}
    for name, (stored, *view) in sides.items():
        tensor = evidence.describe(stored, name, moves_bytes=True)
        if view:
            tensor = _with_view(tensor, *view)
        elif f"{name}.strides" not in evidence.given and tensor.storage_numel > 1:
            raise CannotRebuild(
                "the dump has no strides; add --given src.strides=... --given dst.strides=..., "
                "and src.shape, src.offset or dst.offset where the view is not the whole storage"
            )
        tensors[name] = tensor
    view_fields = [None] * (step - 1)
    inputs = ["dst", *view_fields, "src", *view_fields]
    return Rebuilt(tensors=tensors, inputs=inputs, outputs=["dst"])


def _with_view(storage: Descriptor, *view: StoredTensor) -> Descriptor:
    sizes, strides, offset = map(_integers, view)
    return Descriptor.of(
        storage.dtype, sizes, strides, sum(offset), storage.format, storage.storage_shape
    )


def _integers(stored: StoredTensor) -> list[int]:
    dtype = stored.dtype or DType.INT64
    if dtype not in (DType.INT32, DType.INT64) or stored.size > 1024:
        raise CannotRebuild(f"{stored.name} is {dtype}, where a few integers are expected")
    numbers = decode(unpack(stored.payload(), dtype), dtype)
    return [int(number) for number in numbers[: stored.shape[0] if stored.shape else None]]
