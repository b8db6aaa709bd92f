"""What the conformance cases leave open: the Python API, messages, and undefined calls."""

import hashlib

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from davsim import Descriptor, Device, Fault, QuirkWarning, Refused, Soc, read_trace
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS, preprocess, quantize
from support.cli import davsim, error_of
from support.formulas import nibbles, packed, random_bytes, tcg_case, tcg_nz, write_cases


def scale_for(device, groups, n):
    return device.tensor(np.arange(groups * n, dtype=np.float16).reshape(groups, n))


def test_the_row_major_weight_becomes_nz():
    device, data = Device(), random_bytes(72 * 20)
    weight, scale = (
        device.tensor(data, dtype="FLOAT4_E2M1", shape=(72, 40)),
        scale_for(device, 3, 40),
    )
    out = preprocess(weight, scale, x_dtype="FLOAT8_E4M3FN", k_group_size=32)
    codes = nibbles(data).reshape(72, 40)
    assert (out.flow, out.weight.format) == ("MM_A8F4_TCG", "FRACTAL_NZ_C0_32")
    np.testing.assert_array_equal(out.weight.raw(), tcg_nz(codes))
    np.testing.assert_array_equal(out.weight.numpy().view(np.uint8), codes)
    np.testing.assert_array_equal(out.scale.numpy(), scale.numpy())


@pytest.mark.parametrize(("n", "kernel"), [(40, "memcpy"), (12504, "TensorMove")])
def test_the_transposed_weight_goes_through_the_view_copy_routing(tmp_path, n, kernel):
    data = random_bytes(n * 32)
    with Device(trace=tmp_path / "t") as device:
        out = preprocess(device.tensor(data, "fp4", (n, 64)).T, scale_for(device, n, 2).T)
    np.testing.assert_array_equal(out.weight.raw(), data)
    launches = [(each.kernel, each.via) for each in read_trace(tmp_path / "t").calls[0].launches]
    assert launches == [(kernel, "l0op::ViewCopy"), ("ViewCopy", "l0op::ViewCopy")]


@pytest.mark.parametrize("nd_mx_scale", [False, True])
def test_a_square_mx_weight_remembers_that_c0_runs_along_k(nd_mx_scale):
    device, data = Device(), random_bytes(64 * 32)
    weight = device.tensor(data, "fp4", (64, 64)).T
    scale = device.tensor(random_bytes(128), "e8m0", (1, 64, 2), strides=(2, 2, 1))
    out = preprocess(weight, scale, nd_mx_scale=nd_mx_scale)
    np.testing.assert_array_equal(out.weight.raw(), tcg_nz(nibbles(data).reshape(64, 64)))
    np.testing.assert_array_equal(out.weight.codes(), weight.codes())
    np.testing.assert_array_equal(out.scale.codes(), scale.codes())
    assert out.scale.format == ("ND" if nd_mx_scale else "FRACTAL_NZ_C0_2")
    assert ("nd-mx-scale" in [each.rule for each in out.warnings]) == nd_mx_scale


