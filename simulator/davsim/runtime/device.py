"""A simulated card: its memory, and calls on it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import RLock
from types import TracebackType
from typing import Literal
from warnings import warn

from numpy.typing import ArrayLike

from davsim.model import (
    Allocation,
    Bytes,
    Descriptor,
    DType,
    Fault,
    Finding,
    Format,
    GlobalMemory,
    InputError,
    NotModelled,
    QuirkWarning,
    Ranges,
    Refused,
    Soc,
)
from davsim.trace import TraceWriter
from davsim.trace.records import KERNEL_ERROR

from .host_array import as_storage
from .kernel import Kernel
from .launch import admit, launch, spoil
from .op import Op
from .outcome import Observer, Outcome
from .plan import Plan
from .plugins import find_op
from .recorder import Recorder
from .tensor import Tensor

Argument = Tensor | Descriptor | Literal["auto"] | None
"""What a call takes for a tensor: a tensor, a descriptor, "auto" or None.

A bare descriptor gets fresh memory, but only once the call is accepted.
"""

_ENDINGS: dict[type, str] = {Refused: "refused", Fault: "fault", NotModelled: "not-modelled"}
_LONGEST_TEXT = 1000


class Device:
    """A simulated device, which holds tensors and runs ops.

    Use it in a `with` block, or call `close`: only then does the trace appear.

    `strict` refuses calls that meet a quirk. `digest_only` keeps tensor bytes out of the trace.
    """

    def __init__(
        self,
        soc: Soc | str | None = None,
        trace: str | os.PathLike[str] | None = None,
        *,
        vector_cores: int | None = None,
        strict: bool = False,
        digest_only: bool = False,
        observers: Iterable[Observer] = (),
    ) -> None:
        self.soc = Soc.named(soc, vector_cores)
        self.strict = strict
        self.memory = GlobalMemory(self.soc.gm_bytes)
        self.observers = list(observers)
        self._lock = RLock()
        self._closed = self._cut_off = False
        self._kernel_error: Exception | None = None
        self._label: str | None = None
        if trace is not None:
            writer = TraceWriter(Path(trace), digest_only)
            self.observers.append(Recorder(writer, self.soc, digest_only))

    @property
    def label(self) -> str | None:
        """Text that the trace keeps with each call from now on, such as a layer's name.

        Set it to None for no label. Labels never make two traces differ.
        """
        return self._label

    @label.setter
    def label(self, text: str | None) -> None:
        self._label = None if text is None else _for_a_trace(str(text))

    def allocate(self, size: int) -> Allocation:
        """A block of fresh, never-written GM."""
        with self._lock:
            self._require_open()
            allocation = self.memory.allocate(size)
            for observer in self.observers:
                observer.allocated(allocation)
            return allocation

    def free(self, memory: Allocation | Tensor) -> None:
        """Free now. Memory that nothing refers to any more is also reclaimed without this."""
        allocation = memory.allocation if isinstance(memory, Tensor) else memory
        with self._lock:
            self.memory.free(allocation)
            for observer in self.observers:
                observer.freed(allocation)

    def empty(self, descriptor: Descriptor) -> Tensor:
        """A tensor in fresh, never-written memory."""
        return Tensor(self, self.allocate(descriptor.nbytes), 0, descriptor)

    def upload(
        self, descriptor: Descriptor, storage: Bytes, unwritten: Ranges | None = None
    ) -> Tensor:
        """A tensor with a copy of these storage bytes."""
        if storage.size != descriptor.nbytes:
            raise InputError(f"{descriptor} needs {descriptor.nbytes} bytes, not {storage.size}")
        tensor = self.empty(descriptor)
        tensor.allocation.host_write(0, storage, unwritten)
        return tensor

    def tensor(
        self,
        array: ArrayLike | bytes,
        dtype: DType | str | None = None,
        shape: Iterable[int] | None = None,
        *,
        strides: Iterable[int] | None = None,
        offset: int = 0,
        format: Format | str = Format.ND,
        storage_shape: Iterable[int] | None = None,
        c0_axis: int | None = None,
    ) -> Tensor:
        """A tensor whose storage is a snapshot of `array`.

        With another `dtype`, a uint8 array holds the bytes (or 4-bit codes, one to a byte), and a
        uint16 array the bits of 16-bit floats. Any other holds values, which must convert exactly.
        It warns where the same array in a file would be read as bits.
        """
        return self.upload(
            *as_storage(array, dtype, shape, strides, offset, format, storage_shape, c0_axis)
        )

    def call(
        self,
        op: Op | str,
        tensors: Mapping[str, Argument | Sequence[Argument]],
        attrs: Mapping[str, object] | None = None,
    ) -> Outcome:
        """Run an op. Raises `Refused`, `Fault` or `NotModelled` if it does not run."""
        outcome = self.attempt(op, tensors, attrs)
        outcome.raise_unless_run()
        for defect in outcome.plan.defects:
            warn(f"{defect.rule}: {defect.message}", QuirkWarning, stacklevel=2)
        return outcome

    def attempt(
        self,
        op: Op | str,
        tensors: Mapping[str, Argument | Sequence[Argument]],
        attrs: Mapping[str, object] | None = None,
        make: Callable[[str, Descriptor], Tensor] | None = None,
    ) -> Outcome:
        """Like `call`, with the verdict in the outcome. A call that does not run writes nothing.

        `make` gives memory to the arguments that have none; the default is `empty`.
        """
        op = find_op(op) if isinstance(op, str) else op
        arguments: dict[str, Argument] = op.arguments(tensors)
        call = op.bind({name: self._describe(name, arg) for name, arg in arguments.items()}, attrs)
        addresses = {name: a.address for name, a in arguments.items() if isinstance(a, Tensor)}
        plan = op.prepare(call, self.soc, self.strict, addresses)
        with self._lock:
            self._require_open()
            if plan.runs:
                self._require_room(call.tensors[name] for name in call.tensors.keys() - addresses)
            placed: dict[str, Tensor] = {}
            for name, descriptor in call.tensors.items():
                argument = arguments[name]
                if isinstance(argument, Tensor):
                    placed[name] = argument
                elif plan.runs:
                    placed[name] = make(name, descriptor) if make else self.empty(descriptor)
            outcome = Outcome(op, call, plan, placed, self.strict, self.label)
            tensors = self._with_workspace(outcome)
            outcome = replace(outcome, plan=_admitted(outcome, tensors))
            try:
                return self._carry_out(outcome, tensors)
            except BaseException as error:
                if error is not self._kernel_error:  # The observers saw only half of the call.
                    self._cut_off = True
                raise

    def close(self, ending: str = "completed") -> None:
        """End the run and publish its trace. Tensors stay readable."""
        with self._lock, ExitStack() as finishing:
            self._closed = True
            observers, self.observers = self.observers, []
            for observer in observers:
                if self._cut_off:
                    finishing.callback(observer.abandoned)
                else:
                    finishing.callback(observer.closed, ending)

    def abandon(self) -> None:
        """End the run and keep no trace of it."""
        self._cut_off = True
        self.close()

    def __enter__(self) -> "Device":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif error is self._kernel_error:
            self.close("error")
        elif issubclass(kind, InputError | KeyboardInterrupt):
            self.abandon()
        else:  # A failing program is when its trace is wanted most.
            self.close(next((_ENDINGS[k] for k in kind.__mro__ if k in _ENDINGS), "error"))

    def _describe(self, name: str, argument: object) -> Descriptor | Literal["auto"] | None:
        if isinstance(argument, Tensor):
            if argument.device is not self:
                raise InputError(f"{name} is on another device")
            return argument.descriptor
        if argument is None or isinstance(argument, Descriptor):
            return argument
        if isinstance(argument, str) and argument == "auto":
            return "auto"
        raise InputError(f"{name} is a {type(argument).__name__}: make it with device.tensor(...)")

    def _with_workspace(self, outcome: Outcome) -> dict[str, Tensor]:
        tensors = dict(outcome.tensors)
        if outcome.plan.runs:
            for name, descriptor in outcome.plan.workspace.items():
                tensors[name] = Tensor(self, Allocation(-1, 0, descriptor.nbytes), 0, descriptor)
        return tensors

    def _carry_out(self, outcome: Outcome, tensors: Mapping[str, Tensor]) -> Outcome:
        plan = outcome.plan
        for observer in self.observers:
            observer.call_started(outcome)
        if plan.runs:
            warnings = [*plan.warnings]
            for kernel in plan.launches:
                warnings += self._launch(kernel, outcome, tensors)
            oriented = {
                name: tensors[name].view(tensors[name].descriptor.replace(c0_axis=axis))
                for name, axis in plan.c0_axes.items()
            }
            plan = plan.replace(warnings=tuple(warnings))
            outcome = replace(outcome, plan=plan, tensors={**outcome.tensors, **oriented})
        for observer in self.observers:
            observer.call_ended(outcome)
        return outcome

    def _launch(
        self, kernel: Kernel, outcome: Outcome, tensors: Mapping[str, Tensor]
    ) -> Sequence[Finding]:
        """Run one kernel. If it raises, its call ends as a fault, so that the trace stays whole."""
        for observer in self.observers:
            observer.launching(kernel, tensors)
        try:
            warnings = launch(outcome.op.name, kernel, tensors)
        except Exception as error:
            spoil(kernel, tensors, outcome.outputs.values())
            message = f"{KERNEL_ERROR}{type(error).__name__} in {kernel.name}: {error}"
            failed = replace(outcome, plan=outcome.plan.replace(fault=_for_a_trace(message)))
            for observer in self.observers:
                observer.call_ended(failed)
            self._kernel_error = error
            raise
        for observer in self.observers:
            observer.launched(kernel, tensors, warnings)
        return warnings

    def _require_room(self, tensors: Iterable[Descriptor]) -> None:
        """Raise unless all of these fit in GM, before the first of them is filled."""
        size = sum(tensor.nbytes for tensor in tensors)
        if size > self.soc.gm_bytes:
            raise InputError(
                f"out of GM: the call's tensors take {size} bytes, and {self.soc.name} has "
                f"{self.soc.gm_bytes}"
            )

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("the device is closed")


def _admitted(outcome: Outcome, tensors: Mapping[str, Tensor]) -> Plan:
    """The plan for the memory and the data at hand: steered by its inputs, or with a fault."""
    op, plan = outcome.op, outcome.plan
    if not plan.runs:
        return plan
    try:
        for kernel in plan.launches:
            admit(kernel, tensors)
        storages = {name: tensors[name].raw() for name in op.steering if name in tensors}
        return op.steer(outcome.call, plan, storages)
    except Fault as fault:
        return plan.replace(fault=str(fault))


def _for_a_trace(text: str) -> str:
    """The start of a text, with escapes for what UTF-8 cannot hold, as in some file names."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
