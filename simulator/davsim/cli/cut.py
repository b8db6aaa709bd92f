from pathlib import Path
from typing import Any

import click

from davsim.jobs import Cut, cut
from davsim.report import Lines, plural, wrap

from .options import NUMBER, json_option
from .output import emit
from .verify import dump_options


@click.command("cut")
@click.argument("paths", metavar="TRACE|DUMP|KIT...", nargs=-1, required=True, type=Path)
@click.option("--call", type=NUMBER, metavar="N", help="Its number, from 0, as inspect prints it.")
@click.option("-o", "--output", metavar="DIR", type=Path, required=True, help="The case's folder.")
@click.option("--no-data", is_flag=True, help="Keep only descriptors, and generate the inputs.")
@dump_options
@json_option
def command(
    paths: tuple[Path, ...],
    call: int | None,
    output: Path,
    no_data: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Save one call of a trace, a dump or a kit as a case.

    DIR/case.json has the call's inputs beside it, and the digests that its outputs should have.
    run, check and kit take it.

    \b
    Example:
      davsim cut model.trace --call 300 -o call-300
      davsim run call-300/case.json
    """
    emit(cut(paths, call, output, data=not no_data, **options), as_json, _lines)


def _lines(result: Cut) -> Lines:
    which = ", ".join(filter(None, (result.op, result.label)))
    yield from wrap(f"Wrote call {result.call} ({which}) to {result.path}")
    files, digests = plural(len(result.files), "tensor file"), plural(len(result.sha256), "digest")
    yield f"  with {files} and {digests}"
    for note in result.notes:
        yield from wrap(f"note: {note}", 2)
    yield f"  run it: {result.command}"
