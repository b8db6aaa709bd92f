"""The traces in traces/ guard against change. `make golden` writes them again."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

from davsim import read_cases, read_trace, replay, run_case
from davsim.trace import json_schema
from davsim_ops.weight_quant_preprocess import REGISTRY, WEIGHT_QUANT_PREPROCESS, entry_for
from support.checkpoints import files_of

ROOT = Path(__file__).parents[2]
GOLDEN, SCHEMA = ROOT / "traces", ROOT / "docs" / "trace.schema.json"
CASES = read_cases(GOLDEN / "cases.jsonl")
UPDATE = bool(os.environ.get("DAVSIM_UPDATE_GOLDEN"))


def test_the_published_schema_is_current():
    if UPDATE:
        SCHEMA.write_text(json.dumps(json_schema(), indent=1) + "\n")
    assert json.loads(SCHEMA.read_text()) == json.loads(json.dumps(json_schema()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_case_gives_its_golden_trace(case, tmp_path):
    if UPDATE:
        run_case(case, GOLDEN / case.id)
    assert run_case(case, tmp_path / "again").unmet == ()
    assert files_of(tmp_path / "again") == files_of(GOLDEN / case.id)
    assert replay(GOLDEN / case.id).result.equal
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    for line in (GOLDEN / case.id / "trace.jsonl").read_text().splitlines():
        validator.validate(json.loads(line))


def test_every_entry_and_every_copy_kernel_has_one():
    op = WEIGHT_QUANT_PREPROCESS
    taken = [entry_for(op.bind(c.descriptors, c.attrs)) for c in CASES if c.op == op.name]
    (entries,) = REGISTRY.values()
    assert len(entries) == 16
    assert [entry for entry in entries if entry not in taken] == []
    calls = [call for case in CASES for call in read_trace(GOLDEN / case.id).calls]
    kernels = {launch.kernel for call in calls for launch in call.launches}
    assert kernels >= {"TransData", "ViewCopy", "memcpy", "TensorMove", "Transpose", "Pad"}
