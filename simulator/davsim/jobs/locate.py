"""Maps bytes, addresses and indices to each other, and follows a byte back to its origin."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec
import numpy as np

from davsim.crosscheck.history import HOST, History, Place, TracedTensor
from davsim.crosscheck.rebuilt import Options
from davsim.crosscheck.runs.dumps import by_parameter, dump_options, named_in
from davsim.model import (
    Array,
    Bytes,
    DavsimError,
    Descriptor,
    DType,
    InputError,
    Layout,
    Ranges,
    Shape,
    Soc,
    codes_at,
    decode,
    parse_shape,
    tensor_named,
)
from davsim.trace import RECORDS_FILE, DamagedTrace, Trace

_AnyHop = TypeVar("_AnyHop", bound="Hop")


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
    from_dump: bool = False
    """The values are a dump's, and the writers are those of the model's run of that one call."""
    assumptions: tuple[str, ...] = ()
    """What that run takes for granted."""


def locate(
    trace: Trace | Path | str,
    name: str | None = None,
    *,
    byte: int | None = None,
    index: Iterable[int] | str | None = None,
    address: int | None = None,
    soc: Soc | str | None = None,
    op: str | None = None,
    given: Mapping[str, str] | None = None,
) -> Location:
    """Find a byte or an element in a trace or a dump folder, and who wrote it.

    Give a byte of the storage, a logical index, or a GM address, which in a trace needs no name.
    `soc`, `op` and `given` are for a dump, as in `verify`.
    """
    if [byte, index, address].count(None) != 2:
        raise InputError("give exactly one of --byte, --index and --address")
    if not isinstance(trace, Trace) and _is_dump(Path(trace)):
        return _in_dump(Path(trace), name, byte, index, address, dump_options(soc, op, given))
    history = History(trace)
    if soc or op or given:
        raise InputError("a trace describes its calls: leave out --soc, --op and --given")
    tensor = _tensor_at(history, address) if name is None else history.find(name)
    return _in_trace(history, tensor, byte, index, address)


def _is_dump(path: Path) -> bool:
    return path.is_dir() and not (path / RECORDS_FILE).exists()


def _in_dump(
    folder: Path,
    name: str | None,
    byte: int | None,
    index: Iterable[int] | str | None,
    address: int | None,
    options: Options,
) -> Location:
    """The model runs the call again to find the writer. The values and the address are dumped."""
    call, bare = named_in(folder, name)
    rebuilt, run, _ = call.rerun(options)
    tensors = by_parameter(rebuilt)
    parameters = {each.name: parameter for parameter, each in tensors.items()}
    parameter = parameters.get(bare) or tensor_named(bare, tensors, f"call {call.number}")
    stored, descriptor = tensors[parameter], run.outcome.call.tensors[parameter]
    start = rebuilt.dumped.start_of(descriptor)
    base = stored.address - start if stored.address else None
    if address is not None:
        if base is None:
            raise InputError(f"the dump has no address for {parameter}: give --byte or --index")
        byte = address - base
    with TemporaryDirectory() as scratch:
        rebuilt.run(Path(scratch, "trace"))
        history = History(Path(scratch, "trace"))
        found = _in_trace(history, history.find(parameter), byte, index, None)
    storage = np.pad(stored.payload(), (start, 0)) if start else stored.payload()
    codes = values = None
    if start <= found.byte < storage.size:
        codes, values = _contents(storage, found.byte, descriptor.dtype)
    return msgspec.structs.replace(
        _as_dumped(found, call.number),
        address=None if base is None else base + found.byte,
        codes=codes,
        values=values,
        trail=tuple(_as_dumped(hop, call.number) for hop in found.trail),
        origin=found.origin and _as_dumped(found.origin, call.number),
        from_dump=True,
        assumptions=tuple(rebuilt.assumptions),
    )


def _as_dumped(hop: _AnyHop, number: int) -> _AnyHop:
    """A dump has no steps, and does not say who wrote a call's inputs."""
    kernel = None if hop.kernel == HOST else hop.kernel
    return msgspec.structs.replace(hop, tensor=f"{number}:{hop.tensor}", step=None, kernel=kernel)


def _contents(storage: Bytes, byte: int, dtype: DType) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The codes and the values of the elements in a byte."""
    found = codes_at(storage, _elements_in(byte, dtype.bits), dtype)
    codes = tuple(int.from_bytes(code.tobytes(), "little") for code in found)
    return codes, tuple(map(str, decode(found, dtype).tolist()))


def _in_trace(
    history: History,
    tensor: TracedTensor,
    byte: int | None,
    index: Iterable[int] | str | None,
    address: int | None,
) -> Location:
    state, bits, base = tensor.state, tensor.descriptor.dtype.bits, history.address(tensor)
    if state.sha256 is None or base is None:
        raise InputError(f"{tensor.label} has no bytes: its call did not run")
    nibble = None
    if index is not None:
        element = _element(tensor, parse_shape(index))
        byte = element * bits // 8
        if bits == 4:
            nibble = element % 2
    at = byte if byte is not None else (address or 0) - base
    if not 0 <= at < state.size:
        raise InputError(
            f"byte {at} is outside {tensor.label}, which has {state.size} bytes from {base:#x}"
        )
    first, *trail = _hops(history, tensor, at)
    codes = values = None
    if not history.trace.header.digest_only:
        codes, values = _contents(history.storage(tensor), at, tensor.descriptor.dtype)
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
    while True:
        found = next(history.last_writes(place, np.array([offset]), before), None)
        if found is None:
            break
        write, _, origin = found
        if Ranges.from_runs(write.unwritten).within(offset - write.start, offset - write.start + 1):
            break
        core, thread, source = (None if field is None else int(field[0]) for field in origin[1:])
        yield msgspec.structs.replace(
            hop, step=write.step, kernel=write.kernel, core=core, thread=thread
        )
        if write.call is None or source is None or source < 0:
            return
        reads = write.call.launches[write.launch].reads
        if not reads or reads[0].offset > history.trace.soc.gm_bytes:
            raise DamagedTrace(
                f"{history.trace.path}: the copy at step {write.step} reads nothing that is in GM"
            )
        read = reads[0]
        place, start = history.place_of(write.call, read)
        offset, before = start + source, write.step
        label = history.label(write.call, read.tensor)
        arguments = (
            each.descriptor for each in history.tensors_of(write.call) if each.label == label
        )
        hop = _hop(label, next(arguments, read.descriptor), read.offset + source)
    yield hop
