"""How a command prints and ends."""

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

import click

from davsim.jobs import ExitStatus
from davsim.report import printable, to_json

_Result = TypeVar("_Result")


def echo(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def emit(result: _Result, as_json: bool, view: Callable[[_Result], Iterable[str]]) -> None:
    """Print a result as one line of JSON, or through its text view."""
    echo([to_json(result)] if as_json else view(result))


def progress(items: Iterable[_Result], total: int | None, unit: str) -> Iterable[_Result]:
    """A progress bar on standard error, on a terminal only, once the work has taken a second."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, total=total, unit=unit, delay=1, leave=False)


def finish(*statuses: ExitStatus) -> NoReturn:
    raise click.exceptions.Exit(int(ExitStatus.of_all(statuses)))
