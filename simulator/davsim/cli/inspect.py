from pathlib import Path

import click

from davsim.jobs import inspect_all, inspectable
from davsim.model import InputError
from davsim.report import inspect_lines, inspection_page

from .options import html_option, json_option
from .output import echo, emit, finish, progress, save_page


@click.command("inspect")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@click.option("--no-digests", is_flag=True, help="Read only headers, and leave SHA-256 out.")
@html_option
@json_option
def command(paths: tuple[Path, ...], no_digests: bool, html: Path | None, as_json: bool) -> None:
    """List what traces, dumps and tensor files hold.

    A folder is searched at any depth. Files are recognised by their content.

    \b
    Example:
      davsim inspect dump/20260921141320/0
    """
    if not (found := inspectable(paths)):
        raise InputError(f"{', '.join(map(str, paths))}: there are no files")
    statuses = set()
    results = progress(inspect_all(found, digests=not no_digests), len(found), "file")
    if html:
        results = list(results)
        if any(result.kind for result in results):
            save_page(html, inspection_page(results))
    for result in results:
        if result.kind is None and found == list(paths[:1]):
            raise InputError(result.error)
        emit(result, as_json, inspect_lines)
        echo([f"davsim: error: {result.error}"] if as_json and result.error else (), err=True)
        statuses.add(result.exit_status)
    finish(*statuses)
