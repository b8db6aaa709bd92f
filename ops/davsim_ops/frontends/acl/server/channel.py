"""The other end of shim/channel.cpp."""

import mmap
import os
import signal
import socket
import struct
import sys
from contextlib import suppress

import msgspec
import numpy as np

from davsim import DavsimError
from davsim.report import printable

from .session import Reply, Session

_SOCKET, _WINDOW = 3, 4


def serve() -> None:
    """Answer the parent's requests until it is gone, and then finish the trace."""
    for ignored in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel = socket.socket(fileno=_SOCKET)
    session = Session(np.frombuffer(mmap.mmap(_WINDOW, 0), np.uint8))
    try:
        with suppress(ConnectionError), channel, channel.makefile("rb") as requests:
            for line in requests:
                if line.endswith(b"\n"):  # A program can die halfway through a request.
                    channel.sendall(_encoded(session.answer(*msgspec.json.decode(line))))
    finally:
        try:
            session.hang_up()
        except DavsimError as error:
            print(printable(f"davsim: error: {error}"), file=sys.stderr)
    os._exit(0)  # Whoever reads the program's standard error is waiting for this process too.


def _encoded(reply: Reply) -> bytes:
    status, values, *texts = reply
    error, diagnostics = (text.encode(errors="backslashreplace") for text in texts)
    numbers = (status, len(values), len(error), len(diagnostics), *values)
    return struct.pack(f"={len(numbers)}q", *numbers) + error + diagnostics
