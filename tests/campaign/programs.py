"""What the campaign runs: cases of every registered op, and programs of several calls."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import davsim
from davsim.jobs.cases import attempt_case
from davsim_ops.weight_quant_preprocess import preprocess
from support.layer import Layer

HERE = Path(__file__).parent
MOST_BYTES = 40_000


class Program(NamedTuple):
    name: str
    run: Callable[[davsim.Device], object]
    case: davsim.Case | None = None


def plan_of(case):
    op = davsim.find_op(case.op)
    call = op.bind(case.descriptors, case.attrs)
    return call, op.prepare(call, davsim.Soc.named(case.soc))


def _with_fresh_out(case):
    """No dump shows what a grouped matmul's out held before, in the rows that no group covers."""
    if not davsim.find_op(case.op).steering:
        return case
    fresh = davsim.TensorSpec(case.descriptors["out[0]"])
    return replace(case, tensors={**case.tensors, "out[0]": fresh})


@cache
def cases_by_op():
    """The small cases that run, in groups that launch the same kernels."""
    found = defaultdict(lambda: defaultdict(list))
    for path in [*sorted(HERE.parent.glob("conformance/*.jsonl")), HERE / "cases.jsonl"]:
        for case in davsim.read_cases(path):
            call, plan = plan_of(case)
            size = sum(each.nbytes for each in call.tensors.values())
            if plan.runs and plan.launches and 0 < size <= MOST_BYTES:
                case = _with_fresh_out(case)
                kernels = tuple(each.name for each in plan.launches)
                found[case.op][plan.flow, plan.mode, kernels, path].append(case)
    return found


def of_op(op, count, random):
    """Up to `count` cases of one op, each group of them in turn."""
    groups = [random.sample(each, len(each)) for each in cases_by_op()[op].values()]
    assert groups, f"{op} has no case: add one to tests/campaign/cases.jsonl"
    random.shuffle(groups)
    turns = range(max(map(len, groups)))
    cases = [group[turn] for turn in turns for group in groups if turn < len(group)]
    return [Program(each.id, partial(attempt_case, case=each), each) for each in cases[:count]]


def tcg_call(device, seed, n=40):
    data = np.random.default_rng(seed)
    weight = device.tensor(data.integers(0, 256, 32 * n, np.uint8), "FLOAT4_E2M1", (64, n))
    scale = device.tensor(data.uniform(0.5, 2, (2, n)).astype(np.float16))
    preprocess(weight, scale, x_dtype="FLOAT8_E4M3FN", k_group_size=32)


def _convert(device, seed, op="TransData", names=("src", "dst")):
    source = device.tensor(np.random.default_rng(seed).random((20, 40)).astype(np.float16))
    device.call(op, {names[0]: source, names[1]: "auto"})


def equal_calls(device):
    for seed in (1, 1, 2, 1):
        tcg_call(device, seed)


def equal_shapes(device):
    for seed in range(4):
        tcg_call(device, seed)


def mixed_ops(device):
    _convert(device, 0)
    tcg_call(device, 1)
    _convert(device, 2, "aclnnNpuFormatCast", ("srcTensor", "dstTensor"))
    _convert(device, 3)
    tcg_call(device, 4, n=72)


def matmul_chain(device):
    """Two layers, in each of which the matmul reads what two other calls wrote."""
    for seed in range(2):
        layer = Layer.random(k=64, n=40, seed=seed)
        packed = (layer.codes[:, 0::2] | layer.codes[:, 1::2] << 4).ravel()
        tensors = {
            "weight": device.tensor(packed, "FLOAT4_E2M1", layer.codes.shape),
            "weightScale": device.tensor(layer.scales),
            "outWeight": "auto",
            "outWeightScale": "auto",
        }
        attrs = {"xDtype": "FLOAT8_E4M3FN", "kGroupSize": 32}
        made = device.attempt("aclnnWeightQuantPreprocess", tensors, attrs).outputs
        factors = {"scale": device.tensor(layer.factors), "out": "auto"}
        words = device.attempt("aclnnTransQuantParamV2", factors).outputs["out"]
        layer.call(device, x2=made["outWeight"], x2Scale=made["outWeightScale"], yScale=words)


def strided_matmul(device):
    out = davsim.Descriptor.of("BF16", (4, 40), (48, 1), storage_shape=(4, 48))
    Layer.random("tcg-nd", k=64, n=40).call(device, out=out)


def mx_matmul(device):
    Layer.random("mx-nz", k=128, n=40, dtype="FLOAT16").call(device)


SEVERAL_CALLS = [
    Program(each.__name__, each)
    for each in (equal_calls, equal_shapes, mixed_ops, matmul_chain, strided_matmul, mx_matmul)
]


def twins(program):
    """Two cases of the same shapes with other generated data, and one that is refused."""
    case = program.case
    refused = replace(case, id="refused", tensors={})
    return [case, refused, replace(case, id=f"{case.id}-twin")]
