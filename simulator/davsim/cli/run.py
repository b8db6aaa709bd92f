from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click

from davsim.files import read_cases
from davsim.jobs import ExitStatus, run_cases
from davsim.report import run_lines

from .options import device_options, json_option
from .output import emit, finish_cases, progress


@click.command("run")
@click.argument("case_files", metavar="CASE...", nargs=-1, required=True, type=Path)
@click.option("-o", "--output", metavar="TRACE", type=Path, help="Several cases write TRACE/<id>/.")
@device_options
@json_option
def command(
    case_files: tuple[Path, ...], output: Path | None, as_json: bool, **device: Any
) -> None:
    """Run the calls in a case file.

    \b
    Example:
      davsim run tcg.json -o tcg.trace
    """
    cases = [case for path in case_files for case in read_cases(path)]
    counts: Counter[ExitStatus] = Counter()
    for result in progress(run_cases(cases, output, **device), len(cases), "case"):
        emit(result, as_json, partial(run_lines, brief=len(cases) > 1))
        counts[result.exit_status] += 1
    finish_cases(counts, as_json)
