"""`davsim rules QUERY`, and the names of real ops and chips."""

import json
import re
from pathlib import Path

import pytest

from davsim import InputError, Soc, check_file
from davsim.crosscheck.links import follow
from davsim.crosscheck.links.meanings import LINKS
from davsim.report import explain
from support.cli import davsim, error_of
from support.logs import mx_matmul

ROOT = Path(__file__).parents[2]


def test_a_rule_has_what_it_needs_and_a_fix():
    status, out, _ = davsim("rules", "Bias_Rank")
    assert status == 0 and "A8W4_MX: bias has rank 2 (else status 161002)" in out
    assert re.search(r"fix: pass bias as dense \[(1, )?\d+\]", out)


def test_a_status_lists_only_its_own_rules():
    out = davsim("rules", 161001).out
    assert "a null pointer" in out and "required-not-null" in out and "bias-rank" not in out
    assert "earlier line" in davsim("rules", 561102).out
    assert "no modelled op gives the status 5" in error_of("rules", 5)


def test_an_op_has_its_reference_and_its_fixes():
    out = davsim("rules", "NpuFormatCast").out
    assert "| `cast-not-null` |" in out and "| Id | Example | Fix |" in out
    assert "bias-rank" not in out


def test_a_bad_query():
    assert "did you mean 'bias-rank'" in error_of("rules", "161002", "bias-rnak")
    assert "aclnnMatmul is not modelled" in error_of("rules", "aclnnMatmul")


def test_every_link_is_explained():
    made = re.findall(r'Link\(\s*"([\w-]+)"', Path(follow.__file__).read_text())
    assert set(made) == LINKS.keys()
    section = (ROOT / "docs/dumps.md").read_text().split("## Links between calls")[1]
    for id in re.findall(r"^\| `([\w-]+)` \|", section.split("\n## ")[0], re.M):
        assert "  fix: " in "\n".join(explain(id)), id


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("ops/davsim_ops/*/examples.jsonl")), ids=lambda path: path.parent.name
)
def test_each_example_shows_what_it_says(path):
    for result in check_file(path):
        shown = {each.rule for each in result.violations + result.warnings}
        assert set(result.id.split()) <= shown, "run: python -P tests/support/rule_examples.py"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("aclnnMatmulWeightNz", None),
        ("aclnnQuantMatmulV4", None),
        ("aclnnQuantMatmul", None),
        ("aclnnTransQuantParam", None),
        ("aclnnInplaceCos", None),
        ("aclnnDynamicQuant", None),
        ("aclnnQuantMatmlV5", "aclnnQuantMatmulV5"),
        ("aclnnNpuFromatCast", "aclnnNpuFormatCast"),
    ],
)
def test_an_unknown_op_is_not_modelled(name, hint, tmp_path):
    cases = [{"op": name, "tensors": {}, "expect": {"status": 0}}, mx_matmul()]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, cases)))
    ran = davsim("check", tmp_path / "c.jsonl", "--json")
    assert (ran.status, [each["status"] for each in ran.objects]) == (2, [None, 0])
    message = f"the op {name} is not modelled" + (f"; did you mean {hint!r}?" if hint else "")
    assert ran.objects[0]["not_modelled"] == message
    assert error_of("run", tmp_path / "c.jsonl").endswith(f"{message}\n")


@pytest.mark.parametrize("name", ["Ascend910B2", "Ascend960DT", "Ascend350_354f", "Ascend910_9599"])
def test_another_chip_is_not_modelled(name):
    message = error_of("check", "-k", 64, "-n", 64, "--soc", name)
    assert f"{name} is not modelled" in message and "did you mean" not in message


def test_a_slip_in_a_chip_gets_a_hint():
    with pytest.raises(InputError, match="did you mean 'Ascend950PR_9599'"):
        Soc.named("Ascend950RP_9599")


def test_a_family_picks_its_largest_part():
    picked = [Soc.named(name).name for name in ("Ascend950", "ascend950pr", "Ascend950DT")]
    assert picked == ["Ascend950PR_9599", "Ascend950PR_9599", "Ascend950DT_9591"]
