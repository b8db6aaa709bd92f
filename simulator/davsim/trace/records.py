"""The lines of `trace.jsonl`, format version 1. docs/trace-format.md explains them."""

import hashlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from davsim.model import Bytes, Descriptor, Finding, Run

from .blocks import BlockDigests

FORMAT = "davsim-trace"
"""The name of the trace format, as a trace's header has it."""
VERSION = 1
"""The version of the trace format."""
RECORDS_FILE = "trace.jsonl"
"""The file in a trace's folder that holds the records, one to a line."""
CHUNKS_FOLDER = "chunks"
KERNEL_ERROR = "a kernel raised an error: "
"""How the message of a fault begins when a kernel's own Python code failed."""

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Tiling = dict[str, int | list[int]]
"""A kernel's tiling fields, by name."""


class _Part(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class TensorState(_Part, frozen=True, kw_only=True):
    """A tensor at one step. The tensors of a call that did not run have only a descriptor."""

    descriptor: Descriptor
    allocation: Count | None = None
    offset: Count = 0
    size: Count = 0
    sha256: Sha256 | None = None
    """Of the whole storage, and the name of its chunk. Null for fresh memory."""
    unwritten: tuple[Run, ...] = ()
    blocks: BlockDigests | None = None
    """Only for the results of a digest-only trace."""


class Access(_Part, frozen=True, kw_only=True):
    """The bytes that a launch read or wrote, counted from the start of a tensor's storage."""

    tensor: str
    descriptor: Descriptor
    offset: Count
    size: Count
    sha256: Sha256


class _Record(_Part, frozen=True, kw_only=True, tag_field="record"):
    step: Count = 0
    seal: str = ""


class Header(_Record, frozen=True, kw_only=True, tag="header"):
    """The first record of a trace: the format's version, and the SoC."""

    format: str
    version: int
    soc: str
    vector_cores: Count
    digest_only: bool = False


class Allocate(_Record, frozen=True, kw_only=True, tag="allocate"):
    """The record of an allocation of GM."""

    allocation: Count
    address: Count
    size: Count


class Free(_Record, frozen=True, kw_only=True, tag="free"):
    """The record of an allocation being freed."""

    allocation: Count


class HostWrite(_Record, frozen=True, kw_only=True, tag="host_write"):
    """The record of bytes that changed outside a launch."""

    allocation: Count
    offset: Count
    size: Count
    sha256: Sha256
    unwritten: tuple[Run, ...] = ()


class CallRecord(_Record, frozen=True, kw_only=True, tag="call"):
    """The record of a call's start: its attributes, and its tensors as it found them."""

    op: str
    revision: int
    exact: bool
    attrs: dict[str, bool | int | float | str | tuple[int, ...]]
    inputs: dict[str, TensorState]
    outputs: dict[str, TensorState]
    null_items: tuple[str, ...] = ()
    strict: bool = False
    flow: str | None = None
    mode: str | None = None
    quirks: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    label: str | None = None
    """The program's own name for the call. It is not sealed, and never compared."""

    @property
    def states(self) -> dict[str, TensorState]:
        """The inputs and the outputs, as the call found them."""
        return self.inputs | self.outputs

    @property
    def descriptors(self) -> dict[str, Descriptor]:
        """The descriptor of each input and output."""
        return {name: state.descriptor for name, state in self.states.items()}

    @property
    def arguments(self) -> dict[str, Descriptor | None]:
        """The descriptors, and None for each null pointer inside a list."""
        return {**self.descriptors, **dict.fromkeys(self.null_items)}


class LaunchRecord(_Record, frozen=True, kw_only=True, tag="launch"):
    """The record of one launch: the kernel, its tiling, and what it read and wrote."""

    kernel: str
    via: str | None = None
    tiling: Tiling | None = None
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    warnings: tuple[Finding, ...] = ()


class Result(_Record, frozen=True, kw_only=True, tag="result"):
    """The record that ends a call that ran: its outputs as it left them."""

    outputs: dict[str, TensorState]


class Refusal(_Record, frozen=True, kw_only=True, tag="refusal"):
    """The record that ends a call that was refused."""

    status: int
    rule: str
    message: str


class FaultRecord(_Record, frozen=True, kw_only=True, tag="fault"):
    """The record that ends a call that faulted, or that is not modelled."""

    kind: Literal["fault", "not-modelled"]
    message: str


class End(_Record, frozen=True, kw_only=True, tag="end"):
    """The last record of a trace: the count of records, and how the run ended."""

    records: Count
    """How many there are, this one included."""
    outcome: str


Ending = Result | Refusal | FaultRecord
"""Any record that ends a call."""
Record = Header | Allocate | Free | HostWrite | CallRecord | LaunchRecord | Ending | End
"""Any record of a trace."""

_AnyRecord = TypeVar("_AnyRecord", bound=_Record)


def sealed(record: _AnyRecord, step: int) -> _AnyRecord:
    """The record with its step and a checksum, which exposes an edited, lost or moved line."""
    bare = msgspec.structs.replace(record, step=step, seal="")
    if isinstance(bare, CallRecord):  # A reader that knows no labels must get the same seal.
        bare = msgspec.structs.replace(bare, label=None)
    return msgspec.structs.replace(record, step=step, seal=seal_of(bare))


def seal_of(fields: object) -> str:
    """Return the checksum of a record, or of a dict of its fields."""
    return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()[:16]


def states_of(record: Record) -> list[TensorState]:
    """The state of each tensor in a record."""
    if isinstance(record, CallRecord):
        return list(record.states.values())
    if isinstance(record, Result):
        return list(record.outputs.values())
    return []


def digest(data: Bytes) -> str:
    """The SHA-256 that `sha256sum` prints."""
    return hashlib.sha256(data.data).hexdigest()


def json_schema() -> dict[str, Any]:
    """The JSON Schema of one line."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a davsim trace, format version {VERSION}",
        **msgspec.json.schema(Record),
    }
