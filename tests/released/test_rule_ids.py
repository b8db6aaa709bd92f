"""An id that a release printed can still be looked up, if only to name its successor."""

from pathlib import Path

from davsim.report import explain


def test_every_released_id_is_explained():
    lists = list(Path(__file__).parent.glob("*.rule_ids.txt"))
    assert lists
    for id in (id for path in lists for id in path.read_text().split()):
        lines = list(explain(id))
        assert lines[0].startswith(id) and any(line.startswith("  fix: ") for line in lines), id
