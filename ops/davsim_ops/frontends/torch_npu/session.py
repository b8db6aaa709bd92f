"""The one simulated card of a process: when it opens, and when its trace is published."""

import atexit
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any

from davsim import DavsimError, Device, InputError, Link, LinkWatcher, Observer, Outcome

from .errors import users_line, warn

LAUNCH_VARIABLE = "_DAVSIM_LAUNCH"
"""How `davsim python` hands over its process id and the arguments of `Device`, as JSON."""


class _Run(Observer):
    """A device, the links found in its calls, and whether its trace is worth keeping."""

    def __init__(self, options: dict[str, Any], keep_if_idle: bool) -> None:
        self.device = Device(**options)
        self.links: list[Link] = []
        self.device.observers += [self, LinkWatcher(self.links.append)]
        self.open, self.worth_keeping = True, keep_if_idle

    def call_started(self, outcome: Outcome) -> None:
        self.worth_keeping = True

    def closed(self, ending: str) -> None:
        self.open = False

    def abandoned(self) -> None:
        self.open = False

    def end(self, error: BaseException | None = None) -> None:
        """Close the device. `error` is the exception that ended the script."""
        if not self.worth_keeping:
            self.device.abandon()
        elif isinstance(error, InputError):  # The script's earlier calls still count.
            self.device.close("error")
        else:
            self.device.__exit__(type(error) if error else None, error, None)


_lock = RLock()
_run: _Run | None = None


def device() -> Device:
    """Return the card. Once it is closed, a fresh one without a trace takes its place."""
    global _run
    with _lock:
        if _run is None:
            _run = _as_launched()
        elif not _run.open:
            _run = _Run({"soc": _run.device.soc, "strict": _run.device.strict}, True)
        return _run.device


@contextmanager
def labelled_device() -> Iterator[Device]:
    """Give the card for one call, labelled with the script's line unless the user set a label."""
    with _lock:
        card = device()
        users_label = card.label
        card.label = users_label or users_line()
        try:
            yield card
        finally:
            card.label = users_label


def take_links() -> list[Link]:
    """Return and forget the links of the last call: faults in where its operands came from."""
    with _lock:
        if _run is None:
            return []
        taken = list(_run.links)
        _run.links.clear()
        return taken


def start(**options: Any) -> Device:
    """Close the present card, and open a new one with these arguments of `Device`."""
    global _run
    with _lock:
        previous, _run = _run, _Run(options, True)
        if previous:
            previous.end()
        return _run.device


def _as_launched() -> _Run:
    """Open the card with the options of `davsim python`, if that started this process."""
    options = json.loads(os.environ.get(LAUNCH_VARIABLE, "{}"))
    is_child = options.pop("pid", os.getpid()) != os.getpid()
    if is_child and options["trace"]:  # A worker must not replace its parent's trace.
        options["trace"] = Path(f"{options['trace']}.{os.getpid()}")
    return _Run(options, keep_if_idle=not is_child)


@atexit.register
def _publish() -> None:
    try:
        if _run:
            _run.end(getattr(sys, "last_value", None))
    except DavsimError as error:
        warn(f"no trace was written: {error}", RuntimeWarning)


def _leave_trace_to_parent() -> None:
    """Stop recording in a forked child.

    The observers are leaked on purpose: collecting the recorder would remove the parent's draft.
    """
    if _run:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_run.device.observers))
        _run.device.observers = [_run]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_trace_to_parent)
