"""Keeps a storage's format tag through `torch.save` and `torch.load`.

As with `torch_npu`, the file holds the logical values, and loading tiles them again. The format
is in the keys of the tensor's metadata, such as `npu_format_/FRACTAL_NZ` and `base_sizes_/64/48/`.
Torch ignores these keys when it loads the tensor on the CPU.
"""

from math import prod

import torch

from davsim import Format, InputError, Shape, nz_storage_shape

from .errors import warn
from .memory import BASE_TAGS, StorageBlock, bind, block_of, empty_nz

_TAG, _SHAPE, _STORAGE_SHAPE = "npu_format_", "base_sizes_", "storage_sizes_"
_ITEM_BYTES = "item_bytes_"
"""Our own key. Upstream saves no padding, so there the storage's length gives the item size."""

_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def get_metadata(tensor: torch.Tensor) -> dict[str, bool]:
    """Return the metadata that `torch.save` stores with a tensor."""
    metadata: dict[str, bool] = torch._C._get_tensor_metadata(tensor)  # type: ignore[attr-defined]
    if tensor.device.type != "npu" or block_of(tensor).tag is Format.ND:
        return metadata
    block = block_of(tensor)
    keys = [f"{_TAG}/{block.tag}"]
    if block.tiles:
        keys += [
            _key(_SHAPE, block.tiles.shape),
            _key("base_strides_", block.tiles.strides),
            _key(_STORAGE_SHAPE, block.tiles.storage_shape),
            _key(_ITEM_BYTES, (block.tiles.dtype.nbytes(1),)),
            "origin_format_/ND",
        ]
    return metadata | dict.fromkeys(keys, True)


def set_metadata(tensor: torch.Tensor, metadata: dict[str, bool]) -> None:
    """Apply the metadata of a file to the tensor that `torch.load` has just made."""
    torch._C._set_tensor_metadata(tensor, metadata)  # type: ignore[attr-defined]
    facts = dict(key.split("/", 1) for key in metadata if "/" in key)
    if tensor.device.type != "npu" or _TAG not in facts:
        return
    block = block_of(tensor)
    if block.tiles:  # `copy.copy` rebuilds a tensor on the storage that it already has.
        return
    try:
        tag = Format.parse(facts[_TAG])
        if tag in BASE_TAGS:
            block.tag = tag
            return
        if block.loaded_as is None:  # Tensors that shared a storage share its tiled copy.
            block.loaded_as = _tiled_copy(block, tag, facts)
    except (InputError, ValueError) as error:
        warn(f"a tensor that was saved in {facts[_TAG]:.40} is loaded as ND: {error}", UserWarning)
        return
    offset = int(tensor.storage_offset())
    with torch.no_grad():
        bind(tensor, block.loaded_as, offset, tuple(tensor.shape), tensor.stride())


def _key(name: str, sizes: Shape) -> str:
    return "".join(f"{part}/" for part in (name, *sizes))


def _sizes(text: str) -> Shape:
    return tuple(int(part) for part in text.split("/") if part)


def _tiled_copy(block: StorageBlock, tag: Format, facts: dict[str, str]) -> torch.UntypedStorage:
    """Return an NZ storage with the block's values. Raises `ValueError` if the facts do not fit."""
    if not tag.is_nz:
        raise ValueError("that format is not modelled")
    shape, storage_shape = _sizes(facts.get(_SHAPE, "")), _sizes(facts.get(_STORAGE_SHAPE, ""))
    is_matrix = len(shape) >= 2 and min(shape) > 0
    c0 = storage_shape[-1] if storage_shape else 0
    if not is_matrix or c0 <= 0 or storage_shape != nz_storage_shape(shape, c0):
        raise ValueError(f"{list(storage_shape)} is not an NZ storage of {list(shape)}")
    size = block.allocation.size
    (item_bytes,) = _sizes(facts.get(_ITEM_BYTES, "")) or (size // prod(shape),)
    if item_bytes not in _CARRIERS or item_bytes * prod(shape) > size:
        raise ValueError(f"its {size} bytes do not hold {list(shape)}")
    tiled = empty_nz(shape, _CARRIERS[item_bytes], tag, storage_shape)
    block_of(tiled).write_tiled(block)
    return tiled.untyped_storage()
