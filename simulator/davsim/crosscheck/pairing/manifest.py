"""Finds the calls of a manifest that were fed faulty inputs. They have no order to go by."""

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


class Mender:
    """Gives the digests that a dumped call's inputs would have without their faults."""

    def __init__(self, calls: Iterable[ExpectedCall]) -> None:
        self._known: set[str] = set()
        # A run with another layout has transposed inputs and is right. Its outputs tell it apart.
        self._inputs: dict[Hashable, dict[Descriptor, Expected]] = defaultdict(dict)
        for call in calls:
            self._known |= call.digests
            outputs = [each.descriptor for each in call.outputs.values()]
            formats = tuple((each.format.private, each.nbytes) for each in outputs)
            for place, each in enumerate(call.inputs.values()):
                self._inputs[formats, place, each.descriptor.nbytes][each.descriptor] = each

    def mended(self, dumped: DumpedCall) -> list[str]:
        """The digest of each input, or none at all if some input stays unknown."""
        inputs, outputs = dumped.sides()
        if not self._known or len(inputs) != len(dumped.input_digests):
            return []
        formats = tuple((bool(e.format and e.format.private), e.used_size) for e in outputs)
        found = []
        for place, (stored, own) in enumerate(zip(inputs, dumped.input_digests, strict=True)):
            tensors = self._inputs.get((formats, place, stored.used_size), {}).values()
            known = (each for each in _digests(stored, own, tensors) if each in self._known)
            found.append(next(known, ""))
            if not found[-1]:
                return []
        return found

    def first_alone(self, dumped: DumpedCall) -> list[str]:
        """For inputs that are all known, but as those of different calls: the first one decides."""
        return self.mended(dumped)[:1]


def _digests(stored: StoredTensor, own: str, tensors: Iterable[Expected]) -> Iterator[str]:
    for tensor in tensors:
        if contradiction(tensor.descriptor, stored) is None:
            yield own
            data = stored.payload()[: stored.used_size]
            yield from map(digest, undone(tensor.name, tensor.descriptor, data))


def repeated_shards(
    pairs: Iterable[tuple[ExpectedCall, DumpedCall]], missing: Sequence[ExpectedCall]
) -> Iterator[Gap]:
    """One shard twice and its sibling never. Two replicas look the same, so it is no finding."""
    absent = {call.group: call for call in reversed(missing) if call.group}
    seen = set()
    for call, dumped in sorted(pairs, key=lambda pair: pair[1].time):
        if call in seen and call.group in absent:
            yield Gap(
                f"{dumped.label} may have another rank's shard: it was fed {call.label} once more, "
                f"and no call was fed {absent.pop(call.group).label}"
            )
        seen.add(call)
