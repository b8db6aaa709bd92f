"""The `davsim` program. It loads a command only to run it, so `--help` imports no layer."""

import ast
import gc
import io
import signal
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import click

from davsim._entry_points import installed

from .bus_errors import reporting_bus_errors

BUILT_IN = (
    "compare",
    "cut",
    "export",
    "extract",
    "inspect",
    "locate",
    "replay",
    "rules",
    "run",
    "verify",
)
"""Each is `command` in the module of its name."""


@cache
def _commands() -> dict[str, EntryPoint]:
    ours = [EntryPoint(name, f"davsim.cli.{name}:command", "") for name in BUILT_IN]
    return installed("davsim.commands", ours)


def _docstring(entry: EntryPoint) -> str | None:
    """That of a command's function, read from its source without running any of it."""
    source, folders = "", None
    for name in accumulate(entry.module.split("."), "{}.{}".format):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return None
        source, folders = spec.origin or "", spec.submodule_search_locations
    try:
        body = ast.parse(Path(source).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return None
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    return ast.get_docstring(functions[entry.attr]) if entry.attr in functions else None


def _import(entry: EntryPoint) -> Any:
    """Load an entry point, and spare the garbage collector all that its modules define.

    Those objects live until the end. Scanning them would take a fifth of a short command's time.
    """
    if entry.module in sys.modules or not gc.isenabled():
        return entry.load()
    gc.disable()
    try:
        return entry.load()
    finally:
        gc.freeze()
        gc.enable()


def _load(entry: EntryPoint) -> click.Command:
    try:
        command: click.Command = _import(entry)
    except Exception as error:  # One broken plugin must not take the others with it.
        cause = repr(error)

        def explain() -> NoReturn:
            raise click.ClickException(f"the command {entry.name} fails to load: {cause}")

        anything = {"ignore_unknown_options": True, "allow_extra_args": True}
        return click.Command(entry.name, anything, explain, help=f"Unavailable: {cause}")
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _commands():
            from davsim.model import unknown

            raise unknown("command", cmd_name, _commands())
        return _load(_commands()[cmd_name])

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        helps = {name: _docstring(e) or _load(e).help or "" for name, e in _commands().items()}
        with formatter.section("Commands"):
            formatter.write_dl([(name, helps[name].partition("\n\n")[0]) for name in sorted(helps)])


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="davsim")
def davsim() -> None:
    """Find out why a quantised model goes wrong on an Ascend 950, with no card.

    davsim simulates weight preprocessing bit for bit, and knows what the matmuls accept. "davsim
    help COMMAND" shows a command's flags.

    Exit status: 0 fine, 1 a finding, 2 could not judge.

    \b
    Example:
      davsim verify dump/                            # compare a card's outputs
      davsim locate run.trace outWeight --byte 1297  # debug from a trace
      davsim check --k 7168 --n 36                   # check a matmul's inputs
    """


def main(args: list[str] | None = None) -> NoReturn:
    """Run the `davsim` command on `args`, or on the process's own, and exit with its status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reporting_bus_errors():
            sys.exit(_run(sys.argv[1:] if args is None else args))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(args: list[str]) -> int:
    if args[:1] == ["help"]:
        args = [*args[1:2], "--help"]
    # Not click's own main: it ends a closed pipe and Ctrl-C with 1, which here means a finding.
    try:
        with davsim.make_context("davsim", list(args)) as context:
            davsim.invoke(context)
    except click.exceptions.Exit as end:
        return end.exit_code
    except (Exception, KeyboardInterrupt) as error:
        from .failure import exit_status_of

        return exit_status_of(error)
    return 0
