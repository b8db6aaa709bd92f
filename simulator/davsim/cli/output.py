"""How a command prints and ends."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

import click

from davsim.jobs import CheckResult, ExitStatus, PassedOver
from davsim.model import InputError
from davsim.report import check_lines, printable, to_json
from davsim.report.check import LogReport, check_summary
from davsim.trace import atomic_file

_Result = TypeVar("_Result")


def echo(lines: Iterable[str], err: bool = False) -> None:
    """Print lines with their control characters escaped; with `err`, to standard error."""
    for line in lines:
        click.echo(printable(line), err=err)


def emit(result: _Result, as_json: bool, view: Callable[[_Result], Iterable[str]]) -> None:
    """Print a result as one line of JSON, or through its text view."""
    echo([to_json(result)] if as_json else view(result))


def save_page(path: Path, page: str) -> None:
    """Write an HTML page. It replaces only an empty file or another page."""
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists and is not an .html file; it is left as it is")
    with atomic_file(path) as file:
        file.write(page.encode())


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()  # `2>&-` leaves None.


def progress(items: Iterable[_Result], total: int | None, unit: str) -> Iterable[_Result]:
    """A progress bar on standard error, on a terminal only, once the work has taken a second."""
    if not _on_terminal():
        return items
    from tqdm import tqdm

    return tqdm(items, total=total, unit=unit, delay=1, leave=False)


def byte_progress(items: Iterable[_Result], sizes: Sequence[int]) -> Iterator[_Result]:
    """A progress bar with a throughput, for items that stand for so many bytes each."""
    if not _on_terminal():
        yield from items
        return
    from tqdm import tqdm

    with tqdm(total=sum(sizes), unit="B", unit_scale=True, delay=1, leave=False) as bar:
        for item, size in zip(items, sizes, strict=True):
            bar.update(size)
            yield item


def finish_cases(counts: Counter[ExitStatus], as_json: bool) -> NoReturn:
    """End a command that judged cases; several get a summary."""
    if counts.total() > 1 and not as_json:
        echo(check_summary(counts, "case", PassedOver()))
    finish(*counts)


def finish_checks(
    results: Iterable[CheckResult], passed_over: PassedOver, as_json: bool
) -> NoReturn:
    """Print the results of `check_file` with their summary, and end the command.

    Those of a log are not kept: they are printed as they come, or folded.
    """
    counts, report, has_log = Counter[ExitStatus](), LogReport(), False
    waiting: list[CheckResult] = []  # A bad case must end the command before any verdict is out.
    for result in results:
        counts[result.exit_status] += 1
        if result.log is None:
            waiting.append(result)
            continue
        has_log = True
        if as_json:
            echo(map(to_json, [*waiting, result]))
            waiting.clear()
        else:
            report.add(result, result.log)
    for result in waiting:
        emit(result, as_json, partial(check_lines, brief=counts.total() > 1))
    echo(report.lines())
    if passed_over.remarks() or (counts.total() > 1 and not as_json):
        echo(check_summary(counts, "call" if has_log else "case", passed_over), err=as_json)
    finish(*counts)


def finish(*statuses: ExitStatus) -> NoReturn:
    """End a command with the exit status that these statuses give together."""
    raise click.exceptions.Exit(int(ExitStatus.of_all(statuses)))
