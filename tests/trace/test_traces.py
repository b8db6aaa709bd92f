import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from davsim import (
    Descriptor,
    Device,
    History,
    InputError,
    Refused,
    Tensor,
    read_trace,
    replay,
    safe_name,
)
from davsim_ops.view_copy import VIEW_COPY
from davsim_ops.weight_quant_preprocess import preprocess
from support.cli import davsim, error_of
from support.formulas import random_bytes, tcg_case, write_cases


def records_of(trace):
    return [json.loads(line) for line in (trace / "trace.jsonl").read_text().splitlines()]


def tcg(device):
    weight = device.tensor(random_bytes(64 * 20), "fp4", (64, 40))
    return preprocess(weight, device.tensor(np.ones((2, 40), np.float16)))


def test_chunks_are_named_by_their_sha256_and_stored_once(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        out = tcg(device)
    chunks = {path.name: path.read_bytes() for path in (tmp_path / "t/chunks").iterdir()}
    assert all(hashlib.sha256(data).hexdigest() == name for name, data in chunks.items())
    assert len(chunks) == 3  # The scale and its copy are one.
    *_, result, end = records = records_of(tmp_path / "t")
    assert chunks[result["outputs"]["outWeight"]["sha256"]] == out.weight.raw().tobytes()
    assert (end["records"], end["outcome"]) == (len(records), "completed")
    assert str(tmp_path) not in json.dumps(records)


def test_a_pool_costs_only_what_calls_use(tmp_path):
    flat = Descriptor.of("UINT8", [64])
    with Device(trace=tmp_path / "t") as device:
        pool = device.allocate(64 << 30)
        pool.host_write(1 << 30, random_bytes(1 << 20))
        src, dst = (Tensor(device, pool, start, flat) for start in ((1 << 30) + 128, 40 << 30))
        device.call("ViewCopy", {"src": src, "dst": dst})
        pool.host_view(src.start + 8, src.start + 12)[:] = 7
        device.call("ViewCopy", {"src": src, "dst": dst})
    writes = [
        (r["offset"], r["size"]) for r in records_of(tmp_path / "t") if r["record"] == "host_write"
    ]
    assert writes == [(src.start, 64), (src.start + 8, 4)]
    assert sum(path.stat().st_size for path in (tmp_path / "t").rglob("*.*")) < 10_000
    assert replay(tmp_path / "t").result.equal


def test_a_failing_program_keeps_its_trace(tmp_path):
    with pytest.raises(Refused), Device(trace=tmp_path / "t") as device:
        preprocess(tcg(device).scale, device.tensor(np.ones(1, np.float16)))
    *_, refusal, end = records_of(tmp_path / "t")
    assert (refusal["rule"], end["outcome"]) == ("flow-supported", "refused")
    assert replay(tmp_path / "t").result.equal


def test_a_killed_run_leaves_no_trace_and_the_next_run_tidies_up(tmp_path):
    program = (
        "import davsim, os, sys; device = davsim.Device(trace=sys.argv[1]);"
        "device.call('TransData', {'src': device.tensor([[1, 2]], 'INT8'), 'dst': 'auto'});"
        "os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", program, tmp_path / "t"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "t").exists()
    Device(trace=tmp_path / "t").close()
    assert os.listdir(tmp_path) == ["t"]  # noqa: PTH208


@pytest.mark.parametrize("limit", [100, 1500, 100_000])
def test_a_full_disk_leaves_the_earlier_trace(tmp_path, limit):
    case = write_cases(tmp_path / "case.json", tcg_case(1024, 512))
    Device(trace=tmp_path / "t").close()
    ran = subprocess.run(
        [sys.executable, "-B", "-m", "davsim", "run", case, "-o", tmp_path / "t"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (ran.returncode, ran.stdout) == (2, "")
    assert f"cannot write {tmp_path / 't'}: File too large" in ran.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["case.json", "t"]
    assert read_trace(tmp_path / "t").calls == ()


@pytest.mark.parametrize(
    "job", [("extract", "t", "weightScale", "-o", "o.npy"), ("export", "t", "-o", "o")]
)
def test_a_full_disk_names_the_output_and_leaves_none(trace, job):
    ran = subprocess.run(
        [sys.executable, "-B", "-m", "davsim", *job],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
        cwd=trace.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (ran.returncode, list(trace.parent.iterdir())) == (2, [trace])
    assert f"cannot write {job[-1]}" in ran.stderr


def test_ctrl_c_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), Device(trace=tmp_path / "t") as device:
        tcg(device)
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("theirs", ["t", "t/notes.txt", "t/chunks/notes.txt", "t/trace.jsonl"])
def test_only_a_trace_is_overwritten(tmp_path, theirs):
    case = write_cases(tmp_path / "case.json", tcg_case())
    if theirs != "t":
        assert davsim("run", case, "-o", tmp_path / "t").status == 0
        assert davsim("run", case, "-o", tmp_path / "t").status == 0
    (tmp_path / theirs).write_text("mine")
    assert "exists and is not a trace" in error_of("run", case, "-o", tmp_path / "t")
    assert (tmp_path / theirs).read_text() == "mine"


def test_ids_stay_inside_the_output_folder(tmp_path):
    ids = ["../up", "/abs", ".", "a/b", "a%2Fb", "x" * 300, "\u6743\u91cd 1", "\x1b[2J", ""]
    cases = write_cases(tmp_path / "c.jsonl", *(tcg_case(id=id) for id in ids))
    ran = davsim("run", cases, "-o", tmp_path / "out")
    assert (ran.status, "\x1b" in ran.out) == (0, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.jsonl", "out"]
    assert len([read_trace(path) for path in (tmp_path / "out").iterdir()]) == len(ids)
    assert safe_name("\u6743\u91cd 1") == "\u6743\u91cd 1"


@pytest.fixture
def trace(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        tcg(device)
    return tmp_path / "t"


def test_unknown_keys_and_windows_line_ends_are_ignored(trace):
    lines = [json.dumps({"later": [1], **record}, sort_keys=True) for record in records_of(trace)]
    (trace / "trace.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert replay(trace).result.equal


def test_a_byte_that_is_not_text_damages_only_its_own_record(trace):
    file = trace / "trace.jsonl"
    file.write_bytes(file.read_bytes().replace(b'"completed"', b'"compl\xffted"'))
    damaged = read_trace(trace, salvage=True)
    assert len(damaged.calls) == 1 and "cannot be trusted" in damaged.damage


def test_a_label_is_kept_and_changes_nothing_else(trace, tmp_path):
    with Device(trace=tmp_path / "labelled") as device:
        device.label = "\u5c42 3 \udcff"
        tcg(device)
    assert read_trace(tmp_path / "labelled").calls[0].record.label == "\u5c42 3 \\udcff"
    records = records_of(tmp_path / "labelled")
    for record in records:
        record.pop("label", None)
    assert records == records_of(trace)  # The seals too, so older readers open it.
    assert davsim("compare", trace, tmp_path / "labelled").status == 0
    assert replay(tmp_path / "labelled", output=tmp_path / "again")
    assert records_of(tmp_path / "again") == records_of(tmp_path / "labelled")


def test_a_later_version_is_refused_by_name(trace):
    text = (trace / "trace.jsonl").read_text()
    (trace / "trace.jsonl").write_text(text.replace('"version":1', '"version":2'))
    assert "format version 2" in error_of("replay", trace)


def test_a_chunk_that_links_out_of_the_folder_is_not_followed(trace, tmp_path):
    history = History(trace)
    weight = history.find("weight")
    chunk = trace / "chunks" / weight.state.sha256
    chunk.rename(tmp_path / "outside")
    chunk.symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="is missing"):
        history.storage(weight)


def test_a_digest_only_trace_holds_no_tensor_bytes(tmp_path):
    with Device(trace=tmp_path / "t", digest_only=True) as device:
        tcg(device)
    assert [path.name for path in (tmp_path / "t").iterdir()] == ["trace.jsonl"]
    assert "digest-only" in error_of("extract", tmp_path / "t", "weight", "-o", tmp_path / "w.bin")
    assert "digest-only" in error_of("replay", tmp_path / "t")


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("rename", [1, 2])
def test_a_replacement_that_is_cut_off_leaves_one_of_the_traces(
    trace, monkeypatch, stop, when, rename
):
    renames, real = [], Path.rename

    def interrupted(self, target):
        renames.append(target)
        if (len(renames), when) != (rename, "before"):
            real(self, target)
        if len(renames) == rename:
            raise stop

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises((KeyboardInterrupt, InputError)):
        Device(trace=trace).close()
    assert list(trace.parent.iterdir()) == [trace]
    assert len(read_trace(trace).calls) == (0 if (rename, when) == (2, "after") else 1)


def test_a_kill_between_the_renames_leaves_the_old_trace_beside_it(trace):
    program = (
        "import davsim, os, pathlib, sys; real = pathlib.Path.rename;"
        "pathlib.Path.rename = lambda *args: (real(*args), os._exit(9));"
        "davsim.Device(trace=sys.argv[1]).close()"
    )
    assert subprocess.run([sys.executable, "-c", program, trace], check=False).returncode == 9
    Device(trace=trace).close()
    (old,) = trace.parent.glob("t.old-*")
    assert len(read_trace(old).calls) == 1


@pytest.mark.parametrize(
    ("limit", "value", "tiling"),
    [
        ("MAX_RANGES", 3, {}),
        ("MAX_LINE_BYTES", 300, {}),
        ("MAX_RECORDS", 4, {}),
        ("MAX_RANGES", 4, {"share": 0.5}),
        ("MAX_RANGES", 4, {"rows": np.int64(3)}),
    ],
)
def test_no_trace_is_written_that_could_not_be_read(trace, monkeypatch, limit, value, tiling):
    monkeypatch.setattr(f"davsim.trace.writer.{limit}", value)
    plan = VIEW_COPY.plan

    def retiled(call, soc):
        (kernel,) = (planned := plan(call, soc)).launches
        return planned.replace(launches=(replace(kernel, tiling=kernel.tiling | tiling),))

    monkeypatch.setattr(VIEW_COPY, "plan", retiled)
    gapped = Descriptor.of("INT8", [4], [2], storage_shape=[8])
    with pytest.raises(InputError, match="a trace "), Device(trace=trace) as device:
        device.call(VIEW_COPY, {"src": device.tensor(np.ones(4, np.int8)), "dst": gapped})
    assert read_trace(trace).calls[0].record.op == "aclnnWeightQuantPreprocess"


@pytest.mark.parametrize(
    ("shape", "strides", "gaps"),
    [
        ([5], [2], 4),
        ([4, 3], [5, 1], 3),
        ([3, 2], [1, 4], 1),
        ([3, 2], [3, 2], 3),
        ([2, 3], [7, 2], 5),
    ],
)
def test_too_many_gaps_are_refused_before_the_launch(tmp_path, monkeypatch, shape, strides, gaps):
    view = Descriptor.of("INT8", shape, strides, storage_shape=[32])

    def copy_into(make):
        with Device(trace=tmp_path / "t") as device:
            src = device.tensor(np.ones(shape, np.int8))
            device.call(VIEW_COPY, {"src": src, "dst": make(device)})

    monkeypatch.setattr("davsim.runtime.recorder.MAX_RANGES", gaps)
    copy_into(lambda device: view)
    monkeypatch.setattr("davsim.runtime.recorder.MAX_RANGES", gaps - 1)
    copy_into(lambda device: device.upload(view, np.zeros(32, np.uint8)))
    with pytest.raises(InputError, match="dst would have over"):
        copy_into(lambda device: view)


def resealed(trace, kind, change):
    records = records_of(trace)
    record = next(each for each in records if each["record"] == kind)
    change(record)
    del record["seal"]
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    record["seal"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    (trace / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))


@pytest.mark.parametrize("side", ["reads", "writes"])
def test_a_launch_without_operands_is_an_error_of_ours(trace, side):
    resealed(trace, "launch", lambda record: record[side].clear())
    assert f"{side} nothing" in error_of("locate", trace, "outWeight", "--byte", 3)


def test_a_storage_larger_than_gm_is_an_error_of_ours(trace, tmp_path):
    def enlarge(record):
        record["inputs"]["weightScale"]["descriptor"]["storage_shape"] = [3, 2**63 - 1]

    davsim("export", trace, "-o", tmp_path / "dump")
    resealed(trace, "call", enlarge)
    assert "larger than GM" in error_of("compare", trace, tmp_path / "dump")
    assert "larger than GM" in error_of("cut", trace, "-o", tmp_path / "c")


def test_a_stored_line_that_states_an_empty_list_opens(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        device.call("TransData", {"src": device.tensor(np.ones((4, 8), "f2")), "dst": "auto"})
    path = tmp_path / "t/trace.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    (call,) = (each for each in records if each["record"] == "call")
    call["quirks"] = []
    del call["seal"]
    text = json.dumps(call, sort_keys=True, separators=(",", ":"))
    call["seal"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    assert replay(tmp_path / "t").result.equal
    path.write_text(path.read_text().replace('"revision": 1', '"revision": 2'))
    with pytest.raises(InputError, match="changed after it was written"):
        read_trace(tmp_path / "t")
