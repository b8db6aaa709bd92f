"""The verdict on one layer of published models, from their names, shapes and configurations."""

import json
import re

import pytest

from davsim_ops.checkpoint import checkpoint
from support.checkpoints import save_headers
from support.cli import davsim, error_of


def bf16(prefix, **layers):
    """Each layer is (N, K). `__` in its name stands for a dot."""
    return {f"{prefix}{e.replace('__', '.')}.weight": ("BF16", s) for e, s in layers.items()}


def mx(prefix, scale="weight_scale", dtypes=("U8", "U8"), per_byte=2, **layers):
    tensors = {}
    for name, (n, k) in layers.items():
        tensors[f"{prefix}{name}.weight"] = (dtypes[0], (n, k // per_byte))
        tensors[f"{prefix}{name}.{scale}"] = (dtypes[1], (n, k // 32))
    return tensors


def block_fp8(prefix, scale="weight_scale_inv", dtype="F32", **layers):
    tensors = {}
    for name, (n, k) in layers.items():
        tensors[f"{prefix}{name}.weight"] = ("F8_E4M3", (n, k))
        tensors[f"{prefix}{name}.{scale}"] = (dtype, (-(-n // 128), k // 128))
    return tensors


def experts(prefix, count, hidden, inner, names=("gate_proj", "up_proj", "down_proj"), **storage):
    shapes = dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    tensors = {}
    for expert in range(count):
        tensors |= mx(f"{prefix}experts.{expert}.", **storage, **shapes)
    return tensors


def attention(hidden, query, kv):
    shapes = [(query, hidden), (kv, hidden), (kv, hidden), (hidden, query)]
    return dict(zip(("q_proj", "k_proj", "v_proj", "o_proj"), shapes, strict=True))


def heads(query, kv, **more):
    return {"num_attention_heads": query, "num_key_value_heads": kv, **more}


ATTN, MLP = "model.layers.0.self_attn.", "model.layers.0.mlp."
MLA = {
    "q_a_proj": (1536, 7168),
    "q_b_proj": (24576, 1536),
    "kv_a_proj_with_mqa": (576, 7168),
    "kv_b_proj": (32768, 512),
    "o_proj": (7168, 16384),
}
V4 = {"scale": "scale", "dtypes": ("I8", "F8_E8M0")}
MODELS = {
    "gpt-oss": (
        bf16(ATTN, **attention(2880, 4096, 512))
        | bf16(MLP, router=(32, 2880))
        | {
            f"{MLP}experts.gate_up_proj_blocks": ("U8", (32, 5760, 90, 16)),
            f"{MLP}experts.gate_up_proj_scales": ("U8", (32, 5760, 90)),
            f"{MLP}experts.gate_up_proj_bias": ("BF16", (32, 5760)),
            f"{MLP}experts.down_proj_blocks": ("U8", (32, 2880, 90, 16)),
            f"{MLP}experts.down_proj_scales": ("U8", (32, 2880, 90)),
        },
        heads(64, 8, model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"}),
    ),
    "deepseek-v3": (
        mx(ATTN, **MLA)
        | experts(MLP, 16, 7168, 2048)
        | mx(f"{MLP}shared_experts.", gate_proj=(2048, 7168), down_proj=(7168, 2048))
        | bf16(MLP, gate=(16, 7168)),
        heads(128, 128, model_type="deepseek_v3", n_routed_experts=16),
    ),
    "deepseek-v4": (
        block_fp8("layers.0.attn.", "scale", "F8_E8M0", wq_a=(1024, 4096), wq_b=(32768, 1024))
        | bf16("layers.0.attn.", wo_a=(8192, 4096), wo_b=(4096, 8192), compressor__wkv=(512, 4096))
        | bf16("layers.0.attn.indexer.", wq_b=(8192, 1024), weights_proj=(64, 4096))
        | experts("layers.0.ffn.", 16, 4096, 2048, ("w1", "w3", "w2"), **V4)
        | {
            "layers.0.hc_attn_fn": ("F32", (24, 16384)),
            "layers.0.attn.compressor.ape": ("F32", (4, 1024)),
            "layers.0.ffn.gate.tid2eid": ("I32", (129280, 6)),
        },
        heads(64, 1, o_groups=8, quantization_config={"quant_method": "fp8"}),
    ),
    "qwen2": (
        bf16(ATTN, **attention(3584, 3584, 512))
        | bf16(MLP, gate_proj=(18944, 3584), up_proj=(18944, 3584), down_proj=(3584, 18944))
        | {f"{ATTN}q_proj.bias": ("BF16", (3584,))},
        heads(28, 4),
    ),
    "qwen3-moe": (
        mx(ATTN, **attention(2048, 4096, 512)) | experts(MLP, 16, 2048, 768),
        heads(32, 4, num_experts=16),
    ),
    "llama4": (
        bf16(f"language_model.{ATTN}", **attention(5120, 5120, 1024))
        | bf16("vision_model.layers.0.self_attn.", k_proj=(1408, 1408))
        | {
            "language_model.feed_forward.experts.gate_up_proj": ("BF16", (16, 5120, 16384)),
            "language_model.feed_forward.experts.down_proj": ("BF16", (16, 8192, 5120)),
        },
        {"text_config": heads(40, 8), "vision_config": {"num_attention_heads": 16}},
    ),
    "gpt-neox": (
        bf16("attention.", query_key_value=(18432, 6144), dense=(6144, 6144))
        | bf16("", dense_h_to_4h=(24576, 6144), dense_4h_to_h=(6144, 24576))
        | bf16("", embed_in=(50432, 6144), embed_out=(50432, 6144)),
        {"num_attention_heads": 64},
    ),
    "falcon-7b": (
        bf16("h.0.self_attention.", query_key_value=(4672, 4544), dense=(4544, 4544)),
        {"num_attention_heads": 71, "num_kv_heads": 71, "multi_query": True},
    ),
    "falcon-40b": (
        bf16("h.0.self_attention.", query_key_value=(9216, 8192), dense=(8192, 8192)),
        {"n_head": 128, "n_head_kv": 8, "multi_query": True, "new_decoder_architecture": True},
    ),
    "gpt2": (
        bf16("h.0.", attn__c_attn=(768, 2304), attn__c_proj=(768, 768), mlp__c_fc=(768, 3072))
        | bf16("", lm_head=(50257, 768)),
        {"n_head": 12.0},
    ),
    "phi3": (
        bf16(ATTN, qkv_proj=(7680, 5120)) | bf16(MLP, gate_up_proj=(35840, 5120)),
        heads(40, 10),
    ),
    "mixtral": (experts("block_sparse_moe.", 8, 4096, 14336, ("w1", "w3", "w2")), heads(32, 8)),
    "chatglm": (
        bf16("self_attention.", query_key_value=(4608, 4096)),
        heads(32, None, model_type="chatglm", multi_query_attention=True, multi_query_group_num=2),
    ),
}


@pytest.fixture
def model(tmp_path):
    return lambda name: save_headers(tmp_path / name, *MODELS[name])


def rules(result):
    return {each.rule for weight in result.weights for each in weight.violations}


def warned(result):
    return {each.rule for weight in result.weights for each in weight.warnings}


def shard_of(result, layer):
    (shard,) = {w.shard for w in result.weights if re.search(rf"(^|\.){layer}(\.|_b|$)", w.name)}
    return shard


@pytest.mark.parametrize(
    ("name", "choices", "status", "shards"),
    [
        ("gpt-oss", {"tp": 8}, 0, {"down_proj": (32, 384, 2880), "gate_up_proj": (32, 2880, 768)}),
        ("gpt-oss", {"tp": 4}, 1, {"down_proj": (32, 736, 2880)}),
        (
            "gpt-oss",
            {"tp": 16, "ep": True},
            0,
            {"down_proj": (2, 2880, 2880), "k_proj": (2880, 64)},
        ),
        ("deepseek-v3", {"tp": 16}, 0, {"q_a_proj": (7168, 1536), "kv_b_proj": (512, 2048)}),
        ("deepseek-v3", {"tp": 16}, 0, {"kv_a_proj_with_mqa": (7168, 576)}),
        (
            "deepseek-v3",
            {"tp": 16, "ep": True},
            0,
            {"experts.3.down_proj": (2048, 7168), "shared_experts.down_proj": (128, 7168)},
        ),
        (
            "deepseek-v3",
            {"tp": 8, "server": "vllm-ascend"},
            0,
            {
                "q_a_proj": (7168, 2112),
                "3.up_proj": (16, 7168, 512),
                "3.down_proj": (16, 256, 7168),
            },
        ),
        ("deepseek-v4", {"tp": 8}, 2, {"wo_a": (4096, 1024), "wo_b": (1024, 4096)}),
        (
            "deepseek-v4",
            {"tp": 8},
            2,
            {"wq_b": (1024, 8192), "wkv": (4096, 512), "w2": (256, 4096)},
        ),
        ("qwen2", {"tp": 4}, 0, {"k_proj": (3584, 128), "down_proj": (4736, 3584)}),
        ("qwen3-moe", {"tp": 8, "ep": True}, 0, {"v_proj": (2048, 128), "q_proj": (2048, 512)}),
        ("llama4", {"tp": 8}, 0, {"gate_up_proj": (5120, 2048), "down_proj": (1024, 5120)}),
        ("llama4", {"tp": 4, "scale_dtype": "e8m0"}, 0, {"down_proj": (16, 2048, 5120)}),
        ("gpt-neox", {"tp": 8}, 0, {"dense": (768, 6144), "dense_4h_to_h": (3072, 6144)}),
        ("falcon-7b", {"tp": 71}, 0, {"query_key_value": (4544, 192), "dense": (64, 4544)}),
        ("falcon-40b", {"tp": 16}, 0, {"query_key_value": (8192, 640)}),
        ("gpt2", {"tp": 4}, 0, {"c_attn": (768, 576), "c_proj": (192, 768), "c_fc": (768, 768)}),
        ("gpt2", {"tp": 2}, 0, {"lm_head": (768, 25152)}),
        ("phi3", {"tp": 20}, 0, {"qkv_proj": (5120, 512), "gate_up_proj": (5120, 1792)}),
        ("mixtral", {"tp": 8}, 0, {"w1": (4096, 1792), "w2": (1792, 4096)}),
        ("chatglm", {"tp": 4}, 0, {"query_key_value": (4096, 1280)}),
    ],
)
def test_each_rank_gets_what_a_server_gives_it(model, name, choices, status, shards):
    result = checkpoint(model(name), **choices)
    assert result.exit_status == status
    assert {layer: shard_of(result, layer) for layer in shards} == shards
    assert not warned(result) & {"split-assumed", "heads-assumed", "axes-assumed"}


@pytest.mark.parametrize(
    ("name", "flags", "rule", "first_advice"),
    [
        ("gpt-oss", "--tp 4", "x-scale-groups", "--tp 4 --ep"),
        ("gpt-oss", "--tp 16", "shard-uneven", "--tp 16 --ep"),
        ("deepseek-v3", "--tp 64", "x-scale-groups", "--tp 32"),
        ("qwen2", "--tp 8", "heads-uneven", "--tp 4"),
        ("qwen3-moe", "--tp 8", "x-scale-groups", "--tp 8 --ep"),
        ("qwen3-moe", "--tp 32 --ep", "shard-uneven", "--tp 16 --ep"),
        ("llama4", "--tp 5", "kv-heads-uneven", "--tp 4"),
        ("falcon-7b", "--tp 4", "heads-uneven", "--tp 1"),
        ("phi3", "--tp 4", "kv-heads-uneven", "--tp 5"),
        ("mixtral", "--tp 7", "heads-uneven", "--tp 8"),
    ],
)
def test_all_advice_passes_the_whole_model(model, name, flags, rule, first_advice):
    path = model(name)
    ran = davsim("checkpoint", path, "--json", *flags.split())
    violations = [each for weight in ran.objects for each in weight["violations"]]
    assert ran.status == 1 and rule in {each["rule"] for each in violations}
    advice = re.findall(r"--tp \d+(?: --ep)?", " ".join(each["hint"] for each in violations))
    assert advice[0] == first_advice
    assert {davsim("checkpoint", path, *each.split()).status for each in set(advice)} == {0}


def test_no_ranks_are_advised_for_a_model_that_none_would_help(tmp_path):
    path = save_headers(tmp_path, bf16("", o_proj=(64, 576), q_proj=(64, 40)))
    ran = davsim("checkpoint", path, "--tp", 4)
    assert ran.status == 1 and "--tp" not in ran.out and "no other count of ranks" in ran.out


def test_no_ranks_are_advised_while_a_part_of_the_model_is_not_judged(tmp_path):
    path = save_headers(tmp_path, bf16("", o_proj=(64, 576)) | block_fp8("", a=(256, 256)))
    ran = davsim("checkpoint", path, "--tp", 4)
    assert ran.status == 1 and "--tp" not in ran.out and "--skip" in ran.out
    assert checkpoint(path, tp=4, skip="a").advice.startswith("use --tp 3")


def test_a_quantised_router_is_judged_and_not_split(tmp_path):
    (router,) = checkpoint(save_headers(tmp_path, mx(MLP, gate=(64, 128))), tp=4).weights
    assert (router.split, router.shard) == ("none", (128, 64))
    path = save_headers(tmp_path, MXFP4 | block_fp8(MLP, router=(256, 256)))
    assert checkpoint(path).exit_status == 2


@pytest.mark.parametrize("name", ["mlp.down_proj", "feed_forward.w2.weight", "ffn.w2_weight"])
def test_a_float_stack_needs_no_expert_in_its_name(tmp_path, name):
    tensors = HEAD | {name: ("BF16", (4, 72, 72)), "conv1d.weight": ("BF16", (4, 72, 72))}
    result = checkpoint(save_headers(tmp_path, tensors))
    assert [each.name for each in result.weights if each.violations] == [name]


@pytest.mark.parametrize(
    ("tensors", "absent"),
    [
        (mx(MLP, gate_proj=(64, 128)), True),
        (mx(ATTN, q_proj=(64, 128), k_proj=(64, 128)), True),
        (experts(MLP, 2, 128, 64), True),
        (experts(MLP, 4, 128, 64), False),
        (mx(MLP, up_proj=(64, 128)), False),
        (mx(ATTN, q_proj=(64, 128), kv_a_proj_with_mqa=(64, 128)), False),
    ],
)
def test_a_served_tensor_that_lacks_parts_is_named(tmp_path, tensors, absent):
    result = checkpoint(save_headers(tmp_path, tensors, {"num_experts": 4}), server="vllm-ascend")
    assert ("fused-parts-absent" in warned(result)) == absent


def test_flow_mx_quantises_a_model_that_is_all_float(tmp_path):
    def flows(tensors, **choices):
        result = checkpoint(save_headers(tmp_path, tensors), flow="mx", **choices)
        return {each.name: each.flow for each in result.weights}

    assert flows(HEAD) == {"lm_head.weight": "MM_MX_A8W4"}
    assert flows(HEAD | MXFP4) == {"a.weight": "MM_MX_A8W4"}
    assert flows(HEAD | MXFP4, scale_dtype="e8m0") == flows(HEAD) | flows(MXFP4)


def test_gpt_oss_is_known_by_its_scheme_too(tmp_path):
    path = save_headers(tmp_path, MODELS["gpt-oss"][0], method("mxfp4"))
    assert shard_of(checkpoint(path, tp=4), "down_proj") == (32, 736, 2880)


def test_heads_count_even_where_the_attention_is_not_judged(model):
    result = checkpoint(model("qwen2"), tp=8, only="mlp")
    assert rules(result) == {"heads-uneven"}
    assert checkpoint(model("qwen2"), tp=8, splits="self_attn=none")
    assert "heads-uneven" in rules(checkpoint(model("deepseek-v4"), tp=16))


def test_experts_apart_are_judged_as_their_stack_is(tmp_path):
    stack = {"experts.down_proj_blocks": ("U8", (2, 2816, 22, 16))}
    stack["experts.down_proj_scales"] = ("U8", (2, 2816, 22))
    for tensors in (stack, experts("", 2, 2816, 704)):
        path = save_headers(tmp_path, tensors)
        assert rules(checkpoint(path, tp=2, only="down_proj*")) == {"x-scale-groups"}
        assert checkpoint(path, tp=2, ep=True)
    # 96 rows are no multiple of 64, but the matmul reads the gate and the up rows as one.
    assert checkpoint(save_headers(tmp_path, experts("", 2, 128, 96)), skip="down_proj")


def test_what_is_assumed_is_said(model, tmp_path):
    tensors = bf16("", mixer=(64, 64), q_proj=(64, 64)) | {"experts.a": ("BF16", (2, 64, 128))}
    path = save_headers(tmp_path, tensors)
    assert warned(checkpoint(path, tp=2)) >= {"split-assumed", "heads-assumed", "axes-assumed"}
    assert "2 splits assumed" in davsim("checkpoint", path, "--tp", 2).out.splitlines()[0]
    assert "split-assumed" not in warned(checkpoint(path, tp=2, splits="*=n"))
    biased = [w.name for w in checkpoint(model("qwen2")).weights if w.warnings]
    assert biased == [f"{ATTN}q_proj.weight"]
    assert "tcg-bias" not in warned(checkpoint(model("qwen2"), scale_dtype="e8m0"))


@pytest.mark.parametrize(
    ("gate_up", "down"), [((128, 192), (96, 128)), ((192, 128), (128, 96))], ids=["kn", "nk"]
)
def test_the_shapes_of_float_stacks_show_their_order(tmp_path, gate_up, down):
    tensors = {"experts.gate_up_proj": ("BF16", (4, *gate_up))}
    both = save_headers(tmp_path / "a", tensors | {"experts.down_proj": ("BF16", (4, *down))})
    assert [each.shape for each in checkpoint(both).weights] == [(4, 96, 128), (4, 128, 192)]
    alone = save_headers(tmp_path / "b", tensors, {"text_config": {"hidden_size": 128}})
    assert checkpoint(alone).weights[0].shape == (4, 128, 192)


HEAD = bf16("", lm_head=(256, 128))
PACKED = {"a.weight_packed": ("I32", (64, 16)), "a.weight_scale": ("BF16", (64, 4))}
INT4 = {"a.weight": ("I8", (32, 128)), "a.weight_scale_second": ("F32", (64, 4))}
QWEIGHT = {
    "a.qweight": ("I32", (16, 64)),
    "a.qzeros": ("I32", (1, 8)),
    "a.scales": ("F16", (1, 64)),
}
MXFP4 = mx("", a=(64, 128))
MXFP8 = mx("", dtypes=("F8_E4M3", "U8"), per_byte=1, a=(64, 128))
NVFP4 = MXFP4 | {"a.weight_scale": ("F8_E4M3", (64, 8))}
FLAT = MXFP4 | {"a.left_trans": ("F32", (8, 8))}
DUAL = MXFP4 | {"a.weight_dual_scale": ("F32", (64, 1))}


def method(name, **more):
    return {"quantization_config": {"quant_method": name, **more}}


@pytest.mark.parametrize(
    ("tensors", "config", "label", "scheme"),
    [
        (QWEIGHT, method("gptq"), None, "gptq"),
        (QWEIGHT, {"text_config": method("awq")}, None, "awq"),
        (QWEIGHT, None, None, "GPTQ or AWQ"),
        (block_fp8("", a=(256, 256)), method("fp8"), None, "fp8"),
        (block_fp8("", "scale", "F8_E8M0", a=(256, 256)), None, None, "block FP8"),
        (PACKED, method("compressed-tensors", format="pack-quantized"), None, "pack-quantized"),
        (MXFP4 | {"a.weight": ("U8", (64, 96))}, method("quark"), None, "quark"),
        ({"a.weight": ("U8", (4096, 1))}, method("bitsandbytes"), None, "bitsandbytes"),
        (INT4, None, "W4A8_DYNAMIC", "W4A8_DYNAMIC (INT4)"),
        (DUAL, None, "W4A4_MXFP4_DUALSCALE", "W4A4_MXFP4_DUALSCALE"),
        (DUAL, None, None, "DUALSCALE"),
        (FLAT, None, None, "FLATQUANT"),
        (NVFP4, None, None, "NVFP4"),
        (NVFP4 | {"a.weight_scale_2": ("F32", ())}, method("modelopt"), None, "modelopt (NVFP4)"),
        (bf16("", a=(64, 128)), None, "W4A4_MXFP4_SVD", "W4A4_MXFP4_SVD"),
        ({"a.experts.mlp.v1": ("BF16", (512, 128))}, None, None, "joined experts"),
    ],
)
def test_a_scheme_that_is_not_modelled_is_no_pass(tmp_path, tensors, config, label, scheme):
    description = dict.fromkeys(tensors, label) if label else None
    path = save_headers(tmp_path, tensors | HEAD, config, description)
    ran = davsim("checkpoint", path)
    headline = ran.out.splitlines()[0]
    assert (ran.status, scheme in headline, "1 of 2 weights" in headline) == (2, True, True)
    as_json = davsim("checkpoint", path, "--json")
    assert (as_json.object["name"], scheme in as_json.err) == ("lm_head.weight", True)
    assert checkpoint(path, skip="a")


def test_mindie_names_its_description_after_the_scheme(tmp_path):
    save_headers(tmp_path, MXFP4)
    for kind in ("w4a4_mxfp4_flatquant", "w4a8_mxfp"):
        description = tmp_path / f"quant_model_description_{kind}.json"
        description.write_text(json.dumps({"a.weight": kind.upper()}))
    model = tmp_path / "quant_model_weight_w4a4_mxfp4_flatquant.safetensors"
    (tmp_path / "model.safetensors").rename(model)
    for path in (model, tmp_path):
        assert checkpoint(path).left_out[0].scheme == "W4A4_MXFP4_FLATQUANT"


@pytest.mark.parametrize("name", ["config.json", "quant_model_description.json"])
def test_a_description_that_cannot_be_read_is_no_pass(tmp_path, name):
    (save_headers(tmp_path, MXFP4) / name).write_text('{"a.weight": "W4A4')
    ran = davsim("checkpoint", tmp_path)
    assert ran.status == 2 and name in ran.out


@pytest.mark.parametrize(
    ("tensors", "config", "label", "choices"),
    [
        (bf16("", a=(64, 128)), None, "W4A8_MXFP", {}),
        (bf16("", a=(64, 128)), None, "W8A8", {"server": "vllm-ascend"}),
        (MXFP4, None, "FLOAT", {}),
        (MXFP8, None, "W4A4_MXFP4", {}),
        (INT4, None, "W8A8_MXFP8", {}),
        (MXFP4 | {"a.weight_scale": ("F32", (64, 4))}, None, "W4A8_MXFP", {}),
        (DUAL, None, "W4A4_MXFP4", {}),
        (FLAT, None, "W4A8_MXFP", {}),
        (NVFP4, None, "W4A8_MXFP", {}),
        (PACKED, method("compressed-tensors", format="mxfp4-pack-quantized"), None, {}),
        (PACKED, method("gptq"), None, {"patterns": "*_packed=*_scale"}),
    ],
)
def test_storage_that_contradicts_its_description(tmp_path, tensors, config, label, choices):
    path = save_headers(tmp_path, tensors, config, {"a.weight": label})
    assert rules(checkpoint(path, **choices)) == {"storage-contradicts-description"}


def test_plain_parameters_and_float_layers_are_no_weights(model, tmp_path):
    reasons = {each.name: each.left_out for each in checkpoint(model("deepseek-v4")).left_out}
    assert reasons["layers.0.hc_attn_fn"] == reasons["layers.0.attn.compressor.ape"]
    assert reasons["layers.0.hc_attn_fn"] == "a plain parameter"
    assert checkpoint(model("deepseek-v4"), only="layers.0.hc_attn_fn").weights
    description = {"a.weight": "W4A8_MXFP", "b.weight": "FLOAT"}
    result = checkpoint(save_headers(tmp_path, MXFP4 | bf16("", b=(3, 5)), None, description))
    assert result and [each.left_out for each in result.left_out] == ["labelled FLOAT"]


@pytest.mark.parametrize(
    ("label", "mode", "storage"),
    [
        ("W4A4_MXFP4", "MX_A4W4", {}),
        ("W8A8_MXFP8", "MX_A8W8", {"dtypes": ("F8_E4M3", "U8"), "per_byte": 1}),
    ],
)
@pytest.mark.parametrize("server", [None, "vllm-ascend"])
def test_w4a4_and_mxfp8_have_their_own_modes(tmp_path, label, mode, storage, server):
    def judged(tensors, **choices):
        path = save_headers(tmp_path, tensors, None, dict.fromkeys(tensors, label))
        return checkpoint(path, server=server, **choices)

    # A8W4 would refuse N = 12, and vllm-ascend would not pad its 11 groups.
    dense = judged(mx("", **storage, down_proj=(12, 704)), tp=2)
    assert (dense.exit_status, dense.weights[0].flow) == (0, mode)
    assert "scale-groups-odd" in warned(dense)
    stack = experts("", 2, 2816, 704, **storage)
    assert rules(judged(stack, tp=2)) == {"scale-groups-odd"}
    assert judged(stack, tp=2).advice.startswith("use --tp 2 --ep")
    whole = judged(stack, tp=2, ep=True)
    assert (whole.exit_status, warned(whole)) == (0, {"grouped-matmul-assumed"})
    # The plain matmul takes N = 40, and the one grouped matmul that is modelled does not.
    assert judged(mx("experts.0.", **storage, down_proj=(40, 128))).exit_status == 2
    assert label in davsim("checkpoint", tmp_path).out.splitlines()[0]


def test_what_vllm_ascend_cannot_load(tmp_path):
    odd = save_headers(tmp_path / "odd", mx("", o_proj=(64, 96)))
    assert checkpoint(odd) and rules(checkpoint(odd, server="vllm-ascend")) == {"scale-groups-odd"}
    tensors = mx("", gate_proj=(64, 128)) | bf16("", up_proj=(64, 128))
    for description in (None, {"up_proj.weight": "FLOAT"}):
        mixed = save_headers(tmp_path / "mixed", tensors, None, description)
        assert rules(checkpoint(mixed, server="vllm-ascend")) == {"fused-parts-differ"}
    some = {name: each for name, each in experts("", 3, 128, 64).items() if ".1." not in name}
    assert checkpoint(save_headers(tmp_path / "some", some), server="vllm-ascend").exit_status == 2
    assert "no T-CG" in error_of("checkpoint", odd, "--as", "vllm-ascend", "--flow", "tcg")


@pytest.mark.parametrize(
    ("tensors", "config", "label"),
    [
        (PACKED, None, None),
        (MXFP4 | {"a.weight_scale": ("BF16", (64, 4))}, method("awq"), None),
        (MXFP4 | {"a.weight_scale": ("BF16", (64, 4))}, None, "W4A16"),
    ],
)
def test_preprocess_takes_no_integers_for_fp4(tmp_path, tensors, config, label):
    file = save_headers(tmp_path, tensors, config, {"a.weight": label}) / "model.safetensors"
    args = ["preprocess", *(f"{file}:{name}" for name in tensors), "--shape", "128x64"]
    assert "INT4, and not FP4" in error_of(*args)
    forced = davsim(*args, "--dtype", "fp4", "--json")
    assert "codes-not-fp4" in [each["rule"] for each in forced.object["warnings"]]
