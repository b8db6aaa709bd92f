"""The grouped matmul's cases through the command line, held against their `expect` here."""

import json
from pathlib import Path

import numpy as np
import pytest

from davsim import Device, DumpWriter, parse_case, verify
from davsim.jobs.cases import attempt_case
from support.cli import davsim
from support.experts import fixed
from support.formulas import write_cases
from support.matmul import check, without_expect

CASES, NUMERIC = (
    [json.loads(line) for line in Path(__file__).with_name(name).read_text().splitlines()]
    for name in ("grouped_matmul.jsonl", "grouped_matmul_numeric.jsonl")
)
VERDICT = ("status", "mode", "rule", "launched")


def test_verdicts(tmp_path):
    write_cases(tmp_path / "cases.jsonl", *map(without_expect, CASES))
    results = davsim("check", tmp_path / "cases.jsonl", "--json").objects
    for case, result in zip(CASES, results, strict=True):
        expect, warned = case["expect"], [each["rule"] for each in result["warnings"]]
        assert [result[key] for key in VERDICT] == [expect.get(key) for key in VERDICT], case["id"]
        assert next((each["rule"] for each in result["violations"]), None) == expect["rule"]
        wrong = expect["rule"] or result["fault"] or any(e["hazard"] for e in result["warnings"])
        assert result["exit_status"] == (2 if expect["mode"] == "OTHER" else bool(wrong))
        assert "cann-version" in warned or "status_2026_08" not in expect, case["id"]


# These ask for other sizes, or for several calls.
NO_EDIT = {"required-not-null", "k-positive", "n-align", "weight-list-limit"}
MAY_RESIZE = {"x-scale-groups", "group-list-limit", "weight-scale-groups"}


def test_each_fix_clears_its_violation():
    applied = set()
    for case in map(without_expect, CASES):
        for violation in check(case).violations:
            edits = list(fixed(case, violation.hint))
            assert edits or violation.rule in NO_EDIT | MAY_RESIZE, (case["id"], violation)
            for edited in edits:
                # A rule is told once, so the next item of a list may now be the one that breaks it.
                left = [e.message for e in check(edited).violations if e.rule == violation.rule]
                subject = violation.message.split()[0]
                assert all(e.split()[0] != subject for e in left), (case["id"], violation, left)
                applied.add(violation.rule)
    assert applied >= {case["expect"]["rule"] for case in CASES} - NO_EDIT - {None}


@pytest.mark.parametrize("case", NUMERIC, ids=lambda case: case["id"])
def test_numerics(case, tmp_path):
    write_cases(tmp_path / "case.json", case)
    assert davsim("run", tmp_path / "case.json", "-o", tmp_path / "t").status == 0
    assert davsim("extract", tmp_path / "t", "out", "-o", tmp_path / "out.bin").status == 0
    found = np.fromfile(tmp_path / "out.bin", np.uint16).astype(int)
    wanted = np.frombuffer(bytes.fromhex(case["expect"]["hex"]), np.uint16)
    assert np.abs(found - wanted).max() <= (0 if case["expect"]["exact"] else 1)
    assert davsim("replay", tmp_path / "t").status == 0


def test_no_export_is_a_mismatch(tmp_path):
    verdicts = []
    for case in [c for c in CASES if c["expect"].get("launched")][::8] + NUMERIC[::4]:
        folder = tmp_path / case["id"]
        with Device(observers=[DumpWriter(folder)]) as device:
            if attempt_case(device, parse_case(case)).plan.runs:
                verdicts += [call.verdict for call in verify(folder).calls]
    assert "mismatch" not in verdicts
    assert verdicts.count("match") > 0.75 * len(verdicts)
