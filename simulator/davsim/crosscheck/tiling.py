"""Compares the model's tiling with dumped tiling data, and with the keys that a binary has."""

from collections.abc import Collection, Iterable, Iterator

import msgspec

from davsim.files import DumpedCall, StoredTensor
from davsim.model import SOCS
from davsim.runtime import Kernel, Outcome
from davsim.trace import Tiling

_WORD_BYTES = 8
_BOOKKEEPING_BYTES = 8
"""The runtime keeps these at the end of a dynamic-shape kernel's tiling data."""


class TilingField(msgspec.Struct, frozen=True):
    """One number of a tiling, in the model and in a dump."""

    name: str
    expected: int
    actual: int | list[int] | None
    """For `tiling_key`, the keys that the kernel's binary has."""
    equal: bool | None
    """None when it was not judged, and then `reason` says why."""
    reason: str | None = None

    def unjudged(self, reason: str) -> "TilingField":
        """Return the field as not judged. An earlier reason is kept."""
        return msgspec.structs.replace(self, equal=None, reason=self.reason or reason)


def compare_tiling(kernel: Kernel | None, dumped: DumpedCall) -> tuple[TilingField, ...]:
    """Compare a kernel's tiling key and tiling fields with the dump, as far as it has them."""
    if kernel is None:
        return ()
    key = key_among(kernel.tiling, dumped.origin.tiling_keys)
    data = dumped.tensors("tiling")
    if not data or data[0].load is None:
        return key
    return (*key, *_compare_fields(kernel, data[0]))


def key_among(tiling: Tiling | None, keys: Collection[int]) -> tuple[TilingField, ...]:
    """Check that a binary has the model's tiling key. Gives no field if either is unknown."""
    key = (tiling or {}).get("tiling_key")
    if not keys or not isinstance(key, int):
        return ()
    return (TilingField("tiling_key", key, sorted(keys), key in keys),)


def on_any_soc(fields: Iterable[TilingField], outcome: Outcome) -> tuple[TilingField, ...]:
    """Mark as not judged the fields that would differ on a SoC with another number of cores."""
    by_core_count = {soc.vector_cores: soc for soc in SOCS.values()}
    varying = set()
    for soc in by_core_count.values():
        for other in outcome.op.prepare(outcome.call, soc).launches:
            differing = set(_words(other)) ^ set(_words(outcome.plan.launches[0]))
            varying |= {name for name, _, _ in differing}
    reason = "it depends on the core count; add --soc"
    return tuple(each.unjudged(reason) if each.name in varying else each for each in fields)


def _words(kernel: Kernel) -> Iterator[tuple[str, int, int | None]]:
    """Yield each number of a tiling: its name, its value, and its byte offset if it has one."""
    for name, value in (kernel.tiling or {}).items():
        start = kernel.tiling_offsets.get(name)
        if isinstance(value, int):
            yield name, value, start
            continue
        for index, item in enumerate(value):
            yield f"{name}[{index}]", item, None if start is None else start + index * _WORD_BYTES


def _compare_fields(kernel: Kernel, data: StoredTensor) -> Iterator[TilingField]:
    """Compare each number that has a byte offset with the dumped word at that offset."""
    words = data.payload()[:-_BOOKKEEPING_BYTES]
    for name, expected, start in _words(kernel):
        if start is None:
            continue
        word = words[start : start + _WORD_BYTES].tobytes()
        if len(word) < _WORD_BYTES:
            yield TilingField(name, expected, None, None, "the tiling data ends before it")
        else:
            actual = int.from_bytes(word, "little", signed=True)
            yield TilingField(name, expected, actual, actual == expected)
