import json
from pathlib import Path

import numpy as np
import pytest

from davsim import (
    Device,
    DumpWriter,
    compare_files,
    export_dump,
    open_file,
    parse_case,
    run_case,
    verify,
)
from support.cli import davsim, error_of
from support.dump_files import noise, tcg, write

INPUTS, OUTPUTS = tcg(72, 40)
CONFORMANCE = Path(__file__).parents[1] / "conformance"
L2, L0 = "aclnnWeightQuantPreprocess_0_L2", "aclnnWeightQuantPreprocess_0_L0"


def preprocess(device, weight, scale):
    outputs = {"outWeight": "auto", "outWeightScale": "auto"}
    tensors = {"weight": weight, "weightScale": scale} | outputs
    device.call("WeightQuantPreprocess", tensors, {"xDtype": "e4m3"})


def listing(paths):
    """Each file's op type and name, and its tensors."""
    files = [open_file(path) for path in paths]
    assert [file.origin.time for file in files] == sorted({file.origin.time for file in files})
    assert all(file.origin.synthetic for file in files)
    return [
        (
            file.origin.op_type,
            file.origin.op_name,
            [(t.name, t.dtype, t.shape) for t in file.tensors],
        )
        for file in files
    ]


@pytest.fixture
def trace(tmp_path):
    with Device(trace=tmp_path / "trace") as device:
        preprocess(device, *(device.tensor(e.data, e.dtype, e.shape) for e in INPUTS))
    return tmp_path / "trace"


def test_a_non_transposed_call_gives_four_files(trace, tmp_path):
    paths = export_dump(trace, tmp_path / "dump", device_id=3).files
    weight, tiled = (
        ("input.0", "FLOAT4_E2M1", (72, 40)),
        ("output.0", "FLOAT4_E2M1", (2, 5, 16, 32)),
    )
    assert listing(paths) == [
        (L2, "aclnnWeightQuantPreprocess", [weight, ("input.1", "FLOAT16", (3, 40))]),
        (L0, "TransData", [weight]),
        (L0, "TransData", [tiled]),
        (L2, "aclnnWeightQuantPreprocess", [tiled, ("output.1", "FLOAT16", (3, 40))]),
    ]
    assert Path(paths[0]).parent.relative_to(tmp_path).as_posix() == "dump/20010909014640/3"
    assert Path(paths[3]).read_bytes().endswith(OUTPUTS[0].data + OUTPUTS[1].data)
    originals = [open_file(path).tensors[0].original_shape for path in paths[2:]]
    assert originals == [(72, 40), (2, 5, 16, 32)]
    assert "synthetic" in davsim("verify", tmp_path / "dump").out
    assert compare_files(trace, tmp_path / "dump").synthetic


def test_a_live_device_writes_large_and_strided_copies_as_their_kernels(tmp_path):
    writer = DumpWriter(tmp_path, "input")
    with Device(observers=[writer]) as device:
        weight = device.tensor(noise(1024 * 400), "fp4", (800, 1024)).T
        preprocess(device, weight, device.tensor(np.ones((800, 32), np.float16)).T)
    scale = ("FLOAT16", (800, 32))
    assert listing(writer.written)[1:] == [
        (L0, "TensorMoveAiCore", [("input.0", "UINT8", (800, 512))]),
        (L0, "ViewCopyAiCore", [("input.0", *scale), ("input.1", *scale)]),
    ]


def test_only_an_earlier_export_is_replaced(trace, tmp_path):
    assert davsim("export", trace, "-o", tmp_path / "dump").status == 0
    ran = davsim("export", trace, "-o", tmp_path / "dump", "--mode", "output", "--json")
    assert len(ran.object["files"]) == len(list(tmp_path.glob("dump/*/0/*"))) == 2
    write(tmp_path / "dump" / "notes.txt", b"mine")
    assert "left as it is" in error_of("export", trace, "-o", tmp_path / "dump")


def test_a_damaged_trace_leaves_no_output(trace, tmp_path):
    for chunk in (trace / "chunks").iterdir():
        chunk.unlink()
    assert "does not replay" in error_of("export", trace, "-o", tmp_path / "dump")
    assert [path.name for path in tmp_path.iterdir()] == ["trace"]


@pytest.mark.parametrize("name", ["weight_quant_preprocess", "trans_data", "view_copy"])
def test_accepted_cases_survive_the_round_trip(tmp_path, name):
    cases = map(json.loads, (CONFORMANCE / f"{name}.jsonl").read_text().splitlines())
    small = [case for case in cases if case["expect"].get("sha256") and not case.get("quirks")]
    verdicts = set()
    for case in small[:: len(small) // 25]:
        trace, dump = tmp_path / case["id"], tmp_path / f"{case['id']}.dump"
        run_case(parse_case(case), trace)
        export_dump(trace, dump)
        assert compare_files(trace, dump).equal, case["id"]
        verdicts |= {call.verdict for call in verify(dump).calls}
    assert "mismatch" not in verdicts
    assert ("skipped" if name == "view_copy" else "match") in verdicts
