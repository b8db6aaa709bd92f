"""`check` and `rules`, and the chain's findings in `run` and `preprocess`."""

import json
from pathlib import Path

import numpy as np
import pytest

from davsim import Device
from davsim.model import GlobalMemory
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.weight_quant_preprocess import preprocess
from support.cli import davsim, error_of
from support.formulas import tcg_case, write_cases
from support.matmul import NZ, V5, matmul_case, tensor

ROOT = Path(__file__).parents[2]


def rules(findings):
    return [each["rule"] for each in findings]


def test_extents_alone():
    ran = davsim("check", "--k", 7168, "--n", 36, "--json")
    (violation,) = ran.object["violations"]
    assert (ran.status, ran.object["status"], ran.object["flow"]) == (1, 0, "MM_A8F4_TCG")
    assert (violation["op"], violation["message"]) == (NZ, "N = 36 is not a multiple of 8")
    assert violation["hint"].startswith("pad to 40, or pass the weight transposed to V5")
    assert davsim("check", "--k", 7168, "--n", 36, "--layout", "ND").status == 0


def test_the_matmuls_free_arguments_are_flags():
    flags = ("--m", 5, "--out-dtype", "fp16", "--y-scale", "none", "--transpose-x2")
    result = davsim("check", "--k", 64, "--n", 8, *flags, "--json").object
    expected = ["x2-transposition", "tcg-yscale-required", "tcg-x2scale-matches-out"]
    assert rules(result["violations"]) == expected
    assert result["consumer"]["tensors"]["x1"]["shape"] == [5, 64]


def test_nothing_is_allocated(monkeypatch):
    monkeypatch.delattr(GlobalMemory, "allocate")
    assert davsim("check", "--k", 2**30, "--n", 2**30).status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "both --k and --n"),
        (("--k", 64), "both --k and --n"),
        (("--k", -1, "--n", 8), "negative"),
        (("--k", 2**70, "--n", 8), "64 bits"),
        (("--k", 64, "--n", 8, "--out-dtype", "bf17"), "did you mean 'BF16'"),
        (("case.json", "--k", 64), "in place of a file"),
        (("absent.json",), "absent.json"),
    ],
)
def test_bad_usage(arguments, cause):
    assert cause in error_of("check", *arguments)


def test_exit_status_and_text_over_several_cases(tmp_path):
    other = matmul_case(V5, x1=tensor("INT4", 4, 128), x2=tensor("INT4", 128, 40), yScale=None)
    expected = matmul_case(n=36) | {"expect": {"rule": "nz-n-align"}}
    for cases, status, verdict in [
        ([matmul_case(), expected], 0, "PASSED"),
        ([matmul_case(), other], 2, "NOT MODELLED"),
        ([other, tcg_case(72, 36)], 1, "REFUSED LATER"),
        ([other, matmul_case() | {"expect": {"status": 161002}}], 1, "FAILED"),
    ]:
        write_cases(tmp_path / "cases.jsonl", *cases)
        ran = davsim("check", tmp_path / "cases.jsonl")
        assert ran.status == status and f"\n{verdict}: " in ran.out
        assert max(map(len, ran.out.splitlines())) <= 100


