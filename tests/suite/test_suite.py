"""What a suite holds, judged from its case file alone."""

import json
import re
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import davsim as api
from davsim_ops.suite import write_suite
from davsim_ops.weight_quant_preprocess import REGISTRY, WEIGHT_QUANT_PREPROCESS, entry_for
from support.cli import davsim, error_of
from support.formulas import write_cases

PREPROCESS = WEIGHT_QUANT_PREPROCESS.name


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return write_suite(tmp_path_factory.mktemp("suite") / "all")


@pytest.fixture(scope="module")
def cases(suite):
    return api.read_cases(suite.path)


@pytest.fixture(scope="module")
def matmuls(cases):
    return [case for case in cases if case.op != PREPROCESS]


def call_of(case):
    return api.find_op(case.op).bind(case.descriptors, case.attrs)


def test_every_entry_runs_and_every_rule_refuses_once(cases, suite):
    running = [case for case in cases if case.op == PREPROCESS and case.expect["status"] == 0]
    taken = [entry_for(call_of(case)) for case in running]
    assert [e.name for entries in REGISTRY.values() for e in entries if e not in taken] == []
    refusals = sorted(case.expect["rule"] for case in cases if case.expect["status"])
    assert refusals == sorted(rule.id for rule in WEIGHT_QUANT_PREPROCESS.rules())
    assert len({case.id.casefold() for case in cases}) == len(cases) == suite.cases


def test_each_case_meets_its_expectations_and_no_defect(suite):
    for result in api.check_file(suite.path):
        assert (result.unmet, result.quirks, result.fault) == ((), (), None), result.id


def test_t_cg_has_its_routes_within_the_limit(cases, suite):
    routes = set()
    for case in cases:
        if case.group == "MM_A8F4_TCG" and case.op == PREPROCESS and case.expect["status"] == 0:
            assert sum(each.nbytes for each in case.descriptors.values()) <= 8 << 20
            for kernel in WEIGHT_QUANT_PREPROCESS.prepare(call_of(case), api.Soc.named()).launches:
                key = (kernel.tiling or {}).get("tiling_key")
                routes.add((kernel.output.tensor == "outWeight", kernel.name, key))
    of_weight = {(True, "TransData", 21000), (True, "memcpy", None), (True, "TensorMove", 1)}
    of_others = {("memcpy", None), ("TensorMove", 2), ("ViewCopy", 122), ("ViewCopy", 222)}
    assert routes >= of_weight | {(False, *each) for each in of_others}
    assert suite.flows[-1].not_covered[0].startswith("TransData 21001: add --max-bytes")


def on_a_device(case):
    device = api.Device()
    arguments = {
        name: device.upload(spec.descriptor, spec.given_storage())
        if spec.content
        else device.empty(spec.descriptor)
        for name, spec in case.tensors.items()
    }
    return device.attempt(case.op, arguments, case.attrs)


def by_k(scale, k):
    """A scale [N], [G, N] or [G / 2, N, 2] as one row for each k. The suite's groups are 32."""
    rows = (
        np.atleast_2d(scale) if scale.ndim < 3 else scale.swapaxes(1, 2).reshape(-1, scale.shape[1])
    )
    return rows.repeat(32, axis=0)[:k] if len(rows) > 1 else rows


def in_float32(outcome, random):
    """The output, from a plain formula that adds the terms one by one in a random order."""
    (out,) = outcome.outputs.values()
    half = out.numpy().dtype

    def operand(*names):
        found = [t for name, t in outcome.tensors.items() if name.removesuffix("[0]") in names]
        return found[0].numpy() if found else None

    x = operand("x", "x1").astype(np.float32)
    k = x.shape[1]
    x_scale = operand("x1Scale", "perTokenScaleOptional")
    if x_scale is not None:
        x = x * by_k(x_scale.swapaxes(0, 1), k).T.astype(np.float32)
    weight, scale = (
        operand("weight", "x2"),
        operand("x2Scale", "antiquantScale", "antiquantScaleOptional"),
    )
    offset, bias = operand("antiquantOffsetOptional"), operand("bias", "biasOptional")
    words, counts = operand("yScale"), operand("groupListOptional")
    if counts is None:
        counts, weight, scale = [len(x)], [weight], [scale]
    results = []
    for expert, rows in enumerate(np.split(x, np.cumsum(counts)[:-1])):
        w = weight[expert].astype(np.float32)
        if offset is not None:
            w = w + by_k(offset, k).astype(np.float32)
        w = w * by_k(scale[expert], k).astype(np.float32)
        if x_scale is None:
            w = w.astype(half)
        if words is not None:
            w = w.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
        terms = list(rows.T[:, :, None] * w.astype(np.float32)[:, None, :])
        if bias is not None:
            terms.append(bias.reshape(len(counts), -1)[expert].astype(np.float32))
        total = np.zeros((len(rows), w.shape[1]), np.float32)
        for place in random.permutation(len(terms)):
            exact = total.astype(np.float64) + terms[place]
            total = total + terms[place]
            assert (total == exact).all()
        results.append(total)
    factors = 1 if words is None else words.astype(np.uint32).view(np.float32)
    return (np.concatenate(results) * factors).astype(half)


