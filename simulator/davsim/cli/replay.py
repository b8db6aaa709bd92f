from pathlib import Path
from typing import Any

import click

from davsim.files import open_tensor
from davsim.jobs import replay
from davsim.model import InputError
from davsim.report import replay_lines

from .options import NUMBER, json_option, soc_options
from .output import emit, finish


@click.command("replay")
@click.argument("trace", type=Path)
@click.option("--until", type=NUMBER, metavar="STEP", help="Stop here, and list the tensors in GM.")
@click.option(
    "--input", "inputs", metavar="NAME=FILE", multiple=True, help="Replace a recorded input."
)
@soc_options
@click.option("-o", "--output", metavar="TRACE", type=Path, help="Record the replay as a trace.")
@json_option
def command(trace: Path, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Execute a trace again, and check every digest.

    With --soc or --input, list what that changes.

    \b
    Example:
      davsim replay tcg.trace
      davsim replay tcg.trace --input weight=dumped_weight.bin -o what_if.trace
    """
    replacements = {}
    for name, equals, file in (each.partition("=") for each in inputs):
        if not equals:
            raise InputError(f"--input takes NAME=FILE, not {name!r}")
        replacements[name] = open_tensor(file)
    result = replay(trace, inputs=replacements, **options).result
    emit(result, as_json, replay_lines)
    finish(result.exit_status)