def plan_of(x="e4m3", x_scale=None, **tensors):
    given = {
        "weight": Descriptor.of("fp4", [64, 40]),
        "weightScale": Descriptor.of("bf16", [2, 40]),
    }
    outputs = dict.fromkeys(WEIGHT_QUANT_PREPROCESS.outputs, "auto")
    attrs = {"xDtype": x, "xScaleDtype": x_scale, "kGroupSize": 32}
    call = WEIGHT_QUANT_PREPROCESS.bind(given | outputs | tensors, attrs)
    return WEIGHT_QUANT_PREPROCESS.prepare(call, Soc.named())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weightScale": Descriptor.of("FLOAT", [2, 40])},
            "MM_A8F4_TCG, for which weightScale's dtype is FLOAT, and must be FLOAT16 or BF16",
        ),
        (
            {"weightScale": Descriptor.of("bf16", [1, 40])},
            "MM_A8F4_TCG, for which weightScale's shape is [1, 40], and must be per-group",
        ),
        (
            {"outWeight": Descriptor.of("fp4", [64, 40], format=51, storage_shape=[4, 2, 16, 32])},
            "is [4, 2, 16, 32], and must be [2, 4, 16, 32]",
        ),
    ],
)
def test_a_refusal_gives_the_value_found_and_the_value_needed(change, message):
    assert message in plan_of(**change).refusal.finding.message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"weightScale": Descriptor.of("bf16", [2, 40], offset=40, storage_shape=[3, 40])},
            "memcpy reads bytes [80, 320) of weightScale, whose storage has 240",
        ),
        (
            {"outWeight": Descriptor.of("fp4", [64, 40], None, 2, 51, [2, 4, 16, 32])},
            "TransData writes bytes [1, 2049) of outWeight, whose storage has 2048",
        ),
        (
            {"weight": Descriptor.of("fp4", [64, 40], storage_shape=[8])},
            "bytes [0, 1280) of weight",
        ),
        ({"weight": Descriptor.of("fp4", [64, 1])}, "divides by zero"),
        ({"weight": Descriptor.of("fp4", [1, 1])}, "moves 0 bytes"),
        ({"weightScale": Descriptor.of("bf16", [2, 40], [0, 1])}, "writes some elements"),
    ],
)
def test_an_undefined_call_is_a_fault_that_names_its_cause(change, cause):
    plan = plan_of(**change)
    assert (plan.status, plan.runs) == (0, False)
    assert cause in plan.fault


def test_in_place_is_skipped_and_partial_overlap_faults():
    device = Device()
    pool = device.tensor(random_bytes(1281))
    weight = pool.view(Descriptor.of("fp4", [40, 64]).T)
    last_rows = Descriptor.of("fp16", [2, 40], offset=40, storage_shape=[3, 40])
    scale = scale_for(device, 3, 40).view(last_rows)
    tensors = {"weight": weight, "weightScale": scale, "outWeight": weight, "outWeightScale": scale}
    plan = device.call(WEIGHT_QUANT_PREPROCESS, tensors, {"xDtype": "e4m3"}).plan
    assert plan.launches == plan.quirks == ()
    tensors["outWeight"] = type(weight)(device, pool.allocation, 1, weight.descriptor)
    with pytest.raises(Fault, match=r"overlap in bytes \[1, 1280\)"):
        device.call(WEIGHT_QUANT_PREPROCESS, tensors, {"xDtype": "e4m3"})


def test_the_plan_says_what_upstream_does_to_the_callers_descriptor():
    weight = Descriptor.of("fp4", [40, 64], storage_shape=[2560]).T
    scale = Descriptor.of("e8m0", [1, 40, 2], [2, 2, 1])
    plan = plan_of(x_scale="e8m0", weight=weight, weightScale=scale)
    assert plan.rewrites == {"weight": Descriptor.of("fp4", [40, 64])}


def test_a_quirk_is_loud_and_strict_mode_refuses_it():
    def odd(device):
        return preprocess(
            device.tensor(random_bytes(66), "fp4", (4, 33)).T, scale_for(device, 2, 4)
        )

    with pytest.warns(QuirkWarning, match="only 64 of weight's 66 bytes"):
        assert list(odd(Device()).weight.unwritten) == [(64, 66)]
    with pytest.raises(Refused) as refusal:
        odd(Device(strict=True))
    assert (refusal.value.status, refusal.value.rule) == (161002, "packed-dim-odd")


def plainly_quantized(kn, scale_format=gfloat.formats.format_info_bfloat16):
    """[K, N] codes and [G, N] scale values."""
    groups = [kn[at : at + 32].astype(np.float64) for at in range(0, len(kn), 32)]
    scales = gfloat.round_ndarray(scale_format, np.array([abs(g).max(axis=0) / 6 for g in groups]))
    scaled = np.concatenate([g / np.where(s, s, 1) for g, s in zip(groups, scales, strict=True)])
    values = gfloat.round_ndarray(gfloat.formats.format_info_ocp_e2m1, scaled, sat=True)
    return values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8), scales


