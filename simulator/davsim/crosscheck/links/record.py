"""A call as links see it, whether it comes from a dump, a trace or a running program."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from davsim.model import Bytes, Descriptor, DType
from davsim.runtime import Call, Link, Op, Part
from davsim.trace import digest


@dataclass(frozen=True)
class Placed:
    """A tensor's storage in GM. `load` gives it from its first byte."""

    address: int | None
    load: Callable[[], Bytes]


@dataclass(frozen=True)
class PartBytes:
    """The bytes of one part, as a call found them or left them."""

    name: str
    part: Part
    dtype: DType
    address: int | None
    size: int
    sha256: str
    load: Callable[[], Bytes | None]
    """Gives None once the bytes are no longer kept."""


@dataclass(frozen=True, kw_only=True)
class LinkedCall:
    """The parts that one call reads and writes, and the addresses that it overwrites."""

    label: str
    reads: tuple[PartBytes, ...] = ()
    writes: tuple[PartBytes, ...] = ()
    overwrites: tuple[range, ...] = ()
    """The addresses of all its outputs. What lay there has been updated properly."""
    own: tuple[Link, ...] = ()
    """What its op finds in the inputs' bytes alone."""


def linked_call(
    label: str,
    op: Op,
    call: Call,
    parts: Mapping[str, Part],
    tensors: Mapping[str, Placed],
    overwrites: Iterable[range],
    identify: Callable[[Bytes], str] = digest,
) -> LinkedCall:
    """Describe a call for the links, with a digest of each of its `parts`.

    `tensors` has the inputs as the call found them, and the outputs as it left them.
    """
    found = [
        _part_bytes(name, part, call.tensors[name], tensors[name], identify)
        for name, part in parts.items()
        if name in tensors
    ]
    reads = tuple(each for each in found if not op.writes(each.name))
    data = {each.name: each.load() for each in reads}
    return LinkedCall(
        label=label,
        reads=reads,
        writes=tuple(each for each in found if op.writes(each.name)),
        overwrites=tuple(overwrites),
        own=tuple(op.misread(call, {name: d for name, d in data.items() if d is not None})),
    )


def output_spans(
    outputs: Iterable[str], views: Mapping[str, Descriptor], placed: Mapping[str, Placed]
) -> Iterator[range]:
    """Yield the addresses that each output's view reaches, where its address is known."""
    for name in outputs:
        address = placed[name].address if name in placed else None
        if address is not None:
            span = extent(views[name])
            yield range(address + span.start, address + span.stop)


def extent(tensor: Descriptor) -> range:
    """Return the bytes of a storage that a view reaches. A tiled view reaches to its end."""
    if tensor.format.private:
        return range(tensor.byte_offset, tensor.nbytes)
    reach = tensor.reach
    return range(reach.start * tensor.dtype.bits // 8, tensor.dtype.nbytes(reach.stop))


@dataclass(frozen=True)
class _Slice:
    """Loads a range of a storage. Unlike a closure, it can be pickled."""

    load: Callable[[], Bytes]
    span: range

    def __call__(self) -> Bytes:
        return self.load()[self.span.start : self.span.stop]


def _part_bytes(
    name: str, part: Part, tensor: Descriptor, placed: Placed, identify: Callable[[Bytes], str]
) -> PartBytes:
    """Describe the bytes that a part's view reaches, with their digest."""
    span = extent(tensor)
    load = _Slice(placed.load, span)
    data = load()
    address = None if placed.address is None else placed.address + span.start
    return PartBytes(name, part, tensor.dtype, address, data.size, identify(data), load)
