"""What `checkpoint` makes of a model from its headers alone."""

import json

import numpy as np
import pytest

from davsim_ops.checkpoint import calls, checkpoint
from support import checkpoints as made
from support.checkpoints import layers, mx_weight, save, save_sharded
from support.cli import davsim, error_of

MM, GMM, TCG = "MM_MX_A8W4", "GMM_MX_A8W4", "MM_A8F4_TCG"


def floats(*shape):
    return np.ones(shape, np.float16)


def rules(weight):
    return [violation["rule"] for violation in weight["violations"]]


@pytest.fixture
def check(tmp_path):
    def run(tensors, *flags):
        return davsim("checkpoint", save(tmp_path / "m.safetensors", tensors), "--json", *flags)

    return run


@pytest.mark.parametrize(
    ("tensors", "family", "flow", "shape"),
    [
        (made.msmodelslim("a.q_proj", *mx_weight(64, 96)), "msmodelslim", MM, [96, 64]),
        (made.compressed_tensors("a", *mx_weight(64, 128)), "compressed-tensors", MM, [128, 64]),
        (made.deepseek("ffn.experts.0.w1", *mx_weight(64, 128)), "deepseek-v4", MM, [128, 64]),
        (made.gpt_oss("experts.down_proj", *mx_weight(3, 64, 128)), "gpt-oss", GMM, [3, 128, 64]),
        (made.gpt_oss("mlp1_weight", *mx_weight(1, 64, 128), "."), "gpt-oss", GMM, [1, 128, 64]),
        (made.gpt_oss("dense", *mx_weight(64, 128)), "gpt-oss", MM, [128, 64]),
        (made.msmodelslim("a", *mx_weight(2, 64, 32 * 6)), "msmodelslim", GMM, [2, 192, 64]),
        ({"a.weight": floats(40, 96)}, "float", TCG, [96, 40]),
    ],
)
def test_each_family_is_recognised_and_passes(check, tensors, family, flow, shape):
    ran = check(tensors, "--left-out")
    found = ran.object
    assert (ran.status, found["name"], found["violations"]) == (0, next(iter(tensors)), [])
    assert (found["family"], found["flow"], found["shape"]) == (family, flow, shape)
    assert found["sha256"] is None


