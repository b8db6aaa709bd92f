"""One program's device, and the table from requests to the parts that answer them."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from davsim import Bytes, DavsimError, Device, Finding, LinkWatcher, Refused
from davsim_ops.frontends.dumping import Dumping

from .diagnostics import INTERNAL_ERROR, Failure, Handlers, Log, error_text, null_argument
from .executors import Executors
from .launcher import Launcher
from .lifetime import Lifetime
from .memory import Memory
from .streams import Streams
from .tensors import Tensors


class Reply(NamedTuple):
    status: int
    values: Sequence[int]
    error: str
    """For `aclGetRecentErrMsg`."""
    diagnostics: str
    """For standard error."""


class Session:
    """Answers the requests of one program."""

    def __init__(self, window: Bytes) -> None:
        self._window, self._log = window, Log()
        self._streams, self._dumping = Streams(self._log), Dumping(self._log.warn)
        self._lifetime = Lifetime(self._dumping)
        self._device: Device | None = None
        self._handlers: Handlers = {"exit": lambda: self._close("completed"), "null": self._null}

    def answer(self, function: str, thread: int, *arguments: object) -> Reply:
        self._log.function, self._streams.thread = function, thread
        try:
            if function not in self._handlers:  # The first call opens the device.
                self._handlers = {**self._handlers, **self._open()}
            result = self._handlers[function](*arguments)
        except Failure as failure:
            return self._failed(failure)
        except Refused as error:
            return self._failed(Failure(error.status, error.rule, error.message))
        except (DavsimError, MemoryError) as error:
            message = str(error) or "this machine is out of memory"
            return self._failed(Failure(INTERNAL_ERROR, "simulator", message))
        if isinstance(result, int):
            result = (result,)
        return Reply(0, result or (), "", self._log.take())

    def hang_up(self) -> None:
        """Finish the trace once the program has ended, also if it crashed."""
        self._close("completed" if self._lifetime.finalized else "crashed")

    def _open(self) -> Handlers:
        device = self._device = Device(
            os.environ.get("DAVSIM_SOC") or None,
            os.environ.get("DAVSIM_TRACE") or None,
            strict=os.environ.get("DAVSIM_STRICT") == "1",
            observers=[LinkWatcher(lambda e: self._log.warn(e.rule, e.message, e.hint))],
        )
        log, streams, tensors = self._log, self._streams, Tensors()
        memory = Memory(device, streams, log, self._window)
        launcher = Launcher(device, memory, streams, log)
        executors = Executors(device, tensors, launcher, self._dumping, log)
        return {
            "aclrtGetSocName": device.soc.name.encode,
            **self._lifetime.handlers(),
            **streams.handlers(),
            **memory.handlers(),
            **tensors.handlers(),
            **executors.handlers(),
        }

    def _null(self, function: str, name: str, status: int) -> None:
        self._log.function = function
        raise null_argument(name, status)

    def _close(self, ending: str) -> None:
        if self._device:
            self._device.close(ending)

    def _failed(self, failure: Failure) -> Reply:
        finding = Finding(self._log.function, failure.rule, failure.message, failure.hint)
        self._log.say(f"error {failure.status}", finding)
        return Reply(failure.status, (), error_text(finding), self._log.take())
