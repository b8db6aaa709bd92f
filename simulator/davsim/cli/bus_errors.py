"""Ends the program with a message when a mapped input file loses bytes that are in use.

The system then sends SIGBUS. A handler from the `signal` module cannot help: it runs only after
the faulting instruction, which never finishes. So this one is set through Python's C interface.
"""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

_MESSAGE = (
    b"davsim: error: an input file became shorter, or its disk failed, while it was in use; "
    b"run again when nothing writes to it\n"
)
_UNJUDGED = 2
_ending = Lock()


def _end(_signal: int) -> None:
    _ending.acquire()  # Several threads may fault, and one message is enough.
    try:
        os.write(2, _MESSAGE)
    finally:
        os._exit(_UNJUDGED)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_end)


@contextmanager
def reporting_bus_errors() -> Iterator[None]:
    """Within the block, SIGBUS ends the process with one line and status 2."""
    if os.name != "posix":  # Windows does not let a mapped file shrink.
        yield
        return
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    set_handler = prototype(("PyOS_setsig", ctypes.pythonapi))
    previous = set_handler(signal.SIGBUS, _HANDLER)
    try:
        yield
    finally:
        set_handler(signal.SIGBUS, previous)
