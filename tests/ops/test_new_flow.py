"""A data flow is one entry in another package: every command learns of it from there."""

import json
from contextlib import ExitStack
from hashlib import sha256, shake_128

import numpy as np
import pytest

from davsim import read_cases
from support.cli import davsim, error_of
from support.formulas import write_cases
from support.injected import nz
from support.matmul import tensor
from support.plugins import installed

# No flow of upstream's takes this x, this weight or this scale.
PREAMBLE = """
import davsim
from davsim import Format, Operand, Plan, Rule
from davsim_ops.weight_quant_preprocess import *

JUDGE = make_judge("INT8", "FLOAT8_E5M2", "FLOAT", PER_CHANNEL)
COPIES = (Copy(WEIGHT), Copy(SCALE), Copy(BIAS))
TO_NZ = (ToFractal(WEIGHT, Format.FRACTAL_NZ), Copy(SCALE))

def rule(id, holds):
    return Rule(id, "it holds", holds, lambda call: "it does not hold")

class Inverting(davsim.Kernel):
    name = "Invert"

    def run(self, inputs, output):
        output[:] = ~inputs[0]

class Invert(Process):
    def plan(self, request, soc):
        read, written = (Operand.flat(name, request[name]) for name in self.role[1:])
        return Plan(launches=(Inverting(inputs=(read,), output=written),))
"""
PLAIN = 'DataFlowEntry("MM_A8W8", JUDGE, (), COPIES)'


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield lambda entry=PLAIN, package="mine": stack.enter_context(
            installed(tmp_path, package, f"{PREAMBLE}\nFLOW = {entry}", flows={"flow": "FLOW"})
        )


def case(tmp_path, attrs=(), **more):
    tensors = {
        "weight": tensor("FLOAT8_E5M2", 64, 41),
        "weightScale": tensor("FLOAT", 41),
        "outWeight": "auto",
        "outWeightScale": "auto",
    }
    attrs = {"xDtype": "INT8", **dict(attrs)}
    call = {"id": "c", "op": "WeightQuantPreprocess", "tensors": tensors | more, "attrs": attrs}
    return write_cases(tmp_path / "case.json", call)


WEIGHT = np.frombuffer(shake_128(b"c/weight").digest(64 * 41), np.uint8).reshape(64, 41)


@pytest.mark.parametrize(
    ("processes", "written"),
    [("COPIES", WEIGHT), ("TO_NZ", nz(WEIGHT, 32)), ("(Invert(WEIGHT), Copy(SCALE))", ~WEIGHT)],
    ids=["copy", "fractal", "own kernel"],
)
def test_it_runs_its_dump_verifies_and_it_gets_a_suite(install, tmp_path, processes, written):
    install(f'DataFlowEntry("MM_A8W8", JUDGE, (), {processes})')
    ran = davsim("run", case(tmp_path), "-o", "trace", "--json")
    assert (ran.status, ran.object["flow"], ran.object["quirks"]) == (0, "MM_A8W8", [])
    assert ran.object["sha256"]["outWeight"] == sha256(written.tobytes()).hexdigest()
    assert davsim("export", "trace", "-o", "dump").status == 0
    verified = davsim("verify", "dump", "--json")
    assert (verified.status, verified.objects[0]["verdict"]) == (0, "match")
    assert "run as MM_A8W8 with xDtype INT8" in verified.out

    (flow,) = davsim("suite", "--flow", "a8w8", "-o", "suite", "--json").object["flows"]
    assert {"aligned", "ragged", "no blind spot"} <= set(flow["covers"]["row-major"])
    assert "row-major: no matmul, as the entry names no consumer" in flow["not_covered"]
    assert davsim("check", "suite/cases.jsonl").status == 0


def test_a_conversion_that_ignores_the_strides_says_so(install, tmp_path):
    install('DataFlowEntry("MM_A8W8", JUDGE, (), TO_NZ)')
    transposed = tensor("FLOAT8_E5M2", 64, 41, strides=[1, 64])
    ran = davsim("run", case(tmp_path, weight=transposed), "--json")
    assert ran.object["quirks"] == ["strides-ignored"]


def test_every_expert_of_a_packed_stack_is_copied(install, tmp_path):
    install('DataFlowEntry("GMM", make_judge("INT8", "INT4", (), rank=3), FOUR_BIT, COPIES)')
    ran = davsim("run", case(tmp_path, weight=tensor("INT4", 3, 8, 10)), "--json")
    assert (
        ran.object["sha256"]["outWeight"] == sha256(shake_128(b"c/weight").digest(120)).hexdigest()
    )


@pytest.mark.parametrize(
    ("tensors", "rule"),
    [
        ({"biasOptional": tensor("FLOAT", 41)}, "out-bias-paired"),
        ({"weightOffsetOptional": tensor("FLOAT", 41)}, "offset-absent"),
        ({"outWeight": tensor("FLOAT8_E5M2", 64, 42)}, "out-weight-shape"),
    ],
)
def test_the_processes_bring_their_checks(install, tmp_path, tensors, rule):
    install()
    ran = davsim("check", case(tmp_path, **tensors), "--json")
    assert (ran.status, ran.object["rule"]) == (1, rule)
    assert ran.object["violations"][0]["hint"]


