"""A data flow is one registry entry: every command learns of it from there."""

import pytest

from davsim import DType, NpuArch
from davsim_ops.weight_quant_preprocess import REGISTRY, DataFlowEntry, QuantDataFlow
from davsim_ops.weight_quant_preprocess.judges import PER_CHANNEL, judge
from davsim_ops.weight_quant_preprocess.processes import Copy, Drop
from davsim_ops.weight_quant_preprocess.request import BIAS, OFFSET, SCALE, WEIGHT
from davsim_ops.weight_quant_preprocess.rules import TAIL, same
from support.cli import davsim
from support.formulas import write_cases
from support.matmul import tensor

# No flow of upstream's takes this x, this weight or this scale.
A8W8 = DataFlowEntry(
    QuantDataFlow.MM_A16INT8_PERCHANNEL,
    judge((DType.INT8,), (DType.FLOAT8_E5M2,), (DType.FLOAT,), PER_CHANNEL),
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
    assert (ran.status, ran.object["flow"]) == (0, "MM_A16INT8_PERCHANNEL")
    assert davsim("export", "trace", "-o", "dump").status == 0
    return davsim("verify", "dump", "--json")


def test_it_runs_and_its_dump_verifies(tmp_path):
    ran = verified(tmp_path, case())
    assert (ran.status, ran.objects[0]["verdict"]) == (0, "match")
    assert "run as MM_A16INT8_PERCHANNEL with xDtype INT8" in ran.out


def test_an_offset_that_it_drops_is_no_mismatch(tmp_path):
    offset = {"weightOffsetOptional": tensor("FLOAT", 40), "outWeightOffsetOptional": "auto"}
    ran = verified(tmp_path, case(**offset))
    assert (ran.status, ran.objects[0]["verdict"]) == (2, "skipped")
    assert "never written for FLOAT8_E5M2 weights" in ran.out
