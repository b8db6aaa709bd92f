"""The lines of `manifest.jsonl`, format version 1. docs/prepared-weights.md explains them.

A release may add keys and kinds of line, which readers pass over. It must keep reading this.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from davsim import Bytes, Descriptor, Finding, InputError, LineFormat, Shape, digest

FORMAT, VERSION = "davsim-manifest", 1
MANIFEST_FILE = "manifest.jsonl"
_MANIFEST = LineFormat(FORMAT, VERSION, "manifest")

WEIGHT, SCALE, Y_SCALE = "weight", "weightScale", "yScale"
OUT_WEIGHT, OUT_SCALE = "outWeight", "outWeightScale"
_Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class ManifestTensor(msgspec.Struct, frozen=True):
    """An input or an output of a call in a manifest: its descriptor and its digest."""

    descriptor: Descriptor
    sha256: _Sha256
    """Of its whole storage."""


class ManifestPart(msgspec.Struct, frozen=True):
    """The rows that a served weight takes from one stored weight, or from one expert of it."""

    name: str
    rows: Annotated[int, msgspec.Meta(gt=0)]
    sha256: _Sha256
    scale_sha256: _Sha256
    marks: tuple[str, ...]
    """The `row_mark` of a few rows. They find the weight again when other rows are spoilt."""


def row_mark(row: Bytes) -> str:
    """A short digest of one row of a weight."""
    return digest(row)[:16]


class _Line(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    pass


class ManifestCall(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One call in a manifest: that of one rank, and for T-CG of one expert."""

    rank: int | None = None
    expert: int | None = None
    inputs: dict[str, ManifestTensor]
    outputs: dict[str, ManifestTensor]
    beside: dict[str, ManifestTensor] = {}
    """What the matmul needs too, and the call does not make, such as yScale."""
    parts: tuple[ManifestPart, ...] = ()
    """For a served weight: what it is joined from, in the order of its rows."""

    @property
    def made(self) -> dict[str, ManifestTensor]:
        """All that the matmul reads: the outputs, and the tensors beside them."""
        return self.outputs | self.beside

    def key(self, output: str) -> str:
        """An output's name among those of its weight, such as `rank1/expert7/outWeight`."""
        place = (("rank", self.rank), ("expert", self.expert))
        return "".join(f"{what}{index}/" for what, index in place if index is not None) + output


class Header(_Line, frozen=True, kw_only=True, tag="header"):
    format: str
    version: int
    op: str
    revision: int
    soc: str
    tp: int
    ep: bool = False
    server: str | None = None


class ManifestWeight(_Line, frozen=True, kw_only=True, tag="weight"):
    """A manifest's line for one weight: its calls, or why it has none."""

    name: str
    family: str
    shape: Shape
    split: str
    flow: str | None = None
    attrs: dict[str, bool | int | str] = {}
    calls: tuple[ManifestCall, ...] = ()
    file: str | None = None
    """The safetensors file with the outputs, from the manifest's folder."""
    fp8_overflow: int | None = None
    flushed: int | None = None
    violations: tuple[Finding, ...] = ()
    error: str | None = None

    @property
    def sha256(self) -> dict[str, str]:
        """The digest of every output and of each tensor beside one, by its key."""
        return {c.key(name): out.sha256 for c in self.calls for name, out in c.made.items()}


class End(_Line, frozen=True, kw_only=True, tag="end"):
    weights: int
    damaged: tuple[str, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """What `checkpoint -o` recorded: each weight, with the digests of its calls."""

    path: Path
    header: Header
    weights: tuple[ManifestWeight, ...]
    damaged: tuple[str, ...]
    """The checkpoint's files that could not be read. Their weights are missing here."""


class _Kind(msgspec.Struct):
    type: str


def encoded(record: Header | ManifestWeight | End) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def is_manifest(path: Path) -> bool:
    return _MANIFEST.recognises(_file_of(path))


def read_manifest(path: Path | str) -> Manifest:
    """Read a manifest, from its file or from the folder that holds it."""
    file = _file_of(Path(path))
    if not _MANIFEST.recognises(file):
        raise InputError(f"{path} is not a manifest: `davsim checkpoint -o DIR` writes one")
    header, *rest = _records(file)
    weights = tuple(record for record in rest if isinstance(record, ManifestWeight))
    end = rest[-1] if rest else None
    if not (isinstance(header, Header) and isinstance(end, End) and end.weights == len(weights)):
        raise InputError(f"{file} has lost lines: run `davsim checkpoint` again")
    return Manifest(file, header, weights, end.damaged)


def _records(file: Path) -> Iterator[_Line]:
    kinds: dict[str, type[_Line]] = {"header": Header, "weight": ManifestWeight, "end": End}
    for number, line in _MANIFEST.lines(file):
        try:
            kind = kinds.get(msgspec.json.decode(line, type=_Kind).type)
            if kind or number == 1:
                yield msgspec.json.decode(line, type=kind or Header)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise InputError(f"{file}: line {number} is damaged: {error}") from None


def _file_of(path: Path) -> Path:
    return path / MANIFEST_FILE if path.is_dir() else path
