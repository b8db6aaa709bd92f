"""Allocation, copies and fills. The shim moves host bytes only once a range is approved here."""

from enum import IntEnum

from davsim import Allocation, Bytes, Device, InputError, align

from .blocks import MallocBlock, MallocBlocks
from .diagnostics import (
    INVALID_PARAM,
    RT_MEMORY_ALLOCATION,
    RT_PARAM_INVALID,
    Failure,
    Handlers,
    Log,
    null_argument,
)
from .streams import BlockAccess, Streams

_SIZE_GRANULE = 32
_COPY_KINDS = range(6)
_RESET = "aclrtResetDevice"


class Work(IntEnum):
    """What is left for the shim to do."""

    NOTHING = 0
    ON_HOST = 1
    UPLOAD = 2
    DOWNLOAD = 3


class Memory:
    """The device and host memory of a program."""

    def __init__(self, device: Device, streams: Streams, log: Log, window: Bytes) -> None:
        self._device, self._streams, self._log, self._window = device, streams, log, window
        self._blocks = MallocBlocks()
        streams.on_reset = self._release_all

    def handlers(self) -> Handlers:
        return {
            "aclrtMalloc": self._malloc,
            "aclrtMallocHost": self._malloc_host,
            "aclrtFree": self._free,
            "aclrtFreeHost": self._free_host,
            "aclrtMemcpy": self._copy,
            "aclrtMemcpyAsync": self._copy,
            "aclrtMemset": self._fill,
            "aclrtMemsetAsync": self._fill,
            "upload": self._upload,
            "download": self._download,
            "forgetFreed": self._forget_freed,
        }

    def on_device(self, pointer: int) -> tuple[MallocBlock, Allocation] | None:
        block = self._blocks.find(pointer)
        if block and block.allocation and pointer >= block.address:
            return block, block.allocation
        return None

    def warn_of_padding(self, block: MallocBlock, start: int, stop: int, who: str) -> None:
        if stop > block.size:
            self._log.warn(
                "overrun",
                f"overrun: {who} covers bytes [{start}, {stop}) of {block}; that works only "
                f"because the size is rounded up to a multiple of {_SIZE_GRANULE}",
                "allocate at least as many bytes as are used",
            )

    def _malloc(self, address: int, size: int, guard: int) -> None:
        _require_size(size)
        self._streams.context()
        _require_room(address, size)
        try:
            allocation = self._device.allocate(align(size, _SIZE_GRANULE))
        except InputError as error:
            raise Failure(RT_MEMORY_ALLOCATION, "out-of-memory", str(error)) from None
        reserved = range(address - guard, address + size + guard)
        self._blocks.add(MallocBlock(address, size, reserved, allocation))

    def _malloc_host(self, address: int, size: int) -> None:
        _require_size(size)
        _require_room(address, size)
        self._blocks.add(MallocBlock(address, size, range(address, address + size)))

    def _free(self, pointer: int) -> None:
        block = self._to_free(pointer, on_device=True)
        if block.freed_by and block.freed_by != _RESET:
            raise Failure(RT_PARAM_INVALID, "double-free", f"double free: {block} was freed before")
        self._release(block, self._log.function)

    def _free_host(self, pointer: int) -> None:
        self._blocks.remove(self._to_free(pointer, on_device=False))

    def _to_free(self, pointer: int, on_device: bool) -> MallocBlock:
        if not pointer:
            raise null_argument("the pointer")
        block = self._blocks.find(pointer)
        if block is None or (block.allocation is not None) != on_device:
            source = "aclrtMalloc" if on_device else "aclrtMallocHost"
            message = f"{pointer:#x} is not live memory from {source}"
            raise Failure(RT_PARAM_INVALID, "invalid-free", message)
        if pointer != block.address:
            message = f"{pointer:#x} is byte {pointer - block.address} of {block}"
            raise Failure(RT_PARAM_INVALID, "invalid-free", message, "free the whole allocation")
        if not block.freed_by:
            self._streams.perform(None, BlockAccess(block, 0, block.size, writes=True))
        return block

    def _release(self, block: MallocBlock, function: str) -> None:
        if block.allocation and not block.freed_by:
            self._device.free(block.allocation)
        block.freed_by = function

    def _release_all(self) -> None:
        for block in self._blocks:
            if block.allocation and not block.freed_by:
                self._release(block, _RESET)

    def _forget_freed(self) -> list[int]:
        freed = [block for block in self._blocks if block.freed_by]
        for block in freed:
            self._blocks.remove(block)
        return [n for block in freed for n in (block.reserved.start, len(block.reserved))]

    def _copy(
        self, dst: int, limit: int, src: int, size: int, kind: int, stream: int | None = None
    ) -> Work:
        if not size:
            return Work.NOTHING
        if not (dst and src):
            raise null_argument("src" if dst else "dst")
        if kind not in _COPY_KINDS:
            raise Failure(INVALID_PARAM, "copy-kind", f"kind is {kind}; it must be 0 to 5")
        _require_limit("destMax", limit, size)
        if dst == src:
            return Work.NOTHING
        self._approve(stream, size, src=src, dst=dst)
        source, target = self._place(src), self._place(dst)
        if source is None:
            return Work.UPLOAD if target else Work.ON_HOST
        allocation, start = source
        unwritten = allocation.unwritten_in(start, start + size)
        if unwritten:
            self._log.warn(
                "never-written",
                f"{unwritten.size} of the {size} bytes copied were never written, so on a card "
                f"they are arbitrary; the first is byte {start + unwritten.edges[0]} of "
                f"{self._blocks.find(src)}",
                "write the memory first, or copy only the bytes that were written",
            )
        if target is None:
            return Work.DOWNLOAD
        target[0].host_write(target[1], allocation.read(start, start + size), unwritten)
        return Work.NOTHING

    def _fill(self, dst: int, limit: int, value: int, size: int, stream: int | None = None) -> Work:
        if not dst:
            raise null_argument("devPtr")
        if not size:
            return Work.NOTHING
        _require_limit("maxCount", limit, size)
        self._approve(stream, size, dst=dst)
        target = self._place(dst)
        if target is None:
            return Work.ON_HOST
        allocation, start = target
        allocation.host_view(start, start + size)[:] = value & 0xFF
        return Work.NOTHING

    def _approve(self, handle: int | None, size: int, **pointers: int) -> None:
        """Check a copy's ends against their blocks and against queued work."""
        stream = None if handle is None else self._streams.stream(handle)
        accesses = []
        for name, pointer in pointers.items():
            block = self._blocks.find(pointer)
            if block is None:
                continue
            start = pointer - block.address
            violation = block.violation(start, start + size, name)
            if violation:
                raise violation
            if block.allocation:
                self._streams.context()
            self.warn_of_padding(block, start, start + size, name)
            accesses.append(BlockAccess(block, start, start + size, writes=name == "dst"))
            if name == "dst":
                block.tiled.pop(start, None)
        self._streams.perform(stream, *accesses)

    def _place(self, pointer: int) -> tuple[Allocation, int] | None:
        found = self.on_device(pointer)
        return (found[1], pointer - found[0].address) if found else None

    def _approved(self, pointer: int) -> tuple[Allocation, int]:
        place = self._place(pointer)
        if place is None or place[0].freed:
            message = "use after free: another thread freed the memory during this copy"
            raise Failure(RT_PARAM_INVALID, "use-after-free", message)
        return place

    def _upload(self, dst: int, size: int) -> None:
        allocation, start = self._approved(dst)
        allocation.host_write(start, self._window[:size])

    def _download(self, src: int, size: int) -> None:
        allocation, start = self._approved(src)
        self._window[:size] = allocation.read(start, start + size)


def _require_size(size: int) -> None:
    if not size:
        raise Failure(INVALID_PARAM, "zero-size", "size is 0", "allocate only for a size above 0")


def _require_room(address: int, size: int) -> None:
    if not address:
        message = f"this process has no room for {size} bytes"
        raise Failure(RT_MEMORY_ALLOCATION, "out-of-memory", message)


def _require_limit(name: str, limit: int, size: int) -> None:
    if size > limit:
        message = f"count is {size}, and {name} is only {limit}"
        raise Failure(RT_PARAM_INVALID, "count-above-limit", message)