def test_a_trace_is_checked_call_by_call(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        weight = device.tensor(np.zeros(64 * 18, np.uint8), "fp4", (64, 36))
        out = preprocess(weight, device.tensor(np.ones((2, 36), np.float16)))
        assert [each.rule for each in out.warnings] == ["nz-n-align"]
        arguments = {"x2": out.weight, "x2Scale": out.scale, "out": "auto"}
        device.attempt(NZ, arguments | {"x1": device.tensor(np.ones((2, 64)), "e4m3")})
    first, second = davsim("check", tmp_path / "t", "--json").objects
    assert (first["status"], rules(first["violations"])) == (0, ["nz-n-align"])
    assert rules(second["violations"]) == ["group-size-k", "tcg-yscale-required", "nz-n-align"]


def test_run_warns_of_the_chain_and_explains_a_refusal(tmp_path):
    write_cases(tmp_path / "cases.jsonl", tcg_case(64, 36))
    ran = davsim("run", tmp_path / "cases.jsonl", "--json")
    assert (ran.status, rules(ran.object["warnings"])) == (0, ["nz-n-align"])
    write_cases(tmp_path / "cases.jsonl", tcg_case(64, 35))
    assert "likely cause extent-unsupported" in davsim("run", tmp_path / "cases.jsonl").out


def quantised_product(folder, x, *flags):
    """What the matmul makes of `preprocess --quantize`'s files, and the command's JSON."""
    command = ("preprocess", folder / "w.npy", "--quantize", "--axes", "kn", "-o", folder / "t")
    result = davsim(*command, "--y-scale", folder / "y.npy", *flags, "--json").object
    device, tensors = Device(), []
    for name in ("outWeight", "outWeightScale"):
        davsim("extract", folder / "t", name, "-o", folder / "out.bin")
        fields = {key: result["outputs"][name][key] for key in ("dtype", "shape", "format")}
        fields["storage_shape"] = result["outputs"][name]["storage_shape"]
        tensors.append(device.tensor((folder / "out.bin").read_bytes(), **fields))
    y_scale = device.tensor(np.load(folder / "y.npy"))
    out = quant_matmul(device.tensor(x, "e4m3"), *tensors, y_scale=y_scale)
    return out.numpy().astype(np.float64), result


def test_quantize_gives_the_y_scale(tmp_path):
    weight, x = np.random.default_rng(0).normal(0, 0.001, (128, 16)), np.eye(128)
    np.save(tmp_path / "w.npy", weight.astype(np.float32))
    plain, result = quantised_product(tmp_path, x)
    assert (result["y_scale"]["shape"], result["y_scale"]["word"]) == (
        [1, 16],
        "0x000040003F800000",
    )
    fitted, fitted_result = quantised_product(tmp_path, x, "--fit-fp8")
    assert [rules(each["warnings"]) for each in (result, fitted_result)] == [
        ["weights-flushed"],
        [],
    ]
    assert "in 64 of 64 groups" in result["warnings"][0]["message"]
    # FP4 alone loses about a tenth. Without fitting, FP8's subnormals lose far more.
    errors = [np.linalg.norm(each - weight) / np.linalg.norm(weight) for each in (fitted, plain)]
    assert errors[0] < 0.13 and errors[1] > 0.4


def test_compare_takes_the_output_as_a_reference(tmp_path):
    case = json.loads(
        (ROOT / "tests/conformance/quant_matmul_numeric.jsonl").read_text().split("\n")[0]
    )
    write_cases(tmp_path / "case.json", case)
    davsim("run", tmp_path / "case.json", "-o", tmp_path / "t")
    bits = np.frombuffer(bytes.fromhex(case["expect"]["hex"]), np.uint16).copy()
    bits[np.argmax(bits & 0x7FFF)] += 1
    bits.tofile(tmp_path / "device.bin")
    result = davsim("compare", tmp_path / "t", f"out={tmp_path / 'device.bin'}", "--json").object
    assert (result["equal"], result["tensors"][0]["basis"]) == (False, "tolerance")


def test_the_rule_reference_is_current():
    page = (ROOT / "docs/rules.md").read_text(encoding="utf-8")
    assert page == davsim("rules").out, "run: davsim rules > docs/rules.md"


@pytest.mark.parametrize("name", ["quant_matmul", "weight_quant_preprocess"])
def test_every_finding_is_in_the_reference(name):
    page = davsim("rules").out
    results = davsim("check", ROOT / f"tests/conformance/{name}.jsonl", "--json").objects
    assert {result["exit_status"] for result in results} == {0}
    violations = [each for result in results for each in result["violations"]]
    assert all(each["hint"] for each in violations)
    found = {*rules(violations), *(r for result in results for r in rules(result["warnings"]))}
    assert [rule for rule in found if f"| `{rule}` |" not in page] == []
