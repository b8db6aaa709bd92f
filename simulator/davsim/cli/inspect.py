from functools import partial
from pathlib import Path

import click

from davsim.crosscheck.runs.filters import CallFilter
from davsim.jobs import ExitStatus, inspect_all, inspectable
from davsim.model import InputError
from davsim.report import inspect_lines, inspection_page

from .options import html_option, json_option
from .output import echo, emit, finish, progress, save_page


@click.command("inspect")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@click.option(
    "--op", metavar="NAME", multiple=True, help="Only the calls of ops with this in their name."
)
@click.option("--call", metavar="N[-M]", multiple=True, help="Only the calls with these numbers.")
@click.option(
    "--verdict",
    metavar="WORD",
    multiple=True,
    help="Only the calls that came out so. In a trace: ok, refused, fault, not-modelled or error. "
    "In a dump, as verify finds: match, close, mismatch or skipped.",
)
@click.option("--all", "every", is_flag=True, help="Do not shorten long lists.")
@click.option(
    "-l", "--long", "in_full", is_flag=True, help="Show each call's launches, tensors and files."
)
@click.option("--no-digests", is_flag=True, help="Read only headers, and leave SHA-256 out.")
@html_option
@json_option
def command(
    paths: tuple[Path, ...],
    op: tuple[str, ...],
    call: tuple[str, ...],
    verdict: tuple[str, ...],
    every: bool,
    in_full: bool,
    no_digests: bool,
    html: Path | None,
    as_json: bool,
) -> None:
    """List what traces, dumps and tensor files hold.

    A folder is searched at any depth. Files are recognised by their content. Each call has the
    number that locate, extract and cut take.

    \b
    Example:
      davsim inspect model.trace --op matmul --call 280-320
      davsim inspect dump/ --verdict mismatch
    """
    wanted, found = CallFilter.of(op, call, verdict), inspectable(paths)
    if not found:
        raise InputError(f"{', '.join(map(str, paths))}: there are no files")
    inspected = partial(inspect_all, found, digests=not no_digests, wanted=wanted)
    if html:
        files = list(progress(inspected(), len(found), "file"))
        if any(file.kind for file in files):
            save_page(html, inspection_page(files))
    results = inspected()
    if not as_json:
        results = inspected(
            list_calls=True, fold_calls=not in_full, fold_others=not (every or in_full)
        )
    statuses = {ExitStatus.FINE}
    for result in progress(results, len(found), "file"):
        if result.kind is None and found == list(paths[:1]):
            raise InputError(result.error)
        emit(result, as_json, partial(inspect_lines, every=every, in_full=in_full))
        if as_json and result.error:
            echo([f"davsim: error: {result.error}"], err=True)
        statuses.add(result.exit_status)
    finish(*statuses)
