"""The lines of `trace.jsonl`, format version 1. docs/traces.md explains them."""

import hashlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from davsim.model import Bytes, Descriptor, Finding, Run

from .blocks import BlockDigests

FORMAT, VERSION = "davsim-trace", 1
RECORDS_FILE, CHUNKS_FOLDER = "trace.jsonl", "chunks"

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Tiling = dict[str, int | list[int]]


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
    format: str
    version: int
    soc: str
    vector_cores: Count
    digest_only: bool = False


class Allocate(_Record, frozen=True, kw_only=True, tag="allocate"):
    allocation: Count
    address: Count
    size: Count


class Free(_Record, frozen=True, kw_only=True, tag="free"):
    allocation: Count


class HostWrite(_Record, frozen=True, kw_only=True, tag="host_write"):
    allocation: Count
    offset: Count
    size: Count
    sha256: Sha256
    unwritten: tuple[Run, ...] = ()


class CallRecord(_Record, frozen=True, kw_only=True, tag="call"):
    op: str
    revision: int
    exact: bool
    attrs: dict[str, bool | int | str]
    inputs: dict[str, TensorState]
    outputs: dict[str, TensorState]
    strict: bool = False
    flow: str | None = None
    mode: str | None = None
    quirks: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()

    @property
    def states(self) -> dict[str, TensorState]:
        """The inputs and the outputs, as the call found them."""
        return self.inputs | self.outputs

    @property
    def descriptors(self) -> dict[str, Descriptor]:
        return {name: state.descriptor for name, state in self.states.items()}


class LaunchRecord(_Record, frozen=True, kw_only=True, tag="launch"):
    kernel: str
    via: str | None = None
    tiling: Tiling | None = None
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    warnings: tuple[Finding, ...] = ()


class Result(_Record, frozen=True, kw_only=True, tag="result"):
    outputs: dict[str, TensorState]


class Refusal(_Record, frozen=True, kw_only=True, tag="refusal"):
    status: int
    rule: str
    message: str


class FaultRecord(_Record, frozen=True, kw_only=True, tag="fault"):
    kind: Literal["fault", "not-modelled"]
    message: str


class End(_Record, frozen=True, kw_only=True, tag="end"):
    records: Count
    """How many there are, this one included."""
    outcome: str


Ending = Result | Refusal | FaultRecord
Record = Header | Allocate | Free | HostWrite | CallRecord | LaunchRecord | Ending | End

_AnyRecord = TypeVar("_AnyRecord", bound=_Record)


def sealed(record: _AnyRecord, step: int) -> _AnyRecord:
    """The record with its step and a checksum, which exposes an edited, lost or moved line."""
    bare = msgspec.structs.replace(record, step=step, seal="")
    seal = hashlib.sha256(msgspec.json.encode(bare, order="sorted")).hexdigest()[:16]
    return msgspec.structs.replace(bare, seal=seal)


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
