"""A result is true when its exit status is 0, so that `assert result` tests something."""

import shutil
from pathlib import Path

import pytest

import davsim
from davsim.jobs import inspect_all
from davsim_ops.checkpoint import checkpoint
from davsim_ops.weight_quant_preprocess import check_weight
from support.formulas import tcg_case
from support.matmul import V5, matmul_case, tensor

STORED = Path(__file__).parents[1] / "released/36da27d"
NOT_MODELLED = matmul_case(V5, x1=tensor("INT4", 4, 128), x2=tensor("INT4", 128, 40), yScale=None)


@pytest.mark.parametrize("job", [davsim.run_case, davsim.check_case])
def test_cases(job):
    cases = (tcg_case(64, 40), tcg_case(64, 35), NOT_MODELLED)
    results = [job(davsim.parse_case(case)) for case in cases]
    assert [(each.exit_status, bool(each)) for each in results] == [
        (0, True),
        (1, False),
        (2, False),
    ]


def test_extents():
    assert check_weight(7168, 40) and not check_weight(7168, 36)


def test_replay_and_inspect(tmp_path):
    trace = shutil.copytree(STORED / "program.trace", tmp_path / "trace")
    replayed = davsim.replay(trace)
    assert replayed and replayed.result and davsim.inspect(trace)
    records = trace / "trace.jsonl"
    records.write_bytes(records.read_bytes()[:-200])
    replayed = davsim.replay(trace)
    assert not replayed and not replayed.result and not davsim.inspect(trace)
    assert [bool(each) for each in inspect_all([tmp_path / "absent"])] == [False]


def test_checkpoint():
    fine, uneven = (checkpoint(STORED / "model.safetensors", tp=tp) for tp in (1, 7))
    assert fine and fine.weights[0]
    assert not uneven and not uneven.weights[0]