def test_quantize_is_the_plain_formula():
    kn = np.random.default_rng(0).normal(size=(72, 24)).astype(np.float32)
    kn[:32, 0] = 0
    kn[:32, 1] = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 4  # Every tie.
    codes, scales = plainly_quantized(kn, gfloat.formats.format_info_binary16)
    nz = quantize(kn, axes="kn", scale_dtype="FLOAT16")
    nd = quantize(kn.T, axes="nk", layout="nd", scale_dtype="FLOAT16")
    assert codes[:8, 1].tolist() == [7, 0, 2, 2, 4, 4, 6, 6]
    np.testing.assert_array_equal(nz.weight_bytes, packed(codes))
    np.testing.assert_array_equal(nd.weight_bytes, packed(codes.T))
    np.testing.assert_array_equal(nz.scale_bytes.view(np.float16), scales.ravel())
    np.testing.assert_array_equal(nd.scale_bytes.view(np.float16), scales.T.ravel())
    assert (nd.weight.strides, nd.scale.strides) == ((1, 72), (1, 3))


CODES = nibbles(random_bytes(64 * 20)).reshape(64, 40)
SCALE = np.arange(80, dtype=np.float16).reshape(2, 40)
AS_NZ, AS_ND = (tcg_nz(CODES), SCALE), (packed(CODES.T), SCALE.T)


@pytest.mark.parametrize(
    ("weight", "scale", "flags", "outputs"),
    [
        (packed(CODES).tobytes(), SCALE.tobytes(), "--shape 64x40", AS_NZ),
        (packed(CODES.T).tobytes(), SCALE.T.tobytes(), "--shape 64x40 --layout nd", AS_ND),
        (
            packed(CODES.T).tobytes(),
            SCALE.T.tobytes(),
            "--shape 64x40 --axes nk --layout nz",
            AS_NZ,
        ),
        (packed(CODES.T).tobytes(), SCALE, "--shape 64x40 --layout nd", (AS_ND[0], SCALE)),
        (packed(CODES), SCALE, "--shape 64x40", AS_NZ),
        (packed(CODES).reshape(64, 20), SCALE, "", AS_NZ),
        (packed(CODES).reshape(64, 20), SCALE, "--layout nd", AS_ND),
        (packed(CODES.T).reshape(40, 32), SCALE.T.copy(), "", AS_ND),
        (packed(CODES.T).reshape(40, 32), SCALE.T.copy(), "--layout NZ", AS_NZ),
        (CODES, SCALE, "--shape 64,40", AS_NZ),
        (CODES, SCALE.astype(np.float32), "--scale-dtype fp16", AS_NZ),
    ],
    ids=range(11),
)
def test_preprocess_takes_files_in_either_order(tmp_path, weight, scale, flags, outputs):
    paths = []
    for name, content in (("w", weight), ("s", scale)):
        paths.append(tmp_path / (name + (".bin" if isinstance(content, bytes) else ".npy")))
        paths[-1].write_bytes(content) if isinstance(content, bytes) else np.save(
            paths[-1], content
        )
    result = davsim("preprocess", *paths, *flags.split(), "--json").object
    assert list(result["sha256"].values()) == [
        hashlib.sha256(o.tobytes()).hexdigest() for o in outputs
    ]


