"""The operator dump, switched as `torch_npu.npu` switches it."""

import os
from collections.abc import Callable
from pathlib import Path

from davsim_ops.frontends.dumping import Dumping

from . import session
from .aclnn import as_torch_errors
from .errors import warn

_dumping = Dumping(lambda rule, message: warn(f"{rule}: {message}", UserWarning))


def init_dump() -> None:
    """Prepare the operator dump. It must come before `set_dump`."""
    _dumping.init()


def set_dump(cfg_file: str | os.PathLike[str]) -> None:
    """Dump the calls from now on, as the configuration file says."""
    _switch("aclmdlSetDump", lambda: _dumping.set(Path.cwd(), Path(cfg_file)))


def finalize_dump() -> None:
    """Stop the operator dump."""
    _switch("aclmdlFinalizeDump", _dumping.finalize)


def _switch(api: str, change: Callable[[], None]) -> None:
    device = session.device()
    others = [each for each in device.observers if each is not _dumping.writer]
    with as_torch_errors(api):
        change()
    device.observers = [*others, _dumping.writer] if _dumping.writer else others
