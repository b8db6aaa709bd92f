import hashlib

import numpy as np

from davsim import Device
from support.cli import davsim, error_of
from support.dump_files import TIME, dump_bytes, tcg, write, write_call

INPUTS, OUTPUTS = tcg()


def test_each_payload_is_listed_with_its_digest(tmp_path):
    _, path = write_call(tmp_path, INPUTS, OUTPUTS)
    result = davsim("inspect", path, "--json").object
    assert (result["path"], result["kind"]) == (str(path), "operator dump")
    assert {
        "name": "output.0",
        "dtype": "FLOAT4_E2M1",
        "format": "FRACTAL_NZ_C0_32",
        "shape": [3, 4, 16, 32],
        "size": 3072,
        "sha256": hashlib.sha256(OUTPUTS[0].data).hexdigest(),
    }.items() <= result["tensors"][0].items()
    assert davsim("inspect", path, "--json", "--no-digests").object["tensors"][0]["sha256"] is None


def test_a_trace_in_a_folder_is_one_entry(tmp_path):
    with Device(trace=tmp_path / "runs" / "a") as device:
        device.call("TransData", {"src": device.tensor(np.ones((2, 3), np.float16)), "dst": "auto"})
    result = davsim("inspect", tmp_path, "--json").object
    assert (result["kind"], [each["size"] for each in result["tensors"]]) == ("trace", [12, 512])
    assert "TransData tiling_key=21000" in davsim("inspect", tmp_path / "runs" / "a").out


def test_a_damaged_file_stops_no_folder(tmp_path):
    damaged = write(tmp_path / f"A.a.1.2.{TIME}", b"")
    write_call(tmp_path, INPUTS, OUTPUTS)
    ran = davsim("inspect", tmp_path, "--json")
    assert (ran.status, [len(each["tensors"]) for each in ran.objects]) == (2, [0, 2, 2])
    assert "the header is cut" in ran.err
    assert f"{damaged}: the header is cut" in error_of("inspect", damaged)


def test_names_from_a_file_cannot_drive_the_terminal(tmp_path):
    out = davsim("inspect", write(tmp_path / "f", dump_bytes(INPUTS, op_name="\x1b[2J权"))).out
    assert "op_name \\x1b[2J权" in out
