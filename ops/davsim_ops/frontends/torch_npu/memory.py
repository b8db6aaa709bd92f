"""Torch storages that point at simulator GM, and the host's way of reading and writing them."""

import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from threading import RLock
from typing import cast

import numpy as np
import torch

from davsim import (
    Allocation,
    Descriptor,
    Device,
    DType,
    Format,
    InputError,
    Layout,
    Shape,
    align,
    row_major,
)

from . import session
from .errors import not_modelled

BASE_TAGS = (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_TAG_OF_RANK = {4: Format.NCHW, 5: Format.NCDHW}
_WORDS = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32}
_SIZE_GRANULE = 32

STORAGES_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
"""Whether a storage can take other bytes, with its views following. Not in older torch."""

# The garbage collector can strike in the middle of a trace record, so it only queues the frees.
_unreferenced: deque[tuple[Device, Allocation]] = deque()
_bytes_held: weakref.WeakKeyDictionary[Device, int] = weakref.WeakKeyDictionary()
_counting = RLock()


@dataclass(eq=False)
class StorageBlock:
    """What davsim knows of one storage. It hangs on the storage object, so views share it."""

    device: Device
    allocation: Allocation
    host: torch.UntypedStorage
    """The same bytes, as a CPU storage."""
    tag: Format = Format.ND
    tiles: Descriptor | None = None
    """For an NZ tag: the unpadded array and its storage shape, in carrier elements."""
    transposed_as_bytes: bool = False
    """Whether a copy moved these bytes so that another axis became the contiguous one."""
    loaded_as: torch.UntypedStorage | None = None
    """For the values of an NZ tensor that `torch.load` is reading: their tiled copy."""

    def readable(self) -> torch.UntypedStorage:
        """Return the logical bytes on the CPU: the storage itself, or for NZ an untiled copy."""
        raw = self.allocation.read(0, self.allocation.size)
        if self.tiles is None:
            return self.host
        # torch.save reads as many bytes as the NZ storage has, so the copy has room for them.
        room = np.zeros(raw.size, np.uint8)
        plain = room[: self.tiles.dtype.nbytes(self.tiles.numel)]
        codes = Layout.of(self.tiles).read(raw, self.tiles.dtype)
        plain.view(codes.dtype).reshape(codes.shape)[...] = codes
        return torch.from_numpy(plain).untyped_storage()

    def writable(self, start: int, stop: int) -> torch.UntypedStorage:
        """Return the storage on the CPU, with these bytes noted as a host write for the trace."""
        self.allocation.host_view(start, stop)
        return self.host

    def write_tiled(self, plain: "StorageBlock") -> None:
        """Fill this NZ storage with the row-major values at the start of `plain`."""
        assert self.tiles is not None
        dtype, shape = self.tiles.dtype, self.tiles.shape
        codes = plain.allocation.read(0, dtype.nbytes(prod(shape))).view(dtype.code_type)
        tiled = Layout.of(self.tiles).write(
            codes.reshape(shape), dtype, prod(self.tiles.storage_shape)
        )
        self.allocation.host_write(0, tiled)

    def write_copy(self, source: "StorageBlock") -> None:
        """Fill this storage with the bytes of another of the same size, as they lie in GM."""
        origin = source.allocation
        self.allocation.host_write(0, origin.read(0, origin.size), origin.unwritten)
        self.transposed_as_bytes = source.transposed_as_bytes


def block_of(holder: torch.Tensor | torch.UntypedStorage) -> StorageBlock:
    """Return the block of an npu tensor or storage."""
    storage = holder.untyped_storage() if isinstance(holder, torch.Tensor) else holder
    block: StorageBlock | None = getattr(storage, "davsim_block", None)
    if block is None:
        raise not_modelled("npu memory that no tensor factory made, such as a slice of a storage")
    return block


def reclaim() -> None:
    """Free the GM of the storages that are gone."""
    with suppress(IndexError):  # The queue is empty.
        while True:
            device, allocation = _unreferenced.popleft()
            device.free(allocation)
            _count(device, -align(allocation.size, _SIZE_GRANULE))


def bytes_held() -> int:
    """Return the GM that torch's storages take on the card, from a running total."""
    reclaim()
    return _bytes_held.get(session.device(), 0)


