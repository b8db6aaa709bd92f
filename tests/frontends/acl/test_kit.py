"""A kit from its cases to its verdicts, with the shim in place of a card."""

import json
import os
import shutil
from collections import Counter

import pytest

from davsim import read_cases, replay, run_case
from support.cli import davsim, error_of
from support.cpp import EXAMPLES, ROOT, run
from support.formulas import write_cases

TCG = json.loads((EXAMPLES / "tcg.json").read_text())
AWKWARD_ID = '../a "b" */ ??/ \\\n%s 权重'
FLOATS = {"dtype": "FLOAT", "shape": [2, 2]}
MX = {
    "op": "WeightQuantPreprocess",
    "tensors": {
        "weight": {"dtype": "fp4", "shape": [64, 32], "strides": [1, 64]},
        "weightScale": (SCALE := {"dtype": "e8m0", "shape": [1, 32, 2], "strides": [2, 2, 1]}),
        "outWeight": "auto",
        "outWeightScale": SCALE,
    },
    "attrs": {"xDtype": "e4m3", "xScaleDtype": "e8m0", "kGroupSize": 32},
}
OWN = [
    TCG | {"id": AWKWARD_ID},
    TCG | {"id": "refused", "attrs": TCG["attrs"] | {"xDtype": "INT64"}},
    MX | {"id": "older-mx"},
    {
        "id": "gaps",
        "op": "aclnnInplaceCopy",
        "tensors": {
            "selfRef": FLOATS | {"strides": [4, 1], "storage_shape": [8]},
            "src": FLOATS | {"hex": "0000803f" * 4},
        },
    },
    {"id": "cast", "op": "NpuFormatCast", "tensors": {"srcTensor": FLOATS, "dstTensor": "auto"}},
    {
        "id": "words",
        "op": "aclnnTransQuantParamV3",
        "tensors": {"scale": {"dtype": "FLOAT", "shape": [5]}, "out": "auto"},
        "attrs": {"roundMode": 1},
    },
    {"id": "kernel", "op": "ViewCopy", "tensors": {"src": FLOATS, "dst": FLOATS}},
]


def on_the_shim(home, *case_files, folder):
    made = davsim("kit", *case_files, "-o", folder, "--json").object
    compiler = {"PATH": os.environ["PATH"], "ASCEND_HOME_PATH": home}
    built = run("sh", folder / "build.sh", **compiler)
    assert (built.returncode, built.stderr) == (0, "")
    assert run(folder / "kit").returncode == 0
    return made