def test_preprocess_passes_bias_and_offset_through_and_knows_mx(tmp_path):
    packed(CODES.T).tofile(tmp_path / "w.bin")
    SCALE.tofile(tmp_path / "s.bin")
    SCALE[0].tofile(tmp_path / "b.bin")
    files = ("preprocess", tmp_path / "w.bin", "--shape", "64x40", "--json")
    extras = ("--bias", tmp_path / "b.bin", "--offset", tmp_path / "s.bin")
    digests = davsim(*files, tmp_path / "s.bin", *extras).object["sha256"]
    assert digests["outBiasOptional"] == hashlib.sha256(SCALE[0]).hexdigest()
    assert digests["outWeightOffsetOptional"] == hashlib.sha256(SCALE).hexdigest()
    mx = davsim(*files, tmp_path / "b.bin", "--scale-dtype", "e8m0").object
    assert (mx["flow"], mx["quirks"]) == ("MM_MX_A8W4", [])
    assert mx["sha256"]["outWeight"] == hashlib.sha256(tcg_nz(CODES.T)).hexdigest()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("f.npy --quantize", "--axes nk for [N, K]"),
        ("nan.npy --quantize --axes kn", "nan.npy: the weight holds nan"),
        ("f.npy f.npy --quantize --axes kn", "leave out SCALE"),
        ("f.npy", "give a SCALE file, or --quantize"),
        ("f.npy f.npy", "never rounded"),
        ("w.bin f.npy", "give --shape"),
        ("w.bin f.npy --shape 64x48", "1,280 bytes"),
        ("w.bin f.npy --shape 64y40", "'64y40' is not a list of whole numbers"),
    ],
)
def test_preprocess_names_what_it_cannot_use(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    np.save("f.npy", np.full((64, 40), 0.3, np.float32))
    np.save("nan.npy", np.full((64, 40), np.nan, np.float32))
    packed(CODES).tofile("w.bin")
    assert message in error_of("preprocess", *args.split(), "-o", "t")
    assert not (tmp_path / "t").exists()


def test_extract_gives_storage_or_values(tmp_path):
    weight = {"dtype": "fp4", "shape": [64, 40], "hex": packed(CODES).tobytes().hex()}
    davsim("run", write_cases(tmp_path / "c.json", tcg_case(weight=weight)), "-o", tmp_path / "t")
    for name in ("o.bin", "o.npy"):
        assert davsim("extract", tmp_path / "t", "outWeight", "-o", tmp_path / name).status == 0
    described = ("--dtype", "fp4", "--shape", "64x40", "--format", "NZ_C0_32")
    assert (
        davsim("extract", tmp_path / "o.bin", *described, "-o", tmp_path / "again.npy").status == 0
    )
    assert (tmp_path / "o.bin").read_bytes() == tcg_nz(CODES).tobytes()
    for name in ("o.npy", "again.npy"):
        values = CODES.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        assert np.load(tmp_path / name).tobytes() == values.tobytes()


@pytest.mark.parametrize("layout", ["nz", "nd"])
def test_a_real_weight(smollm2, tmp_path, layout):
    from safetensors import safe_open

    name = "model.layers.0.mlp.down_proj.weight"
    with safe_open(smollm2, "numpy") as model:
        codes, scales = plainly_quantized(model.get_tensor(name).astype(np.float32).T)
    trace, weight, scale = tmp_path / "t", tmp_path / "w.bin", tmp_path / "s.bin"
    flags = ("--quantize", "--axes", "nk", "--layout", layout, "-o", trace)
    assert davsim("preprocess", f"{smollm2}:{name}", *flags).status == 0
    laid_out = tcg_nz(codes) if layout == "nz" else packed(codes.T)
    laid_out.tofile(weight)
    scale.write_bytes((scales if layout == "nz" else scales.T).astype(ml_dtypes.bfloat16).tobytes())
    files = (f"outWeight={weight}", f"outWeightScale={scale}", "--json")
    assert davsim("compare", trace, *files).object["equal"] is True

    codes[1001, 77] ^= 4
    flipped = tcg_nz(codes) if layout == "nz" else packed(codes.T)
    flipped.tofile(weight)
    ran = davsim("compare", trace, *files)
    (differing,) = [each for each in ran.object["tensors"] if not each["equal"]]
    assert (ran.status, differing["differing_bytes"]) == (1, 1)
    assert differing["first"]["index"] == [1001, 77]
    assert [differing["first"]["byte"]] == np.flatnonzero(flipped != laid_out).tolist()
    assert differing["first"]["kernel"] == ("TransData" if layout == "nz" else "TensorMove")