def test_a_file_from_the_safetensors_library_with_native_fp4(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    codes, scales = mx_weight(64, 128)
    tensors = {
        "a.weight": torch.from_numpy(made.packed(codes)).view(torch.float4_e2m1fn_x2),
        "a.scale": torch.from_numpy(scales).view(torch.float8_e8m0fnu),
    }
    save_file(tensors, tmp_path / "m.safetensors")
    (weight,) = checkpoint(tmp_path / "m.safetensors", tmp_path / "out").weights
    assert weight.sha256 == made.digests(made.mx_outputs(codes, scales))


def test_what_is_left_out_is_counted_and_listed(check, tmp_path):
    others = {
        "model.embed_tokens.weight": floats(8, 64),
        "transformer.wte.weight": floats(8, 64),
        "tok_embeddings.weight": floats(8, 64),
        "layers.0.mlp.gate.weight": floats(8, 64),
        "layers.0.mlp.router.weight": floats(8, 64),
        "layers.0.norm.weight": floats(64),
        "layers.0.experts.down_proj_bias": floats(8, 64),
        "conv.weight": floats(2, 8, 64),
        "int8.weight": np.ones((8, 64), np.int8),
        "int8.weight_scale": floats(8, 1),
        "int4.weight_packed": np.ones((8, 8), np.int32),
        "fp8.weight": ("F8_E4M3", np.ones((8, 64), np.uint8)),
    }
    kept = ["embed_out.weight", "layers.0.mlp.gate_proj.weight", "unembedding.weight"]
    tensors = others | dict.fromkeys(kept, floats(8, 64))
    assert [each["name"] for each in check(tensors).objects] == kept
    listed = check(tensors, "--left-out").objects
    assert {each["name"] for each in listed if "left_out" in each} == others.keys()
    assert "left out: 12 tensors" in davsim("checkpoint", tmp_path).out
    assert "conv.weight" in davsim("checkpoint", tmp_path, "--left-out").out


def test_a_description_keeps_other_quantisations_out(check, tmp_path):
    description = {"a.weight": "W4A8_MXFP", "b.weight": "W4A4_MXFP4_SVD", "group_size": 32}
    path = tmp_path / "quant_model_description.json"
    path.write_text(json.dumps(description), encoding="utf-16")
    weight = mx_weight(64, 128)
    tensors = made.msmodelslim("a", *weight) | made.msmodelslim("b", *weight)
    ran = check(tensors | {"a.bias": np.ones(64, np.float32)})
    assert (ran.status, ran.object["name"]) == (2, "a.weight")


@pytest.mark.parametrize(
    ("scale", "rule"),
    [
        (floats(64, 5), "scale-dtype-wrong"),
        (np.ones((64, 4), np.uint8), "group-count-floored"),
        (np.ones((64, 9), np.uint8), "group-size-unsupported"),
        (np.ones((5, 64), np.uint8), "stored-scale-shape"),
        (np.ones(320, np.uint8), "stored-scale-shape"),
    ],
)
def test_a_scale_that_is_not_mx_is_refused(check, tmp_path, scale, rule):
    tensors = {"a.weight_packed": np.ones((64, 72), np.uint8), "a.weight_scale": scale}
    ran = check(tensors, "-o", tmp_path / "out")
    assert (ran.status, rules(ran.object), ran.object["sha256"]) == (1, [rule], None)


def test_nvfp4_is_known_by_its_config_too(check, tmp_path):
    config = {"quantization_config": {"format": "nvfp4-pack-quantized"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ran = check(layers(1))
    assert (ran.status, "NVFP4" in ran.err) == (2, True)


def test_a_weight_without_its_scale_is_not_judged(check):
    ran = check({"a.weight_packed": np.ones((64, 64), np.uint8)})
    assert ran.status == 2
    assert "a.weight_scale" in ran.object["error"]


def test_another_naming_takes_a_pattern(check):
    codes, scales = mx_weight(64, 128)
    tensors = {"a.qweight": made.packed(codes), "a.scales": scales}
    tensors |= {"b.qweight": made.packed(codes).view(np.int32), "b.scales": floats(64, 4)}
    unaided = check(tensors)
    assert (unaided.status, unaided.out) == (2, "")
    assert "--pattern" in unaided.err
    found = check(tensors, "--pattern", "*.qweight=*.scales").objects
    assert [(w["flow"], w["shape"], w["scale_dtype"]) for w in found] == [
        (MM, [128, 64], "FLOAT8_E8M0"),
        (TCG, [128, 64], "FLOAT16"),
    ]


@pytest.mark.parametrize(
    ("layer", "shard"),
    [
        *[(name, [64, 64]) for name in ("o_proj", "out_proj", "wo", "down_proj", "w2", "fc2")],
        *[(name, [128, 32]) for name in ("q_proj", "w1", "w20", "two", "lm_head")],
    ],
)
def test_layer_names_decide_the_split(check, layer, shard):
    assert check({f"layers.0.{layer}.weight": floats(64, 128)}, "--tp", 2).object["shard"] == shard


def test_both_gpt_oss_namings_split_the_down_projection_along_k(check):
    weight = mx_weight(2, 64, 128)
    tensors = made.gpt_oss("a.down_proj", *weight) | made.gpt_oss("b.mlp2_weight", *weight, ".")
    assert [each["shard"] for each in check(tensors, "--tp", 2).objects] == [[2, 64, 64]] * 2


@pytest.mark.parametrize(
    ("layer", "n", "k", "flags", "expected"),
    [
        ("o_proj", 64, 576, ("--tp", 4), ["shard-splits-group"]),
        ("o_proj", 64, 576, ("--tp", 4, "--flow", "tcg"), ["shard-splits-group", "tcg-k-align"]),
        ("o_proj", 64, 576, ("--tp", 5), ["shard-uneven"]),
        ("o_proj", 64, 576, ("--tp", 4, "--split", "o_proj=N"), []),
        ("o_proj", 64, 576, ("--tp", 5, "--split", "*=k", "--split", "o_*=none"), []),
        ("o_proj", 64, 72, (), []),
        ("q_proj", 64, 128, ("--tp", 3), ["shard-uneven"]),
        ("q_proj", 48, 128, ("--tp", 4), ["nz-n-align"]),
        ("q_proj", 48, 128, ("--tp", 4, "--flow", "tcg"), []),
        ("q_proj", 48, 128, ("--tp", 4, "--flow", "tcg", "--layout", "nz"), ["nz-n-align"]),
    ],
)
def test_shards_are_held_against_the_contracts(check, layer, n, k, flags, expected):
    ran = check(made.compressed_tensors(layer, *mx_weight(n, k)), *flags)
    assert (rules(ran.object), ran.status) == (expected, 1 if expected else 0)


def test_weights_can_be_chosen(check):
    tensors = layers(12) | {"head.weight": floats(8, 64)}

    def names(*flags):
        return [
            each["name"].removesuffix(".up_proj.weight_packed")
            for each in check(tensors, *flags).objects
        ]

    assert names("--only", "layers.1") == ["layers.1"]
    assert names("--only", "layers.*", "--skip", "[0-8]") == ["layers.9", "layers.10", "layers.11"]
    assert "head.weight" not in names("--flow", "mx")


def test_gpt2_stores_its_weights_k_first(check, tmp_path):
    tensors = {"h.0.mlp.c_fc.weight": floats(64, 256)}
    assert check(tensors).object["shape"] == [256, 64]
    assert check(tensors, "--stored-kn", "c_fc").object["shape"] == [64, 256]
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert check(tensors).object["shape"] == [64, 256]


def test_weights_of_one_shape_share_a_row_and_one_check(tmp_path):
    stack = made.gpt_oss("a_rather_long_name_for_a_layer_proj", *mx_weight(100, 128, 128))
    save(tmp_path / "m.safetensors", layers(40, 72, 192) | stack)
    before = calls.verdict_on.cache_info().misses
    lines = davsim("checkpoint", tmp_path).out.splitlines()
    assert calls.verdict_on.cache_info().misses - before <= 2
    assert lines[0].startswith("OK: 41 of 41 weights pass")
    assert [line.split()[:3] for line in lines if "192x72" in line] == [["40", "up_proj", "192x72"]]
    assert max(map(len, lines)) <= 100


def test_a_scale_may_lie_in_another_file(tmp_path):
    weight, scale = layers(1).items()
    save_sharded(tmp_path, [dict([weight]), dict([scale])])
    save(tmp_path / "consolidated.safetensors", layers(2))
    for path in (tmp_path, tmp_path / "model.safetensors.index.json"):
        ran = davsim("checkpoint", path, "--json")
        assert (ran.status, ran.object["flow"]) == (0, MM)
        assert "consolidated.safetensors" in ran.err


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "garbled": lambda path: path.write_bytes(path.read_bytes().replace(b"shape", b"sh\xffpe")),
}


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_the_rest_go_on(tmp_path, damage, index):
    paths = save_sharded(tmp_path, [layers(2, first=first) for first in (0, 2, 4)], index)
    DAMAGE[damage](paths[1])
    ran = davsim("checkpoint", tmp_path, "--json")
    assert (ran.status, len(ran.objects)) == (2, 4)
    assert paths[1].name in ran.err
    text = davsim("checkpoint", tmp_path).out
    assert text.startswith("INCOMPLETE") and paths[1].name in text


def test_a_stale_index_is_ignored(tmp_path):
    save_sharded(tmp_path, [layers(1)])[0].rename(tmp_path / "model.safetensors")
    ran = davsim("checkpoint", tmp_path)
    assert ran.status == 0 and "index" in ran.out


@pytest.mark.parametrize(
    ("flag", "fitting", "misspelt"),
    [
        ("--only", "up_proj", "upproj"),
        ("--skip", "layers.1", "layer.1"),
        ("--stored-kn", "up_proj", "c_attn"),
        ("--split", "up_proj=k", "upproj=k"),
        ("--pattern", "*_packed=*_scale", "*.qweight=*.scales"),
    ],
)
def test_a_glob_that_matches_nothing_is_named(check, flag, fitting, misspelt):
    assert check(layers(2), flag, fitting).err == ""
    assert (
        f"{flag} '{misspelt.partition('=')[0]}' matches no" in check(layers(2), flag, misspelt).err
    )


def test_a_folder_without_safetensors_gets_advice(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert "again as safetensors" in error_of("checkpoint", tmp_path)
    model = save(tmp_path / "snapshots/0a1b/model.safetensors", layers(1))
    assert f"did you mean {model.parent}?" in error_of("checkpoint", tmp_path)


def test_folders_that_cannot_be_used(tmp_path):
    assert "No such file" in error_of("checkpoint", tmp_path / "absent")
    assert "no .safetensors" in error_of("checkpoint", tmp_path)
    np.save(tmp_path / "w.npy", floats(8, 64))
    assert "not a safetensors" in error_of("checkpoint", tmp_path / "w.npy")
    for name in "ab":
        save(tmp_path / f"{name}.safetensors", layers(1))
    assert "in both" in error_of("checkpoint", tmp_path)
    index = {"weight_map": {"a": "../a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside the folder" in error_of("checkpoint", tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        ("--tp", 0),
        ("--pattern", "weight=scale"),
        ("--split", "o_proj"),
        ("--scale-dtype", "fp32"),
        ("--save-tensors",),
        ("--layout", "nd", "--flow", "mx"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flags):
    assert flags[0] in error_of("checkpoint", save(tmp_path / "m.safetensors", layers(1)), *flags)
