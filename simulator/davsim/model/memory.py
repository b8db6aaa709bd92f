"""Global memory (GM): allocations that know their bounds and which bytes were never written."""

import mmap
import weakref
from collections import deque
from contextlib import suppress
from threading import Lock

import numpy as np

from .arith import Bytes, align
from .errors import Fault, InputError
from .ranges import ChangingRanges, Ranges

NEVER_WRITTEN = 0xCD
"""What fresh memory reads as. On a device it is arbitrary."""

_FIRST_ADDRESS = 0x1000_0000_0000
_ADDRESS_ALIGNMENT = 512
_SIZE_GRANULE = 32
_POOL_BYTES = 1 << 32
_RECYCLED_SIZES = range(4 << 20, 256 << 20)


class Allocation:
    """One block of GM. Its pages cost nothing until they are touched."""

    def __init__(self, id: int, address: int, size: int, buffer: Bytes | None = None) -> None:
        self.id, self.address, self.size = id, address, size
        self._unwritten = ChangingRanges(0, size)
        self._blank = ChangingRanges(0, size)
        self._unfilled = ChangingRanges(0, size)
        """The blank bytes that nobody has read yet, so that the buffer lacks their pattern."""
        self._host_written = ChangingRanges()
        self._buffer: Bytes | None = _reserve(size) if buffer is None else buffer

    @property
    def freed(self) -> bool:
        """Whether the memory was given back. Any access is then a fault."""
        return self._buffer is None

    @property
    def unwritten(self) -> Ranges:
        """The bytes that nobody wrote, or that were copied from such bytes."""
        return self._unwritten.within(0, self.size)

    @property
    def blank(self) -> Ranges:
        """The part of `unwritten` that has no content of its own, and reads as the pattern."""
        return self._blank.within(0, self.size)

    @property
    def host_written(self) -> Ranges:
        """The bytes changed outside a launch, until a trace records them."""
        return self._host_written.within(0, self.size)

    @host_written.setter
    def host_written(self, ranges: Ranges) -> None:
        self._host_written.splice(0, self.size, ranges)

    def unwritten_in(self, start: int, stop: int) -> Ranges:
        """The same as `unwritten.within(start, stop)`, but quick in a pool with many ranges."""
        return self._unwritten.within(start, stop)

    def is_blank(self, start: int, stop: int) -> bool:
        """Whether all of `[start, stop)` is `blank`."""
        return self._blank.within(start, stop).size == stop - start

    def take_host_writes(self, start: int, stop: int) -> Ranges:
        """Remove the part of `host_written` in `[start, stop)`, and return it, from `start`."""
        written = self._host_written.within(start, stop)
        self._host_written.remove(start, stop)
        return written

    def check(self, start: int, stop: int, who: str = "the host") -> Bytes:
        """The bytes as they lie, or a fault that says who left the allocation."""
        if self._buffer is not None and 0 <= start <= stop <= self.size:
            return self._buffer[start:stop]
        problem = "was freed" if self.freed else f"has only {self.size} bytes"
        raise Fault(
            f"{who} accesses bytes [{start}, {stop}) of allocation {self.id} "
            f"at {self.address:#x}, which {problem}"
        )

    def read(self, start: int, stop: int, who: str = "the host") -> Bytes:
        """A read-only view, not a copy."""
        data = self._filled(start, stop, who)
        data.flags.writeable = False
        return data

    def overwrite(self, start: int, stop: int, unwritten: Ranges, who: str = "the host") -> Bytes:
        """A view for the caller to fill completely. `unwritten` counts from `start`."""
        data = self.check(start, stop, who)
        self._unfilled.remove(start, stop)
        self._blank.remove(start, stop)
        self._unwritten.splice(start, stop, unwritten)
        return data

    def update(self, start: int, stop: int, unwritten: Ranges, who: str = "the host") -> Bytes:
        """Like `overwrite`, for a caller that leaves some of the bytes as they are."""
        self._filled(start, stop, who)
        return self.overwrite(start, stop, unwritten, who)

    def host_write(self, start: int, data: Bytes, unwritten: Ranges | None = None) -> None:
        """Copy bytes in from the host. Those in `unwritten` still count as never written."""
        stop = start + data.size
        self.overwrite(start, stop, unwritten or Ranges())[:] = data
        self._host_written.add(start, stop)

    def host_view(self, start: int, stop: int) -> Bytes:
        """A view that the host is about to change. Ask again after each launch that uses it."""
        data = self.update(start, stop, Ranges())
        self._host_written.add(start, stop)
        return data

    def release(self) -> None:
        """Drop the bytes. Use `Device.free`, which also gives the room back."""
        self._buffer = None

    def _filled(self, start: int, stop: int, who: str) -> Bytes:
        data = self.check(start, stop, who)
        unfilled = self._unfilled.within(start, stop)
        for low, high in unfilled:
            data[low:high] = NEVER_WRITTEN
        if unfilled:
            self._unfilled.remove(start, stop)
        return data


