"""A card has one version of CANN, which runs the MX flow with either an NZ or an ND scale."""

import json
from dataclasses import replace

import pytest

import davsim
from davsim.jobs.cases import attempt_case
from davsim_ops.frontends.acl import write_kit

REFUSED = 161002


def mx_case(id, is_older):
    scale = {"dtype": "FLOAT8_E8M0", "shape": [1, 16, 2], "strides": [2, 2, 1]}
    case = davsim.parse_case(
        {
            "id": id,
            "op": "aclnnWeightQuantPreprocess",
            "tensors": {
                "weight": {"dtype": "FLOAT4_E2M1", "shape": [64, 16], "strides": [1, 64]},
                "weightScale": scale,
                "outWeight": "auto",
                "outWeightScale": "auto",
            },
            "attrs": {"xDtype": "e4m3", "xScaleDtype": "e8m0", "kGroupSize": 32},
        }
    )
    return replace(case, attrs={**case.attrs, "ndMxScale": is_older})


@pytest.mark.parametrize(
    "statuses, verdicts",
    [
        ({"new": 0, "old": REFUSED}, ["match", "match"]),
        ({"new": REFUSED, "old": 0}, ["match", "match"]),
        ({"new": REFUSED}, ["skipped"]),
        ({"old": REFUSED}, ["skipped"]),
        ({"new": REFUSED, "old": REFUSED}, ["mismatch", "mismatch"]),
        ({"new": 0, "new too": REFUSED}, ["match", "mismatch"]),
    ],
)
def test_a_refusal_passes_only_where_another_case_shows_the_version(tmp_path, statuses, verdicts):
    kit = tmp_path / "kit"
    write_kit([mx_case(id, id == "old") for id in statuses], kit)
    (kit / "results").mkdir(exist_ok=True)
    for index, case in enumerate(davsim.read_cases(kit / "kit.jsonl")):
        saved = {"status": statuses[case.id], "run_status": None}
        if statuses[case.id] == 0:
            saved["run_status"] = 0
            for name, tensor in attempt_case(davsim.Device(), case).outputs.items():
                tensor.raw().tofile(kit / f"results/{index:04}.{name}.bin")
        (kit / f"results/{index:04}.json").write_text(json.dumps(saved))
    assert [call.verdict for call in davsim.verify(kit).calls] == verdicts
