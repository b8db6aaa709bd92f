"""Every conformance case through `davsim run`, held against its `expect` here and not by davsim."""

import json
from pathlib import Path

import pytest

from support.cli import davsim

HERE = Path(__file__).parent
FILES = ["weight_quant_preprocess.jsonl", "trans_data.jsonl", "view_copy.jsonl"]


def assert_conforms(cases, folder):
    bare = [{k: v for k, v in case.items() if k not in ("expect", "quirks")} for case in cases]
    (folder / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in bare))
    results = davsim("run", folder / "cases.jsonl", "--json").objects
    for case, result in zip(cases, results, strict=True):
        expect = {"flow": None, "fault": None, "not_modelled": None} | case["expect"]
        expect["quirks"] = sorted(case.get("quirks", []))
        assert {key: result[key] for key in expect} == expect, case["id"]


def cases_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", [*FILES, "dynamic_mx_quant.jsonl"])
def test_generated_cases(name, tmp_path):
    assert_conforms(cases_in(HERE / name), tmp_path)


@pytest.mark.parametrize("name", FILES)
def test_cases_from_upstreams_tests(name, shared, tmp_path):
    ours = {case["id"] for case in cases_in(HERE / name)}
    theirs = [case for case in cases_in(shared / "conformance" / name) if case["id"] not in ours]
    assert theirs
    assert_conforms(theirs, tmp_path)


def test_run_checks_the_expectations_itself():
    ran = davsim("run", HERE / "view_copy.jsonl", "--json")
    assert ran.status == 0
    assert {tuple(result["unmet"]) for result in ran.objects} == {()}


@pytest.mark.parametrize("name", FILES)
def test_check_gives_the_same_verdicts_and_a_fix_for_every_violation(name):
    ran = davsim("check", HERE / name, "--json")
    violations = [each for result in ran.objects for each in result["violations"]]
    assert ran.status == 0
    assert violations and all(each["hint"] for each in violations)
