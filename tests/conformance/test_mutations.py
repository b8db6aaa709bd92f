"""Conformance cases with fields changed at random: only verdicts, and davsim's errors, come out."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

from davsim import DType, Format, InputError, check_case, parse_case, replay, run_case
from davsim.model.names import spread_lists

FILES = sorted(Path(__file__).parent.glob("*.jsonl"))
ODD_SIZES = (0, 1, 2, 3, 33, 1 << 40)


def mutate(rng, tensors):
    name = rng.choice([name for name, each in tensors.items() if each])
    tensor = tensors[name]
    rank = len(tensor["shape"])
    changes = (
        {"dtype": rng.choice(list(DType)).name},
        {"format": rng.choice(list(Format)).name},
        {"shape": [rng.choice((size, *ODD_SIZES)) for size in tensor["shape"]]},
        {"shape": tensor["shape"][1:], "strides": None},
        {"strides": rng.choices((-1, *ODD_SIZES), k=rank)},
        {"offset": rng.choice((-1, *ODD_SIZES))},
        {"storage_shape": rng.choices(ODD_SIZES, k=rng.randrange(3))},
    )
    tensors[name] = tensor | rng.choice(changes) | {"hex": None}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_run_check_and_replay_agree(path, tmp_path):
    rng, judged = random.Random(0), 0
    cases = map(json.loads, path.read_text().splitlines())
    accepted = [case for case in cases if case["expect"]["status"] == 0]
    for case in rng.choices(accepted, k=60):
        tensors = spread_lists(case["tensors"])
        mutate(rng, tensors)
        results = None
        with suppress(InputError):  # Sizes past 64 bits, or past the SoC's memory.
            odd = parse_case({"op": case["op"], "attrs": case["attrs"], "tensors": tensors})
            results = check_case(odd), run_case(odd, tmp_path / "t")
        if results:
            checked, ran = results
            assert (checked.status, checked.rule) == (ran.status, ran.rule), tensors
            # Only a run sees the values of a group list.
            assert checked.fault == ran.fault or "outside x and out" in ran.fault, tensors
            assert replay(tmp_path / "t").result.equal, tensors
            judged += 1
    assert judged > 40
