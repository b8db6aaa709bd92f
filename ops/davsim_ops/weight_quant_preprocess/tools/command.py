"""`davsim preprocess`."""

from pathlib import Path
from typing import Any

import click
import numpy as np
from msgspec.structs import asdict, replace

from davsim import Array, DType, InputError, digest, run_case, save_array
from davsim.cli import NUMBER, device_options, emit, finish, json_option
from davsim.report import run_lines, wrap
from davsim_ops.dynamic_mx_quant.numerics import E2M1, E8M0, ROUND_MODES

from ..registry import QuantDataFlow
from .from_files import Inputs, case_from_files, code_warnings
from .y_scale import fp8_risks, with_y_scale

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
@click.option(
    "--scale-dtype", metavar="NAME", help="Default: the file's, or else BF16. E8M0 selects MX."
)
@click.option(
    "--round-mode",
    type=click.Choice(ROUND_MODES[E2M1], case_sensitive=False),
    default="rint",
    help="How --quantize rounds an MX weight: ties to even (the default), ties away, or down.",
)
@click.option("--scale-shape", metavar="GxN", help="Default: one row for each group.")
@click.option("--group-size", type=NUMBER, default=32, show_default=True, help="kGroupSize.")
@click.option("--offset", metavar="FILE", help="weightOffsetOptional, shaped like the scale.")
@click.option("--bias", metavar="FILE", help="biasOptional.")
@click.option("--bias-dtype", metavar="NAME", help="Default: the file's, or else the scale's.")
@click.option("--x-dtype", metavar="NAME", default="FLOAT8_E4M3FN", help="Default: FLOAT8_E4M3FN.")
@click.option("--x-scale-dtype", metavar="NAME", help="Default: FLOAT8_E8M0 for MX, or else none.")
@click.option("--nd-mx-scale", is_flag=True, help="Keep an MX scale ND, as older CANN does.")
@click.option("--y-scale", metavar="FILE", type=Path, help="With --quantize: save the yScale.")
@click.option("--fit-fp8", is_flag=True, help="Move a power of two from the scales into yScale.")
@device_options
@json_option
def command(
    output: Path | None, y_scale: Path | None, fit_fp8: bool, as_json: bool, **options: Any
) -> None:
    """Run aclnnWeightQuantPreprocess on tensor files.

    A file is raw bytes, a .npy, a dump, or FILE:NAME for one tensor of several.

    \b
    Example:
      davsim preprocess weight.bin scale.npy --shape 64x40 -o tcg.trace
      davsim preprocess model.safetensors:proj.weight --quantize --axes nk -o proj.trace
      davsim preprocess proj.npy --quantize --axes nk --scale-dtype E8M0 -o mx.trace
    """
    device = {name: options.pop(name) for name in _DEVICE_OPTIONS}
    if (y_scale or fit_fp8) and not (y_scale and options["quantize"]):
        raise click.UsageError("--fit-fp8 needs --y-scale, and --y-scale needs --quantize.")
    is_mx = DType.parse(options["scale_dtype"] or DType.BF16) is E8M0
    if y_scale and is_mx:
        raise click.UsageError("--y-scale is for T-CG: the MX matmul takes no yScale.")
    inputs = Inputs(**options)
    case, words = case_from_files(inputs), None
    of_codes = code_warnings(inputs)
    if options["quantize"] and not is_mx:
        case, words = with_y_scale(case, fit_fp8)
    if y_scale and not y_scale.parent.is_dir():
        raise InputError(f"{y_scale}: the folder {y_scale.parent} does not exist")
    result = run_case(case, output, **device)
    result = replace(result, warnings=(*result.warnings, *of_codes))
    if words is None or result.sha256 is None or result.flow != QuantDataFlow.MM_A8F4_TCG.name:
        emit(result, as_json, run_lines)
    else:
        result = replace(result, warnings=(*result.warnings, *fp8_risks(case)))
        given = _give(words, y_scale)
        text = f"yScale for the matmul: UINT64 {given['shape']}"
        if not fit_fp8:
            text += f", each word {given['word']}"
        if y_scale:
            text += f", in {y_scale}"
        view = {**asdict(result), "y_scale": given}
        emit(view, as_json, lambda _: (*run_lines(result), *wrap(text, 2)))
    finish(result.exit_status)


def _give(words: Array, path: Path | None) -> dict[str, Any]:
    """Save the yScale if asked to, and describe it."""
    if path:
        save_array(path, words)
    first = words.flat[0]
    return {
        "dtype": DType.UINT64,
        "shape": list(words.shape),
        "word": f"0x{first:016X}" if (words == first).all() else None,
        "sha256": digest(words.ravel().view(np.uint8)),
        "file": path,
    }
