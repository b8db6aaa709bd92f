"""Writes a trace as the dump tree that a device would have left."""

from pathlib import Path

import msgspec

from davsim.files import TensorFile, files_under, try_open
from davsim.model import InputError
from davsim.runtime import DumpWriter
from davsim.trace import Trace, atomic_folder

from .replay import replay

_EPOCH_SECONDS = 1e9
"""A trace has no time, so every export starts at this one and gives the same files."""


class Exported(msgspec.Struct, frozen=True):
    """The folder and the files that `export_dump` wrote."""

    path: str
    files: tuple[str, ...]


def export_dump(
    trace: Trace | Path | str, output: Path | str, *, mode: str = "all", device_id: int = 0
) -> Exported:
    """Write a trace as a synthetic CANN dump.

    `mode` is CANN's `dump_mode`. An earlier export at `output` is replaced.
    """
    output = Path(output)
    with atomic_folder(output, _is_export, "empty or an earlier export") as draft:
        writer = DumpWriter(draft, mode, device_id=device_id, clock=lambda: _EPOCH_SECONDS)
        result = replay(trace, observers=[writer]).result
        if not result.equal:
            raise InputError(f"the trace does not replay, so it has no dump: {result.message}")
        if not writer.written:
            raise InputError("no call of the trace ran, so a device would dump nothing")
    files = tuple(str(output / path.relative_to(draft)) for path in writer.written)
    return Exported(str(output), files)


def _is_export(folder: Path) -> bool:
    if any(folder.rglob(".*")):
        return False
    files = map(try_open, files_under(folder))
    return all(isinstance(f, TensorFile) and f.origin and f.origin.synthetic for f in files)
