"""The command line, and the parts that a plugin's own commands are built from."""

from typing import TYPE_CHECKING

from davsim._lazy import lazy_exports

if TYPE_CHECKING:
    from .group import main
    from .options import (
        NUMBER,
        device_options,
        executor_options,
        json_option,
        soc_options,
    )
    from .output import byte_progress, echo, emit, finish, finish_cases, finish_checks, progress
else:
    __getattr__ = lazy_exports(__name__, "group", "options", "output")

__all__ = [
    "NUMBER",
    "byte_progress",
    "device_options",
    "echo",
    "emit",
    "executor_options",
    "finish",
    "finish_cases",
    "finish_checks",
    "json_option",
    "main",
    "progress",
    "soc_options",
]
