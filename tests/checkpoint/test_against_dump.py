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


def headline(ran):
    return ran.out.splitlines()[0]


def dump_loaded(path, weights):
    """Each weight is its [K, N] codes and its [groups, N] scale, as a loader passes them."""
    with Device(observers=[DumpWriter(path)]) as device:
        for codes, scale in weights:
            weight = device.tensor(made.packed(codes), "fp4", codes.shape)
            preprocess(weight, device.tensor(np.ascontiguousarray(scale, ml_dtypes.bfloat16)))


def loaded(codes, scales):
    return codes.T, 2.0 ** (scales.T - 127.0)


LOADER_BUGS = {
    "weight (nibbles-swapped)": lambda w, s: loaded(w[:, np.arange(K) ^ 1], s),
    "weightScale (scale-cast-by-value)": lambda w, s: (w.T, s.T),
    "weightScale (scale-transposed)": lambda w, s: loaded(w, s.reshape(-1, N).T),
    "weight (sign-bit-flipped)": lambda w, s: loaded(w ^ 8, s),
    f"weight (the bytes of {name(0, 'weight')})": lambda w, s: loaded(mx_weight(N, K)[0], s),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("cause", LOADER_BUGS)
def test_the_fault_in_a_loaded_input_is_named(prepare, dump, cause, saved):
    manifest = prepare(flow="tcg", layout="nz", save_tensors=saved)
    dump_loaded(dump, [loaded(*mx_weight(N, K)), LOADER_BUGS[cause](*mx_weight(N, K, seed=1))])
    ran = davsim("compare", manifest, dump)
    assert (ran.status, f"_1 on device 0: fed a wrong {name(1, cause)};" in headline(ran)) == (
        1,
        True,
    )
    tensors = davsim("compare", manifest, dump, "--json").object["tensors"]
    assert not any(each["faults"] for each in tensors if "/out" in each["name"])


@pytest.mark.parametrize(("saved", "cause"), [(False, "weight"), (True, "weight (isolated-bits)")])
def test_a_fault_that_cannot_be_undone_needs_saved_tensors(prepare, dump, saved, cause):
    manifest, (codes, scales) = (
        prepare(flow="tcg", layout="nz", save_tensors=saved),
        mx_weight(N, K),
    )
    codes[3, 5] ^= 1
    dump_loaded(dump, [loaded(codes, scales)])
    assert headline(davsim("compare", manifest, dump)).endswith(name(0, cause))


def test_swapped_nibbles_find_their_call_when_all_scales_are_equal(prepare, dump):
    scales, tensors = mx_weight(N, K)[1], {}
    for layer in range(3):
        tensors |= made.deepseek(f"l{layer}", mx_weight(N, K, seed=layer)[0], scales)
    manifest = prepare(tensors, flow="tcg", layout="nz")
    dump_loaded(dump, [loaded(mx_weight(N, K, seed=1)[0][np.arange(N) ^ 1], scales)])
    ran = davsim("compare", manifest, dump)
    assert (ran.status, "l1.weight/weight (nibbles-swapped)" in headline(ran)) == (1, True)


def test_ranks_that_exchanged_their_scales(prepare, dump):
    manifest, (codes, scales) = prepare(layers(1), flow="tcg", layout="nz", tp=2), mx_weight(N, K)
    dump_loaded(dump, map(loaded, np.split(codes, 2), np.split(scales, 2)[::-1]))
    ran = davsim("compare", manifest, dump)
    assert (ran.status, f"bytes of {name(0, 'rank1/weightScale')}" in headline(ran)) == (1, True)


def test_one_shard_twice_is_named_and_left_open(prepare, dump):
    manifest = prepare(layers(1), flow="tcg", layout="nz", tp=2)
    dump_tcg(dump, *[[each[: N // 2] for each in mx_weight(N, K)]] * 2)
    ran = davsim("compare", manifest, dump)
    assert (ran.status, "_1 on device 0 may have another rank's shard" in headline(ran)) == (
        2,
        True,
    )


def test_a_run_in_another_layout_is_no_transposed_load(prepare, dump):
    dump_tcg(dump, mx_weight(K, K))
    ran = davsim("compare", prepare(made.deepseek("a", *mx_weight(K, K)), flow="tcg"), dump)
    assert ran.status == 2 and "--layout" in ran.out


def test_mx_codes_that_were_cast_as_numbers_are_one_value(prepare, dump):
    manifest, (codes, scales) = prepare(save_tensors=True), mx_weight(N, K)
    dump_mx(dump, codes, scales.astype(np.float32).astype(ml_dtypes.float8_e8m0fnu).view(np.uint8))
    assert "scale-cast-by-value" in headline(davsim("compare", manifest, dump))
