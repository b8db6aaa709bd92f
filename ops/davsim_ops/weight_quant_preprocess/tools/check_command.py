"""`davsim check`. It lives here because its flags describe this op's weight and its matmul."""

from pathlib import Path
from typing import Any

import click

from davsim import DType, PassedOver, Soc, check_case, check_file, parse_shape
from davsim.cli import NUMBER, finish_checks, json_option, progress, soc_options
from davsim_ops.quant.operands import GROUP

from .shapes import implied_choices, weight_case

_WEIGHT_FLAGS = ("k", "n", "layout", "scale_dtype", "group_size", "experts", "flow")


def _one_of(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command("check")
@click.argument("paths", metavar="[CASE|TRACE|DUMP|LOG]...", nargs=-1, type=Path)
@click.option("--k", "-k", type=NUMBER, help="With --n, in place of a file: a weight [K, N].")
@click.option("--n", "-n", type=NUMBER, help="The weight's columns.")
@click.option("--flow", metavar="NAME", help="Its flow, such as A16S4_PERGROUP (default T-CG).")
@click.option("--layout", type=_one_of("nz", "nd"), help="nz: row-major (default); nd: transposed.")
@click.option("--scale-dtype", metavar="NAME", help="BF16 (default) or FLOAT16; E8M0 for MX.")
@click.option("--group-size", type=NUMBER, help="The rows of K per scale (default 32).")
@click.option("--experts", type=NUMBER, help="A stack of so many MX weights, for GroupedMatmul.")
@click.option("--m", "-m", type=NUMBER, help="M of the matmul that follows (default 16).")
@click.option("--out-dtype", metavar="NAME", help="Its output dtype (default: the scale's).")
@click.option(
    "--entry", type=_one_of("nz", "v5"), help="Its entry, v5 for ND (default: by layout)."
)
@click.option("--transpose-x2", is_flag=True, default=None, help="Pass it transposeX2 = true.")
@click.option("--matmul-group-size", type=NUMBER, help="Its groupSize (default: the weight's).")
@click.option("--y-scale", metavar="SHAPE|none", help="Its yScale (default 1xN for T-CG).")
@click.option(
    "--given", metavar="NAME=VALUE", multiple=True, help="An attribute that a log does not have."
)
@soc_options
@click.option("--strict", is_flag=True, help="Refuse calls that upstream accepts and gets wrong.")
@json_option
def command(
    paths: tuple[Path, ...],
    given: tuple[str, ...],
    soc: str | None,
    vector_cores: int | None,
    strict: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Check calls against their ops' rules, and a weight against its matmul.

    Every violation is listed, each with its fix. In a trace or a dump, each matmul's weight and
    scales are also followed to the calls that wrote them. Nothing is computed. A call that upstream
    accepts and gets wrong is a finding too.

    A log is a plog file, a folder of them, captured output or a pasted error; - is standard input.

    \b
    Example:
      davsim check --k 7168 --n 36
      davsim check --k 4096 --n 1024 --flow A16S4_PERGROUP --group-size 128
      davsim check tcg.json --m 128 --out-dtype fp16
      davsim check ~/ascend/log/debug/plog
    """
    choices = {name: value for name, value in flags.items() if value is not None}
    weight = {name: choices.pop(name) for name in _WEIGHT_FLAGS if name in choices}
    if paths and weight:
        raise click.UsageError(f"--{min(weight).replace('_', '-')} goes in place of a file.")
    if not paths and not {"k", "n"} <= weight.keys():
        raise click.UsageError("Give a case file, a trace, a dump, a log, or both --k and --n.")
    if given and not (paths and all("=" in each for each in given)):
        raise click.UsageError("--given takes NAME=VALUE, and goes with a log.")
    if "experts" in weight:
        weight.setdefault("scale_dtype", DType.FLOAT8_E8M0)
    choices = implied_choices(weight.get("flow"), weight.get("group_size", GROUP)) | choices
    if choices.get("m", 0) < 0:
        raise click.UsageError("--m cannot be negative.")
    if "out_dtype" in choices:
        choices["out_dtype"] = DType.parse(choices["out_dtype"])
    y_scale = choices.get("y_scale")
    if y_scale is not None:
        choices["y_scale"] = "none" if y_scale.lower() in ("none", "null") else parse_shape(y_scale)
    part = Soc.named(soc, vector_cores) if soc or vector_cores is not None else None
    options: dict[str, Any] = {"soc": part, "strict": strict, "choices": choices}
    passed_over = PassedOver()
    if not paths:
        finish_checks([check_case(weight_case(**weight), **options)], passed_over, as_json)
    values = dict(each.split("=", 1) for each in given)
    results = check_file(paths, given=values, passed_over=passed_over, **options)
    finish_checks(progress(results, None, "call"), passed_over, as_json)
