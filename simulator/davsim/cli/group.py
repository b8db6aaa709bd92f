"""The `davsim` program: finds a command, loads it on use, and turns errors into exit status 2."""

import io
import os
import signal
import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import NoReturn

import click

from davsim.jobs import ExitStatus
from davsim.model import DavsimError, Fault, InputError, Refused, unknown
from davsim.report import printable

BUILT_IN = ("verify", "compare", "inspect", "export", "run", "extract", "replay", "locate", "rules")
"""Each is `command` in the module of its name."""

_KILLED_BY_SIGNAL = 128


@cache
def _commands() -> dict[str, EntryPoint]:
    ours = [EntryPoint(name, f"davsim.cli.{name}:command", "") for name in BUILT_IN]
    return {entry.name: entry for entry in (*entry_points(group="davsim.commands"), *ours)}


def _broken(name: str, error: Exception) -> click.Command:
    def explain(**_: object) -> None:
        raise InputError(f"the command {name} fails to load: {error!r}")

    return click.Command(
        name,
        {"ignore_unknown_options": True, "allow_extra_args": True},
        callback=explain,
        help=f"Unavailable: {error!r}",
    )


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _commands():
            raise unknown("command", cmd_name, _commands())
        try:
            command: click.Command = _commands()[cmd_name].load()
        except Exception as error:  # One broken plugin must not take the others with it.
            return _broken(cmd_name, error)
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="davsim")
def davsim() -> None:
    """Simulate Ascend 950 weight preprocessing bit for bit, and say why bytes differ.

    Exit status: 0 fine, 1 a finding, 2 could not judge.

    \b
    Example:
      davsim preprocess model.safetensors:proj.weight --quantize --axes nk -o proj.trace
      davsim compare proj.trace outWeight=device_output.bin
    """


def main(args: list[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(_run(sys.argv[1:] if args is None else args))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(args: list[str]) -> int:
    # Not click's own main: it ends a closed pipe and Ctrl-C with 1, which here means a finding.
    try:
        with davsim.make_context("davsim", list(args)) as context:
            davsim.invoke(context)
        return ExitStatus.FINE
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return ExitStatus.UNJUDGED
    except click.ClickException as error:
        context_of_error = getattr(error, "ctx", None)
        advice = f" See {context_of_error.command_path} --help." if context_of_error else ""
        return _fail(error.format_message() + advice)
    except (Refused, Fault) as error:
        return _fail(str(error), ExitStatus.FINDING)
    except DavsimError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted", _KILLED_BY_SIGNAL + signal.SIGINT)
    except BrokenPipeError:
        _silence_stdout()
        return _KILLED_BY_SIGNAL + 13
    except MemoryError:
        return _fail("this machine is out of memory")
    except OSError as error:
        _silence_stdout()
        return _fail(f"{error.filename or 'standard output'}: {error.strerror or error}")


def _silence_stdout() -> None:
    """Otherwise Python fails once more, when it flushes at exit."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _fail(message: str, status: int = ExitStatus.UNJUDGED) -> int:
    click.echo(printable(f"davsim: error: {message}"), err=True)
    return status
