"""Predicted bytes, which can be read at a few offsets to try a guess, or built to prove it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from davsim.model import Array, Bytes, DType, Layout, map_blocks

from ..relayout import relayout

_UNITS_AT_ONCE = 1 << 18
_FEW_BYTES = 192


class LazyBytes(ABC):
    """A storage that is worked out only where it is read."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def at(self, offsets: Array) -> Bytes:
        """Work out the bytes at some offsets, which must be in range."""

    @abstractmethod
    def build(self) -> Bytes:
        """Work out all the bytes."""

    def codes(self, elements: Array, dtype: DType) -> Array:
        """Work out the codes of some elements."""
        if dtype.bits == 4:
            return np.asarray((self.at(elements // 2) >> (elements % 2 * 4)) & 15, np.uint8)
        width = dtype.bits // 8
        offsets = elements[:, None] * width + np.arange(width)
        return self.at(offsets.ravel()).view(dtype.code_type)

    @property
    def placed(self) -> "Moved | None":
        """The step that laid the elements out, which knows where the padding is."""
        return None


@dataclass(frozen=True)
class Stored(LazyBytes):
    """Bytes that are already there."""

    data: Bytes

    @property
    def size(self) -> int:
        return self.data.size

    def at(self, offsets: Array) -> Bytes:
        return self.data[offsets]

    def build(self) -> Bytes:
        return self.data


@dataclass(frozen=True)
class Moved(LazyBytes):
    """Elements read by one layout and written by another, over zeros or a background."""

    base: LazyBytes
    dtype: DType
    moves: tuple[tuple[Layout, Layout], ...]
    nbytes: int
    background: Bytes | None = None

    @property
    def size(self) -> int:
        return self.nbytes

    @property
    def placed(self) -> "Moved":
        return self

    def holds_data(self, offsets: Array) -> Array:
        """Say, for each of the one or two elements in these bytes, whether it is data."""
        return self._origins(offsets)[1]

    def at(self, offsets: Array) -> Bytes:
        origins, real = self._origins(offsets)
        under = np.uint8(0) if self.background is None else self.background[offsets]
        if self.dtype.bits != 4:
            width = self.dtype.bits // 8
            return np.where(real[0], self.base.at(origins[0] * width + offsets % width), under)
        halves = self.base.at((origins >> 1).ravel()).reshape(origins.shape)
        shifts = (origins & 1).astype(np.uint8) * np.uint8(4)
        first, second = (halves >> shifts) & np.uint8(15)
        low = np.where(real[0], first, under & 0x0F)
        high = np.where(real[1], second << np.uint8(4), under & 0xF0)
        return np.asarray(low | high, np.uint8)

    def build(self) -> Bytes:
        source, under = self.base.build(), self.background
        target = np.zeros(self.size, np.uint8) if under is None else under[: self.size].copy()
        for read, write in self.moves:
            relayout(source, read, target, write, self.dtype)
        return target

    def _origins(self, offsets: Array) -> tuple[Array, Array]:
        find = _remembered_origins if offsets.size <= _FEW_BYTES else _origins
        return find(self.moves, self.dtype.bits, offsets.astype(np.int64, copy=False).tobytes())


def _origins(moves: tuple[tuple[Layout, Layout], ...], bits: int, at: bytes) -> tuple[Array, Array]:
    """Find the base's element behind each element of some bytes, and whether there is one."""
    elements = np.frombuffer(at, np.int64) * 8 // bits + np.arange(2 if bits == 4 else 1)[:, None]
    origins, real = np.zeros_like(elements), np.zeros(elements.shape, bool)
    for read, write in moves:
        index, found = write.indices(elements)
        origins = np.where(found, read.elements(index), origins)
        real |= found
    return origins, real


# Every layout is tried at the same few bytes once for each packing fault.
_remembered_origins = lru_cache(maxsize=1024)(_origins)


@dataclass(frozen=True)
class Mapped(LazyBytes):
    """Each unit of `width` bytes turned into `new_width` bytes. What is left over stays."""

    base: LazyBytes
    convert: Callable[[Bytes, Array | slice], Array]
    """Takes the units, one to a row, and their numbers. Returns the new units."""
    width: int = 1
    new_width: int = 1

    @property
    def size(self) -> int:
        units, rest = divmod(self.base.size, self.width)
        return units * self.new_width + rest

    @property
    def placed(self) -> "Moved | None":
        return self.base.placed if self.width == self.new_width else None

    def at(self, offsets: Array) -> Bytes:
        count = self.base.size // self.width
        units, within = np.divmod(offsets, self.new_width)
        whole, found = units < count, np.empty(offsets.size, np.uint8)
        if not whole.all():
            found[~whole] = self.base.at(offsets[~whole] - self.size + self.base.size)
        units = units[whole]
        if units.size:
            rows = self.base.at((units[:, None] * self.width + np.arange(self.width)).ravel())
            found[whole] = self._rows(rows, units)[np.arange(units.size), within[whole]]
        return found

    def build(self) -> Bytes:
        source, target = self.base.build(), np.empty(self.size, np.uint8)
        count, step = source.size // self.width, _UNITS_AT_ONCE // self.width

        def convert(first: int) -> None:
            last = min(first + step, count)
            rows = self._rows(source[first * self.width : last * self.width], slice(first, last))
            target[first * self.new_width : last * self.new_width] = rows.reshape(-1)

        map_blocks(convert, range(0, count, step), source.size)
        target[count * self.new_width :] = source[count * self.width :]
        return target

    def _rows(self, units: Bytes, numbers: Array | slice) -> Bytes:
        converted = np.ascontiguousarray(self.convert(units.reshape(-1, self.width), numbers))
        return converted.view(np.uint8).reshape(-1, self.new_width)


def bytewise(change: Callable[[Bytes], Array]) -> Callable[[LazyBytes], LazyBytes]:
    """Turn a function of single bytes into a change of a lazy storage."""
    return lambda base: Mapped(base, lambda units, _: change(units))


@dataclass(frozen=True)
class Shifted(LazyBytes):
    """The base, later by some half bytes, with zeros where it does not reach."""

    base: LazyBytes
    nibbles: int
    nbytes: int

    @property
    def size(self) -> int:
        return self.nbytes

    @property
    def overlap(self) -> slice:
        """The bytes that come wholly from the base."""
        start = max(0, (self.nibbles + 1) // 2)
        return slice(start, max(start, min(self.size, self.base.size + self.nibbles // 2)))

    def at(self, offsets: Array) -> Bytes:
        def later(by: int) -> Bytes:
            inside = (offsets >= by) & (offsets - by < self.base.size)
            return np.asarray(self.base.at((offsets - by) * inside) * inside)

        return self._joined(later)

    def build(self) -> Bytes:
        source = self.base.build()

        def later(by: int) -> Bytes:
            target = np.zeros(self.size, np.uint8)
            part = source[max(0, -by) : max(0, self.size - by)]
            target[max(0, by) :][: part.size] = part
            return target

        return self._joined(later)

    def _joined(self, later: Callable[[int], Bytes]) -> Bytes:
        """Build each byte from the base, given a function that delays the base by whole bytes."""
        whole, half = divmod(self.nibbles, 2)
        high = later(whole)
        if half:
            low = later(whole + 1)
            high <<= 4
            low >>= 4
            high |= low
        return high
