"""`davsim python`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from davsim import Device
from davsim.cli import device_options

from .api import STAND_IN, require_torch
from .session import LAUNCH_VARIABLE


@click.command(
    "python", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.option("-o", "--output", metavar="TRACE", type=Path, help="Record a trace here.")
@device_options
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(output: Path | None, args: tuple[str, ...], **options: Any) -> None:
    """Run Python with a stand-in torch_npu.

    ARGS are Python's own, and come after davsim's options. The exit status is Python's.

    \b
    Example:
      davsim python -o run.trace script.py
      davsim python -m pytest test_npu_weight_quant_preprocess.py
    """
    require_torch()
    Device(trace=output, **options).abandon()  # Refuse a bad option before the script starts.
    launch = {**options, "trace": output and str(output.absolute()), "pid": os.getpid()}
    paths = filter(None, (str(STAND_IN), os.environ.get("PYTHONPATH")))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        LAUNCH_VARIABLE: json.dumps(launch),
    }
    os.execve(sys.executable, [sys.executable, *args], environment)
