"""`davsim checkpoint`."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from davsim import open_executor
from davsim.cli import NUMBER, byte_progress, echo, executor_options, finish, json_option
from davsim.report import table, to_json

from .job import checkpoint
from .report import checkpoint_lines, problem_lines
from .settings import Flow, Server, WeightLayout

_repeated = partial(click.option, metavar="GLOB", multiple=True)


@click.command("checkpoint")
@click.argument("path", type=Path)
@click.option(
    "--tp", type=NUMBER, default=1, metavar="N", help="Split over N tensor-parallel ranks."
)
@click.option("--ep", is_flag=True, help="The ranks take whole experts.")
@click.option(
    "--as",
    "server",
    type=click.Choice(get_args(Server), case_sensitive=False),
    help="Fuse, stack and cast the weights as this server does.",
)
@click.option("-o", "--output", metavar="DIR", type=Path, help="Preprocess, and write a manifest.")
@click.option("--save-tensors", is_flag=True, help="Also write the device bytes, as safetensors.")
@click.option(
    "--flow",
    type=click.Choice(get_args(Flow), case_sensitive=False),
    default="auto",
    help="auto: MX where the scales are MX, and T-CG elsewhere. mx: only the MX weights, "
    "or all of a float model, quantised to MX. tcg: all as T-CG, with MX scales widened.",
)
@click.option(
    "--layout",
    type=click.Choice(get_args(WeightLayout), case_sensitive=False),
    help="T-CG's. nd (the default): transposed, and copied. nz: row-major, and converted to NZ.",
)
@click.option(
    "--scale-dtype",
    metavar="NAME",
    default="BF16",
    help="T-CG's: BF16 or FLOAT16. E8M0 makes float weights MX.",
)
@click.option("--nd-mx-scale", is_flag=True, help="Keep an MX scale ND, as older CANN does.")
@click.option("--fit-fp8", is_flag=True, help="Move a power of two from T-CG's scales into yScale.")
@_repeated("--pattern", "patterns", metavar="W=S", help="Another naming: '*.qweight=*.scales'.")
@_repeated("--split", "splits", metavar="GLOB=AXIS", help="Split these along k, n or none.")
@_repeated("--only", help="Take only these weights.")
@_repeated("--skip", help="Leave these weights out.")
@_repeated("--stored-kn", help="These float weights are stored [K, N].")
@click.option("--left-out", "list_left_out", is_flag=True, help="List the tensors left out.")
@click.option("--soc", metavar="NAME", help="The part, such as Ascend950PR_9599.")
@executor_options
@json_option
def command(
    path: Path,
    output: Path | None,
    jobs: int | None,
    scheduler: str | None,
    list_left_out: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Check a whole safetensors model, or preprocess it.

    PATH is a file or a sharded folder. Without -o only the headers are read. A run with -o that
    was cut off goes on where it stopped.

    \b
    Example:
      davsim checkpoint model/ --tp 4
      davsim checkpoint model/ --flow tcg --layout nz -o prepared/ --save-tensors
      davsim checkpoint model/ --tp 8 --ep --as vllm-ascend -o served/
    """
    chosen = output is not None and (jobs, scheduler) != (None, None)
    with open_executor(jobs, scheduler) if chosen else nullcontext() as executor:
        result = checkpoint(path, output, executor=executor, progress=byte_progress, **choices)
    left_out = result.left_out if list_left_out else ()
    if as_json:
        echo(map(to_json, (*result.weights, *left_out)))
        echo((f"davsim: {line}" for line in problem_lines(result)), err=True)
    else:
        echo(checkpoint_lines(result))
        echo(table((each.name, each.left_out) for each in left_out))
    finish(result.exit_status)
