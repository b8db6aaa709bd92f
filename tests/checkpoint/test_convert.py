"""The bytes that `checkpoint -o` makes, against plain formulas."""

import json
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from davsim import Device, InputError
from davsim_ops.checkpoint import checkpoint, load_weight, read_manifest
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from support import checkpoints as made
from support.checkpoints import digests, files_of, layers, mx_weight, save
from support.cli import davsim, error_of
from support.mx import plain_mx

HALVES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
V1_WEIGHT = (np.arange(48 * 64) % 13).astype(np.uint8).reshape(48, 64), np.full((48, 2), 127, "u1")
FAMILIES = [made.msmodelslim, made.compressed_tensors, made.deepseek, made.gpt_oss]


@pytest.fixture
def convert(tmp_path):
    def run(tensors, *flags):
        path = save(tmp_path / "m.safetensors", tensors)
        return davsim("checkpoint", path, "-o", tmp_path / "out", "--json", *flags)

    return run


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(40, 96), (3, 64, 128)])
def test_mx_as_stored(convert, family, shape):
    weight = mx_weight(*shape)
    ran = convert(family("a", *weight))
    assert (ran.status, ran.object["sha256"]) == (0, digests(made.mx_outputs(*weight)))


def test_an_mx_scale_can_stay_nd(convert):
    weight = mx_weight(40, 96)
    ran = convert(made.deepseek("a", *weight), "--nd-mx-scale")
    assert ran.object["sha256"] == digests(made.mx_outputs(*weight, nd_scale=True))


@pytest.mark.parametrize(
    ("family", "layout", "half"), list(product(FAMILIES, ["nd", "nz"], HALVES))
)
def test_tcg_from_mx_scales(convert, family, layout, half):
    codes, scales = mx_weight(40, 96)
    flags = ("--flow", "tcg", "--layout", layout, "--scale-dtype", half)
    ran = convert(family("a", codes, scales), *flags)
    expected = made.tcg_outputs(codes, made.widened(scales, HALVES[half]), layout)
    assert (ran.status, ran.object["sha256"]) == (0, digests(expected))


@pytest.mark.parametrize(
    ("half", "byte", "exact"),
    [
        *[("bf16", byte, byte < 255) for byte in (0, 254, 255)],
        *[("fp16", byte, 103 <= byte <= 142) for byte in (102, 103, 142, 143, 255)],
    ],
)
def test_a_scale_is_widened_exactly_or_refused(convert, half, byte, exact):
    codes, scales = mx_weight(8, 64)
    scales[5, 1] = byte
    tensors = made.deepseek("a", codes, scales) | layers(1)
    ran = convert(tensors, "--flow", "tcg", "--scale-dtype", half)
    weight, other = ran.objects
    assert other["sha256"]
    if exact:
        expected = made.tcg_outputs(codes, made.widened(scales, HALVES[half]), "nd")
        assert (ran.status, weight["sha256"]) == (0, digests(expected))
    else:
        (violation,) = weight["violations"]
        assert (ran.status, violation["rule"], weight["sha256"]) == (1, "scale-not-exact", None)
        assert f"byte {byte} " in violation["message"]


@pytest.mark.parametrize(("layout", "half"), list(product(["nd", "nz"], HALVES)))
@pytest.mark.parametrize("stored", ["BF16", "F16", "F32"])
def test_tcg_from_floats(convert, layout, half, stored):
    kind = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}[stored]
    values = np.random.default_rng(0).standard_normal((40, 96)).astype(kind)
    values[3] = -0.0
    tensors = {"a.weight": (stored, values), "b.weight": (stored, values.T)}
    ran = convert(tensors, "--layout", layout, "--scale-dtype", half, "--stored-kn", "b")
    expected = digests(made.tcg_outputs(*made.quantized(values, HALVES[half]), layout))
    assert [each["sha256"] for each in ran.objects] == [expected] * 2


def test_mx_from_floats(convert):
    values = np.random.default_rng(0).standard_normal((40, 128)).astype(ml_dtypes.bfloat16)
    tensors = {"a.weight": ("BF16", values), "b.weight": ("BF16", values.T)}
    ran = convert(tensors, "--scale-dtype", "E8M0", "--stored-kn", "b")
    expected = digests(made.mx_outputs(*plain_mx(values, "FLOAT4_E2M1")))
    assert (ran.status, [each["sha256"] for each in ran.objects]) == (0, [expected] * 2)
    assert "leave out --flow" in convert(tensors, "--scale-dtype", "E8M0", "--flow", "tcg").err


