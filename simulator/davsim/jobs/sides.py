"""The parts of a comparison: the expected side, a pair of tensors, and remarks on the files."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from davsim.compare import Expected, TensorComparison
from davsim.crosscheck.history import History
from davsim.crosscheck.kernels import KernelComparison
from davsim.crosscheck.tiling import TilingField
from davsim.files import DumpedCall, DumpTree, StoredTensor, TensorFile, read_tree

_TENSOR_FILES = {".bin", ".npy", ".pt", ".safetensors"}


@dataclass(frozen=True, kw_only=True)
class Description:
    """What the user says about files that do not say it themselves."""

    dtype: str | None = None
    shape: Iterable[int] | str | None = None
    format: str | None = None
    c0_axis: int | None = None


class PairedCall(msgspec.Struct, frozen=True, kw_only=True):
    """A call of a trace, and what its partner in a dump shows besides the outputs."""

    call: int
    op: str
    path: str
    inputs_differ: tuple[str, ...] = ()
    first_divergent_kernel: str | None = None
    kernels: tuple[KernelComparison, ...] = ()
    tiling: tuple[TilingField, ...] = ()
    message: str | None = None


@dataclass
class Remarks:
    """What was noticed about the files on the way."""

    warnings: list[str] = field(default_factory=list)
    synthetic: bool = False
    calls: list[PairedCall] = field(default_factory=list)
    incomplete: bool = False
    """Some call or file could not be judged, so agreement in the rest is no match."""
    lost_tensors: bool = False
    """A tensor file could not be read. It may have held an output that is missing."""

    def leave_open(self, reason: str) -> None:
        self.warnings.append(reason)
        self.incomplete = True

    def note_tree(self, tree: DumpTree) -> None:
        self.warnings += [each.message for each in tree.unreadable]
        self.lost_tensors |= any(each.path.suffix in _TENSOR_FILES for each in tree.unreadable)
        self.incomplete |= any(call.unreadable and not call.name for call in tree.calls)

    def note(self, file: TensorFile) -> None:
        problems = (*file.warnings, *filter(None, [file.damage]))
        self.warnings += [f"{file.path.name}: {problem}" for problem in problems]
        self.synthetic |= bool(file.origin and file.origin.synthetic)


@dataclass(frozen=True, kw_only=True)
class Reference:
    """EXPECTED, opened."""

    path: Path
    sizes: dict[str, int]
    """By name, the tensors that should be compared, and their lengths in bytes."""
    expected: Callable[[str, StoredTensor | None], Expected]
    """The tensor of a name as the user spells it. Its partner may fill in its description."""
    history: History | None = None
    inputs: Collection[str] = ()
    """Those of `sizes` that a folder's calls were given, which say nothing about a result."""
    pair: "Callable[[Path, Remarks], Iterable[Match | TensorComparison]] | None" = None
    """For a kind that finds its own partners in an ACTUAL."""


class Match(NamedTuple):
    expected: Expected
    actual: StoredTensor | Expected
    """An `Expected` is a tensor of another trace."""
    start: int = 0
    """The storage byte at which the actual payload begins."""
    notes: tuple[str, ...] = ()


def dumped_calls(path: Path, remarks: Remarks) -> Iterator[DumpedCall]:
    remarks.note_tree(tree := read_tree(path))
    return iter(tree.calls)
