from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from davsim.jobs import open_executor, verify
from davsim.model import DEFAULT_SOC, InputError
from davsim.report import to_json, verification_lines, verification_page, verification_summary

from .options import executor_options, html_option, json_option, tolerance_options
from .output import echo, finish, progress, save_page


def dump_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--soc`, `--op` and `--given`, which say what a dump does not."""
    soc = click.option(
        "--soc", metavar="NAME", help=f"The part that ran a dump's calls, such as {DEFAULT_SOC}."
    )
    op = click.option("--op", metavar="NAME", help="The kernel of exception dumps that name none.")
    given = click.option(
        "--given",
        metavar="NAME=VALUE",
        multiple=True,
        callback=lambda _context, _option, pairs: _by_name(pairs),
        help="What the dump lacks: an attribute, or a tensor's .dtype, .format, .shape, .strides "
        "or .offset.",
    )
    return soc(op(given(command)))


def _by_name(pairs: tuple[str, ...]) -> dict[str, str]:
    for each in pairs:
        if "=" not in each:
            raise InputError(f"--given takes NAME=VALUE, not {each!r}")
    return dict(each.split("=", 1) for each in pairs)


@click.command("verify")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@dump_options
@click.option("-o", "--output", metavar="DIR", type=Path, help="Keep a trace of each mismatch.")
@click.option("--all", "every", is_flag=True, help="List every call, and not only each cause.")
@tolerance_options
@executor_options
@html_option
@json_option
def command(
    paths: tuple[Path, ...],
    soc: str | None,
    op: str | None,
    given: dict[str, str],
    output: Path | None,
    every: bool,
    rtol: float,
    atol: float,
    jobs: int | None,
    scheduler: str | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Check a device's dump, or a kit's results, against the model.

    Each modelled call is run again from its dumped inputs, and its outputs are compared. A call
    whose bytes depend on something that the dump lacks is skipped, with the flag that supplies it.

    \b
    Example:
      davsim verify dump/
      davsim verify dump/ --given src.strides=1,128 --given dst.strides=1,128
    """
    if scheduler:  # A cluster's workers have another working directory.
        paths, output = tuple(path.absolute() for path in paths), output and output.absolute()
    with open_executor(jobs, scheduler) as executor:
        result = verify(
            paths,
            soc=soc,
            op=op,
            given=given,
            traces=output,
            rtol=rtol,
            atol=atol,
            executor=executor,
            progress=partial(progress, unit="call"),
            pictures=html is not None,
        )
    if html:
        save_page(html, verification_page(result))
    echo(map(to_json, result.calls) if as_json else verification_lines(result, every))
    if as_json and (result.warnings or not result.calls):
        echo([verification_summary(result), *result.warnings], err=True)
    finish(result.exit_status)
