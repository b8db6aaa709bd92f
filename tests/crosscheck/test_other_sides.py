"""Two traces, folders of loose files, and manifests."""

import json
from functools import partial

import pytest

import davsim
from campaign.file_changes import files_of, resealed
from campaign.programs import Program
from campaign.recording import record
from campaign.trials import load_shards
from davsim_ops.checkpoint import checkpoint
from support import checkpoints
from support.dump_files import write
from support.sides import Sides, calls, edited, flipped, later, on_device, tcg_calls


def status(*sides):
    return davsim.compare_files(*sides).exit_status


def saved(folder, files):
    for name, data in files.items():
        write(folder / name, data)
    return folder


def changed_trace(trace, kind, edit):
    """A copy of a trace, in which `edit` has changed each record of one kind."""
    side = files_of(trace)
    records = [json.loads(line) for line in side["trace.jsonl"].splitlines()]
    for each in records:
        if each["record"] == kind:
            edit(each)
    return saved(trace.with_name("changed"), resealed(side, records))


EDITS = {
    "attribute": ("call", lambda r: r["attrs"].update(kGroupSize=64)),
    "strides": ("call", lambda r: r["inputs"]["weight"]["descriptor"].update(strides=[1, 64])),
    "result's format": (
        "result",
        lambda r: r["outputs"]["outWeightScale"]["descriptor"].update(format="NHWC"),
    ),
    "lost output": ("result", lambda r: r["outputs"].pop("outWeightScale")),
    "input": ("call", lambda r: r["inputs"]["weight"].update(sha256="0" * 64)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_traces_whose_calls_differ_are_different(tmp_path, edit):
    trace = Sides(tmp_path, tcg_calls(0)).digests
    other = changed_trace(trace, *EDITS[edit])
    assert (status(trace, trace), status(trace, other), status(other, trace)) == (0, 1, 1)


@pytest.mark.parametrize("kind", ["trace", "digests"])
def test_a_call_that_one_trace_lacks_blames_no_other(tmp_path, kind):
    whole = getattr(Sides(tmp_path / "a", tcg_calls(0, 1, 2)), kind)
    part = getattr(Sides(tmp_path / "b", tcg_calls(0, 2)), kind)
    assert (status(whole, part), status(part, whole)) == (2, 2)


def test_a_folder_must_hold_every_output_and_a_named_file_need_not(tmp_path):
    sides = Sides(tmp_path, tcg_calls(0))
    outputs = {f"{each.name}.bin": each.data for each in sides.files[-1].payloads}
    whole = saved(tmp_path / "whole", outputs)
    part = saved(tmp_path / "part", {"outWeight.bin": outputs["outWeight.bin"]})
    assert (status(sides.trace, whole), status(sides.trace, part)) == (0, 2)
    assert (status(whole, part), status(part, whole)) == (2, 2)
    assert status(sides.trace, part / "outWeight.bin") == 0


def test_inputs_alone_are_no_match(tmp_path):
    sides = Sides(tmp_path, tcg_calls(0))
    weight = write(tmp_path / "w.bin", sides.files[0].payloads[0].data)
    assert status(sides.trace, f"weight={weight}") == 2


def test_a_dump_file_that_is_named_has_its_labels_judged(tmp_path):
    sides = Sides(tmp_path, tcg_calls(0))
    for files, expected in ((sides.files, 0), (edited(sides.files, 3, format=2), 1)):
        path = sides.dump(files) / files[3].path
        assert status(sides.trace, f"outWeight={path}:output.0") == expected


def test_a_tensor_file_that_cannot_be_read_is_in_scope(tmp_path):
    sides = Sides(tmp_path, tcg_calls(0))
    dump = sides.dump(sides.files)
    write(dump / "saved.npy", b"\x93NUMPY\x01")
    assert status(sides.trace, dump) == 2


def test_a_manifest_needs_every_shard_of_a_weight_that_the_dump_touches(tmp_path):
    model = checkpoints.save(tmp_path / "model.safetensors", checkpoints.layers(2))
    manifest = checkpoint(model, tmp_path / "out", tp=2, flow="tcg", layout="nz").manifest
    ranks = [Program("", partial(load_shards, flow="tcg", tp=2, rank=rank)) for rank in range(2)]
    zero, one = (on_device(rank, record(each).files) for rank, each in enumerate(ranks))
    dump = Sides(tmp_path, tcg_calls()).dump
    assert status(manifest, dump(zero + one)) == 0
    assert status(manifest, dump(calls(zero + one, 0))) == 0
    assert status(manifest, dump(zero + calls(one, 0))) == 2
    assert status(manifest, dump(zero + on_device(1, zero))) == 2
    assert status(manifest, dump(zero + one + later(calls(one, 0), 50))) == 2
    assert status(manifest, dump(zero + flipped(one, 3, payload=1))) == 1
    assert status(manifest, dump(zero + flipped(one, 2))) == 1
    stranger = later(Sides(tmp_path / "other", tcg_calls(9)).files, 50)
    assert status(manifest, dump(zero + one + stranger)) == 2


def test_a_manifests_call_is_not_guessed_from_an_input_that_two_weights_share(tmp_path):
    sides = Sides(tmp_path, partial(load_shards, flow="tcg", tp=1, rank=0))
    _, scales = checkpoints.mx_weight(64, 128, seed=0)
    tensors = {}
    for name, seed in (("a", 5), ("b", 6)):
        tensors |= checkpoints.deepseek(name, checkpoints.mx_weight(64, 128, seed=seed)[0], scales)
    model = checkpoints.save(tmp_path / "model.safetensors", tensors)
    manifest = checkpoint(model, tmp_path / "out", flow="tcg", layout="nz").manifest
    assert status(manifest, sides.dump(calls(sides.files, 0))) == 2


def test_a_modelled_kernel_is_in_scope_inside_an_op_that_is_not_modelled(tmp_path):
    sides = Sides(tmp_path, tcg_calls(0))
    inside = [each.but(op="aclnnRelu") for each in later(sides.files[1:3], 50)]
    assert sides.by_trace(sides.files + inside) == 0
    assert sides.by_trace(sides.files + inside[:1]) == 2
    assert sides.by_trace(sides.files + flipped(inside, 1)) == 1


def test_traces_are_not_equal_if_an_input_cannot_be_compared(tmp_path):
    trace = Sides(tmp_path, tcg_calls(0)).digests
    unsure = {"sha256": "0" * 64, "unwritten": [[0, 4, 1, 0]]}
    other = changed_trace(trace, "call", lambda r: r["inputs"]["weight"].update(unsure))
    result = davsim.compare_files(other, trace)
    assert (result.exit_status, result.unjudged[0][:16]) == (2, "the input weight")
