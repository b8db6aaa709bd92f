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


class _OursThenPythons(click.Command):
    """Left to itself, click would find our `-o` inside Python's `-Werror`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        is_flag = {name: option.is_flag for option in options for name in option.opts}
        at = 0
        while at < len(args) and (name := args[at].partition("=")[0]) in is_flag:
            at += 1 if is_flag[name] or name != args[at] else 2
        if args[at : at + 1] not in ([], ["--"]):
            args = [*args[:at], "--", *args[at:]]
        return super().parse_args(ctx, args)


@click.command("python", cls=_OursThenPythons)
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
