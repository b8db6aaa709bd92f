"""Lists of tensors and of integers, from C and in a kit."""

import json
import os
from pathlib import Path

from support.cli import davsim
from support.cpp import ROOT, build, run
from support.experts import GROUP_LIST, V5, grouped_case, list_of
from support.formulas import write_cases


def test_a_list_owns_its_tensors(home, tmp_path):
    ran = run(build(home, Path(__file__).with_name("lists.cpp"), tmp_path / "program"))
    assert ran.stdout.split() == ["2", "0", "3", "161001", "161001", "161002", "161001", "161002"]
    assert all(rule in ran.stderr for rule in ("stale-tensor", "required-not-null", "stale-list"))


def test_a_kit_of_grouped_calls(home, tmp_path):
    lines = (ROOT / "tests/conformance/grouped_matmul_numeric.jsonl").read_text().splitlines()
    numeric = [json.loads(line) for line in lines if '"gmm-num-carrier' in line][:1]
    cases = [
        *numeric,
        grouped_case(m=7, listed=True, attrs={"tuningConfigOptional": [3, -1]}),
        grouped_case(attrs={"tuningConfigOptional": [7]}),
        grouped_case(biasOptional=[None]),
        grouped_case(op=V5),
        grouped_case(**{GROUP_LIST: list_of(5, 5, 5)}),
    ]
    write_cases(tmp_path / "cases.jsonl", *cases)
    made = davsim("kit", tmp_path / "cases.jsonl", "-o", tmp_path / "kit", "--json").object
    assert (made["status_only"], made["build"].split()[-1]) == (4, "-lopapi_transformer")
    built = run("sh", tmp_path / "kit/build.sh", PATH=os.environ["PATH"], ASCEND_HOME_PATH=home)
    assert (built.returncode, built.stderr) == (0, "")
    statuses = [line.split()[-1] for line in run(tmp_path / "kit/kit").stdout.splitlines()]
    assert statuses == ["0", "0", "161002", "161001", "161002", "0"]
    verdicts = [each["verdict"] for each in davsim("verify", tmp_path / "kit", "--json").objects]
    assert verdicts == [*["match"] * 5, "skipped"]