def test_the_matmuls_are_exact_in_any_order(matmuls, suite):
    assert {case.group for case in matmuls} == {each.flow for each in suite.flows}
    random = np.random.default_rng(0)
    for case in matmuls:
        outcome = on_a_device(case)
        result = in_float32(outcome, random)
        assert case.expect["exact"] and np.isfinite(result.astype(np.float32)).all()
        assert list(case.expect["sha256"].values()) == [api.digest(result.view(np.uint8).ravel())]
        data_warnings = [w.rule for w in outcome.plan.warnings if w.message[0].isdigit()]
        assert data_warnings == [], case.id


def test_each_known_mistake_of_a_matmul_changes_some_output(matmuls):
    shows = defaultdict(bool)
    for case in matmuls:
        outcome = on_a_device(case)
        (out,), (kernel,) = outcome.outputs.values(), outcome.plan.launches
        bound = kernel.error_bound([outcome.tensors[each.tensor].raw() for each in kernel.inputs])
        columns = np.arange(8)
        for mistake in bound.faults(np.zeros(out.shape)):
            if not shows[kernel.name, mistake.id]:
                wrong = api.encode(mistake.estimate(columns)[0], out.dtype)
                shows[kernel.name, mistake.id] = (wrong != out.codes()[:, columns]).any()
    assert len(shows) > 30 and [key for key in shows if not shows[key]] == []


def test_a_flow_by_any_name_gives_the_same_files(tmp_path):
    small = ("--max-bytes", "100,000", "-o", tmp_path / "suite")
    ran = davsim("suite", "--flow", "f8f4", *small)
    assert "TensorMove 1" in ran.out.partition("not covered:")[2]
    first = (tmp_path / "suite/cases.jsonl").read_text()
    assert davsim("suite", "--flow", "T-CG", "--flow", "MM_A8F4_TCG", *small).status == 0
    assert (tmp_path / "suite/cases.jsonl").read_text() == first
    assert davsim("run", tmp_path / "suite/cases.jsonl").status == 0


def test_nothing_of_the_users_is_replaced(tmp_path):
    (tmp_path / "cases.jsonl").write_text("mine")
    assert "is not a suite" in error_of("suite", "-o", tmp_path)
    assert "did you mean 'A8F4_TCG'" in error_of(
        "suite", "--flow", "A8F4_TGC", "-o", tmp_path / "a"
    )
    assert "--max-bytes" in error_of(
        "suite", "--flow", "tcg", "--max-bytes", 1, "-o", tmp_path / "a"
    )
    assert [each.name for each in tmp_path.iterdir()] == ["cases.jsonl"]


def test_a_kit_warns_of_a_golden_that_is_mostly_nan(matmuls, suite, tmp_path):
    lines = Path(suite.path).read_text().splitlines()
    case = next(each for each in map(json.loads, lines) if each["id"] == matmuls[-1].id)
    for tensor in case["tensors"].values():
        tensor.pop("file", None)
    conformance = (Path(__file__).parents[1] / "conformance/weight_quant_matmul.jsonl").read_text()
    (tiled_y,) = (line for line in conformance.splitlines() if '"wqm-nz-ok-0039"' in line)
    generated = tmp_path / "generated.jsonl"
    write_cases(generated, case | {"id": "generated"}, json.loads(tiled_y))
    ran = davsim("kit", generated, "-o", tmp_path / "kit")
    assert re.search(r"case generated would prove little: (9\d|100)% of its out is NaN", ran.out)
