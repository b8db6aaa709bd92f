"""Maps bytes, addresses and indices to each other, and follows a byte back to its origin."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from davsim.crosscheck.history import HOST, History, Place, TracedTensor
from davsim.model import (
    Array,
    DavsimError,
    Descriptor,
    InputError,
    Layout,
    Ranges,
    Shape,
    codes_at,
    decode,
    parse_shape,
)
from davsim.trace import Trace


class Hop(msgspec.Struct, frozen=True, kw_only=True):
    """One byte of one tensor, and the last write to it. All of that is None if there was none."""

    tensor: str
    byte: int
    elements: tuple[Shape | None, ...] | None
    """The index of each element in the byte, low nibble first; None for padding."""
    step: int | None = None
    kernel: str | None = None
    """`host` for a copy from the host."""
    core: int | None = None
    thread: int | None = None


class Location(Hop, frozen=True, kw_only=True):
    """What `locate` found: a byte, the elements in it, and the writes that brought it there."""

    descriptor: Descriptor
    address: int | None
    nibble: int | None
    """For an index into a 4-bit tensor: 0 for the low one."""
    codes: tuple[int, ...] | None
    values: tuple[str, ...] | None
    never_written: bool
    trail: tuple[Hop, ...]
    """The bytes that this one was copied from, the latest first."""
    origin: Hop | None
    """The end of the trail, when that is an input which the host wrote."""


def locate(
    trace: Trace | Path | str,
    name: str | None = None,
    *,
    byte: int | None = None,
    index: Iterable[int] | str | None = None,
    address: int | None = None,
) -> Location:
    """Find a byte or an element in a trace, and who wrote it.

    Give a byte of the storage, a logical index, or a GM address, which needs no name.
    """
    if [byte, index, address].count(None) != 2:
        raise InputError("give exactly one of --byte, --index and --address")
    history = History(trace)
    tensor = _tensor_at(history, address) if name is None else history.find(name)
    state, bits, base = tensor.state, tensor.descriptor.dtype.bits, history.address(tensor)
    if state.sha256 is None or base is None:
        raise InputError(f"{tensor.label} has no bytes: its call did not run")
    nibble = None
    if index is not None:
        element = _element(tensor, parse_shape(index))
        byte, nibble = element * bits // 8, element % 2 if bits == 4 else None
    at = byte if byte is not None else (address or 0) - base
    if not 0 <= at < state.size:
        raise InputError(
            f"byte {at} is outside {tensor.label}, which has {state.size} bytes from {base:#x}"
        )
    first, *trail = _hops(history, tensor, at)
    codes = values = None
    if not history.trace.header.digest_only:
        dtype = tensor.descriptor.dtype
        found = codes_at(history.storage(tensor), _elements_in(at, bits), dtype)
        codes = tuple(int.from_bytes(code.tobytes(), "little") for code in found)
        values = tuple(map(str, decode(found, dtype).tolist()))
    last = (first, *trail)[-1]
    return Location(
        **msgspec.structs.asdict(first),
        descriptor=tensor.descriptor,
        address=base + at,
        nibble=nibble,
        codes=codes,
        values=values,
        never_written=bool(Ranges.from_runs(state.unwritten).within(at, at + 1)),
        trail=tuple(trail),
        origin=last if last.kernel == HOST else None,
    )


def _tensor_at(history: History, address: int | None) -> TracedTensor:
    if address is None:
        raise InputError("name a tensor; only --address can do without")
    for tensor in reversed(history.tensors):
        base = history.address(tensor)
        if tensor.state.sha256 and base is not None and 0 <= address - base < tensor.state.size:
            return tensor
    raise InputError(f"no tensor in {history.trace.path} holds address {address:#x}")


def _element(tensor: TracedTensor, index: Shape) -> int:
    shape = tensor.descriptor.shape
    if len(index) != len(shape) or not all(0 <= i < n for i, n in zip(index, shape, strict=True)):
        raise InputError(f"index {list(index)} is outside {tensor.label}, of shape {list(shape)}")
    return int(Layout.of(tensor.descriptor).elements(index))


def _elements_in(byte: int, bits: int) -> Array:
    return np.arange(max(1, 8 // bits)) + byte * 8 // bits


def _hop(name: str, tensor: Descriptor, byte: int) -> Hop:
    try:
        indices, real = Layout.of(tensor).indices(_elements_in(byte, tensor.dtype.bits))
    except DavsimError:  # The writer is known even where the layout is not.
        return Hop(tensor=name, byte=byte, elements=None)
    elements = (
        tuple(i) if is_real else None for i, is_real in zip(indices.tolist(), real, strict=True)
    )
    return Hop(tensor=name, byte=byte, elements=tuple(elements))


def _hops(history: History, tensor: TracedTensor, byte: int) -> Iterator[Hop]:
    hop = _hop(tensor.label, tensor.descriptor, byte)
    place: Place | None = tensor.state.allocation
    offset, before = tensor.state.offset + byte, tensor.step
    while found := next(history.last_writes(place, np.array([offset]), before), None):
        write, _, origin = found
        if Ranges.from_runs(write.unwritten).within(offset - write.start, offset - write.start + 1):
            break
        core, thread, source = (None if field is None else int(field[0]) for field in origin[1:])
        yield msgspec.structs.replace(
            hop, step=write.step, kernel=write.kernel, core=core, thread=thread
        )
        if write.call is None or source is None or source < 0:
            return
        read = write.call.launches[write.launch].reads[0]
        place, start = history.place_of(write.call, read)
        offset, before = start + source, write.step
        label = history.label(write.call, read.tensor)
        arguments = (each.descriptor for each in history.tensors if each.label == label)
        hop = _hop(label, next(arguments, read.descriptor), read.offset + source)
    yield hop
