"""The pairs of expected and dumped calls that are found so far."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from davsim.files import DumpedCall

from ..expected import ExpectedCall
from ..verdict import Gap


class Pairs:
    """The pairs found so far. An expected call is known by its index in `calls`.

    An expected call may have one partner on each device. If it comes from a dump itself, it may
    have only one in all. Any further partner is recorded in `repeats`.
    """

    def __init__(self, calls: Sequence[ExpectedCall], dumped: Sequence[DumpedCall]) -> None:
        self.calls = calls
        self.expected_devices = _match_devices(calls, dumped)
        """Between two dumps: for each device of the actual one, that of the expected one."""
        self.partners: dict[int, list[DumpedCall]] = defaultdict(list)
        """By the index of the expected call."""
        self.on_device: dict[Path, set[int]] = defaultdict(set)
        """For each device of the dump, the expected calls that have a partner there."""
        self.repeats: list[Gap] = []
        self._paired_ids: set[int] = set()

    def add(self, index: int, dumped: DumpedCall) -> None:
        """Pair an expected call with a dumped one."""
        if not self.is_open_to(index, dumped.device):
            self.repeats.append(Gap(f"{dumped.label} repeats {self.calls[index].label}"))
        self.partners[index].append(dumped)
        self.on_device[dumped.device].add(index)
        self._paired_ids.update(map(id, (dumped, *dumped.kernels)))

    def is_taken(self, index: int) -> bool:
        """Whether an expected call has a partner on any device."""
        return index in self.partners

    def is_open_to(self, index: int, device: Path) -> bool:
        """Whether an expected call may still take a partner on this device."""
        if self.calls[index].source:
            return not self.is_taken(index)
        return index not in self.on_device[device]

    def device_of(self, index: int) -> Path | None:
        """Return the device of an expected call, or None if the call is not from a dump."""
        source = self.calls[index].source
        return source.device if source else None

    def devices_match(self, index: int, device: Path) -> bool:
        """Whether an expected call ran on the device that corresponds to this dumped one."""
        return self.device_of(index) == self.expected_devices.get(device)

    def needing_partner(self) -> list[int]:
        """Return the expected calls that have no partner, except those of a group."""
        every = enumerate(self.calls)
        return [index for index, call in every if not (self.is_taken(index) or call.group)]

    def has_paired(self, dumped: DumpedCall) -> bool:
        """Whether a dumped call, or one of its kernels, has a partner."""
        return any(id(each) in self._paired_ids for each in (dumped, *dumped.kernels))

    def unpaired(self, dumped: Iterable[DumpedCall]) -> list[DumpedCall]:
        """Return those of some dumped calls that have no partner."""
        return [each for each in dumped if id(each) not in self._paired_ids]


def _match_devices(
    expected: Sequence[ExpectedCall], dumped: Sequence[DumpedCall]
) -> dict[Path, Path]:
    """Map each device of the actual dump to one of the expected dump.

    Devices go by their order, or by their numbers if one dump has more of them.
    """
    ours = sorted({call.source.device for call in expected if call.source})
    theirs = sorted({call.device for call in dumped if call.files or call.kernels})
    if len(ours) == len(theirs):
        return dict(zip(theirs, ours, strict=True))
    by_number = {device.name: device for device in ours}
    return {device: by_number[device.name] for device in theirs if device.name in by_number}
