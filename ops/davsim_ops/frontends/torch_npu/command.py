"""`davsim python`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from davsim import Device
from davsim.cli import device_options

from .api import require_torch, stand_in_paths
from .session import LAUNCH_VARIABLE


class _OursThenPythons(click.Command):
    """A command that leaves all arguments after davsim's own options to Python.

    A plain click command would find our `-o` inside Python's `-Werror`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        is_flag = {name: option.is_flag for option in options for name in option.opts}
        at = 0
        while at < len(args):
            name, equals, _ = args[at].partition("=")
            if name not in is_flag:
                break
            at += 1 if is_flag[name] or equals else 2
        if at < len(args) and args[at] != "--":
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
    device = Device(trace=output, **options)  # Refuses a bad option before the script starts.
    device.abandon()
    launch = {
        **options,
        "soc": device.soc.name,  # For a family, the note on the chosen part is already printed.
        "trace": str(output.absolute()) if output else None,
        "pid": os.getpid(),
    }
    paths = filter(None, (*stand_in_paths(), os.environ.get("PYTHONPATH")))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        LAUNCH_VARIABLE: json.dumps(launch),
    }
    os.execve(sys.executable, [sys.executable, *args], environment)
