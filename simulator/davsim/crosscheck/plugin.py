"""What a plugin in `davsim.references` works with to open an expected side of its own."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from davsim.compare import Expected, TensorComparison
from davsim.files import DumpedCall, DumpTree, StoredTensor, TensorFile, read_tree

from .expected import ExpectedCall
from .history import History
from .verdict import CheckedCall, Gap, PairedCall, remark, state_of, state_of_tree


@dataclass
class Remarks:
    """What a plugin noticed about the files on its way. `compare` reports all of it."""

    warnings: list[str] = field(default_factory=list)
    synthetic: bool = False
    calls: list[PairedCall] = field(default_factory=list)
    incomplete: bool = False
    """Some call or file could not be judged, so agreement in the rest is no match."""
    lost_tensors: bool = False
    """A tensor file could not be read. That is no match either."""

    def leave_open(self, reason: str) -> None:
        """Warn, and keep the comparison from being a match."""
        self.warnings.append(reason)
        self.incomplete = True

    def note_tree(self, tree: DumpTree) -> None:
        """Record the files of a tree that could not be read."""
        self._take(state_of_tree(tree))

    def note(self, file: TensorFile) -> None:
        """Record a file's warnings and damage, and whether davsim wrote it."""
        self._take(state_of([file]))

    def _take(self, state: CheckedCall) -> None:
        """Add the gaps of a result as warnings. One that blocks a match sets `incomplete`."""
        self.warnings += [gap.reason for gap in state.gaps]
        self.incomplete |= bool(state.obstacles)
        self.synthetic |= state.synthetic


def as_checked(remarks: Remarks) -> list[CheckedCall]:
    """Turn a plugin's remarks into checked calls, so that `verdict` sees them."""
    gaps = [remark(warning) for warning in remarks.warnings]
    if remarks.incomplete or remarks.lost_tensors:
        gaps.append(Gap(remarks.warnings[-1] if remarks.warnings else "a part was not judged"))
    calls = [CheckedCall(paired=call, tiling=call.tiling) for call in remarks.calls]
    return [CheckedCall(gaps=tuple(gaps), synthetic=remarks.synthetic), *calls]


class Match(NamedTuple):
    """Two tensors that are to be compared."""

    expected: Expected
    actual: StoredTensor | Expected
    """An `Expected` is a tensor of another trace."""
    start: int = 0
    """The storage byte at which the actual payload begins."""
    notes: tuple[str, ...] = ()


Study = Callable[
    [Sequence[DumpedCall], Remarks],
    tuple[Sequence[ExpectedCall], Iterable[Match | TensorComparison]],
]


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The expected side of a comparison: its tensors, its calls, and how to pair them."""

    path: Path
    sizes: dict[str, int]
    """By name, the tensors that should be compared, and their lengths in bytes."""
    expected: Callable[[str, StoredTensor | None], Expected]
    """The tensor of a name as the user spells it. Its partner may fill in its description."""
    history: History | None = None
    inputs: Collection[str] = ()
    """Those of `sizes` that a folder's calls were given, which say nothing about a result."""
    pair: Callable[[Path, Remarks], Iterable[Match | TensorComparison]] | None = None
    """For a kind that finds its own partners in an ACTUAL. Most need only `calls`."""
    calls: Callable[[], Sequence[ExpectedCall]] | None = None
    """Gives the calls that a dump is held against."""
    advice: str | None = None
    """What to check when a dumped call is none of them."""
    study: Study | None = None
    """Looks at a dump's calls first. Gives the calls to use, and more tensors to compare."""


def dumped_calls(path: Path, remarks: Remarks) -> Iterator[DumpedCall]:
    """Return the calls under a path. What cannot be read goes into `remarks`."""
    tree = read_tree(path)
    remarks.note_tree(tree)
    return iter(tree.calls)
