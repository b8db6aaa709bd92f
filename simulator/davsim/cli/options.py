"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from davsim.model import DEFAULT_SOC, InputError, whole_number

_Command = TypeVar("_Command", bound=Callable[..., Any])


class _Number(click.types.IntParamType):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return whole_number(str(value))
        except InputError as error:
            self.fail(str(error), param, ctx)


NUMBER = _Number()
"""A whole number as reports and hex editors print it: 1297, 1,297 or 0x511."""


def _all_of(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = _all_of(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
)
"""A decorator that gives a command `--json`, as the argument `as_json`."""

html_option = _all_of(
    click.option("--html", metavar="FILE", type=Path, help="Also write a self-contained page.")
)

c0_axis_option = _all_of(
    click.option(
        "--c0-axis",
        type=click.IntRange(-2, -1),
        metavar="AXIS",
        help="The axis that C0 runs along in an NZ file: -1 for T-CG, -2 for MX.",
    )
)

soc_options = _all_of(
    click.option("--soc", metavar="NAME", help=f"The part, such as {DEFAULT_SOC}."),
    click.option(
        "--vector-cores", type=NUMBER, metavar="N", help="Override its vector core count."
    ),
)
"""A decorator that gives a command `--soc` and `--vector-cores`."""

device_options = _all_of(
    soc_options,
    click.option("--strict", is_flag=True, help="Refuse calls that meet an upstream defect."),
    click.option("--digest-only", is_flag=True, help="Keep tensor bytes out of the trace."),
)
"""A decorator that gives a command the SoC's options, `--strict` and `--digest-only`."""

executor_options = _all_of(
    click.option(
        "-j",
        "--jobs",
        type=NUMBER,
        metavar="N",
        help="Use N processes, not a thread for each core.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Use a Dask cluster with shared storage."),
)
"""A decorator that gives a command `--jobs` and `--scheduler`."""

tolerance_options = _all_of(
    click.option(
        "--rtol",
        type=float,
        default=0.0,
        help="Widen the error bound of a matmul's output by this share of each value.",
    ),
    click.option("--atol", type=float, default=0.0, help="Widen it by this much."),
)

view_options = _all_of(
    click.option("--strides", metavar="A,B", help="The view's strides in a raw file, in elements."),
    click.option(
        "--offset", type=NUMBER, default=0, metavar="N", help="The view's offset, in elements."
    ),
)

tensor_options = _all_of(
    click.option("--dtype", metavar="NAME", help="The dtype, where the file does not say."),
    click.option("--shape", metavar="KxN", help="The logical shape, likewise."),
    click.option("--format", metavar="NAME", help="The format tag, likewise."),
)
