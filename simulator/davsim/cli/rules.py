import click

from davsim.report import rule_reference
from davsim.runtime import find_op, op_names

from .output import echo


@click.command("rules")
@click.argument("names", metavar="[OP]...", nargs=-1)
def command(names: tuple[str, ...]) -> None:
    """Print the rules and warnings of the installed ops, as Markdown.

    \b
    Example:
      davsim rules QuantMatmulV5
    """
    echo(rule_reference([find_op(name) for name in names or op_names()]))
