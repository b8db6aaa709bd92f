"""The matmul's cases through the command line, held against their `expect` here."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.cli import davsim
from support.formulas import write_cases
from support.matmul import check, fixed, rules, without_expect

HERE = Path(__file__).parent
FILES = ["quant_matmul", "quant_matmul_mx", "quant_matmul_int"]


def cases_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_verdicts(cases, folder):
    write_cases(folder / "cases.jsonl", *map(without_expect, cases))
    results = davsim("check", folder / "cases.jsonl", "--json").objects
    for case, result in zip(cases, results, strict=True):
        expect = case["expect"]
        found = [result[key] for key in ("status", "mode", "rule", "launched")]
        if expect["mode"] == "OTHER":
            assert (found, result["exit_status"]) == ([None, "OTHER", None, None], 2), case["id"]
            continue
        assert found == [expect.get(key) for key in ("status", "mode", "rule", "launched")]
        assert [each["rule"] for each in result["violations"][:1]] == [found[2]] * bool(found[2])
        assert all(each["hint"] for each in result["violations"]), case["id"]
        wrong = any(each["hazard"] for each in result["warnings"])
        assert result["exit_status"] == bool(expect["rule"] or result["fault"] or wrong), case["id"]
        if "status_2026_08" in expect:
            assert "cann-version" in [each["rule"] for each in result["warnings"]], case["id"]


@pytest.mark.parametrize("name", FILES)
def test_generated_verdicts(name, tmp_path):
    assert_verdicts(cases_in(HERE / f"{name}.jsonl"), tmp_path)


def test_verdicts_of_upstreams_tests(shared, tmp_path):
    cases = cases_in(shared / "conformance" / "quant_matmul.jsonl")
    reclassified = json.loads((shared / "conformance" / "reclassified.json").read_text())
    assert reclassified.keys() <= {case["id"] for case in cases}
    cases = [case | {"expect": reclassified.get(case["id"], case["expect"])} for case in cases]
    assert_verdicts([c for c in cases if c["expect"]["origin"] == "upstream-test"], tmp_path)


# These ask for new sizes or new tensors. The property test applies the paddings.
NO_EDIT = {"required-not-null", "m-positive", "k-positive", "n-positive", "tiling-dim-limit"}
NO_EDIT |= {"tcg-k-align", "mx-k-align", "nz-n-align"}
NO_EDIT |= {"fp4-inner-even", "fp4-k-min", "kg-k-align", "kg-n-align"}


@pytest.mark.parametrize("name", FILES)
def test_each_fix_clears_its_violation(name):
    applied = set()
    for case in map(without_expect, cases_in(HERE / f"{name}.jsonl")):
        for violation in check(case).violations:
            edits = list(fixed(case, violation.hint))
            sizes_unknown = any(word in violation.hint for word in ("[M", "N]", "as a ", "skip"))
            assert edits or violation.rule in NO_EDIT or sizes_unknown, (case["id"], violation)
            for edited in edits:
                before, after = (rules(check(each).violations) for each in (case, edited))
                assert after.count(violation.rule) < before.count(violation.rule), (case, violation)
                applied.add(violation.rule)
    expected = {case["expect"]["rule"] for case in cases_in(HERE / f"{name}.jsonl")}
    assert applied >= expected - NO_EDIT - {None}


@pytest.mark.parametrize(
    "case",
    [case for name in FILES for case in cases_in(HERE / f"{name}_numeric.jsonl")],
    ids=lambda case: case["id"],
)
def test_numerics(case, tmp_path):
    write_cases(tmp_path / "case.json", case)
    assert davsim("run", tmp_path / "case.json", "-o", tmp_path / "t").status == 0
    assert davsim("extract", tmp_path / "t", "out", "-o", tmp_path / "out.bin").status == 0
    codes = np.uint32 if case["tensors"]["out"]["dtype"] == "FLOAT" else np.uint16
    found = np.fromfile(tmp_path / "out.bin", codes).astype(int)
    wanted = np.frombuffer(bytes.fromhex(case["expect"]["hex"]), codes)
    assert np.abs(found - wanted).max() <= (0 if case["expect"]["exact"] else 1)
    assert davsim("replay", tmp_path / "t").status == 0
