"""`compare MANIFEST DUMP`, on dumps that hold what plain formulas give."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from davsim import Device, DumpWriter
from davsim_ops.checkpoint import checkpoint
from davsim_ops.weight_quant_preprocess import preprocess
from support import checkpoints as made
from support.checkpoints import layers, mx_weight, save
from support.cli import davsim, error_of

N, K = 64, 128


def name(layer, output="outWeight"):
    return f"layers.{layer}.up_proj.weight_packed/{output}"


@pytest.fixture
def prepare(tmp_path):
    def run(tensors=None, **choices):
        path = save(tmp_path / "m.safetensors", tensors or layers(3))
        return checkpoint(path, tmp_path / "out", **choices).manifest

    return run


@pytest.fixture
def dump(tmp_path):
    return tmp_path / "dump"


def dump_tcg(path, *weights, mode="all"):
    with Device(observers=[DumpWriter(path, mode)]) as device:
        for codes, scales in weights:
            weight = device.tensor(made.packed(codes.T), "fp4", codes.T.shape)
            preprocess(weight, device.tensor(made.widened(scales.T, ml_dtypes.bfloat16).copy()))


def dump_mx(path, codes, scales, **attrs):
    with Device(observers=[DumpWriter(path)]) as device:
        weight = device.tensor(made.packed(codes), "fp4", codes.shape).T
        view = {"shape": (K // 64, N, 2), "strides": (2, K // 32, 1)}
        preprocess(weight, device.tensor(scales, "e8m0", **view), x_scale_dtype="e8m0", **attrs)


def replace_output(dump, right, wrong):
    found = [path for path in dump.rglob("*_L2.*") if right.tobytes() in path.read_bytes()]
    assert found
    for path in found:
        path.write_bytes(path.read_bytes().replace(right.tobytes(), wrong.tobytes()))


def verdicts(ran):
    return {tensor["name"]: tensor["equal"] for tensor in ran.object["tensors"]}


def test_calls_pair_by_their_inputs_in_any_order(prepare, dump):
    manifest = prepare(flow="tcg", layout="nz")
    dump_tcg(dump, mx_weight(N, K, seed=2), mx_weight(N, K, seed=0))
    for expected in (manifest, manifest.parent, shutil.copy(manifest, dump.parent / "a.jsonl")):
        ran = davsim("compare", expected, dump, "--json")
        outputs = [name(i, output) for i in (2, 0) for output in ("outWeight", "outWeightScale")]
        assert (ran.status, verdicts(ran)) == (0, dict.fromkeys(outputs, True))
        assert ran.object["not_compared"] == [name(1), name(1, "outWeightScale")]
        assert ran.object["synthetic"]


@pytest.mark.parametrize("saved", [False, True])
def test_a_wrong_output_is_found_and_with_saved_bytes_explained(prepare, dump, saved):
    manifest = prepare(flow="tcg", layout="nz", save_tensors=saved)
    weights = [mx_weight(N, K, seed=seed) for seed in range(3)]
    dump_tcg(dump, *weights)
    right = made.fractal(weights[1][0].T)
    replace_output(dump, right, right << 4 | right >> 4)
    ran = davsim("compare", manifest.parent, dump, "--json")
    (wrong,) = (tensor for tensor in ran.object["tensors"] if not tensor["equal"])
    assert (ran.status, wrong["name"]) == (1, name(1))
    assert (wrong["basis"], bool(wrong["faults"])) == (
        ("bytes", True) if saved else ("digest", False)
    )


def test_a_rank_finds_its_own_shard(prepare, dump):
    manifest = prepare(flow="tcg", layout="nz", tp=2)
    dump_tcg(dump, [each[N // 2 :] for each in mx_weight(N, K, seed=1)])
    assert verdicts(davsim("compare", manifest, dump, "--json"))[name(1, "rank1/outWeight")]


def test_weights_with_equal_bytes_are_each_paired_once(prepare, dump):
    weight = mx_weight(N, K)
    manifest = prepare(made.deepseek("a", *weight) | made.deepseek("b", *weight))
    for folder in "01":
        dump_mx(dump / folder, *weight)
    ran = davsim("compare", manifest, dump, "--json")
    assert (ran.status, len(verdicts(ran)), ran.object["not_compared"]) == (0, 4, [])


@pytest.mark.parametrize("changed", [0, 1])
def test_a_call_with_one_other_input_was_fed_other_data(prepare, dump, changed):
    manifest, other = prepare(flow="tcg", layout="nz"), mx_weight(N, K, seed=1)
    other[changed][0, 0] ^= 1
    dump_tcg(dump, mx_weight(N, K), other)
    ran = davsim("compare", manifest, dump, "--json")
    (fed,) = (call["inputs_differ"] for call in ran.object["calls"] if call["inputs_differ"])
    assert (ran.status, fed) == (1, [name(1, ("weight", "weightScale")[changed])])


def test_a_call_of_another_flow_is_no_difference(prepare, dump):
    dump_mx(dump, *mx_weight(N, K), nd_mx_scale=True)
    ran = davsim("compare", prepare(), dump)
    assert ran.status == 2 and "--nd-mx-scale" in ran.out
    assert davsim("compare", prepare(nd_mx_scale=True), dump).status == 0


@pytest.mark.parametrize("mode", ["input", "output"])
def test_half_a_dump_is_no_match(prepare, dump, mode):
    dump_tcg(dump / "whole", mx_weight(N, K))
    dump_tcg(dump / "half", mx_weight(N, K, seed=1), mode=mode)
    ran = davsim("compare", prepare(flow="tcg", layout="nz"), dump)
    assert ran.status == 2 and "dump_mode" in ran.out


def test_one_file_is_compared_by_name(prepare, tmp_path):
    manifest, file = prepare(), tmp_path / "device.bin"
    made.fractal(mx_weight(N, K, seed=1)[0]).tofile(file)
    assert davsim("compare", manifest, f"{name(1)}={file}").status == 0
    assert davsim("compare", manifest, f"{name(2)}={file}").status == 1
    assert "no dumped call" in error_of("compare", manifest, file)


def test_saved_bytes_that_changed_are_not_trusted(prepare, dump):
    manifest = prepare(layers(1), save_tensors=True)
    dump_mx(dump, *mx_weight(N, K))
    (path,) = (manifest.parent / "tensors").iterdir()
    np.memmap(path)[-1] ^= 1
    assert "not what the manifest says" in error_of("compare", manifest, dump)
