"""What a tensor should hold, and what is known about how it came to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from davsim.files import Digest
from davsim.model import Array, Bytes, Descriptor, Ranges
from davsim.runtime.error_bound import ErrorBound
from davsim.trace import BlockDigests


class Writers(NamedTuple):
    """Who last wrote some bytes: one integer per byte in each array, -1 where unknown."""

    step: Array
    core: Array
    thread: Array
    kernels: Mapping[int, str]
    """The kernel of each step."""


@dataclass(frozen=True)
class Content:
    """Bytes that a stale read could return: an earlier content, or another tensor."""

    name: str
    step: int | None
    size: int
    load: Callable[[], Bytes]
    sha256: str | None = None
    descriptor: Descriptor | None = None


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a tensor should hold: its descriptor, its bytes or digests, and how they were written.

    Traces, files and runs of the model make one, and `compare_tensor` reads it. All offsets count
    bytes from the start of the storage.
    """

    name: str
    descriptor: Descriptor
    load: Callable[[], Bytes] | None
    """Gives the whole storage. None when only digests are known."""
    unwritten: Ranges = field(default_factory=Ranges)
    sha256: str | None = None
    checksum: Digest | None = None
    """Of the logical tensor, where a tool kept that in place of the bytes."""
    exact: bool = True
    """False for a reference value, such as a matmul's, which is held to a tolerance."""
    prior: Callable[[], Bytes | None] | None = None
    """Gives what the storage held before it was written, if that is known."""
    others: Sequence[Content] = ()
    """Other bytes that the actual ones may turn out to be, and the views that were read."""
    derive: Callable[[], Bytes] | None = None
    """Works out what an input without `load` probably held. `sha256` decides whether it did."""
    writers: Callable[[Array], Writers] | None = None
    """Takes byte offsets, and says which kernel, core and thread wrote each."""
    blocks: BlockDigests | None = None
    bound: Callable[[], ErrorBound | None] | None = None
    """Gives the error bound of a reference value. It is called only when the bytes differ."""
    rtol: float = 0.0
    atol: float = 0.0
    """Each element of a reference value may be `atol + rtol * abs(reference)` further off."""


class Golden(Expected):
    """Values with no error bound. Each may be off by `atol + rtol * abs(value)`, and no more."""
