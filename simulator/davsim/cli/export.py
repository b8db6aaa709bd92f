from pathlib import Path

import click

from davsim.jobs import Exported, export_dump
from davsim.report import Lines, plural, wrap
from davsim.runtime import DUMP_MODES

from .options import json_option
from .output import emit


@click.command("export")
@click.argument("trace", type=Path)
@click.option("-o", "--output", metavar="DIR", type=Path, required=True, help="The dump path.")
@click.option(
    "--mode",
    type=click.Choice(list(DUMP_MODES), case_sensitive=False),
    default="all",
    show_default=True,
    help="CANN's dump_mode.",
)
@click.option(
    "--device", type=click.IntRange(0), metavar="N", default=0, help="The device id in the paths."
)
@json_option
def command(trace: Path, output: Path, mode: str, device: int, as_json: bool) -> None:
    """Write a trace as a CANN dump tree.

    The files are those that a device would write, marked as synthetic.

    \b
    Example:
      davsim export tcg.trace -o dump
    """
    emit(export_dump(trace, output, mode=mode, device_id=device), as_json, _lines)


def _lines(result: Exported) -> Lines:
    yield from wrap(f"Wrote {plural(len(result.files), 'synthetic dump file')} under {result.path}")
