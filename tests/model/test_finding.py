import pytest

from davsim import Finding
from davsim.report import finding_lines


@pytest.mark.parametrize(
    ("fix", "start", "lines"),
    [("pad; or split", "pad; or split; ", ["  fix: pad; or split"]), (None, "", [])],
)
def test_likely_causes_follow_the_fix_and_get_a_line_each(fix, start, lines):
    found = Finding("op", "rule", "wrong", fix).with_cause("a", "x; y").with_cause("b", "z")
    assert found.hint == f"{start}likely cause a: x; y; likely cause b: z"
    assert list(finding_lines("violation", found, 0)) == [
        "violation rule: wrong",
        *lines,
        "  likely cause a: x; y",
        "  likely cause b: z",
    ]