class GlobalMemory:
    """Hands out addresses that depend only on the order of requests, and never reuses one.

    An allocation that nothing refers to any more gives its room back by itself.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._next_id, self._next_address = 0, _FIRST_ADDRESS
        self._live: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
        self._used = 0
        self._reserved: dict[int, int] = {}
        """By id, the bytes that each allocation adds to `_used`."""
        self._gone: deque[int] = deque()
        """Ids to take out of `_reserved`. The garbage collector may add one at any moment."""
        self._lock = Lock()
        self._spares: dict[int, Bytes] = {}

    @property
    def allocations(self) -> list[Allocation]:
        """The allocations that are in use, oldest first."""
        return list(self._live.values())

    @property
    def used(self) -> int:
        """The bytes that those allocations take."""
        with self._lock:
            while self._gone:
                self._used -= self._reserved.pop(self._gone.popleft(), 0)
            return self._used

    def allocate(self, size: int) -> Allocation:
        """Make an allocation. Raises `InputError` if GM has no room for it."""
        if size < 0:
            raise InputError(f"cannot allocate {size} bytes")
        reserved = align(size, _SIZE_GRANULE)
        left = self.capacity - self.used
        if left < reserved:
            raise InputError(
                f"out of GM: {size} bytes wanted, and {left} of {self.capacity} are left"
            )
        allocation = Allocation(self._next_id, self._next_address, size, self._recycled(size))
        self._live[allocation.id] = allocation
        with self._lock:
            self._reserved[allocation.id] = reserved
            self._used += reserved
        weakref.finalize(allocation, self._gone.append, allocation.id).atexit = False
        self._next_id += 1
        # The gap keeps a pointer just past one allocation out of the next.
        self._next_address += align(size + 1, _ADDRESS_ALIGNMENT)
        return allocation

    def free(self, allocation: Allocation) -> None:
        """Give an allocation's room back. Freeing it twice is a `Fault`."""
        if allocation.freed:
            raise Fault(f"allocation {allocation.id} at {allocation.address:#x} is freed twice")
        allocation.release()
        if self._live.get(allocation.id) is allocation:
            del self._live[allocation.id]
            self._gone.append(allocation.id)

    def _recycled(self, size: int) -> Bytes | None:
        """Return a buffer that is kept for reuse, or None if this size is not worth keeping.

        Fresh pages cost as much as a copy into them, and a model's weights repeat in size.
        """
        if size < _RECYCLED_SIZES.start:
            return None
        buffer = self._spares.pop(size, None)
        if buffer is None:
            self._spares.clear()  # So spares never add to the peak.
            if size not in _RECYCLED_SIZES:
                return None
            buffer = _reserve(size)
        # Every view keeps the lease alive, so bytes that a caller still holds are never reused.
        lease = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(lease, self._spares.__setitem__, size, buffer)
        return lease


def _reserve(size: int) -> Bytes:
    try:
        if size < _POOL_BYTES or not hasattr(mmap, "MAP_PRIVATE"):
            with suppress(MemoryError):
                return np.empty(size, np.uint8)
        # A pool may be larger than this machine's memory, so long as little of it is touched.
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_DENYWRITE") else 0)
        return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve), np.uint8)
    except (OSError, OverflowError, AttributeError):
        raise InputError(f"this machine cannot reserve {size} bytes of memory") from None