@pytest.fixture(scope="module")
def finished(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    made = on_the_shim(home, write_cases(folder / "own.jsonl", *OWN), folder=folder / "my kit")
    assert (made["cases"], made["status_only"], list(made["left_out"])) == (6, 1, ["kernel"])
    return folder / "my kit"


@pytest.fixture
def kit(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "kit")


def judged(kit, *options):
    ran = davsim("verify", kit, "--json", *options)
    return ran.status, {call["id"]: call for call in ran.objects}


def test_every_case_matches_and_is_marked_synthetic(kit):
    status, calls = judged(kit)
    assert (status, list(calls)) == (0, [case["id"] for case in OWN[:-1]])
    assert {(call["verdict"], call["synthetic"]) for call in calls.values()} == {("match", True)}
    assert "ndMxScale is true" in calls["older-mx"]["assumptions"][0]
    assert calls["gaps"]["tensors"][0]["compared_bytes"] == 16


def test_the_kits_case_file_is_the_same_call(kit):
    original = read_cases(write_cases(kit / "original.json", OWN[0]))[0]
    assert run_case(read_cases(kit / "kit.jsonl")[0]).sha256 == run_case(original).sha256


def test_conformance_cases_get_their_recorded_status(home, tmp_path):
    folder = ROOT / "tests/conformance"
    lines = (folder / "weight_quant_preprocess.jsonl").read_text().splitlines()[::10]
    for path in sorted(folder.glob("quant_matmul*_numeric.jsonl")):
        lines += path.read_text().splitlines()
    lines += (folder / "weight_quant_matmul_numeric.jsonl").read_text().splitlines()
    lines += (folder / "weight_quant_matmul.jsonl").read_text().splitlines()[300::30]
    cases = [json.loads(line) for line in lines]
    kit = tmp_path / "kit"
    on_the_shim(home, write_cases(tmp_path / "cases.jsonl", *cases), folder=kit)
    status, calls = judged(kit)
    assert (status, Counter(c["verdict"] for c in calls.values())) == (0, {"match": len(cases)})
    for case, record in zip(cases, sorted(kit.glob("results/*.json")), strict=True):
        if not calls[case["id"]]["assumptions"]:
            assert json.loads(record.read_text())["status"] == case["expect"]["status"]


def test_one_wrong_byte_is_a_mismatch(kit, tmp_path):
    output = kit / "results/0000.outWeight.bin"
    data = bytearray(output.read_bytes())
    data[1297] ^= 1
    output.write_bytes(data)
    status, calls = judged(kit, "-o", tmp_path / "traces")
    call = calls[AWKWARD_ID]
    assert (status, call["verdict"], call["tensors"][0]["first"]["byte"]) == (1, "mismatch", 1297)
    assert replay(call["trace"]).result.equal


@pytest.mark.parametrize(
    ("name", "record", "verdict", "words"),
    [
        ("0000", {"status": 161002}, "mismatch", "the status is 161002, and the model gives 0"),
        ("0001", {"status": 0}, "mismatch", "flow-supported"),
        ("0000", {"status": 0, "run_status": 507035}, "mismatch", "507035"),
        ("0000", {"status": 0}, "skipped", "did not launch"),
        ("0000", {"error": "aclrtMalloc gives 207001"}, "skipped", "207001"),
        ("0000", {"status": "0"}, "skipped", "damaged"),
    ],
)
def test_records_of_a_card_that_disagrees(kit, name, record, verdict, words):
    (kit / f"results/{name}.json").write_text(json.dumps(record))
    call = list(judged(kit)[1].values())[int(name)]
    assert (call["verdict"], words in call["reason"]) == (verdict, True)
    assert words in " ".join(davsim("verify", kit).out.split())


def test_what_was_not_saved_is_never_a_match(kit):
    (kit / "results/0000.outWeightScale.bin").unlink()
    (kit / "results/0002.outWeight.bin").write_bytes(b"cut")
    status, calls = judged(kit)
    assert (status, [calls[id]["verdict"] for id in (AWKWARD_ID, "older-mx")]) == (
        2,
        ["skipped", "skipped"],
    )
    shutil.rmtree(kit / "results")
    assert {call["verdict"] for call in judged(kit)[1].values()} == {"skipped"}


def test_a_run_that_cannot_read_an_input_replaces_the_earlier_result(kit):
    (kit / "inputs/0003.selfRef.bin").unlink()
    assert run(kit / "kit").returncode == 2
    assert judged(kit)[1]["gaps"]["verdict"] == "skipped"


def test_results_are_never_overwritten(kit):
    assert "a kit without results" in error_of("kit", EXAMPLES / "tcg.json", "-o", kit)
    shutil.rmtree(kit / "results")
    assert davsim("kit", EXAMPLES / "tcg.json", "-o", kit).out.startswith("WROTE")


def test_a_kit_needs_a_case_with_a_public_api(tmp_path):
    cases = write_cases(tmp_path / "cases.json", OWN[-1])
    assert "ViewCopy has no public aclnn API" in error_of("kit", cases, "-o", tmp_path / "kit")
    assert not (tmp_path / "kit").exists()


@pytest.mark.parametrize(
    ("statuses", "verdicts"),
    [
        ((161002, 161002, 0), ["match", "match", "skipped"]),
        ((0, 0, 161002), ["skipped", "skipped", "match"]),
        ((161002, 161002, 161002), ["mismatch"] * 3),
        ((0, 161002, 161002), ["skipped", "mismatch", "match"]),
    ],
    ids=["older", "newest", "refuses all", "refuses one shape"],
)
def test_one_version_of_cann_must_explain_every_refusal(tmp_path, statuses, verdicts):
    newest = MX | {"tensors": MX["tensors"] | {"outWeightScale": "auto"}}
    cases = write_cases(tmp_path / "cases.jsonl", newest, newest, MX)
    davsim("kit", cases, "-o", tmp_path / "kit")
    (tmp_path / "kit/results").mkdir()
    for index, status in enumerate(statuses):  # Nothing is launched, so status 0 is skipped.
        (tmp_path / f"kit/results/{index:04}.json").write_text(json.dumps({"status": status}))
    assert [call["verdict"] for call in judged(tmp_path / "kit")[1].values()] == verdicts
