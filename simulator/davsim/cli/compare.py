from typing import Any

import click

from davsim.jobs import compare
from davsim.report import comparison_lines

from .options import json_option, tensor_options
from .output import emit, finish


@click.command("compare")
@click.argument("expected")
@click.argument("actual", nargs=-1, required=True)
@tensor_options
@click.option(
    "--c0-axis",
    type=click.IntRange(-2, -1),
    help="The axis that C0 runs along in an NZ file: -1 for T-CG, -2 for MX.",
)
@json_option
def command(expected: str, actual: tuple[str, ...], as_json: bool, **description: Any) -> None:
    """Compare bytes, and name the fault behind a mismatch.

    Each side is a trace, a dump file or folder, or a tensor file. PATH:NAME picks one tensor, and
    NAME=FILE says which expected tensor a file goes with.

    \b
    Example:
      davsim compare tcg.trace outWeight=device_output.bin
      davsim compare want.bin got.bin --dtype fp4 --shape 64x128 --format NZ_C0_32
    """
    result = compare(expected, *actual, **description)
    emit(result, as_json, comparison_lines)
    finish(result.exit_status)
