"""Follows the links between the calls of a dump, device by device."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.files import DumpedCall, StoredTensor, open_file
from davsim.model import Bytes
from davsim.runtime import Link

from ..names import op_named, op_of
from ..rebuilt import RebuiltCall
from .follow import LinkFollower
from .record import LinkedCall, Placed, linked_call

_SAMPLE_BYTES = 4096


class Step(NamedTuple):
    """One dumped call as a step of its device's run. It can be pickled, and holds no file open."""

    device: Path
    time: int
    label: str
    linked: LinkedCall
    fingerprint: Hashable
    """Equal for calls of one op that have the same inputs. None if the op is not modelled."""


def step_of(dumped: DumpedCall, rebuilt: RebuiltCall | None) -> Step:
    """Make the step for a dumped call. `rebuilt` is its reading, if it has one."""
    fingerprint = None
    if op_named(dumped.name):
        inputs = [each for part in (dumped, *dumped.kernels[:1]) for each in part.sides()[0]]
        fingerprint = (op_of(dumped), *(_sample(each) for each in inputs if each.load))
    return Step(
        dumped.device, dumped.time, dumped.label, _linked_call(dumped, rebuilt), fingerprint
    )


def _sample(stored: StoredTensor) -> tuple[int, int]:
    """Return a tensor's size and a checksum of its first bytes, which is quicker than a digest."""
    return stored.size, zlib.crc32(stored.payload()[:_SAMPLE_BYTES].data)


def _linked_call(dumped: DumpedCall, rebuilt: RebuiltCall | None) -> LinkedCall:
    """Describe a dumped call for the links. Without a reading, only its writes are known."""
    label = Path(dumped.label).name
    written = [each for part in (dumped, *dumped.kernels) for each in part.sides()[1]]
    spans = [range(each.address, each.address + each.size) for each in written if each.address]
    if rebuilt is None:
        return LinkedCall(label=label, overwrites=tuple(spans))
    op, reading = rebuilt.op, rebuilt.rebuilt
    call = op.bind(reading.tensors, reading.attrs)
    parts = op.parts(call) if reading.parts is None else reading.parts
    stored = rebuilt.sources | dict(zip(reading.outputs, dumped.sides()[1], strict=False))
    tensors = {
        name: _placed(each, dumped.start_of(call.tensors[name]))
        for name, each in stored.items()
        if name in parts and each.load and not each.misshapen
    }
    views = dict(call.tensors)
    for name in reading.stand_ins:
        views[name] = views[name].as_dense(views[name].storage_shape)
    return linked_call(label, op, replace(call, tensors=views), parts, tensors, spans)


def _placed(stored: StoredTensor, start: int) -> Placed:
    """Locate the storage of a payload that begins at its byte `start`."""
    address = stored.address
    if address:
        address -= start
    return Placed(address, partial(_load_storage, stored.path, stored.name, start))


def _load_storage(path: Path, name: str, start: int) -> Bytes:
    """Read a payload from its file again, with zeros for the `start` bytes before it."""
    payload = open_file(path).tensor(name).payload()
    return np.pad(payload, (start, 0)) if start else payload


def follow_steps(steps: Iterable[Step]) -> dict[tuple[str, int], list[Link]]:
    """Follow each device's steps in time. Returns each call's links, by its label and time."""
    followers: dict[Path, LinkFollower] = defaultdict(LinkFollower)
    links = {}
    for step in sorted(steps, key=lambda step: step.time):
        links[step.label, step.time] = followers[step.device].follow(step.linked)
    return links


def incomplete_devices(steps: Iterable[Step]) -> Iterator[tuple[Path, str]]:
    """Yield each device that repeats some but not all calls of another, with the reason."""
    made: dict[Path, Counter[Hashable]] = defaultdict(Counter)
    for step in steps:
        if step.fingerprint is not None:
            made[step.device][step.fingerprint] += 1
    found: dict[Path, str] = {}
    for device, other in permutations(made, 2):
        if device.parent == other.parent and made[device] < made[other]:
            lacking = made[other].total() - made[device].total()
            reason = f"it repeats device {other.name}, but lacks {lacking:,} of its calls"
            found.setdefault(device, reason)
    yield from found.items()
