from pathlib import Path
from typing import Any

import click

from davsim.jobs import locate
from davsim.report import location_lines

from .options import NUMBER, json_option
from .output import emit
from .verify import dump_options


@click.command("locate")
@click.argument("trace", metavar="TRACE|DUMP", type=Path)
@click.argument("name", required=False)
@click.option("--byte", type=NUMBER, help="An offset into the tensor's storage.")
@click.option("--index", metavar="K,N", help="A logical index.")
@click.option("--address", type=NUMBER, help="A GM address. In a trace it needs no NAME.")
@dump_options
@json_option
def command(trace: Path, name: str | None, as_json: bool, **where: Any) -> None:
    """Find a byte's element, who wrote it, and from what.

    With several calls, N:NAME picks call N, as inspect numbers them.

    \b
    Example:
      davsim locate tcg.trace outWeight --byte 1297
      davsim locate tcg.trace outWeight --index 17,35
    """
    emit(locate(trace, name, **where), as_json, location_lines)