def test_values_beside_a_tie_round_to_their_own_side(convert):
    scales = np.arange(0x3F80, 0x4000, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    ties = np.outer(scales, [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(towards)) for towards in (0, 99)]
    group = np.hstack([ties, *beside, np.repeat(6 * scales[:, None], 11, 1)])
    values = np.hstack([group, -group])
    expected = made.tcg_outputs(*made.quantized(values, ml_dtypes.bfloat16), "nd")
    steps = np.repeat([[0, 2, 2, 4, 4, 6, 6, *range(7), *range(1, 8)]], len(scales), 0)
    assert np.array_equal(expected["outWeight"][:, :10], made.packed(steps[:, :20]))
    assert convert({"a.weight": values}).object["sha256"] == digests(expected)


def test_a_weight_that_only_the_matmul_refuses_is_still_preprocessed(convert):
    values = np.random.default_rng(0).standard_normal((16, 75)).astype(np.float32)
    ran = convert({"a.weight": values}, "--layout", "nz")
    expected = made.tcg_outputs(*made.quantized(values, ml_dtypes.bfloat16), "nz")
    assert (ran.status, ran.object["sha256"]) == (1, digests(expected))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused(convert, value):
    values = np.ones((8, 64), np.float32)
    values[2, 3] = value
    ran = convert({"a.weight": values})
    assert (ran.status, ran.object["violations"][0]["rule"]) == (1, "weight-not-quantisable")


def shard(array, axis, rank):
    return np.split(array, 2, axis)[rank]


@pytest.mark.parametrize(("layer", "axis"), [("up_proj", -2), ("down_proj", -1)])
def test_each_rank_gets_its_shard(convert, layer, axis):
    stack, matrix = mx_weight(3, 128, 256), mx_weight(48, 192)
    values = np.random.default_rng(0).standard_normal((48, 192)).astype(np.float32)
    tensors = made.gpt_oss(f"a.{layer}", *stack) | made.deepseek(f"b.{layer}", *matrix)
    tensors[f"c.{layer}.weight"] = values
    expected, by_expert = [{}, {}, {}], {}
    for rank in range(2):
        outputs = [
            made.mx_outputs(*(shard(each, axis, rank) for each in stack)),
            made.mx_outputs(*(shard(each, axis, rank) for each in matrix)),
            made.tcg_outputs(*made.quantized(shard(values, axis, rank), HALVES["bf16"]), "nz"),
        ]
        for total, each in zip(expected, outputs, strict=True):
            total |= digests(each, f"rank{rank}/")
        for expert in range(3):
            codes, scales = (shard(each[expert], axis, rank) for each in stack)
            each = made.tcg_outputs(codes, made.widened(scales, HALVES["bf16"]), "nz")
            by_expert |= digests(each, f"rank{rank}/expert{expert}/")
    flags = ("--tp", 2, "--layout", "nz")
    assert [each["sha256"] for each in convert(tensors, *flags).objects] == expected
    assert convert(tensors, *flags, "--flow", "tcg").objects[0]["sha256"] == by_expert


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("k", [256, 72])
def test_fp8_losses_are_counted(convert, tmp_path, half, k):
    codes, scales = mx_weight(64, k)
    scales = np.random.default_rng(1).integers(110, 140, scales.shape, np.uint8)
    exact = made.FP4_VALUES[codes & 7] * made.widened(scales, float).repeat(32, 1)[:, :k]
    overflow, flushed = (exact > 464).sum(), ((exact > 0) & (exact <= 2**-10)).sum()
    flags = ("--flow", "tcg", "--scale-dtype", half)
    found = convert(made.deepseek("a", codes, scales), *flags, "--tp", 2).object
    assert (found["fp8_overflow"], found["flushed"]) == (overflow, flushed) > (0, 0)
    text = davsim("checkpoint", tmp_path / "m.safetensors", "-o", tmp_path / "out", *flags).out
    assert [f"{overflow:,}", f"{flushed:,}", "a.weight"] in map(str.split, text.splitlines())


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def in_fp8(values, half):
    saturated = np.clip(values.astype(half).astype(np.float32), -448, 448)
    return saturated.astype(ml_dtypes.float8_e4m3fn).astype(float)


@pytest.mark.parametrize(("half", "k"), [("bf16", 128), ("fp16", 75)])
def test_relative_errors_are_those_of_a_plain_formula(convert, tmp_path, half, k):
    sizes = {"fine": 1, "small": 0.002, "large": 400}
    normal = np.random.default_rng(0).standard_normal((48, k))
    tensors = {f"{name}.weight": (normal * size).astype(np.float32) for name, size in sizes.items()}
    for found in convert(tensors, "--scale-dtype", half, "--tp", 2).objects:
        values = tensors[found["name"]].astype(float)
        codes, scales = made.quantized(values, HALVES[half])
        fp4 = made.fp4_values(codes) * scales.astype(float).repeat(32, 1)[:, :k]
        wanted = distance(fp4, values), distance(in_fp8(fp4, HALVES[half]), values)
        assert (found["relative_error_fp4"], found["relative_error"]) == pytest.approx(wanted, 1e-4)
    text = davsim("checkpoint", tmp_path / "m.safetensors", "-o", tmp_path / "out").out
    worst_first = [line.split()[-1] for line in text.splitlines() if "%" in line]
    assert worst_first == ["large.weight", "small.weight", "fine.weight"]


def test_errors_of_mx_weights(convert):
    values = np.random.default_rng(0).standard_normal((40, 96)).astype(np.float32) * 1e30
    codes, scales = plain_mx(values, "FLOAT4_E2M1")
    exact = made.fp4_values(codes) * made.widened(scales, float).repeat(32, 1)[:, :96]
    found = convert({"a.weight": values}, "--scale-dtype", "e8m0").object
    assert found["relative_error"] == pytest.approx(distance(exact, values.astype(float)), 1e-4)
    codes, scales = mx_weight(40, 96)
    tensors = made.deepseek("a", codes, scales - 10)
    assert convert(tensors).object["relative_error"] is None
    exact = made.fp4_values(codes) * made.widened(scales - 10, float).repeat(32, 1)
    found = convert(tensors, "--flow", "tcg").object
    wanted = distance(in_fp8(exact, HALVES["bf16"]), exact)
    assert (found["relative_error"], found["relative_error_fp4"]) == (pytest.approx(wanted), None)
    assert convert(tensors, "--flow", "tcg", "--fit-fp8").object["relative_error"] == 0


@pytest.mark.parametrize(
    "choices",
    [{}, {"fit_fp8": True}, {"fit_fp8": True, "layout": "nz"}, {"scale_dtype": "e8m0"}],
    ids=str,
)
def test_a_saved_weight_multiplies_with_the_reported_error(tmp_path, choices):
    """The identity matrix brings out the weight that the matmul really multiplies by."""
    values = np.random.default_rng(0).standard_normal((64, 64)) * np.geomspace(1e-4, 4e-3, 64)
    path = save(tmp_path / "m.safetensors", {"up_proj.weight": values.T.astype(np.float32)})
    (result,) = checkpoint(path, tmp_path / "out", tp=2, save_tensors=True, **choices).weights
    with Device() as device:
        x, x_scale, halves = device.tensor(np.eye(64, dtype=ml_dtypes.float8_e4m3fn)), None, []
        if "scale_dtype" in choices:
            x_scale = device.tensor(np.full((64, 1, 2), 127, np.uint8), "e8m0")
        for rank in range(2):
            own = load_weight(device, tmp_path / "out", "up_proj.weight", rank=rank)
            out = quant_matmul(x, own.weight, own.scale, y_scale=own.y_scale, x1_scale=x_scale)
            halves.append(out.numpy().astype(float))
    assert distance(np.hstack(halves), values) == pytest.approx(result.relative_error, 1e-4)
    assert (result.relative_error < 0.13) == bool(choices)


def test_a_weight_that_cannot_be_loaded_says_why(tmp_path):
    path, out = save(tmp_path / "m.safetensors", layers(1)), tmp_path / "out"
    name = "layers.0.up_proj.weight_packed"
    with Device() as device:
        checkpoint(path, out)
        with pytest.raises(InputError, match="--save-tensors"):
            load_weight(device, out, name)
        (weight,) = checkpoint(path, out, tp=2, save_tensors=True).weights
        with pytest.raises(InputError, match="rank0 to rank1"):
            load_weight(device, out, name)
        np.memmap(out / weight.file)[-1] ^= 1
        with pytest.raises(InputError, match="not what the manifest says"):
            load_weight(device, out, name, rank=1)


@pytest.mark.parametrize("server", [None, "vllm-ascend"])
@pytest.mark.parametrize("label", ["W4A4_MXFP4", "W8A8_MXFP8"])
def test_w4a4_and_mxfp8_shards_are_saved_for_their_own_matmul(tmp_path, label, server):
    codes, scales = mx_weight(48, 192)
    values, tensors, kind = made.fp4_values(codes), made.msmodelslim("o_proj", codes, scales), "fp4"
    x = np.full((1, 96), 2, np.uint8)  # The code of 1.
    if label == "W8A8_MXFP8":
        tensors["o_proj.weight"] = ("F8_E4M3", values.astype(ml_dtypes.float8_e4m3fn))
        x, kind = np.ones((1, 96), ml_dtypes.float8_e4m3fn), None
    path = save(tmp_path / "m/model.safetensors", tensors)
    (path.parent / "quant_model_description.json").write_text(json.dumps({"o_proj.weight": label}))
    assert checkpoint(path, tmp_path / "out", tp=2, server=server, save_tensors=True)
    with Device() as device:
        own = load_weight(device, tmp_path / "out", "o_proj.weight", rank=1)
        x_scale = device.tensor(np.full((1, 2, 2), 127, np.uint8), "e8m0")
        out = quant_matmul(device.tensor(x, kind, x.shape), own.weight, own.scale, x1_scale=x_scale)
    wanted = (values * made.widened(scales, float).repeat(32, 1))[:, 96:].sum(1)
    assert np.allclose(out.numpy().astype(float), wanted, rtol=2**-8)


def test_float_experts_and_a_padded_vocabulary(convert):
    random = np.random.default_rng(0)
    gate_up, head = (random.standard_normal(e).astype(np.float32) for e in [(4, 64, 32), (61, 64)])
    tensors = {"experts.gate_up_proj": gate_up, "lm_head.weight": head}
    for flags, expert, rows in [((), 1, np.r_[8:16, 24:32]), (("--ep",), 3, np.r_[:32])]:
        stack, padded = (each["sha256"] for each in convert(tensors, "--tp", 2, *flags).objects)
        for found, key, values in [
            (stack, f"rank1/expert{expert}/", gate_up[expert].T[rows]),
            (padded, "rank1/", np.pad(head[32:], ((0, 3), (0, 0)))),
        ]:
            outputs = made.tcg_outputs(*made.quantized(values, HALVES["bf16"]), "nd")
            assert digests(outputs, key).items() <= found.items()
    assert len(stack) == 4 * 2


@pytest.mark.parametrize("shape", [(0, 64), (8, 0), (1, 64), (8, 2), (0, 64, 64), (1, 1, 64)])
@pytest.mark.parametrize("flags", [(), ("--flow", "tcg"), ("--flow", "tcg", "--layout", "nz")])
def test_a_degenerate_weight_has_digests_or_a_reason(convert, shape, flags):
    found = convert(made.deepseek("a", *mx_weight(*shape)), *flags, "--left-out").objects[0]
    assert found.get("sha256") or found.get("violations") or found.get("left_out")


def test_saved_tensors_are_the_device_bytes(convert, tmp_path):
    weight = mx_weight(40, 96)
    found = convert(made.deepseek("../a/b", *weight), "--save-tensors").object
    (path,) = (tmp_path / "out" / "tensors").iterdir()
    assert path == tmp_path / "out" / found["file"]
    assert digests(load_file(path)) == digests(made.mx_outputs(*weight))


def test_the_manifest_has_descriptors_and_digests(convert, tmp_path):
    codes, scales = mx_weight(40, 128)
    convert(made.deepseek("a", codes, scales))
    (weight,) = read_manifest(tmp_path / "out").weights
    (call,) = weight.calls
    inputs = {name: tensor.sha256 for name, tensor in call.inputs.items()}
    assert inputs == digests({"weight": made.packed(codes), "weightScale": scales})
    assert call.inputs["weight"].descriptor.strides == (1, 128)
    assert call.outputs["outWeight"].descriptor.storage_shape == (4, 3, 16, 32)
    assert str(tmp_path) not in (tmp_path / "out" / "manifest.jsonl").read_text()


def test_a_manifest_is_read_past_what_later_releases_add(convert, tmp_path):
    convert(layers(2))
    path = tmp_path / "out" / "manifest.jsonl"
    before, (header, *rest) = read_manifest(path), map(json.loads, path.read_text().splitlines())

    def rewritten(*records):
        path.write_text("".join(json.dumps(each | {"new": 1}) + "\r\n" for each in records))
        return read_manifest(path)

    assert rewritten(header, {"type": "remark"}, *rest) == before
    for records, message in [
        ((header | {"version": 2}, *rest), "upgrade davsim"),
        ((header, *rest[1:]), "lost lines"),
        ((header, *rest[:-1]), "lost lines"),
        ((header, rest[0] | {"calls": 3}, *rest[1:]), "line 2 is damaged"),
        (rest, "not a manifest"),
    ]:
        with pytest.raises(InputError, match=message):
            rewritten(*records)


def test_version_1_of_the_manifest_stays_readable():
    """The file is as the first release wrote it. Never write it again."""
    manifest = read_manifest(Path(__file__).with_name("manifest_v1.jsonl"))
    (weight,) = manifest.weights
    expected = {}
    for rank in range(2):
        outputs = made.mx_outputs(*(shard(each, 0, rank) for each in V1_WEIGHT))
        expected |= digests(outputs, f"rank{rank}/")
    assert (manifest.header.tp, weight.flow, weight.sha256) == (2, "MM_MX_A8W4", expected)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    path = save(tmp_path / "m.safetensors", layers(1))
    before = files_of(tmp_path)
    assert "left as it is" in error_of("checkpoint", path, "-o", tmp_path)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("layout", ["nd", "nz"])
def test_smollm2_goes_through_whole(smollm2, tmp_path, layout):
    result = checkpoint(smollm2, tmp_path / "out", layout=layout)
    assert (result.exit_status, len(result.weights), len(result.left_out)) == (0, 30 * 7, 62)
    assert all(weight.flow == "MM_A8F4_TCG" and weight.sha256 for weight in result.weights)
    with safe_open(smollm2, "numpy") as file:
        for weight in result.weights[::30]:
            codes, scales = made.quantized(file.get_tensor(weight.name), ml_dtypes.bfloat16)
            assert weight.sha256 == digests(made.tcg_outputs(codes, scales, layout))


def test_smollm2_over_four_ranks_cuts_the_groups_of_o_proj(smollm2, tmp_path):
    (tmp_path / smollm2.name).symlink_to(smollm2)  # Away from any config.json.
    ran = davsim("checkpoint", tmp_path, "--tp", 4, "--json")
    failed = {each["name"]: each["violations"] for each in ran.objects if each["violations"]}
    assert ran.status == 1
    assert list(failed) == [f"model.layers.{i}.self_attn.o_proj.weight" for i in range(30)]
    assert {found[0]["rule"] for found in failed.values()} == {"shard-splits-group"}
    assert davsim("checkpoint", smollm2, "--tp", 3).status == 0


def test_a_weight_that_was_saved_without_its_y_scale_gets_ones(tmp_path):
    path = save(tmp_path / "m.safetensors", made.msmodelslim("a", *mx_weight(64, 128)))
    manifest = checkpoint(path, tmp_path / "out", flow="tcg", save_tensors=True).manifest
    saved = load_weight(Device(), manifest, "a.weight").y_scale
    manifest.write_text(manifest.read_text().replace('"beside"', '"unknown"'))
    y_scale = load_weight(Device(), manifest, "a.weight").y_scale
    assert y_scale.descriptor == saved.descriptor
    assert (y_scale.numpy() & 0xFFFFFFFF == np.float32(1).view(np.uint32)).all()
