"""`davsim acl-home` and `davsim kit`."""

import os
import shlex
from collections import Counter
from pathlib import Path

import click

from davsim import read_cases
from davsim.cli import echo, emit, json_option
from davsim.report import Lines, plural, wrap

from .home import acl_home
from .kit import Kit, write_kit
from .signatures import installed_signatures

_MOST_REASONS = 5


@click.command("acl-home")
@json_option
def home_command(as_json: bool) -> None:
    """Print a folder that stands in for ASCEND_HOME_PATH.

    The first use compiles a small shim with the host's C++ compiler. A program built against the
    folder runs on the simulator, and DAVSIM_TRACE=DIR makes it record a trace.

    \b
    Example:
      H=$(davsim acl-home)
      g++ prog.cpp -I$H/include -L$H/lib64 -lopapi_math -lopapi_nn -lascendcl -lnnopbase
      DAVSIM_TRACE=prog.trace ./a.out
    """
    _, problems = installed_signatures()
    echo([f"davsim: warning: left out: {problem}" for problem in problems], err=True)
    emit({"path": os.fspath(acl_home())}, as_json, dict.values)


@click.command("kit")
@click.argument("case_files", metavar="CASES...", nargs=-1, required=True, type=Path)
@click.option("-o", "--output", metavar="DIR", type=Path, required=True, help="The kit's folder.")
@json_option
def kit_command(case_files: tuple[Path, ...], output: Path, as_json: bool) -> None:
    """Write a C++ program that runs cases on a real card.

    It uses only the public CANN API, and saves each status and raw output for davsim verify.

    \b
    Example:
      davsim suite -o suite
      davsim kit suite/cases.jsonl -o card
      sh card/build.sh && card/kit    # on the machine with the card
      davsim verify card
    """
    cases = [case for path in case_files for case in read_cases(path)]
    emit(write_kit(cases, output), as_json, _kit_lines)


def _kit_lines(kit: Kit) -> Lines:
    headline = f"WROTE {kit.path}: {plural(kit.cases, 'case')}"
    if kit.status_only:
        headline += f", {kit.status_only:,} of them for the status only"
    yield from wrap(headline)
    reasons = Counter(kit.left_out.values()).most_common()
    for reason, count in reasons[:_MOST_REASONS]:
        yield from wrap(f"left out {plural(count, 'case')}: {reason}", 2)
    rest = sum(count for _, count in reasons[_MOST_REASONS:])
    if rest:
        yield f"  left out {rest:,} more, which --json lists"
    yield from _warning_lines(kit)
    folder = shlex.quote(kit.path)
    yield f"  on the card: sh {folder}/build.sh && {folder}/kit"
    yield f"  afterwards:  davsim verify {folder}"


def _warning_lines(kit: Kit) -> Lines:
    warnings = list(kit.warnings.items())
    for id, text in warnings[:_MOST_REASONS]:
        yield from wrap(f"warning: case {id} would prove little: {text}", 2)
    if len(warnings) > _MOST_REASONS:
        yield f"  warning: so would {len(warnings) - _MOST_REASONS:,} more, which --json lists"
    if warnings:
        yield "    fix: give the inputs finite values in files, or take the cases of davsim suite"
