"""Writes what a device does as the tree of files that CANN's operator dump would leave."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np

from davsim.files import Payload, dump_file_name, write_dump, write_statistics
from davsim.model import (
    NEVER_WRITTEN,
    Bytes,
    Descriptor,
    Finding,
    Ranges,
    Shape,
    swap_last,
    unknown,
)
from davsim.trace import atomic_file

from .kernel import Kernel, Operand
from .op import KernelOp
from .outcome import Observer, Outcome
from .tensor import Tensor

DUMP_MODES = {"input": ("input",), "output": ("output",), "all": ("input", "output")}
"""For each `dump_mode` of CANN's, the sides of a call that are dumped."""
_STREAM = 2
_WORKSPACE_ADDRESS = 0x0800_0000_0000


class Window(NamedTuple):
    """What a dump copies of a tensor: as many bytes as its storage has, from the view's offset."""

    tensor: Tensor
    descriptor: Descriptor
    start: int

    @classmethod
    def of(cls, operand: Operand, tensors: Mapping[str, Tensor]) -> "Window":
        """Return the window on a kernel's operand."""
        return cls(tensors[operand.tensor], operand.descriptor, operand.start)

    def read(self) -> Bytes:
        """Return the bytes of the window.

        Past the end of the tensor a device would find unrelated bytes. Here they have the pattern
        of memory that was never written.
        """
        inside = self.tensor.raw()[max(0, self.start) :][: self.descriptor.nbytes]
        tail = self.descriptor.nbytes - inside.size
        return np.pad(inside, (0, tail), constant_values=NEVER_WRITTEN) if tail else inside

    @property
    def unwritten(self) -> Ranges:
        """The bytes of the window that were never written, or lie past the end of the tensor."""
        size = self.descriptor.nbytes
        inside = self.tensor.stop - self.tensor.start - self.start
        holes = self.tensor.unwritten.within(self.start, self.start + size)
        return holes.adding(max(0, inside), size) if inside < size else holes


def dumped_inputs(kernel: Kernel) -> tuple[Operand, ...]:
    """Return the inputs of a kernel as an L0 dump shows them."""
    return kernel.dumped_inputs


class DumpWriter(Observer):
    """Writes the calls of a device as a synthetic CANN dump.

    Give it to a `Device` as an observer. Each file is complete once it has its name.

    Files go to `path/<YYYYMMDDhhmmss>/<device_id>/`. `mode` is CANN's `dump_mode`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: str = "all",
        *,
        device_id: int = 0,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.configure(mode)
        started = datetime.fromtimestamp(clock(), timezone.utc)
        self.folder = Path(path, f"{started:%Y%m%d%H%M%S}", str(device_id))
        self.written: list[Path] = []
        self._clock = clock
        self._calls = self._time = 0
        self._call = ""

    def configure(self, mode: str, statistics: bool = False) -> None:
        """Set what is written from now on. With `statistics`, CSV files replace the tensors."""
        if mode not in DUMP_MODES:
            raise unknown("dump mode", mode, DUMP_MODES)
        self._sides, self._statistics = DUMP_MODES[mode], statistics

    def call_started(self, outcome: Outcome) -> None:
        """Write the L2 file of the call's inputs."""
        self._call = f"{outcome.op.name}_{self._calls}"
        self._calls += 1
        self._write_arguments(outcome, "input")

    def launching(self, kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
        """Write the L0 file of the kernel's inputs."""
        self._write_operands(kernel, "input", kernel.dumped_inputs, tensors)

    def launched(
        self, kernel: Kernel, tensors: Mapping[str, Tensor], warnings: Sequence[Finding]
    ) -> None:
        """Write the L0 file of the kernel's output."""
        self._write_operands(kernel, "output", [kernel.dumped_output], tensors)

    def call_ended(self, outcome: Outcome) -> None:
        """Write the L2 file of the call's outputs."""
        self._write_arguments(outcome, "output")

    def _write_arguments(self, outcome: Outcome, side: str) -> None:
        """Write one L2 file. A kernel op has none, and neither has a call that does not run."""
        if not outcome.plan.runs or isinstance(outcome.op, KernelOp):
            return
        described = {**outcome.call.tensors, **outcome.plan.rewrites}
        entries = []
        names = [name for name in outcome.tensors if outcome.op.writes(name) == (side == "output")]
        for name in names:
            tensor = described[name]
            original = outcome.plan.original_shapes.get(name, tensor.storage_shape)
            entries.append((Window(outcome.tensors[name], tensor, tensor.byte_offset), original))
        self._write("L2", outcome.op.name, side, entries)

    def _write_operands(
        self, kernel: Kernel, side: str, operands: Iterable[Operand], tensors: Mapping[str, Tensor]
    ) -> None:
        """Write one L0 file, unless the kernel leaves no dump."""
        name = kernel.dump_name
        if name:
            entries = [(Window.of(each, tensors), _original_shape(each)) for each in operands]
            self._write("L0", name, side, entries)

    def _write(
        self, level: str, name: str, side: str, entries: Iterable[tuple[Window, Shape]]
    ) -> None:
        """Write one file. Each entry is a tensor with its `original_shape`."""
        present = [
            (window, original)
            for window, original in entries
            if window.descriptor.nbytes and not window.descriptor.empty
        ]
        if side not in self._sides or not present:
            return
        # Readers order files by their time, so no two may share one.
        self._time = max(self._time + 1, round(self._clock() * 1e6))
        task = len(self.written)
        path = self.folder / dump_file_name(
            f"{self._call}_{level}", name, task, _STREAM, self._time
        )
        payloads = [_payload(*each) for each in present]
        if self._statistics:
            path = Path(f"{path}.csv")
        with atomic_file(path) as file:
            if self._statistics:
                write_statistics(file, side, payloads)
            else:
                write_dump(file, name, self._time, side, payloads)
        self.written.append(path)


def _original_shape(operand: Operand) -> Shape:
    """Return an operand's `original_shape` in an L0 file. For NZ, it is that of the matrix."""
    tensor = operand.descriptor
    if not tensor.format.is_nz:
        return tensor.storage_shape
    return swap_last(tensor.shape) if tensor.c0_axis == -2 else tensor.shape


def _payload(window: Window, original: Shape) -> Payload:
    tensor, descriptor, start = window
    address = (tensor.address or _WORKSPACE_ADDRESS) + start
    return Payload(descriptor, original, address, window.read())
