"""Global memory (GM): allocations that know their bounds and which bytes were never written."""

import mmap
import weakref
from contextlib import suppress

import numpy as np

from .arith import Bytes, align
from .errors import Fault, InputError
from .ranges import Ranges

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
        self.unwritten = Ranges.span(0, size)
        """The bytes that nobody wrote, or that were copied from such bytes."""
        self.blank = self.unwritten
        """The part of `unwritten` that has no content of its own, and reads as the pattern."""
        self.host_written = Ranges()
        """The bytes changed outside a launch, until a trace records them."""
        self._buffer: Bytes | None = _reserve(size) if buffer is None else buffer

    @property
    def freed(self) -> bool:
        return self._buffer is None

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
        self.blank = self.blank.removing(start, stop)
        self.unwritten = self.unwritten.spliced(start, stop, unwritten)
        return data

    def update(self, start: int, stop: int, unwritten: Ranges, who: str = "the host") -> Bytes:
        """Like `overwrite`, for a caller that leaves some of the bytes as they are."""
        self._filled(start, stop, who)
        return self.overwrite(start, stop, unwritten, who)

    def host_write(self, start: int, data: Bytes, unwritten: Ranges | None = None) -> None:
        """Copy bytes in from the host. Those in `unwritten` still count as never written."""
        stop = start + data.size
        self.overwrite(start, stop, unwritten or Ranges())[:] = data
        self.host_written = self.host_written.adding(start, stop)

    def host_view(self, start: int, stop: int) -> Bytes:
        """A view that the host is about to change. Ask again after each launch that uses it."""
        data = self.update(start, stop, Ranges())
        self.host_written = self.host_written.adding(start, stop)
        return data

    def release(self) -> None:
        self._buffer = None

    def _filled(self, start: int, stop: int, who: str) -> Bytes:
        data = self.check(start, stop, who)
        for low, high in self.blank.within(start, stop):
            data[low:high] = NEVER_WRITTEN
        return data


class GlobalMemory:
    """Hands out addresses that depend only on the order of requests, and never reuses one.

    An allocation that nothing refers to any more gives its room back by itself.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._next_id, self._next_address = 0, _FIRST_ADDRESS
        self._live: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
        self._used_at_most = 0
        self._spares: dict[int, Bytes] = {}

    @property
    def allocations(self) -> list[Allocation]:
        return list(self._live.values())

    @property
    def used(self) -> int:
        return sum(align(allocation.size, _SIZE_GRANULE) for allocation in self.allocations)

    def allocate(self, size: int) -> Allocation:
        if size < 0:
            raise InputError(f"cannot allocate {size} bytes")
        reserved = align(size, _SIZE_GRANULE)
        if self._used_at_most + reserved > self.capacity:
            self._used_at_most = self.used
            if (left := self.capacity - self._used_at_most) < reserved:
                raise InputError(
                    f"out of GM: {size} bytes wanted, and {left} of {self.capacity} are left"
                )
        allocation = Allocation(self._next_id, self._next_address, size, self._recycled(size))
        self._live[allocation.id] = allocation
        self._used_at_most += reserved
        self._next_id += 1
        # The gap keeps a pointer just past one allocation out of the next.
        self._next_address += align(size + 1, _ADDRESS_ALIGNMENT)
        return allocation

    def free(self, allocation: Allocation) -> None:
        if allocation.freed:
            raise Fault(f"allocation {allocation.id} at {allocation.address:#x} is freed twice")
        allocation.release()
        self._live.pop(allocation.id, None)

    def _recycled(self, size: int) -> Bytes | None:
        """Fresh pages cost as much as a copy into them, and a model's weights repeat in size."""
        if size < _RECYCLED_SIZES.start:
            return None
        if (buffer := self._spares.pop(size, None)) is None:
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