def _count(device: Device, change: int) -> None:
    with _counting:
        _bytes_held[device] = _bytes_held.get(device, 0) + change


def new_storage(size: int) -> torch.UntypedStorage:
    """Return an npu storage in fresh GM."""
    reclaim()
    device = session.device()
    try:
        allocation = device.allocate(size)
    except InputError as error:
        raise torch.OutOfMemoryError(f"NPU out of memory: {error}") from None
    _count(device, align(size, _SIZE_GRANULE))
    data = allocation.check(0, size)
    block = StorageBlock(device, allocation, torch.from_numpy(data).untyped_storage())
    weakref.finalize(block, _unreferenced.append, (device, allocation)).atexit = False
    storage = torch._C._construct_storage_from_data_pointer(
        data.ctypes.data, torch.device("npu", 0), size
    )
    vars(storage)["davsim_block"] = block
    return cast(torch.UntypedStorage, storage)


def resized_copy(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    """Return a new storage of `size` bytes that starts with the bytes of this one."""
    old = block_of(storage)
    if old.tiles:
        raise not_modelled("resizing an NZ storage")
    copy = new_storage(size)
    new, kept = block_of(copy), min(size, old.allocation.size)
    new.tag = old.tag
    new.allocation.host_write(
        0, old.allocation.read(0, kept), old.allocation.unwritten.within(0, kept)
    )
    return copy


def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    """Move a storage to an allocation of another size. Its views follow."""
    if not STORAGES_CAN_MOVE:
        raise not_modelled(
            f"resizing an npu storage, or growing a tensor that has views, on torch "
            f"{torch.__version__}; it needs torch 2.12 or later"
        )
    replacement = resized_copy(storage, size)
    new = block_of(replacement)
    # An exchange of pointers needs one side to be empty.
    for other in (new_storage(0), replacement):
        storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
    vars(storage)["davsim_block"] = new
    return storage


def span(shape: Shape, strides: Shape) -> int:
    """Count the elements from a view's first to its last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)


def bind(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Shape, strides: Shape
) -> torch.Tensor:
    """Point a tensor at a storage. The CPU's kernel does it, since it touches only metadata."""
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(CPU_KERNELS, tensor, storage, offset, shape, strides)
    return tensor


def empty(shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> torch.Tensor:
    """Return a tensor in fresh GM, with the base tag of its rank."""
    strides = row_major(tuple(max(size, 1) for size in shape)) if strides is None else strides
    storage = new_storage(span(shape, strides) * dtype.itemsize)
    block_of(storage).tag = _TAG_OF_RANK.get(len(shape), Format.ND)
    return bind(torch._C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)


def empty_nz(
    shape: Shape, dtype: torch.dtype, tag: Format, storage_shape: Shape | None = None
) -> torch.Tensor:
    """Return a contiguous tensor in fresh NZ storage, by default with the C0 that the tag names."""
    tiles = Descriptor.of(_WORDS[dtype.itemsize], shape).as_nz(tag)
    tiles = tiles.replace(storage_shape=storage_shape or tiles.storage_shape)
    storage = new_storage(prod(tiles.storage_shape) * dtype.itemsize)
    block = block_of(storage)
    block.tag, block.tiles = tag, tiles
    return bind(torch._C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, tiles.strides)


def on_host(tensor: torch.Tensor, *, write: bool = False) -> torch.Tensor:
    """Return the same view on the CPU. It shares the tensor's bytes, unless those are NZ."""
    block = block_of(tensor)
    offset, shape, strides = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    start = offset * tensor.itemsize if tensor.numel() else 0
    stop = start + span(shape, strides) * tensor.itemsize
    if stop > block.allocation.size:
        raise RuntimeError(
            f"the tensor reaches byte {stop} of a storage of {block.allocation.size} bytes"
        )
    if write:
        storage = block.writable(start, stop)
    elif block.tiles:
        storage = block.readable()
    else:
        block.allocation.read(start, stop)  # Gives the bytes that were never written their pattern.
        storage = block.host
    twin = bind(torch.empty(0, dtype=tensor.dtype, device="cpu"), storage, offset, shape, strides)
    torch._C._set_conj(twin, tensor.is_conj())
    torch._C._set_neg(twin, tensor.is_neg())
    return twin
