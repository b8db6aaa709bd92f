import json

import numpy as np
import pytest

from davsim import (
    NEVER_WRITTEN,
    Descriptor,
    Device,
    Fault,
    InputError,
    KernelOp,
    Operand,
    Plan,
    Ranges,
    read_trace,
    replay,
)
from davsim.runtime import Kernel, plugins
from davsim_ops.trans_data import TRANS_DATA
from davsim_ops.trans_data.kernel import NdToNz
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS
from support.cli import davsim, error_of
from support.formulas import nibbles, random_bytes, tcg_case, tcg_nz, write_cases

WEIGHT = random_bytes(64 * 20)


@pytest.fixture
def trace(tmp_path):
    weight = {"dtype": "fp4", "shape": [64, 40], "hex": WEIGHT.tobytes().hex()}
    davsim("run", write_cases(tmp_path / "c.json", tcg_case(weight=weight)), "-o", tmp_path / "t")
    return tmp_path / "t"


def lines_of(trace):
    return (trace / "trace.jsonl").read_text().splitlines(keepends=True)


def step_of(trace, text):
    return next(step for step, line in enumerate(lines_of(trace)) if text in line)


def verdict(*args):
    ran = davsim("replay", *args, "--json")
    return ran.status, ran.object["equal"], ran.object["cause"], ran.object["first_divergent_step"]


def test_an_intact_trace_is_equal(trace):
    assert verdict(trace) == (0, True, None, None)
    assert davsim("replay", trace, "--json").object["steps"] == len(lines_of(trace))


@pytest.mark.parametrize(
    "damage", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[::-1])]
)
def test_every_changed_or_missing_chunk_is_reported(trace, damage):
    for chunk in list((trace / "chunks").iterdir()):
        original = chunk.read_bytes()
        damage(chunk)
        needs_it = (chunk.name in line and '"launch"' not in line for line in lines_of(trace))
        assert verdict(trace) == (1, False, "corrupt", list(needs_it).index(True))
        chunk.write_bytes(original)


def test_every_changed_or_missing_record_is_reported(trace):
    lines = lines_of(trace)
    for step in range(1, len(lines)):
        record = json.loads(lines[step])
        key = next(k for k in ("size", "op", "kernel", "outputs", "outcome") if k in record)
        edited = json.dumps(record | {key: type(record[key])()}) + "\n"
        for replacement in ([], [edited], ["{\n"]):
            (trace / "trace.jsonl").write_text(
                "".join(lines[:step] + replacement + lines[step + 1 :])
            )
            assert verdict(trace) == (1, False, "corrupt", step)


def test_a_changed_model_is_told_from_a_divergence(trace, monkeypatch):
    monkeypatch.setattr(NdToNz, "run", lambda self, inputs, output: output.fill(1))
    step = step_of(trace, '"TransData"')
    assert verdict(trace) == (1, False, "diverged", step)
    monkeypatch.setattr(WEIGHT_QUANT_PREPROCESS, "revision", 2)
    assert verdict(trace) == (1, False, "model-changed", step)


def test_other_tiling_over_the_same_bytes_diverges(trace, monkeypatch):
    def retiled(tiling, **fields):
        return NdToNz(tiling=tiling | {"tiling_key": 1}, **fields)

    monkeypatch.setattr("davsim_ops.trans_data.op.NdToNz", retiled)
    assert verdict(trace) == (1, False, "diverged", step_of(trace, '"TransData"'))
    changes = replay(trace).result.changes
    assert any("tiling tiling_key was 21000, and is now 1" in each.what for each in changes)
    assert not any(each.of_bytes for each in changes)


def test_other_never_written_bytes_diverge(trace, monkeypatch):
    monkeypatch.setattr(NdToNz, "carry", lambda self, inputs, output: Ranges.span(0, 16))
    assert verdict(trace)[:3] == (1, False, "diverged")
    (change,) = replay(trace).result.changes
    assert "the never-written part of outWeight" in change.what


