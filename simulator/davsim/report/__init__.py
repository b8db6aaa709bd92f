"""Text, JSON and HTML views of results."""

from .check import check_lines
from .compare import comparison_lines
from .html.pages import comparison_page, inspection_page, verification_page
from .inspect import inspect_lines
from .replay import location_lines, replay_lines
from .rules import explain, rule_reference
from .run import run_lines
from .text import Lines, finding_lines, plural, printable, table, to_json, wrap
from .verify import verification_lines, verification_summary

__all__ = [
    "Lines",
    "check_lines",
    "comparison_lines",
    "comparison_page",
    "explain",
    "finding_lines",
    "inspect_lines",
    "inspection_page",
    "location_lines",
    "plural",
    "printable",
    "replay_lines",
    "rule_reference",
    "run_lines",
    "table",
    "to_json",
    "verification_lines",
    "verification_page",
    "verification_summary",
    "wrap",
]
