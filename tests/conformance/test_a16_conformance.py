"""The A16 matmul's cases through the command line, held against their `expect` here."""

import json
from pathlib import Path

import numpy as np
import pytest

import davsim as api
from support.a16 import fixed
from support.cli import davsim
from support.formulas import write_cases
from support.matmul import check, rules, without_expect

HERE = Path(__file__).parent
VERDICTS, NUMERIC = (
    [json.loads(line) for line in (HERE / name).read_text().splitlines()]
    for name in ("weight_quant_matmul.jsonl", "weight_quant_matmul_numeric.jsonl")
)


def test_verdicts(tmp_path):
    write_cases(tmp_path / "cases.jsonl", *map(without_expect, VERDICTS))
    results = davsim("check", tmp_path / "cases.jsonl", "--json").objects
    for case, result in zip(VERDICTS, results, strict=True):
        expect, keys = case["expect"], ("status", "mode", "rule", "launched")
        assert [result[key] for key in keys] == [expect.get(key) for key in keys], case["id"]
        first = next((each["rule"] for each in result["violations"]), None)
        assert first == expect["rule"], case["id"]
        wrong = any(each["hazard"] for each in result["warnings"])
        assert result["exit_status"] == bool(expect["rule"] or wrong), case["id"]
        warned = "cann-version" in [each["rule"] for each in result["warnings"]]
        assert warned == ("status_2026_08" in expect), case["id"]


def test_each_fix_clears_its_violation():
    no_edit, applied = {"required-not-null", "sizes-positive"}, set()
    for case in map(without_expect, VERDICTS):
        violations = check(case).violations
        for violation in violations:
            edits = list(fixed(case, violation.hint))
            assert edits or violation.rule in no_edit, (case["id"], violation)
            for edited in edits:
                before, after = rules(violations), rules(check(edited).violations)
                assert after.count(violation.rule) < before.count(violation.rule), (case, violation)
                applied.add(violation.rule)
    assert applied == {case["expect"]["rule"] for case in VERDICTS} - no_edit - {None}


@pytest.mark.parametrize("case", NUMERIC, ids=lambda case: case["id"])
def test_numerics(case, tmp_path):
    write_cases(tmp_path / "case.json", case)
    assert davsim("run", tmp_path / "case.json", "-o", tmp_path / "t").status == 0
    assert davsim("extract", tmp_path / "t", "y", "-o", tmp_path / "y.bin").status == 0
    found = np.fromfile(tmp_path / "y.bin", np.uint16).astype(int)
    wanted = np.frombuffer(bytes.fromhex(case["expect"]["hex"]), np.uint16)
    assert np.abs(found - wanted).max() <= (0 if case["expect"]["exact"] else 1)
    assert api.replay(tmp_path / "t")
    api.export_dump(tmp_path / "t", tmp_path / "dump")
    assert api.verify(tmp_path / "dump")


def test_exports_of_odd_views_verify(tmp_path):
    """A sample of the accepted cases in which some tensor is not its whole storage."""
    accepted = (
        api.parse_case(without_expect(case)) for case in VERDICTS if not case["expect"]["status"]
    )
    odd = [
        case
        for case in accepted
        if any(
            e and e.format == "ND" and e.numel < e.storage_numel for e in case.descriptors.values()
        )
        and case.descriptors["weight"].numel < 10_000
    ]
    assert len(odd) > 8
    for case in odd:
        api.run_case(case, trace=tmp_path / case.id)
        api.export_dump(tmp_path / case.id, tmp_path / f"{case.id}.dump")
        assert api.verify(tmp_path / f"{case.id}.dump"), case.id
