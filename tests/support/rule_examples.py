"""Writes the `examples.jsonl` beside each op, from which `davsim rules ID` shows a fix.

Run it after adding rules: `python tests/support/rule_examples.py`. For each id it keeps the
simplest call that shows it, of the conformance cases, some seeds, and random changes to them.
"""

import copy
import inspect
import json
import random
from collections import defaultdict
from pathlib import Path

import davsim
from davsim_ops.quant_batch_matmul_v4.modes import V5, WEIGHT_NZ
from davsim_ops.quant_batch_matmul_v4.order import check_arguments

CONFORMANCE = Path(__file__).parents[1] / "conformance"
TRIALS = 6000


def tensor(dtype, *shape, **fields):
    return {"dtype": dtype, "shape": list(shape), **fields}


ND, NZ = tensor("FLOAT16", 32, 32), {"format": "FRACTAL_NZ", "storage_shape": [2, 2, 16, 16]}
WORDS = {"scale": tensor("FLOAT", 1, 8), "out": tensor("UINT64", 1, 8)}
SEEDS = [
    {"op": "aclnnNpuFormatCast", "tensors": {"srcTensor": ND, "dstTensor": ND | NZ}},
    {"op": "aclnnNpuFormatCast", "tensors": {"srcTensor": ND | NZ, "dstTensor": ND}},
    {"op": "aclnnNpuFormatCast", "tensors": {"srcTensor": ND | NZ, "dstTensor": ND | NZ}},
    {"op": "aclnnInplaceCopy", "tensors": {"selfRef": ND, "src": ND}},
    {"op": "aclnnInplaceCopy", "tensors": {"selfRef": ND | NZ, "src": ND}},
    {"op": "TensorMove", "tensors": {"src": ND, "dst": ND}},
    {"op": "aclnnTransQuantParamV3", "tensors": WORDS, "attrs": {"roundMode": 0}},
]
DTYPES = ["FLOAT", "FLOAT16", "BF16", "INT8", "INT32", "FLOAT4_E2M1", "DOUBLE", "COMPLEX32"]
FORMATS = ["ND", "NCL", "NCHW", "FRACTAL_NZ", "FRACTAL_NZ_C0_32", "FRACTAL_Z"]
NUMBERS = [0, 1, 2, 3, 7, 16, 33, 64, 2**31]


def described(value):
    """Without bytes, which a check does not read."""
    if isinstance(value, list):
        return [described(each) for each in value]
    if isinstance(value, dict):
        return {key: each for key, each in value.items() if key not in ("hex", "file")}
    return value


def changed(case, rng):
    case = json.loads(json.dumps(case))
    attrs, tensors = case.get("attrs", {}), case["tensors"]
    name = rng.choice([*tensors, *attrs, None])
    if name in attrs:
        attrs[name] = rng.choice(NUMBERS)
    elif name and rng.random() < 0.1:
        del tensors[name]
    elif name and isinstance(tensors[name], dict | list) and tensors[name]:
        each = tensors[name]
        if isinstance(each, list):
            each = each[0] or {}
        shape = each.get("shape", [])
        choices = {
            "dtype": rng.choice(DTYPES),
            "format": rng.choice(FORMATS),
            "shape": rng.choice([[*shape[:-1], rng.choice(NUMBERS)], [1, *shape], shape[1:]]),
            "strides": [rng.choice([-1, 1, 2, 64]) for _ in shape],
            "storage_shape": [rng.choice(NUMBERS)],
            "offset": rng.choice(NUMBERS),
        }
        key = rng.choice(list(choices))
        each[key] = choices[key]
    return case


def count_broken(case, result):
    """Count the rules that a case breaks. The quantised matmul reports several as one.

    The fix of such a violation may be another rule's, so it makes a poor example.
    """
    if result.op not in (V5, WEIGHT_NZ):
        return len(result.violations)
    call = davsim.find_op(case.op).bind(case.descriptors, case.attrs)
    return len(check_arguments(call).broken)


def shown_by(fields):
    """Each id that a case shows, with a key that sorts the clearest example first."""
    try:
        case = davsim.parse_case(copy.deepcopy(fields))
        result = davsim.check_case(case)
    except davsim.DavsimError:
        return {}
    broken, size = count_broken(case, result), len(json.dumps(fields))
    own = [each for each in result.violations if each.op == result.op or each.rule == result.rule]
    return {
        each.rule: (not each.hint, broken, len(result.warnings), size)
        for each in (*own, *result.warnings)
    }


def examples_of(cases, ids):
    best, rng = {}, random.Random(0)

    def offer(case, is_changed):
        for id, key in shown_by(case).items():
            key = (*key[:2], is_changed, *key[2:])
            if id in ids and (id not in best or key < best[id][0]):
                best[id] = (key, json.dumps(case, separators=(",", ":")))

    for case in cases:
        offer(case, False)
    for _ in range(TRIALS):
        case = changed(rng.choice(cases), rng)
        offer(changed(case, rng) if rng.random() < 0.3 else case, True)
    by_case = defaultdict(list)
    for id in sorted(best):
        by_case[best[id][1]].append(id)
    print(f"{len(best)} of {len(ids)}; without an example:", *sorted(ids - best.keys()))
    return [f'{{"id":"{" ".join(shown)}",{case[1:]}\n' for case, shown in by_case.items()]


def main():
    cases, ids = defaultdict(list), defaultdict(set)
    lines = (line for path in sorted(CONFORMANCE.glob("*.jsonl")) for line in path.open())
    for case in (*SEEDS, *map(json.loads, lines)):
        op = davsim.find_op(case["op"])
        folder = Path(inspect.getfile(type(op))).parent
        tensors = {name: described(each) for name, each in case["tensors"].items() if each}
        cases[folder].append({"op": op.name, "tensors": tensors, "attrs": case.get("attrs", {})})
        ids[folder] |= ({rule.id for rule in op.rules()} | op.warnings().keys()) - op.fixes().keys()
    for folder in cases:
        print(folder.name, end=": ")
        (folder / "examples.jsonl").write_text("".join(examples_of(cases[folder], ids[folder])))


if __name__ == "__main__":
    main()
