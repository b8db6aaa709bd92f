"""`davsim preprocess`."""

from pathlib import Path
from typing import Any

import click

from davsim import run_case
from davsim.cli import device_options, emit, finish, json_option
from davsim.report import run_lines

from .from_files import Inputs, case_from_files

_DEVICE_OPTIONS = ("soc", "vector_cores", "strict", "digest_only")


@click.command("preprocess")
@click.argument("weight")
@click.argument("scale", required=False)
@click.option("-o", "--output", metavar="TRACE", type=Path, help="Record a trace here.")
@click.option("--quantize", is_flag=True, help="WEIGHT is a float one: make FP4 and the scale.")
@click.option(
    "--axes",
    type=click.Choice(["kn", "nk"], case_sensitive=False),
    help="Whether WEIGHT is stored [K, N], or [N, K] like a torch Linear. --quantize needs it.",
)
@click.option(
    "--layout",
    type=click.Choice(["nz", "nd"], case_sensitive=False),
    help="nz: a row-major weight, converted to NZ. nd: a transposed one, copied. The default is "
    "nz, or nd for a quantised weight that is stored [N, K].",
)
@click.option("--shape", metavar="KxN", help="The weight's shape in elements, K first.")
@click.option("--dtype", "--weight-dtype", metavar="NAME", help="The weight's (default: FP4).")
@click.option("--scale-dtype", metavar="NAME", help="Default: the file's, or else BF16.")
@click.option("--scale-shape", metavar="GxN", help="Default: one row for each group.")
@click.option("--group-size", type=int, default=32, show_default=True, help="kGroupSize.")
@click.option("--offset", metavar="FILE", help="weightOffsetOptional, shaped like the scale.")
@click.option("--bias", metavar="FILE", help="biasOptional.")
@click.option("--bias-dtype", metavar="NAME", help="Default: the file's, or else the scale's.")
@click.option("--x-dtype", metavar="NAME", default="FLOAT8_E4M3FN", help="Default: FLOAT8_E4M3FN.")
@click.option("--x-scale-dtype", metavar="NAME", help="Default: FLOAT8_E8M0 for MX, or else none.")
@click.option("--nd-mx-scale", is_flag=True, help="Keep an MX scale ND, as older CANN does.")
@device_options
@json_option
def command(output: Path | None, as_json: bool, **options: Any) -> None:
    """Run aclnnWeightQuantPreprocess on tensor files.

    A file is raw bytes, a .npy, a dump, or FILE:NAME for one tensor of several.

    \b
    Example:
      davsim preprocess weight.bin scale.npy --shape 64x40 -o tcg.trace
      davsim preprocess model.safetensors:proj.weight --quantize --axes nk -o proj.trace
    """
    device = {name: options.pop(name) for name in _DEVICE_OPTIONS}
    result = run_case(case_from_files(Inputs(**options)), output, **device)
    emit(result, as_json, run_lines)
    finish(result.exit_status)
