"""Text, JSON and HTML views of results."""

from .compare import comparison_lines, tensor_lines
from .inspect import inspect_lines
from .replay import location_lines, replay_lines
from .run import run_lines
from .text import Lines, finding_lines, plural, printable, table, to_json, wrap

__all__ = [
    "Lines",
    "comparison_lines",
    "finding_lines",
    "inspect_lines",
    "location_lines",
    "plural",
    "printable",
    "replay_lines",
    "run_lines",
    "table",
    "tensor_lines",
    "to_json",
    "wrap",
]
