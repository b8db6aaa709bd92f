"""Helps to pair the calls of a manifest. They have no order, so only inputs identify them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from davsim.compare import Expected
from davsim.compare.diagnosis.undo import undone
from davsim.compare.labels import contradiction
from davsim.files import DumpedCall, StoredTensor
from davsim.model import Descriptor
from davsim.trace import digest

from ..expected import ExpectedCall
from ..verdict import Gap


class InputRepair:
    """Finds the digests that a dumped call's inputs would have if known faults were undone."""

    def __init__(self, calls: Iterable[ExpectedCall]) -> None:
        self._known: set[str] = set()
        # A run with another layout has transposed inputs and is right. Its outputs tell it apart.
        self._inputs: dict[Hashable, dict[Descriptor, Expected]] = defaultdict(dict)
        for call in calls:
            self._known |= call.digests
            outputs = [each.descriptor for each in call.outputs.values()]
            formats = tuple((each.format.private, each.nbytes) for each in outputs)
            for position, each in enumerate(call.inputs.values()):
                self._inputs[formats, position, each.descriptor.nbytes][each.descriptor] = each

    def digests(self, dumped: DumpedCall) -> list[str]:
        """Return the repaired digest of each input, or none at all if one stays unknown."""
        inputs, outputs = dumped.sides()
        if not self._known or len(inputs) != len(dumped.input_digests):
            return []
        formats = tuple((bool(e.format and e.format.private), e.used_size) for e in outputs)
        found = []
        for position, (stored, own) in enumerate(zip(inputs, dumped.input_digests, strict=True)):
            tensors = self._inputs.get((formats, position, stored.used_size), {}).values()
            possible = _possible_digests(stored, own, tensors)
            known = next((each for each in possible if each in self._known), None)
            if not known:
                return []
            found.append(known)
        return found

    def first_digest(self, dumped: DumpedCall) -> list[str]:
        """Return only the first of `digests`, for inputs that belong to different calls."""
        return self.digests(dumped)[:1]


def _possible_digests(stored: StoredTensor, own: str, tensors: Iterable[Expected]) -> Iterator[str]:
    """Yield an input's `own` digest, and its digest after each known fault is undone.

    It is read as each of the expected `tensors` that its header does not contradict.
    """
    for tensor in tensors:
        if contradiction(tensor.descriptor, stored) is None:
            yield own
            data = stored.payload()[: stored.used_size]
            yield from map(digest, undone(tensor.name, tensor.descriptor, data))


def repeated_shards(
    pairs: Iterable[tuple[ExpectedCall, DumpedCall]], missing: Sequence[ExpectedCall]
) -> Iterator[Gap]:
    """Give a gap for each weight of which one shard is dumped twice, and another never.

    Two replicas would look the same, so it is no finding.
    """
    absent = {call.group: call for call in reversed(missing) if call.group}
    seen = set()
    for call, dumped in sorted(pairs, key=lambda pair: pair[1].time):
        if call in seen and call.group in absent:
            yield Gap(
                f"{dumped.label} may have another rank's shard: it was fed {call.label} once more, "
                f"and no call was fed {absent.pop(call.group).label}"
            )
        seen.add(call)