def test_a_host_write_keeps_its_never_written_bytes(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        src = device.empty(Descriptor.of("fp16", [16, 16]))
        src.allocation.host_write(0, random_bytes(512), Ranges.span(32, 64))
        device.call(TRANS_DATA, {"src": src, "dst": "auto"})
    replayed = replay(tmp_path / "t", until=step_of(tmp_path / "t", '"result"'))
    assert replayed.result.equal and replayed.tensors["src"].unwritten == Ranges.span(32, 64)


class Third(KernelOp):
    """A reference op whose rounding error the test chooses."""

    name, exact, error = "Third", False, 0

    class Divide(Kernel):
        name = "Divide"

        def run(self, inputs, output):
            output.view(np.uint16)[:] = (inputs[0].view(np.float16) / 3).view(
                np.uint16
            ) + Third.error

    def plan_launch(self, src, dst, soc):
        kernel = self.Divide(inputs=(Operand.flat("src", src),), output=Operand.flat("dst", dst))
        return Plan(launches=(kernel,))


@pytest.fixture
def reference_trace(tmp_path):
    with Device(trace=tmp_path / "r") as device:
        src = device.tensor(np.ones((2, 2), np.float16))
        third = device.call(Third(), {"src": src, "dst": src.descriptor}).outputs["dst"]
        device.call(TRANS_DATA, {"src": third, "dst": "auto"})
    return tmp_path / "r"


def test_a_missing_plugin_stops_replay_but_not_extract_or_locate(reference_trace, tmp_path):
    assert verdict(reference_trace) == (2, None, "plugin-missing", None)
    assert davsim("extract", reference_trace, "0:dst", "-o", tmp_path / "d.npy").status == 0
    assert np.load(tmp_path / "d.npy").tolist() == [[np.float16(1 / 3)] * 2] * 2
    located = davsim("locate", reference_trace, "1:dst", "--byte", 0, "--json").object
    assert [(hop["kernel"], hop["core"]) for hop in located["trail"]] == [("Divide", None)]


@pytest.mark.parametrize(("error", "equal"), [(0, True), (1, True), (2, False)])
def test_a_reference_output_may_be_one_unit_off(reference_trace, monkeypatch, error, equal):
    entries = {
        **plugins._entries(),
        "Third": type("Entry", (), {"name": "Third", "value": "Third", "load": Third}),
    }
    monkeypatch.setattr(plugins, "_entries", lambda: entries)
    monkeypatch.setattr(Third, "error", error)
    try:
        assert replay(reference_trace).result.equal is equal
    finally:
        plugins.find_op.cache_clear()


def test_until_shows_any_step(trace, tmp_path):
    launch = step_of(trace, '"TransData"')
    before, after = (replay(trace, until=step).tensors for step in (launch - 1, launch))
    assert set(before["outWeight"].raw()) == set(after["outWeightScale"].raw()) == {NEVER_WRITTEN}
    np.testing.assert_array_equal(after["outWeight"].raw(), tcg_nz(nibbles(WEIGHT).reshape(64, 40)))
    live = davsim("replay", trace, "--until", launch, "--json").object["live"]
    assert {each["name"]: each["never_written_bytes"] for each in live} == {
        "weight": 0,
        "weightScale": 0,
        "outWeight": 0,
        "outWeightScale": 160,
    }
    davsim("extract", trace, "outWeight", "--step", launch - 1, "-o", tmp_path / "early.bin")
    assert (tmp_path / "early.bin").read_bytes() == bytes([NEVER_WRITTEN]) * 2048
    assert "not in GM at step 1" in error_of(
        "extract", trace, "outWeight", "--step", 1, "-o", tmp_path / "x"
    )
    assert "not 99" in error_of("replay", trace, "--until", 99)


def test_freed_tensors_are_not_live(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        src = device.empty(Descriptor.of("INT8", [4]))
        device.call("ViewCopy", {"src": src, "dst": "auto"})
        device.free(src)
    assert list(replay(tmp_path / "t", until=len(lines_of(tmp_path / "t")) - 1).tensors) == ["dst"]


def test_another_soc_changes_tiling_and_no_byte(trace):
    result = davsim("replay", trace, "--soc", "Ascend950PR_950z", "--json").object
    assert result["equal"]
    assert [each["what"] for each in result["changes"]] == [
        "TransData: tiling block_dim was 72, and is now 8"
    ]


def test_a_replaced_input_shows_what_follows_from_it(trace, tmp_path):
    other = random_bytes(64 * 20, 5)
    other.tofile(tmp_path / "w.bin")
    replacing = ("--input", f"weight={tmp_path / 'w.bin'}")
    assert verdict(trace, *replacing, "-o", tmp_path / "new")[:3] == (1, False, "replaced")
    text = davsim("replay", trace, *replacing).out
    assert "SHA-256 of outWeight " in text
    assert "outWeightScale" not in text
    davsim("extract", tmp_path / "new", "outWeight", "-o", tmp_path / "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == tcg_nz(nibbles(other).reshape(64, 40)).tobytes()
    assert verdict(tmp_path / "new") == (0, True, None, None)


def test_a_replaced_input_is_followed_to_where_it_stops(tmp_path):
    def move(src, dst="auto"):
        return device.call("TensorMove", {"src": src, "dst": dst}).outputs["dst"]

    with Device(trace=tmp_path / "t") as device:
        first = move(device.tensor(np.arange(4, dtype=np.uint8)))
        second, third = move(first), move(first)
        second.allocation.host_write(0, second.raw() + 1)
        move(second)
        move(device.tensor(np.zeros(4, np.uint8)), third)
        tail = Descriptor.of("UINT8", [2], offset=2, storage_shape=[4])
        device.call("ViewCopy", {"src": first.view(tail), "dst": "auto"})
        last = move(first)
        move(device.tensor(last.numpy()))
    (tmp_path / "x.bin").write_bytes(bytes([9, 1, 2, 3]))
    replacing = ("replay", tmp_path / "t", "--input", f"0:src={tmp_path / 'x.bin'}")
    stops = davsim(*replacing, "--json").object["stops"]
    assert [(each["tensor"], each["reason"]) for each in stops] == [
        ("1:dst", "host-write"),
        ("2:dst", "overwritten"),
        ("5:src", "same-outputs"),
        ("6:dst", "not-read"),
    ]
    assert all('"host_write"' in lines_of(tmp_path / "t")[stops[at]["step"]] for at in (0, 3))
    text = davsim(*replacing).out
    assert (
        "reaches 5 of 8 calls: 0, 1, 2, 5, 6" in text and "stops at 1:dst: the host write" in text
    )


@pytest.mark.parametrize("error", [ValueError, InputError, Fault])
def test_an_error_in_a_kernel_keeps_the_trace(tmp_path, monkeypatch, error):
    def broken(self, inputs, output):
        raise error("my bug \udcff")

    with pytest.raises(error), Device(trace=tmp_path / "t") as device:
        src = device.tensor(np.ones((16, 16), np.float16))
        dst = device.call(TRANS_DATA, {"src": src, "dst": "auto"}).outputs["dst"]
        monkeypatch.setattr(NdToNz, "run", broken)
        with pytest.raises(error):
            device.call(TRANS_DATA, {"src": src, "dst": dst})
        device.call("TensorMove", {"src": dst, "dst": "auto"})  # It reads what the error left.
        device.call(TRANS_DATA, {"src": src, "dst": "auto"})
    monkeypatch.undo()
    trace = read_trace(tmp_path / "t")
    assert [call.verdict for call in trace.calls] == ["ok", "error", "ok", "error"]
    result = replay(trace).result
    assert (result.equal, result.outcome, result.left_out) == (True, "error", (1, 3))
    assert davsim("check", trace.path).status == 1
    assert "my bug" in davsim("cut", trace.path, "--call", 3, "-o", tmp_path / "c").out
    assert (tmp_path / "c/inputs/src.bin").read_bytes() == src.raw().tobytes()
