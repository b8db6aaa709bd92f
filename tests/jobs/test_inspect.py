import hashlib

import numpy as np
import pytest

from davsim import Device, DumpWriter, inspect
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


def test_the_empty_lock_files_of_a_kernel_cache_are_passed_over(tmp_path):
    write(tmp_path / "kernel_meta" / "te_add_0123.lock", b"")
    write(tmp_path / "kernel_meta" / "held.lock", b"1234")
    ran = davsim("inspect", tmp_path, "--json")
    assert (ran.status, ran.object["path"]) == (0, str(tmp_path / "kernel_meta" / "held.lock"))
    write(tmp_path / "kernel_meta" / "te_add_0123.o", b"")
    assert davsim("inspect", tmp_path).status == 2


def record(folder, count):
    """Copies, of which call 7 is refused, so that the dump has one call fewer."""
    with Device(trace=folder / "t", observers=[DumpWriter(folder / "d")]) as device:
        for number in range(count):
            device.label = f"line {number}"
            src = device.tensor(np.full((2, 3), number, np.float16))
            op = "TransData" if number % 2 else "TensorMove"
            device.attempt(op, {"src": src, "dst": None if number == 7 else "auto"})


def listed_calls(*args):
    lines = map(str.split, davsim("inspect", *args).out.splitlines())
    return [int(words[0]) for words in lines if words[0].isdecimal()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    record(folder := tmp_path_factory.mktemp("run"), 30)
    return folder


def test_each_call_takes_one_line(run):
    assert listed_calls(run / "t") == list(range(30))
    assert listed_calls(run / "d") == list(range(29))
    lines = davsim("inspect", run / "t").out.splitlines()
    assert len(lines) == 30 + 5 and lines[2].split()[:3] == ["TensorMove", "15", "calls"]
    assert " ".join(lines[5 + 7].split()) == "7 TransData refused operands-not-null line 7"
    assert len(davsim("inspect", run / "d").out.splitlines()) == 29 + 5
    assert davsim("inspect", run / "d", "--long").out.count("operator dump") == 58
    assert len(davsim("inspect", run / "d", "--json").objects) == 58


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        (("--op", "trans_data", "--call", "4-12"), [5, 7, 9, 11]),
        (("--call", "27-", "--call", "2"), [2, 27, 28, 29]),
        (("--verdict", "refused"), [7]),
        (("--call", "30"), []),
    ],
)
def test_filters_pick_calls_and_their_tensors(run, flags, numbers):
    result = davsim("inspect", run / "t", *flags, "--json").object
    assert [call["call"] for call in result["details"]["calls"]] == numbers
    assert sorted({int(each["name"].split(":")[0]) for each in result["tensors"]}) == numbers
    assert f"{len(numbers)} of 30 calls" in davsim("inspect", run / "t", *flags).out


def test_filters_on_a_dump(run):
    assert [
        each["call"] for each in davsim("inspect", run / "d", "--call", 8, "--json").objects
    ] == [8, 8]
    assert len(inspect(run / "d", verdict="match").details["calls"]) == 29
    assert inspect(run / "d", verdict="mismatch").details["calls"] == []


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("t", ("--verdict", "mismatch"), "no call in a trace is 'mismatch'"),
        ("d", ("--verdict", "refused"), "no call in a dump is 'refused'"),
        ("t", ("--verdict", "refuse"), "did you mean 'refused'"),
        ("t", ("--call", "9-2"), "runs backwards"),
        ("t", ("--call", "-1"), "takes N, N-M or N-"),
        ("t/chunks", ("--call", "1"), "nothing to filter"),
    ],
)
def test_a_filter_that_can_find_nothing_is_an_error(run, source, flags, message):
    assert message in error_of("inspect", run / source, *flags)


def test_a_long_listing_is_summed_up_and_keeps_what_went_wrong(run, monkeypatch):
    monkeypatch.setattr("davsim.report.inspect._MOST_LINES", 10)
    monkeypatch.setattr("davsim.report.inspect._SOME_LINES", 2)
    assert listed_calls(run / "t") == [0, 1, 7, 27, 28, 29]
    assert listed_calls(run / "t", "--all") == list(range(30))
    assert len(davsim("inspect", run / "t", "--json").object["details"]["calls"]) == 30


def test_a_damaged_file_is_never_summed_up(tmp_path):
    record(tmp_path, 12)
    path = max((tmp_path / "d").rglob("TransData_9_*"))
    path.write_bytes(path.read_bytes()[:-1])
    ran = davsim("inspect", tmp_path / "d")
    assert (ran.status, ran.out.count("operator dump"), path.name in ran.out) == (2, 1, True)
