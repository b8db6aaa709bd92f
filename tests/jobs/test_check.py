"""`check` passes only what it has judged and found right, however the call reaches it."""

from dataclasses import replace

import numpy as np
import pytest

from davsim import Chain, Descriptor, Device, Finding, NpuArch, Tensor, check_file
from davsim_ops.checkpoint import calls, checkpoint
from davsim_ops.weight_quant_preprocess import REGISTRY, WEIGHT_QUANT_PREPROCESS, check_weight
from support.checkpoints import save
from support.cli import davsim
from support.formulas import random_bytes, tcg_case, write_cases
from support.matmul import V5, check, matmul_case, rules, tensor

FP4 = "FLOAT4_E2M1"
EXCHANGED_BLOCKS = tensor(FP4, 128, 64, format="NZ_C0_32", storage_shape=[8, 2, 16, 32])
HAZARD = matmul_case(n=64, x2=EXCHANGED_BLOCKS)
QUIRK = tcg_case(weightScale=tensor("FLOAT16", 2, 40, storage_shape=[3, 40]))
CONSUMERS_HAZARD = tcg_case(128, 4, weight=tensor(FP4, 128, 4, strides=[1, 128]))
WRONG = {
    "nz-block-order": HAZARD,
    "whole-storage-copy": QUIRK,
    "scale-transposed": CONSUMERS_HAZARD,
}


@pytest.fixture
def checked(tmp_path):
    def run(case):
        ran = davsim("check", write_cases(tmp_path / "case.json", case))
        return ran.status, ran.out.partition(":")[0]

    return run


@pytest.mark.parametrize("rule", WRONG)
def test_accepted_but_wrong_is_a_finding(checked, tmp_path, rule):
    result = check(WRONG[rule])
    assert (bool(result), result.violations, rules(result.warnings)) == (False, (), [rule])
    assert checked(WRONG[rule]) == (1, "ACCEPTED BUT WRONG")
    assert davsim("run", tmp_path / "case.json", "-o", tmp_path / "trace").status == 0
    ran = davsim("check", tmp_path / "trace")
    assert ran.status == 1 and ran.out.startswith("ACCEPTED BUT WRONG")
    assert ": passes" not in ran.out or rule == "whole-storage-copy"


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        (HAZARD | {"expect": {"status": 0}}, (0, "PASSED")),
        (QUIRK | {"quirks": ["whole-storage-copy"]}, (0, "PASSED")),
        (QUIRK | {"quirks": []}, (1, "FAILED")),
        (tcg_case(n=36) | {"quirks": []}, (1, "REFUSED LATER")),
        # `check` cannot meet these expectations, so they excuse nothing.
        (HAZARD | {"expect": {"sha256": {"out": "0" * 64}}}, (1, "ACCEPTED BUT WRONG")),
        (tcg_case(n=36) | {"expect": {"origin": "a note"}}, (1, "REFUSED LATER")),
        (tcg_case() | {"expect": {"hex": "00"}}, (0, "OK")),
    ],
)
def test_a_case_passes_on_the_expectations_that_it_meets(checked, case, verdict):
    assert checked(case) == verdict


@pytest.mark.parametrize(("k", "n"), [(7168, 4096), (4096, 4096), (256, 8)])
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("nz", "bf16"), ("nd", "bf16"), ("nz", "fp16"), ("nd", "fp16"), ("nz", "e8m0")],
)
def test_well_formed_weights_pass(k, n, layout, dtype):
    ran = davsim("check", "--k", k, "--n", n, "--layout", layout, "--scale-dtype", dtype)
    assert ran.status == 0 and ran.out.startswith("OK")


def test_a_matmul_that_is_not_modelled_is_no_pass(checked):
    weight = tensor(FP4, 64, 40, strides=[1, 64])
    with_gaps = tensor(FP4, 64, 40, strides=[1, 128], storage_shape=[40, 128])
    scale = tensor("FLOAT16", 2, 40, strides=[1, 2])
    case = tcg_case(weight=weight, weightScale=scale, outWeight=with_gaps)
    case["tensors"]["weight"] |= {"storage_shape": [40, 128]}
    result = check(case)
    assert result.consumer.op == V5 and "gathering copy" in result.consumer.not_modelled
    assert not result


def test_a_matmul_that_would_fault_is_a_hazard():
    short = tensor(FP4, 64, 40, strides=[1, 64], storage_shape=[20, 64])
    result = check(tcg_case(weight=short, weightScale=tensor("FLOAT16", 2, 40, strides=[1, 2])))
    assert [(each.rule, each.hazard) for each in result.warnings] == [("chain-faults", True)]


@pytest.mark.parametrize(("shift", "status"), [(0, 0), (1, 1)])
def test_a_trace_knows_where_its_tensors_lay(tmp_path, shift, status):
    """In place nothing is copied, so no quirk is met. One byte further, the copy races."""
    with Device(trace=tmp_path / "trace") as device:
        pool = device.tensor(random_bytes(1281))
        weight = pool.view(Descriptor.of("fp4", [40, 64]).T)
        larger = Descriptor.of("fp16", [40, 2], storage_shape=[41, 2])
        scale = device.tensor(np.ones((41, 2), np.float16)).view(larger)
        out = Tensor(device, pool.allocation, shift, weight.descriptor)
        tensors = {
            "weight": weight,
            "weightScale": scale,
            "outWeight": out,
            "outWeightScale": scale,
        }
        device.attempt(WEIGHT_QUANT_PREPROCESS, tensors, {"xDtype": "e4m3"})
    (result,) = check_file(tmp_path / "trace")
    assert (result.exit_status, result.quirks) == (status, ())
    assert ("overlap" in (result.fault or "")) == bool(shift)


def misreads(request, plan, soc, choices):
    return Chain("matmul", warnings=(Finding("matmul", "misread", "it is wrong", hazard=True),))


@pytest.mark.parametrize(("consumer", "status"), [(misreads, 1), (None, 2)])
def test_extents_and_checkpoints_agree(monkeypatch, request, tmp_path, consumer, status):
    entries = tuple(replace(each, consumer=consumer) for each in REGISTRY[NpuArch.DAV_3510])
    monkeypatch.setitem(REGISTRY, NpuArch.DAV_3510, entries)
    calls.verdict_on.cache_clear()
    request.addfinalizer(calls.verdict_on.cache_clear)
    model = save(tmp_path / "m.safetensors", {"a.weight": np.ones((40, 64), np.float16)})
    assert check_weight(64, 40).exit_status == davsim("check", "-k", 64, "-n", 40).status == status
    assert checkpoint(model).exit_status == status
    assert checkpoint(model, tmp_path / "prepared").exit_status == status
