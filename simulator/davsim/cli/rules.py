import click

from davsim.report import explain, rule_reference
from davsim.runtime import find_op, op_names

from .output import echo


@click.command("rules")
@click.argument("queries", metavar="[QUERY]...", nargs=-1)
def command(queries: tuple[str, ...]) -> None:
    """Explain a rule, a warning, a status or an op: what it needs, and the fix.

    With no query, print the rules and warnings of every installed op, as Markdown.

    \b
    Example:
      davsim rules bias-rank
      davsim rules 161002
      davsim rules QuantMatmulV5
    """
    if not queries:
        echo(rule_reference([find_op(name) for name in op_names()]))
    answers = [list(explain(query)) for query in queries]  # A bad query prints nothing.
    for number, lines in enumerate(answers):
        echo(["", *lines] if number else lines)
