from pathlib import Path
from typing import Any

import click

from davsim.jobs import Extracted, extract
from davsim.report import Lines, wrap

from .options import NUMBER, c0_axis_option, json_option, tensor_options
from .output import emit


@click.command("extract")
@click.argument("source", type=Path)
@click.argument("name", required=False)
@click.option(
    "-o", "--output", metavar="FILE", type=Path, required=True, help="A .bin or a .npy file."
)
@click.option(
    "--step", "--until", type=NUMBER, help="Take a trace's tensor as it was at this step."
)
@tensor_options
@c0_axis_option
@json_option
def command(source: Path, name: str | None, output: Path, as_json: bool, **options: Any) -> None:
    """Save one tensor of a trace or a dump.

    A .npy file gets the logical values, and any other file the storage bytes. In a trace or a
    dump folder with several calls, N:NAME picks call N, as inspect numbers them.

    \b
    Example:
      davsim extract tcg.trace outWeight -o out_weight.bin
    """
    emit(extract(source, name, output, **options), as_json, _lines)


def _lines(result: Extracted) -> Lines:
    what = "logical values" if result.logical else "storage bytes"
    yield from wrap(f"Wrote the {what} of {result.name} to {result.path}")
