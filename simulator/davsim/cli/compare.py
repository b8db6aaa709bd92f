from functools import partial
from pathlib import Path
from typing import Any

import click

from davsim.jobs import compare_files, inspect_all, inspectable
from davsim.report import comparison_lines, comparison_page

from .options import (
    c0_axis_option,
    html_option,
    json_option,
    tensor_options,
    tolerance_options,
    view_options,
)
from .output import emit, finish, save_page

_MOST_FILES_MAPPED = 200


@click.command("compare")
@click.argument("expected")
@click.argument("actual", nargs=-1, required=True)
@click.option("--all", "every", is_flag=True, help="List every call, and not only each cause.")
@tensor_options
@c0_axis_option
@view_options
@tolerance_options
@html_option
@json_option
def command(
    expected: str,
    actual: tuple[str, ...],
    every: bool,
    html: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare bytes, and name the fault behind a mismatch.

    Each side is a trace, a dump file or folder, or a tensor file. EXPECTED may also be the output
    of checkpoint -o. PATH:NAME picks one tensor, and NAME=FILE says which expected tensor a file
    goes with.

    \b
    Example:
      davsim compare good_dump/ bad_dump/
      davsim compare tcg.trace outWeight=device_output.bin --html report.html
      davsim compare want.bin got.bin --dtype fp4 --shape 64x128 --format NZ_C0_32
      davsim compare want.bin got.bin --dtype int4 --shape 4x9 --strides 10,1
    """
    result = compare_files(expected, *actual, pictures=html is not None, **options)
    if html:
        files = inspectable([result.reference])[:_MOST_FILES_MAPPED]
        save_page(html, comparison_page(result, list(inspect_all(files, digests=False))))
    emit(result, as_json, partial(comparison_lines, every=every))
    finish(result.exit_status)
