"""One T-CG call gives the same bytes through a case file, Python, C++ and PyTorch."""

import json
import sys
from hashlib import sha256
from importlib.util import find_spec

import numpy as np
import pytest

from davsim import Device, read_trace, replay
from davsim_ops.weight_quant_preprocess import preprocess
from support.cli import davsim
from support.cpp import run

K, N, G = 96, 72, 3  # As in scenarios.cpp.
OUTPUTS = ("outWeight", "outWeightScale")
WEIGHT = np.random.default_rng(1).integers(0, 256, K * N // 2, np.uint8)
SCALE = np.random.default_rng(2).integers(0x3C00, 0x4000, G * N, np.uint16).view(np.uint8)

TORCH = f"""
import sys, torch, torch_npu
from davsim_ops.frontends.torch_npu import raw_bytes

def load(name, dtype):
    return torch.frombuffer(bytearray(open(name, "rb").read()), dtype=dtype).npu()

weight, scale = load("weight.bin", torch.uint8), load("scale.bin", torch.bfloat16)
if sys.argv[1] == "transposed":
    weight, scale = weight.view({N}, -1).t(), scale.view({N}, -1).t()
else:
    weight, scale = weight.view({K}, -1), scale.view({G}, -1)
outputs = torch_npu.npu_weight_quant_preprocess(
    weight, scale, torch.float8_e4m3fn, torch_npu.float4_e2m1fn_x2, torch.bfloat16, k_group_size=32
)
for name, tensor in zip({OUTPUTS}, outputs):
    raw_bytes(tensor).tofile(name + ".bin")
"""


def digests(storages):
    return {name: sha256(data).hexdigest() for name, data in zip(OUTPUTS, storages, strict=True)}


def by_formula(layout):
    if layout == "transposed":
        return digests([WEIGHT, SCALE])
    padded = np.pad(WEIGHT.reshape(K, N // 2), ((0, 0), (0, -N % 32 // 2)))
    return digests([padded.reshape(K, -1, 16).transpose(1, 0, 2).tobytes(), SCALE])


def views(layout):
    transposed = layout == "transposed"
    return [
        {"dtype": dtype, "shape": (rows, N), "strides": (1, rows) if transposed else (N, 1)}
        for dtype, rows in (("FLOAT4_E2M1", K), ("BF16", G))
    ]


def saved_by(ran, folder):
    assert ran.returncode == 0, ran.stderr
    return digests([(folder / f"{name}.bin").read_bytes() for name in OUTPUTS])


def case_file(layout, folder, request):
    weight, scale = views(layout)
    inputs = {
        "weight": weight | {"file": "weight.bin"},
        "weightScale": scale | {"file": "scale.bin"},
    }
    case = {
        "op": "aclnnWeightQuantPreprocess",
        "tensors": inputs | dict.fromkeys(OUTPUTS, "auto"),
        "attrs": {"xDtype": "FLOAT8_E4M3FN", "kGroupSize": 32},
    }
    (folder / "case.json").write_text(json.dumps(case))
    return davsim("run", folder / "case.json", "-o", folder / "trace", "--json").object["sha256"]


def python(layout, folder, request):
    with Device(trace=folder / "trace") as device:
        pairs = zip((WEIGHT, SCALE), views(layout), strict=True)
        out = preprocess(*(device.tensor(data, **view) for data, view in pairs))
        return digests([out.weight.raw(), out.scale.raw()])


def cpp(layout, folder, request):
    program = request.getfixturevalue("scenarios")
    return saved_by(run(program, "tcg", layout, cwd=folder, DAVSIM_TRACE="trace"), folder)


def pytorch(layout, folder, request):
    if find_spec("torch") is None:
        pytest.skip("torch is not installed")
    (folder / "tcg.py").write_text(TORCH)
    command = (sys.executable, "-m", "davsim", "python", "-o", "trace", "tcg.py", layout)
    return saved_by(run(*command, cwd=folder), folder)


@pytest.mark.parametrize("layout", ["row-major", "transposed"])
@pytest.mark.parametrize("door", [case_file, python, cpp, pytorch])
def test_the_same_digests_and_a_trace_that_replays(door, layout, tmp_path, request):
    WEIGHT.tofile(tmp_path / "weight.bin")
    SCALE.tofile(tmp_path / "scale.bin")
    assert door(layout, tmp_path, request) == by_formula(layout)
    (call,) = read_trace(tmp_path / "trace").calls
    assert {name: out.sha256 for name, out in call.result.outputs.items()} == by_formula(layout)
    assert replay(tmp_path / "trace").result.equal
