"""A data flow is one registry entry: every command learns of it from there."""

from enum import IntEnum

import pytest

from davsim import DType, NpuArch
from davsim_ops.weight_quant_preprocess import REGISTRY, DataFlowEntry
from davsim_ops.weight_quant_preprocess.judges import PER_CHANNEL, make_judge
from davsim_ops.weight_quant_preprocess.processes import Copy, Drop
from davsim_ops.weight_quant_preprocess.request import BIAS, OFFSET, SCALE, WEIGHT
from davsim_ops.weight_quant_preprocess.rules import TAIL, same
from support.cli import davsim
from support.formulas import write_cases
from support.matmul import tensor

# No flow of upstream's takes this x, this weight or this scale.
A8W8 = DataFlowEntry(
    IntEnum("Flow", {"MM_A8W8": 99}).MM_A8W8,
    make_judge((DType.INT8,), (DType.FLOAT8_E5M2,), (DType.FLOAT,), PER_CHANNEL),
    (*same(WEIGHT), *TAIL),
    (Copy(WEIGHT), Copy(SCALE), Drop(OFFSET), Copy(BIAS)),
)


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setitem(REGISTRY, NpuArch.DAV_3510, (*REGISTRY[NpuArch.DAV_3510], A8W8))
    monkeypatch.chdir(tmp_path)


def case(**more):
    tensors = {
        "weight": tensor("FLOAT8_E5M2", 64, 40),
        "weightScale": tensor("FLOAT", 40),
        "outWeight": "auto",
        "outWeightScale": "auto",
    }
    return {
        "op": "aclnnWeightQuantPreprocess",
        "tensors": tensors | more,
        "attrs": {"xDtype": "INT8"},
    }


def verified(tmp_path, case):
    write_cases(tmp_path / "case.json", case)
    ran = davsim("run", "case.json", "-o", "trace", "--json")
    assert (ran.status, ran.object["flow"]) == (0, "MM_A8W8")
    assert davsim("export", "trace", "-o", "dump").status == 0
    return davsim("verify", "dump", "--json")


def test_it_runs_and_its_dump_verifies(tmp_path):
    ran = verified(tmp_path, case())
    assert (ran.status, ran.objects[0]["verdict"]) == (0, "match")
    assert "run as MM_A8W8 with xDtype INT8" in ran.out


def test_an_offset_that_it_drops_is_no_mismatch(tmp_path):
    offset = {"weightOffsetOptional": tensor("FLOAT", 40), "outWeightOffsetOptional": "auto"}
    ran = verified(tmp_path, case(**offset))
    assert (ran.status, ran.objects[0]["verdict"]) == (2, "skipped")
    assert "never written for FLOAT8_E5M2 weights" in ran.out


def test_check_says_that_its_consumer_is_not_modelled(tmp_path):
    write_cases(tmp_path / "case.json", case())
    ran = davsim("check", "case.json")
    assert ran.status == 2 and ran.out.startswith("NOT MODELLED: ")
    assert "then the consumer of MM_A8W8: not modelled" in ran.out
    result = davsim("check", "case.json", "--json").object
    assert (result["status"], result["not_modelled"], result["violations"]) == (0, None, [])
    assert "is not modelled" in result["consumer"]["not_modelled"]


def test_a_refusal_is_still_a_finding_with_its_fix(tmp_path):
    write_cases(tmp_path / "case.json", case(outWeight=tensor("FLOAT8_E5M2", 64, 41)))
    ran = davsim("check", "case.json")
    assert ran.status == 1 and "fix: describe outWeight as FLOAT8_E5M2 [64, 40]" in ran.out