def test_check_says_that_its_consumer_is_not_modelled(install, tmp_path):
    install()
    for arguments in ([case(tmp_path)], ["-k", 64, "-n", 8, "--flow", "A8W8", "--layout", "nd"]):
        ran = davsim("check", *arguments)
        assert ran.status == 2 and ran.out.startswith("NOT MODELLED: ")
        assert "then the consumer of MM_A8W8: not modelled" in ran.out
    assert "no call with the layout nz" in error_of("check", "-k", 64, "-n", 8, "--flow", "A8W8")


def test_a_check_may_rely_on_the_one_before(install, tmp_path):
    positive = 'rule("positive", lambda call: call.k_group_size > 0)'
    whole = 'rule("whole-groups", lambda call: call.k % call.k_group_size == 0)'
    judge = 'make_judge("INT8", "FLOAT8_E5M2", "FLOAT")'
    install(f'DataFlowEntry("MM_A8W8", {judge}, ({positive}, {whole}), TO_NZ)')
    assert davsim("check", case(tmp_path), "--json").object["rule"] == "positive"
    davsim("run", case(tmp_path, {"kGroupSize": 32}), "-o", "trace")
    davsim("export", "trace", "-o", "dump")
    assert davsim("verify", "dump").status == 0
    (flow,) = davsim("suite", "--flow", "MM_A8W8", "-o", "suite", "--json").object["flows"]
    assert {"positive", "whole-groups"} <= set(flow["refusals"])
    assert any("hide wrong-pitch" in each for each in flow["not_covered"])


@pytest.mark.parametrize(("whole_k", "whole_n"), [(64, 1), (512, 8)])
def test_a_flow_of_whole_groups_still_gets_padding_and_a_large_weight(install, whole_k, whole_n):
    whole = f'rule("whole", lambda call: call.k % {whole_k} == 0 and call.n % {whole_n} == 0)'
    install(f'DataFlowEntry("MM_A8W8", JUDGE, ({whole},), TO_NZ)')
    (flow,) = davsim("suite", "--flow", "MM_A8W8", "-o", "suite", "--json").object["flows"]
    cases = read_cases("suite/cases.jsonl")
    shapes = [each.descriptors["weight"].shape for each in cases if each.expect["status"] == 0]
    assert any(n % 32 for _, n in shapes) and any(k * n > 400_000 for k, n in shapes)
    assert "whole" in flow["refusals"]
    assert flow["not_covered"][0].startswith("row-major: a tail in K, as the flow takes no such")


def test_the_suite_reports_a_check_that_raises_and_goes_on(install, caplog):
    whole = 'rule("whole-groups", lambda call: call.k % call.k_group_size == 0)'
    install(f'DataFlowEntry("MM_A8W8", make_judge("INT8", "INT8", "FLOAT"), ({whole},), COPIES)')
    assert davsim("suite", "--flow", "MM_A8W8", "-o", "suite").status == 0
    assert "raises ZeroDivisionError" in caplog.text and "mine.py:" in caplog.text


def test_it_cannot_take_the_calls_of_a_built_in_flow(install):
    install('DataFlowEntry("MINE", make_judge("BF16", "INT8", "BF16", PER_GROUP), (), COPIES)')
    assert "an earlier entry takes them" in error_of("suite", "--flow", "MINE", "-o", "suite")
    ran = davsim("suite", "--flow", "MINE", "--flow", "A16F4_PERGROUP", "-o", "suite")
    assert ran.status == 2 and "none that runs for MINE" in ran.out


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (PLAIN.replace("MM_A8W8", "mm_a8f4_tcg"), "davsim already has the flow mm_a8f4_tcg"),
        (PLAIN.replace('"MM_A8W8"', "QuantDataFlow.MM_A16MXF4"), "davsim already has"),
        (PLAIN.replace("MM_A8W8", "../a"), "must be a name"),
        (PLAIN.replace("()", "(FOUR_BIT,)"), "checks holds a tuple in place of a Rule"),
        (PLAIN.replace("COPIES", "COPIES[:1]"), "one process each for WEIGHT and SCALE"),
        ("ToFractal(SCALE, Format.FRACTAL_NZ)", "ToFractal takes WEIGHT"),
        ("42", "holds a int in place of a DataFlowEntry"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_plugin_that_cannot_be_used_is_reported(install, tmp_path, caplog, entry, words):
    install(entry, "broken")
    install()
    assert davsim("run", case(tmp_path), "--json").object["flow"] == "MM_A8W8"
    (message,) = caplog.messages
    assert "of the package broken is left out" in message and words in message


def test_two_packages_cannot_share_a_flow(install, tmp_path, caplog):
    install(PLAIN, "first")
    install(PLAIN.replace("COPIES", "TO_NZ"), "second")
    assert davsim("run", case(tmp_path), "--json").object["launches"][0]["kernel"] == "memcpy"
    assert "first already has the flow MM_A8W8" in caplog.text


def test_a_kit_without_its_plugin_is_not_judged(tmp_path):
    with installed(tmp_path, "mine", f"{PREAMBLE}\nFLOW = {PLAIN}", flows={"flow": "FLOW"}):
        assert davsim("kit", case(tmp_path), "-o", tmp_path / "kit").status == 0
    (tmp_path / "kit/results").mkdir()
    (tmp_path / "kit/results/0000.json").write_text(json.dumps({"status": 0, "run_status": 0}))
    ran = davsim("verify", tmp_path / "kit", "--json")
    assert ran.status == 2 and "MM_A8W8: install its plugin" in ran.object["reason"]
