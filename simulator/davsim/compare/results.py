"""What a comparison finds. The field names are the JSON keys."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from davsim.model import Shape

Basis = Literal["bytes", "logical", "digest", "tolerance"]
Verdict = Literal["equal", "close", "different", "not_compared"]
"""How a comparison came out."""
Region = Literal["data", "padding", "outside"]

WEAK_BYTES = 16
"""A finding that rests on fewer differing bytes than this is weak."""


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """One element that differs. Values are text, so that -0 and NaN survive JSON."""

    byte: int
    nibble: Literal["low", "high"] | None = None
    region: Region = "data"
    index: Shape | None = None
    storage_index: Shape | None = None
    expected_code: int | None = None
    actual_code: int | None = None
    expected_value: str | None = None
    actual_value: str | None = None
    step: int | None = None
    kernel: str | None = None
    core: int | None = None
    thread: int | None = None


class Counts(msgspec.Struct, frozen=True):
    """How many bytes differ in the data, in padding, outside the view, and never written.

    Only the last kind is no finding.
    """

    data: int = 0
    padding: int = 0
    outside: int = 0
    never_written: int = 0


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    """A fault kind whose prediction reproduces the actual bytes."""

    id: str
    observation: str
    advice: str = ""
    explained_bytes: int = 0
    remaining_bytes: int = 0
    weak: bool = False
    """Whether it rests on fewer than 16 differing bytes."""
    ties: tuple[str, ...] = ()
    """The other kinds that predict the same bytes."""
    better_shape: Shape | None = None
    """A shape at which they would not."""
    details: dict[str, Any] = {}


class Distance(msgspec.Struct, frozen=True, kw_only=True):
    """How far an output is from its reference value."""

    elements: int
    differing: int
    failing: int
    """The elements outside the tolerance."""
    allowed: int
    max_ulp: int | None
    max_absolute: float | None
    max_relative: float | None = None
    """The largest error over its element's reference. All three count finite values only."""
    not_finite: int = 0
    """The elements that are NaN or infinite where the reference is finite. None is allowed."""
    criterion: Literal["bound", "upstream"] = "upstream"
    """What decides: the kernel's error bound or, where it gives none, upstream's criterion."""
    behaviour: str | None = None
    """Which it is, where a device may do one of several things with these inputs."""
    upstream_failing: int = 0
    upstream_allowed: int = 0


class BlindSpot(msgspec.Struct, frozen=True):
    """Fault kinds that would have left these bytes as they are."""

    faults: tuple[str, ...]
    reason: str


class Block(msgspec.Struct, frozen=True):
    """A range of storage bytes whose digests differ, and the elements that it holds."""

    start: int
    stop: int
    fractal_columns: tuple[int, int] | None = None
    """The first and the last, counted through the whole storage."""
    first_index: Shape | None = None
    last_index: Shape | None = None


class Grid(NamedTuple):
    """A matrix of elements cut into cells. The lists run over the cells, row by row."""

    shape: tuple[int, int]
    cell: tuple[int, int]
    fractal: tuple[int, int] | None
    differing: list[int]
    elements: list[Difference | None]
    """One that differs, or else the first. None past the end of the storage."""
    unwritten: list[bool]


class ErrorMap(NamedTuple):
    """The errors of a reference output, cut into cells. The lists run over them row by row."""

    shape: tuple[int, int]
    cell: tuple[int, int]
    ratios: list[float]
    """The largest error over its tolerance in each cell: above 1 fails. It may be infinite."""
    worst: list[tuple[int, int, float, float]]
    """That element's row and column, its reference value, and the value found."""


class Picture:
    """What an HTML report draws. It has no JSON form."""

    def __init__(self, logical: Grid | None, storage: Grid, errors: ErrorMap | None = None) -> None:
        self.logical, self.storage, self.errors = logical, storage, errors


class TensorComparison(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict on one tensor: its basis, where the bytes differ, and why."""

    name: str
    verdict: Verdict
    equal: bool = False
    basis: Basis | None = None
    description: str = ""
    expected_size: int | None = None
    actual_size: int | None = None
    compared_bytes: int = 0
    differing_bytes: int | None = None
    """Written bytes that differ, over the common length. None when only digests were seen."""
    counts: Counts | None = None
    first: Difference | None = None
    faults: tuple[str, ...] = ()
    findings: tuple[Diagnosis, ...] = ()
    distance: Distance | None = None
    blocks: tuple[Block, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    notes: tuple[str, ...] = ()
    """What qualifies the verdict; for `not_compared`, the reason comes first."""
    arbitrary: bool = False
    """It is empty or was never written, so no byte of it can be wrong."""
    picture: Picture | None = None

    def replace(self, **fields: Any) -> "TensorComparison":
        """Return a copy with some fields changed."""
        return msgspec.structs.replace(self, **fields)


def overall(tensors: Iterable[TensorComparison]) -> Verdict:
    """Return the worst verdict among some tensors: different, then close, then equal.

    Tensors that were not compared are passed over. With no others, the result is `not_compared`.
    """
    verdicts = {tensor.verdict for tensor in tensors}
    worst_first: tuple[Verdict, ...] = ("different", "close", "equal")
    for verdict in worst_first:
        if verdict in verdicts:
            return verdict
    return "not_compared"


def not_compared(name: str, reason: str) -> TensorComparison:
    """Make the result for a tensor that could not be compared, with the reason."""
    return TensorComparison(name=name, verdict="not_compared", notes=(reason,))


def nothing_to_compare(name: str, reason: str = "no byte of it was written") -> TensorComparison:
    """Make the result for a tensor that is empty or was never written.

    It is not compared, but no byte of it can be wrong, so it does not keep a verdict open.
    """
    return not_compared(name, reason).replace(arbitrary=True)
