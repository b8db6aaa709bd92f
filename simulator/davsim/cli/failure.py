"""How the program ends when a command raises: one line on standard error, and a status."""

import os
import signal
import sys
from typing import TextIO

import click

from davsim.jobs import ExitStatus
from davsim.model import DavsimError, Fault, Refused

from .output import echo

_INTERRUPTED, _PIPE_CLOSED = 128 + signal.SIGINT, 128 + 13  # As a shell reports those signals.


def exit_status_of(error: BaseException) -> int:
    """Print what went wrong, and return the status to end with."""
    match error:
        case click.exceptions.NoArgsIsHelpError():
            error.show()
            return ExitStatus.UNJUDGED
        case click.UsageError(ctx=click.Context(command_path=command)):
            message = error.format_message()
            stop = "" if message.endswith((".", "?", "?)")) else "."
            return _fail(f"{message}{stop} See {command} --help.")
        case click.ClickException():
            return _fail(error.format_message())
        case Refused() | Fault():
            return _fail(str(error), ExitStatus.FINDING)
        case DavsimError():
            return _fail(str(error))
        case KeyboardInterrupt():
            return _fail("interrupted", _INTERRUPTED)
        case MemoryError():
            return _fail("this machine is out of memory")
        case UnicodeEncodeError() if error.encoding != "utf-8":
            return _fail(f"this locale cannot spell {error.object!r:.200}: set PYTHONUTF8=1")
        case UnicodeEncodeError():
            return _fail(f"{error.object!r:.200} is not Unicode text: it holds a lone surrogate")
        case BrokenPipeError():
            _silence(sys.stdout)
            return _PIPE_CLOSED
        case OSError():
            _silence(sys.stdout)
            return _fail(f"{error.filename or 'standard output'}: {error.strerror or error}")
    # Python would end with 1, which here means a finding.
    sys.excepthook(type(error), error, error.__traceback__)
    return _fail("this is a bug in davsim or in a plugin; nothing was judged")


def _silence(stream: TextIO | None) -> None:
    """Send a broken stream to the null device, or Python fails again when it flushes at exit."""
    is_the_real_one = stream in (sys.__stdout__, sys.__stderr__)
    if is_the_real_one and stream is not None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fail(message: str, status: int = ExitStatus.UNJUDGED) -> int:
    try:
        echo([f"davsim: error: {message}"], err=True)
    except OSError:  # The status must still come through.
        _silence(sys.stderr)
    return status
