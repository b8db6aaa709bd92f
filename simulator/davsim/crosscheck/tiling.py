"""Holds a simulated tiling against dumped tiling data, and against the keys that a binary has."""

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
        return msgspec.structs.replace(self, equal=None, reason=self.reason or reason)


def compare_tiling(kernel: Kernel | None, dumped: DumpedCall) -> tuple[TilingField, ...]:
    """The fields that dumped tiling data has, and the key against those that the binary has."""
    if kernel is None:
        return ()
    key = key_among(kernel.tiling, dumped.origin.tiling_keys)
    data = next(iter(dumped.tensors("tiling")), None)
    return (*key, *_fields(kernel, data)) if data and data.load else key


def key_among(tiling: Tiling | None, keys: Collection[int]) -> tuple[TilingField, ...]:
    if keys and isinstance(key := (tiling or {}).get("tiling_key"), int):
        return (TilingField("tiling_key", key, sorted(keys), key in keys),)
    return ()


def on_any_soc(fields: Iterable[TilingField], outcome: Outcome) -> tuple[TilingField, ...]:
    """The same, but those that another part would tile otherwise are not judged."""
    varying = {
        name
        for soc in {soc.vector_cores: soc for soc in SOCS.values()}.values()
        for other in outcome.op.prepare(outcome.call, soc).launches
        for name, *_ in set(_words(other)) ^ set(_words(outcome.plan.launches[0]))
    }
    reason = "it depends on the core count; add --soc"
    return tuple(each.unjudged(reason) if each.name in varying else each for each in fields)


def _words(kernel: Kernel) -> Iterator[tuple[str, int, int | None]]:
    """Each number of the tiling: its name, its value, and its place in the tiling data if any."""
    for name, value in (kernel.tiling or {}).items():
        start = kernel.tiling_offsets.get(name)
        if isinstance(value, int):
            yield name, value, start
            continue
        for index, item in enumerate(value):
            yield f"{name}[{index}]", item, None if start is None else start + index * _WORD_BYTES


def _fields(kernel: Kernel, data: StoredTensor) -> Iterator[TilingField]:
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
