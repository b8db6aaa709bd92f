"""A kit's folder: a case file, and what a program saved when it ran those cases on a card."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from davsim.model import Bytes, InputError

from .calls import DumpedCall
from .record import StoredTensor, TensorFile
from .source import Source, file_within
from .text import read_text

_MAX_RECORD_BYTES = 1 << 20


class SavedCall(msgspec.Struct, frozen=True, kw_only=True):
    """How one case went. The program writes it after the outputs."""

    status: int | None = None
    """Of phase one; None if the program did not get that far."""
    run_status: int | None = None
    """Of the launch, or else of the synchronise after it; None if nothing was launched."""
    error: str | None = None
    """What kept the program itself from finishing the case."""
    soc: str | None = None
    synthetic: bool = False


@dataclass(frozen=True)
class KitFolder:
    """The folder of a kit: where its cases, inputs and results lie.

    Files are named by a case's position, so that no id ever becomes a path.
    """

    path: Path

    CASES = "kit.jsonl"
    INPUTS = "inputs"
    RESULTS = "results"

    @classmethod
    def input_name(cls, index: int, tensor: str) -> str:
        return f"{cls.INPUTS}/{index:04}.{tensor}.bin"

    @classmethod
    def output_name(cls, index: int, tensor: str) -> str:
        return f"{cls.RESULTS}/{index:04}.{tensor}.bin"

    @classmethod
    def record_name(cls, index: int) -> str:
        return f"{cls.RESULTS}/{index:04}.json"

    def exists(self) -> bool:
        return (self.path / self.CASES).is_file()

    def record(self, index: int) -> SavedCall:
        path = self._saved(self.record_name(index))
        try:
            return msgspec.json.decode(read_text(path, _MAX_RECORD_BYTES), type=SavedCall)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def output(self, index: int, tensor: str, size: int) -> StoredTensor:
        """Open a saved output as raw bytes, whatever they happen to look like."""
        path = self._saved(self.output_name(index, tensor))
        source = Source.of(path)
        if source.size != size:
            raise InputError(f"{path} has {source.size:,} bytes, and the program saves {size:,}")
        return StoredTensor(name=tensor, path=path, size=size, load=source.loader(0, size))

    def content_before(self, index: int, tensor: str) -> Bytes | None:
        """Read what the program put into a storage before the call, if that file is still there."""
        try:
            source = Source.of(self._saved(self.input_name(index, tensor)))
            return source.loader(0, source.size)()
        except InputError:  # It only helps to name a fault, so the verdict must not depend on it.
            return None

    def saved_outputs(self, index: int, sizes: Mapping[str, int]) -> DumpedCall:
        """Open the outputs of one case as a dump. `sizes` has their names and their bytes."""
        tensors = (replace(self.output(index, *each), role="output") for each in sizes.items())
        path = self.path / self.record_name(index)
        file = TensorFile(path=path, kind="kit result", tensors=tuple(tensors))
        return DumpedCall(name=None, label=str(path), files=(file,))

    def _saved(self, name: str) -> Path:
        path = file_within(self.path, name)
        if path is None:
            raise InputError(f"{name} is missing: build and run the kit's program first")
        return path
