"""A small server of our own loads a checkpoint, and its dump is held against `--as vllm-ascend`."""

import json

import ml_dtypes
import numpy as np
import pytest

from davsim import Device, DumpWriter, compare_files
from davsim_ops.checkpoint import checkpoint, load_weight, read_manifest
from davsim_ops.grouped_matmul import grouped_matmul
from davsim_ops.npu_format_cast import npu_format_cast
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from support import checkpoints as made
from support.checkpoints import mx_weight, save
from support.cli import davsim

HIDDEN, HEAD, HEADS, INNER, EXPERTS, RANKS = 128, 32, 4, 128, 4, 2
FEED_FORWARD = {
    "gate_proj": (INNER, HIDDEN),
    "up_proj": (INNER, HIDDEN),
    "down_proj": (HIDDEN, INNER),
}
SHAPES = {
    "0.attn.q_proj": (HEADS * HEAD, HIDDEN),
    "0.attn.k_proj": (HEAD, HIDDEN),
    "0.attn.v_proj": (HEAD, HIDDEN),
    "0.attn.o_proj": (HIDDEN, HEADS * HEAD),
    **{f"0.mlp.{name}": shape for name, shape in FEED_FORWARD.items()},
    **{f"1.experts.{e}.{name}": s for e in range(EXPERTS) for name, s in FEED_FORWARD.items()},
}
WEIGHTS = {name: mx_weight(*shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("model"), {}
    for name, weight in WEIGHTS.items():
        tensors |= made.msmodelslim(name, *weight)
    save(folder / "model.safetensors", tensors)
    config = {"num_attention_heads": HEADS, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def loaded(rank, ep=False):
    """What one rank holds: for each matmul, the codes and the scales, with K last."""

    def joined(prefix, *names, axis=0, whole=()):
        parts = [
            [e if name in whole else np.split(e, RANKS, axis)[rank] for e in WEIGHTS[prefix + name]]
            for name in names
        ]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def stacked(*names, axis=0):
        own = np.split(np.arange(EXPERTS), RANKS)[rank] if ep else range(EXPERTS)
        whole = names if ep else ()
        each = [joined(f"1.experts.{expert}.", *names, axis=axis, whole=whole) for expert in own]
        return [np.stack(arrays) for arrays in zip(*each, strict=True)]

    return {
        "qkv": joined("0.attn.", "q_proj", "k_proj", "v_proj", whole=("k_proj", "v_proj")),
        "o": joined("0.attn.", "o_proj", axis=1),
        "gate_up": joined("0.mlp.", "gate_proj", "up_proj"),
        "down": joined("0.mlp.", "down_proj", axis=1),
        "w13": stacked("gate_proj", "up_proj"),
        "w2": stacked("down_proj", axis=1),
    }


def multiply(weight, scale):
    """Two rows of ones, for each expert if there are any."""
    device, (*experts, k, _) = weight.device, weight.shape
    rows = 2 * (experts or [1])[0]
    x = device.tensor(np.ones((rows, k), ml_dtypes.float8_e4m3fn))
    x_scale = device.tensor(np.full((rows, k // 64, 2), 127, np.uint8), "e8m0")
    if not experts:
        return quant_matmul(x, weight, scale, x1_scale=x_scale)
    counts = device.tensor(np.full(experts, 2, np.int64))
    return grouped_matmul(x, weight, scale, x_scale=x_scale, group_list=counts)


def serve(dump, ranks, forward=True, after_loading=lambda weights: None, load_dump=True):
    for rank, held in enumerate(ranks):
        writer = DumpWriter(dump / str(rank))
        with Device(observers=[writer] if load_dump else []) as device:
            weights = {}
            for name, (codes, _) in held.items():
                plain = device.tensor(made.packed(codes), "fp4", codes.shape)
                weights[name] = npu_format_cast(plain, additional_dtype="e4m3").T
            after_loading(weights)
            device.observers = [writer]
            for name, (_, scales) in held.items() if forward else ():
                *experts, n, groups = scales.shape
                strides = (*[n * groups] * len(experts), 2, groups, 1)
                shape = (*experts, groups // 2, n, 2)
                multiply(
                    weights[name], device.tensor(scales.copy(), "e8m0", shape, strides=strides)
                )


@pytest.fixture
def compare(model, tmp_path):
    def run(ranks, saved=False, ep=False, **serving):
        choices = {"tp": RANKS, "ep": ep, "server": "vllm-ascend", "save_tensors": saved}
        assert checkpoint(model, tmp_path / "out", **choices)
        serve(tmp_path / "dump", ranks, **serving)
        return compare_files(tmp_path / "out", tmp_path / "dump")

    return run


def wrong(result):
    return {each.name: each.faults[:1] for each in result.tensors if each.verdict == "different"}


@pytest.mark.parametrize("ep", [False, True])
def test_a_right_server_is_equal_in_every_weight_and_scale(compare, ep):
    result = compare([loaded(rank, ep) for rank in range(RANKS)], ep=ep)
    assert (result.verdict, result.not_compared) == ("equal", ())
    assert len(result.tensors) == 6 * RANKS * 2


@pytest.mark.parametrize("forward", [False, True])
def test_a_dump_without_a_matmul_says_that_it_shows_no_scale(compare, forward):
    result = compare([loaded(rank) for rank in range(RANKS)], forward=forward)
    assert any("no scale is compared" in each for each in result.warnings) != forward


def swap_nibbles(array):
    array[...] = array[..., np.arange(array.shape[-1]) ^ 1]


def roll(array, by, axis):
    array[...] = np.roll(array, by, axis)


def flip_a_bit(array):
    array[3, 5] ^= 1


def put(array, other):
    array[...] = other


def turn(array, unit):
    """Transpose each matrix, with `unit` neighbours kept together, and keep its shape."""
    turned = array.reshape(*array.shape[:-1], -1, unit).swapaxes(-2, -3)
    array[...] = turned.copy().reshape(array.shape)


SPOILT = {
    "bytes": (lambda h: turn(h["qkv"][0], 2), "0.attn.qkv_proj.weight/rank1/srcTensor"),
    "scale bytes": (lambda h: turn(h["qkv"][1], 1), "0.attn.qkv_proj.weight/rank1/weightScale"),
    "scale pairs": (lambda h: turn(h["w13"][1], 2), "1.experts.w13_weight/rank1/weightScale"),
    "nibbles": (lambda h: swap_nibbles(h["down"][0]), "0.mlp.down_proj.weight/rank1/srcTensor"),
    "one expert": (lambda h: swap_nibbles(h["w13"][0][2, 64:]), "1.experts.2.up_proj.weight/rank1"),
    "up first": (lambda h: roll(h["gate_up"][0], 64, 0), "0.mlp.gate_proj.weight/rank1"),
    "v first": (lambda h: roll(h["qkv"][0], HEAD, 0), "0.attn.q_proj.weight/rank1"),
    "experts": (lambda h: roll(h["w2"][0], 1, 0), "1.experts.0.down_proj.weight/rank1"),
    "rank": (
        lambda h: put(h["gate_up"][0][:64], loaded(0)["gate_up"][0][:64]),
        "0.mlp.gate_proj.weight/rank1",
    ),
    "scales": (lambda h: roll(h["gate_up"][1], 64, 0), "0.mlp.up_proj.weight/rank1/weightScale"),
    "other scale": (
        lambda h: put(h["o"][1], h["down"][1]),
        "0.attn.o_proj.weight/rank1/weightScale",
    ),
}
FAULTS = {
    "bytes": "packed-axis-wrong",
    "scale bytes": "scale-transposed",
    "scale pairs": "scale-transposed",
    "nibbles": "nibbles-swapped",
    "one expert": "nibbles-swapped",
    "rank": "another-tensor",
    "other scale": "another-tensor",
}


@pytest.mark.parametrize("how", SPOILT)
def test_a_spoilt_weight_is_found_by_its_layer_and_its_fault(compare, how):
    ranks, (spoil, name) = [loaded(0), loaded(1)], SPOILT[how]
    spoil(ranks[1])
    result = compare(ranks, forward="scale" in how)
    assert (result.verdict, result.unjudged) == ("different", ())
    assert wrong(result)[name] == (FAULTS.get(how, "parts-reordered"),)
    assert all("rank1" in each for each in wrong(result))


@pytest.mark.parametrize(("saved", "faults"), [(False, ()), (True, ("isolated-bits",))])
def test_one_wrong_bit_names_its_layer(compare, tmp_path, saved, faults):
    ranks = [loaded(0), loaded(1)]
    flip_a_bit(ranks[0]["o"][0])
    result = compare(ranks, saved, forward=False)
    assert wrong(result)["0.attn.o_proj.weight/rank0/srcTensor"] == faults
    ran = davsim("compare", tmp_path / "out", tmp_path / "dump")
    assert ran.status == 1 and "0.attn.o_proj.weight" in ran.out.splitlines()[0]


@pytest.mark.parametrize("forward", [False, True])
def test_a_weight_that_was_never_loaded_is_known_by_its_scale(compare, forward):
    ranks = [loaded(0), loaded(1)]
    ranks[0]["w2"][0][...] = 0
    result = compare(ranks, forward=forward)
    if forward:
        assert "1.experts.w2_weight/rank0/srcTensor" in wrong(result)
    else:  # Nothing proves which weight it should be.
        assert result.verdict == "not_compared"
        assert any("may be 1.experts.w2_weight/rank0" in each for each in result.warnings)


def test_a_dump_of_the_forward_pass_alone_shows_the_weights(compare, tmp_path):
    def overwrite(weights):
        weights["o"].allocation.host_write(64, np.zeros(32, np.uint8))

    ranks = [loaded(0), loaded(1)]
    assert compare(ranks, load_dump=False).verdict == "equal"
    assert compare_files(tmp_path / "out", tmp_path / "dump/0").verdict == "not_compared"
    serve(tmp_path / "later", ranks[:1], after_loading=overwrite)
    result = compare_files(tmp_path / "out", tmp_path / "later")
    assert list(wrong(result)) == ["0.attn.o_proj.weight/rank0/dstTensor"]


def test_another_layers_weight_is_named_by_the_scale_that_goes_with_it(compare):
    ranks = [loaded(0), loaded(1)]
    put(ranks[0]["o"][0], ranks[0]["down"][0])
    assert wrong(compare(ranks)) == {"0.attn.o_proj.weight/rank0/dstTensor": ("another-tensor",)}


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_w4a4_weight_is_seen_in_its_matmul(tmp_path, spoilt):
    codes, scales = mx_weight(64, 128)
    path = save(tmp_path / "m/model.safetensors", made.msmodelslim("o_proj", codes, scales))
    (path.parent / "quant_model_description.json").write_text('{"model_quant_type": "W4A4_MXFP4"}')
    checkpoint(path, tmp_path / "out", server="vllm-ascend")
    if spoilt:
        swap_nibbles(codes)
    with Device(observers=[DumpWriter(tmp_path / "dump")]) as device:
        weight = device.tensor(made.packed(codes), "fp4", codes.shape)
        scale = device.tensor(scales, "e8m0", (2, 64, 2), strides=(2, 4, 1))
        x = device.tensor(np.full(128, 0x22, np.uint8), "fp4", (2, 128))
        x_scale = device.tensor(np.full((2, 2, 2), 127, np.uint8), "e8m0")
        quant_matmul(x, weight.T, scale, x1_scale=x_scale)
    result = compare_files(tmp_path / "out", tmp_path / "dump")
    expected = {"o_proj.weight/weight": ("nibbles-swapped",)} if spoilt else {}
    assert (result.exit_status, wrong(result)) == (int(spoilt), expected)


def test_ranks_that_exchanged_a_layer_are_no_match(compare):
    ranks = [loaded(0), loaded(1)]
    ranks[0]["o"], ranks[1]["o"] = ranks[1]["o"], ranks[0]["o"]
    result = compare(ranks, forward=False)
    assert result.verdict == "not_compared" and "0.attn.o_proj.weight" in result.unjudged[0]


def test_a_run_with_other_ranks_is_no_finding(compare):
    result = compare([loaded(rank, ep=True) for rank in range(RANKS)])
    assert result.verdict == "not_compared" and any("--ep" in each for each in result.unjudged)


def test_served_weights_load_ready_for_their_matmul(model, tmp_path):
    result = checkpoint(model, tmp_path, tp=RANKS, server="vllm-ascend", save_tensors=True)
    assert [each.name for each in result.weights].count("0.attn.k_proj.weight") == 1
    assert len(result.weights) == len(WEIGHTS)
    manifest = read_manifest(tmp_path)
    for name, own in (("0.attn.qkv_proj.weight", "qkv"), ("1.experts.w13_weight", "w13")):
        codes, scales = loaded(1)[own]
        values = made.fp4_values(codes) * made.widened(scales, float).repeat(32, -1)
        with Device() as device:
            weight = load_weight(device, manifest, name, rank=1)
            out = multiply(weight.weight, weight.scale).numpy().astype(float)
        assert np.allclose(out[::2], values.sum(-1), rtol=2**-8)


def rows(*heads):
    return np.concatenate([np.arange(8 * head, 8 * head + 8) for head in heads])


@pytest.mark.parametrize(
    ("layer", "server", "expected"),
    [
        # Eight query heads and two key heads, over four ranks. These are the last rank's.
        ("qkv_proj", None, rows(6, 7, 9, 11)),
        ("query_key_value", "vllm-ascend", rows(8, 9, 10, 11)),
        ("gate_up_proj", None, np.r_[36:48, 84:96]),
        ("mlp1", None, np.r_[72:96]),
    ],
)
def test_a_layer_that_is_stored_fused_is_cut_part_by_part(tmp_path, layer, server, expected):
    codes, scales = mx_weight(96, 64)
    path = save(tmp_path / "m/model.safetensors", made.msmodelslim(layer, codes, scales))
    (path.parent / "config.json").write_text('{"n_head": 8, "num_kv_heads": 2}')
    (weight,) = checkpoint(path, tmp_path / "out", tp=4, server=server).weights
    digests = made.digests({"rank3": made.fractal(codes[expected])})
    assert weight.sha256["rank3/dstTensor" if server else "rank3/outWeight"] == digests["rank3"]


def test_a_manifest_of_the_preprocessor_asks_for_the_flag(model, tmp_path):
    checkpoint(model, tmp_path / "out", tp=RANKS)
    serve(tmp_path / "dump", [loaded(0)], forward=False)
    ran = davsim("compare", tmp_path / "out", tmp_path / "dump")
    assert ran.status == 2 and "--as vllm-ascend" in ran.out.splitlines()[0]
