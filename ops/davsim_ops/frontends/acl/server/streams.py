"""Contexts and streams. Work runs at once; a stream remembers what a card could still be doing."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from .diagnostics import (
    RT_CONTEXT_NULL,
    RT_INVALID_DEVICEID,
    RT_PARAM_INVALID,
    RT_STREAM_CONTEXT,
    Failure,
    Handlers,
    Log,
    null_argument,
)

_HOST_RUN_MODE = 1
_handles = count(0x7A00_0000_0000_0010, 16)


def new_handle() -> int:
    """Make a pointer value that is never used twice, and that is no address."""
    return next(_handles)


class BlockAccess(NamedTuple):
    """Bytes of one block that some work reads or writes."""

    block: Hashable
    start: int
    stop: int
    writes: bool


@dataclass(eq=False)
class AclStream:
    name: str
    context: int
    pending: dict[Hashable, dict[BlockAccess, str]] = field(default_factory=dict)
    """By block, each access since the last synchronise, with the function that queued it."""
    fault: Failure | None = None
    """The first fault since then."""

    def conflicts(self, access: BlockAccess) -> Iterator[tuple[BlockAccess, str]]:
        for queued, function in self.pending.get(access.block, {}).items():
            overlap = max(queued.start, access.start) < min(queued.stop, access.stop)
            if overlap and (queued.writes or access.writes):
                yield queued, function


class Streams:
    """The contexts and streams of a program, and the current context of each thread."""

    def __init__(self, log: Log) -> None:
        self.thread = 0
        """The number of the thread that makes the current call."""
        self.on_reset: Callable[[], None] = lambda: None
        """Called when the last context goes, and with it all device memory."""
        self._log = log
        self._contexts: dict[int, AclStream] = {}  # Each with its default stream.
        self._streams: dict[int, AclStream] = {}
        self._current: dict[int, int] = {}
        self._default_context = self._users = 0
        self._numbers = count(1)

    def handlers(self) -> Handlers:
        return {
            "aclrtSetDevice": self._set_device,
            "aclrtResetDevice": self._reset_device,
            "aclrtGetDevice": self._get_device,
            "aclrtGetDeviceCount": lambda: 1,
            "aclrtGetRunMode": lambda: _HOST_RUN_MODE,
            "aclrtCreateContext": self._create_context,
            "aclrtDestroyContext": self._destroy_context,
            "aclrtSetCurrentContext": self._set_context,
            "aclrtGetCurrentContext": self.context,
            "aclrtCreateStream": self._create_stream,
            "aclrtDestroyStream": self._destroy_stream,
            "aclrtSynchronizeStream": self._synchronize,
            "aclrtSynchronizeStreamWithTimeout": self._synchronize,
            "aclrtSynchronizeDevice": self._synchronize_device,
        }

    def context(self) -> int:
        context = self._current.get(self.thread, 0)
        if context not in self._contexts:
            message = "this thread has no current context"
            hint = "call aclrtSetDevice or aclrtSetCurrentContext in this thread first"
            raise Failure(RT_CONTEXT_NULL, "no-context", message, hint)
        return context

    def stream(self, handle: int) -> AclStream:
        """A stream to queue work on. Null is the default stream."""
        context = self.context()
        stream = self._created(handle) if handle else self._contexts[context]
        if stream.context != context:
            message = f"{stream.name} belongs to another context than this thread's"
            raise Failure(RT_STREAM_CONTEXT, "foreign-stream", message)
        return stream

    def perform(self, stream: AclStream | None, *accesses: BlockAccess) -> None:
        """Warn of races with queued work. With no stream, the host makes these accesses now."""
        for other in self._all():
            if other is stream or not other.pending:
                continue
            for access in accesses:
                conflict = next(other.conflicts(access), None)
                if conflict:
                    self._warn_of_race(access, other, *conflict)
                    break
        if stream:
            for access in accesses:
                stream.pending.setdefault(access.block, {})[access] = self._log.function

    def _warn_of_race(
        self, access: BlockAccess, stream: AclStream, queued: BlockAccess, function: str
    ) -> None:
        self._log.warn(
            "missing-synchronize",
            f"{stream.name} was not synchronized: on a card, {function} may still be "
            f"{'writing' if queued.writes else 'reading'} bytes [{queued.start}, {queued.stop}) "
            f"of {access.block}",
            "call aclrtSynchronizeStream on that stream first",
        )

    def _all(self) -> list[AclStream]:
        return [*self._contexts.values(), *self._streams.values()]

    def _created(self, handle: int) -> AclStream:
        if handle not in self._streams:
            message = "the stream was destroyed, or aclrtCreateStream never made it"
            raise Failure(RT_STREAM_CONTEXT, "stale-stream", message)
        return self._streams[handle]

    def _set_device(self, device: int) -> None:
        if self._default_context not in self._contexts:
            self._default_context, self._users = self._create_context(device), 0
        _require_device(device)
        self._current[self.thread] = self._default_context
        self._users += 1

    def _reset_device(self, device: int) -> None:
        _require_device(device)
        self._users -= 1
        if self._users == 0:
            self._drop_context(self._default_context)

    def _get_device(self) -> int:
        self.context()
        return 0

    def _create_context(self, device: int) -> int:
        _require_device(device)
        context = self._current[self.thread] = new_handle()
        self._contexts[context] = AclStream("the default stream", context)
        return context

    def _set_context(self, context: int) -> None:
        self._current[self.thread] = self._known(context)

    def _destroy_context(self, context: int) -> None:
        if self._known(context) == self._default_context:
            message = "the default context ends only with aclrtResetDevice"
            raise Failure(RT_PARAM_INVALID, "default-context", message)
        self._drop_context(context)

    def _known(self, context: int) -> int:
        if not context:
            raise null_argument("context")
        if context not in self._contexts:
            message = "the context was destroyed, or was never created"
            raise Failure(RT_CONTEXT_NULL, "stale-context", message)
        return context

    def _drop_context(self, context: int) -> None:
        del self._contexts[context]
        for stream in self._streams.values():
            if stream.context == context:
                stream.pending.clear()
        if not self._contexts:
            self.on_reset()

    def _create_stream(self) -> int:
        context, handle = self.context(), new_handle()
        self._streams[handle] = AclStream(f"stream {next(self._numbers)}", context)
        return handle

    def _destroy_stream(self, handle: int) -> None:
        if not handle:
            raise null_argument("stream")
        self._created(handle)
        del self._streams[handle]

    def _synchronize(self, handle: int) -> None:
        _wait_for([self.stream(handle)])

    def _synchronize_device(self) -> None:
        self.context()
        _wait_for(self._all())


def _require_device(device: int) -> None:
    if device != 0:
        message = f"the device id is {device}, and the only device is 0"
        raise Failure(RT_INVALID_DEVICEID, "device-id", message)


def _wait_for(streams: list[AclStream]) -> None:
    faults = [stream.fault for stream in streams if stream.fault]
    for stream in streams:
        stream.pending.clear()
        stream.fault = None
    if faults:
        raise faults[0]
