"""DynamicMxQuant: its arithmetic, its contract, and MX weights made from floats."""

import random
import re

import ml_dtypes
import numpy as np
import pytest

import davsim
from davsim import AUTO, Descriptor, Device, DumpWriter, InputError, NotModelled, Ranges
from davsim_ops.dynamic_mx_quant import DYNAMIC_MX_QUANT, DYNAMIC_MX_QUANT_V3, dynamic_mx_quant
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.weight_quant_preprocess import preprocess, quantize
from support import checkpoints, cli
from support.logs import Thread
from support.mx import dequantized, in_pairs, plain_mx

BF16 = ml_dtypes.bfloat16
E4M3, E5M2, E2M1, E1M2 = "FLOAT8_E4M3FN", "FLOAT8_E5M2", "FLOAT4_E2M1", "FLOAT4_E1M2"
RECIPES = [(dtype, "rint", alg) for dtype in (E4M3, E5M2) for alg in (0, 1)]
RECIPES += [(dtype, mode, 0) for dtype in (E2M1, E1M2) for mode in ("rint", "round", "floor")]
SOC = davsim.Soc.named(None)


def assert_plain(x, dtype, mode="rint", alg=0):
    y, scale = dynamic_mx_quant(Device().tensor(x), dtype, round_mode=mode, scale_alg=alg)
    codes, scales = plain_mx(x, dtype, mode, alg)
    np.testing.assert_array_equal(scale.codes(), in_pairs(scales))
    np.testing.assert_array_equal(y.codes(), codes)


def blocks_under(largest, values):
    """Rows of one block each: `largest`, and 31 of the values."""
    rows = np.resize(values, (-(-values.size // 31), 31))
    return np.hstack([np.full((len(rows), 1), largest, values.dtype), rows])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("source", [np.float16, BF16])
def test_every_16_bit_value_as_a_maximum_and_as_an_element(source, recipe):
    every = np.arange(1 << 16, dtype=np.uint16).view(source)
    finite = every[np.isfinite(every.astype(np.float32))]
    assert_plain(np.stack([every, np.zeros_like(every)], 1), *recipe)
    for largest in (ml_dtypes.finfo(source).max, 1, ml_dtypes.finfo(source).tiny * 600):
        smaller = finite[np.abs(finite.astype(np.float64)) <= largest]
        assert_plain(blocks_under(largest, smaller), *recipe)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_floats_beside_every_tie_and_floats_of_any_bits(recipe):
    rng = np.random.default_rng(0)
    ties = np.arange(0x2E00_0000, 0x3F80_0000, 1 << 19, dtype=np.uint32)
    beside = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_plain(blocks_under(0.999, np.concatenate([beside, -beside])), *recipe)
    bits = rng.integers(0, 1 << 32, (256, 70), np.uint32)
    assert_plain(bits.view(np.float32), *recipe)
    assert_plain((bits & 0x80FF_FFFF | bits[:, :1] & 0x0700_0000).view(np.float32), *recipe)
    tops = np.float32([[448], [57344]]) * np.float32([2.0**-127, 2.0**-126, 1])
    maxima = (tops.view(np.int32).reshape(-1, 1) + np.arange(-4, 5, dtype=np.int32)).view("f4")
    assert_plain(maxima.reshape(-1, 1).repeat(32, 1), *recipe)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_rint_is_the_cast_of_ml_dtypes(name):
    kind = getattr(ml_dtypes, name)
    top = float(ml_dtypes.finfo(kind).max)
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = blocks_under(top, every[np.abs(every) <= top])
    y, scale = dynamic_mx_quant(Device().tensor(x), name)
    assert (scale.codes() == [127, 0]).all()
    assert np.array_equal(y.codes(), x.astype(np.float32).astype(kind).view(np.uint8))


@pytest.mark.parametrize("shape", [(2, 70_010), (700, 98)])
def test_tensors_of_several_tiles(shape):
    assert_plain(np.random.default_rng(1).standard_normal(shape).astype(BF16), E2M1, "floor")


def test_floor_warns_of_the_values_that_a_device_may_round_otherwise():
    device, x = Device(), np.zeros((1, 64), np.float32)
    x[0, :4], x[0, 32:34] = (2.0**100, -(2.0**-100), 2.0**-100, -1), (2.0**-126, -(2.0**-149))
    tensors = {"x": device.tensor(x), "yOut": AUTO, "mxscaleOut": AUTO}
    outcome = device.call(DYNAMIC_MX_QUANT, tensors, {"dstType": 40, "roundModeOptional": "floor"})
    (warning,) = outcome.plan.warnings
    assert (warning.rule, warning.message[:10]) == ("floor-underflow", "1 negative")
    assert outcome.outputs["yOut"].codes()[0, [1, 2, 3, 32, 33]].tolist() == [9, 0, 9, 0, 8]


def test_never_written_bytes_spoil_only_their_own_block():
    x = Device().upload(Descriptor.of("BF16", (2, 80)), np.zeros(320, "u1"), Ranges.span(300, 301))
    y, scale = dynamic_mx_quant(x, E2M1)
    assert (list(y.unwritten), list(scale.unwritten)) == ([(72, 80)], [(6, 7)])


GOOD = {
    "x": ("BF16", (4, 96)),
    "yOut": (E2M1, (4, 96)),
    "mxscaleOut": ("FLOAT8_E8M0", (4, 2, 2)),
    "axis": -1,
    "roundModeOptional": "rint",
    "dstType": 40,
    "blocksize": 32,
    "scaleAlg": 0,
}
FP8 = {"yOut": (E4M3, (4, 96)), "dstType": 36}
BROKEN = [
    ("required-not-null", {"yOut": None}),
    ("x-dtype", {"x": ("DOUBLE", (4, 96))}),
    ("y-dtype", {"yOut": ("HIFLOAT8", (4, 96))}),
    ("scale-dtype", {"mxscaleOut": ("UINT8", (4, 2, 2))}),
    ("round-mode", {"roundModeOptional": "RINT"}),
    ("round-mode", {"roundModeOptional": ""}),
    ("round-mode", FP8 | {"roundModeOptional": "round"}),
    ("dst-type", {"dstType": 296}),
    ("block-size", {"blocksize": 48}),
    ("block-size", {"blocksize": 0}),
    ("block-size", {"blocksize": 1056}),
    ("block-size", {"x": ("FLOAT", (4, 96)), "blocksize": 64}),
    ("scale-alg", {"scaleAlg": 1}),
    ("scale-alg", FP8 | {"scaleAlg": 2}),
    ("scale-alg", {"scaleAlg": 2, "blocksize": 64}),
    ("scale-alg", {"scaleAlg": 2, "yOut": (E1M2, (4, 96)), "dstType": 41}),
    ("x-rank", {"x": ("BF16", ())}),
    ("x-rank", {"x": ("BF16", (2,) * 8)}),
    ("axis", {"axis": 2}),
    ("axis", {"axis": -3}),
    ("fp4-last-even", {"x": ("BF16", (4, 95))}),
    ("y-shape", {"yOut": (E2M1, (4, 48))}),
    ("scale-shape", {"mxscaleOut": ("FLOAT8_E8M0", (4, 4))}),
    ("scale-shape", {"axis": 0}),
    (
        "float-axis-size",
        {"x": ("FLOAT", (4, 30)), "yOut": (E2M1, (4, 30)), "mxscaleOut": ("E8M0", (4, 1, 2))},
    ),
]


def plan_of(arguments, op=DYNAMIC_MX_QUANT):
    tensors = {n: Descriptor.of(*v) for n, v in arguments.items() if isinstance(v, tuple)}
    call = op.bind(tensors, {n: v for n, v in arguments.items() if n in op.attributes})
    plan = op.prepare(call, SOC)
    return plan, op.violations(call, plan, SOC)


def following(hint, arguments):
    """The arguments of a user who does what the words of a hint say."""
    arguments = dict(arguments)
    for step in hint.split("; "):
        if found := re.fullmatch(r"set (\w+) to (.*)", step):
            arguments[found[1]] = found[2].strip("'")
        elif found := re.fullmatch(r"make (\w+) (\w+)", step):
            arguments[found[1]] = found[2], arguments[found[1]][1]
        else:
            found = re.fullmatch(r"(?:pass|pad) (\w+) (?:as|with zeros to) (.*)", step)
            arguments[found[1]] = arguments[found[1]][0], davsim.parse_shape(found[2])
    return arguments


@pytest.mark.parametrize(("rule", "change"), BROKEN)
def test_each_rule(rule, change):
    plan, _ = plan_of(GOOD | change)
    assert (plan.rule, plan.status) == (rule, 161001 if rule == "required-not-null" else 161002)


def test_rules_come_in_order_and_their_fixes_clear_them():
    order, rng = list(dict(BROKEN)), random.Random(0)
    assert [rule.id for rule in DYNAMIC_MX_QUANT.rules()][: len(order)] == order
    for _ in range(400):
        arguments = dict(GOOD)
        for _, change in rng.sample(BROKEN[1:], rng.randint(1, 5)):
            arguments |= change
        violations = plan_of(arguments)[1]
        rules = [each.rule for each in violations]
        assert rules == sorted(rules, key=order.index)
        for each in violations:
            arguments = following(each.hint, arguments)
            assert each.rule not in [left.rule for left in plan_of(arguments)[1]]
        assert plan_of(arguments)[1] == ()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"axis": 0, "mxscaleOut": ("E8M0", (1, 96, 2))}, "axis 0"),
        ({"blocksize": 64, "mxscaleOut": ("E8M0", (4, 1, 2))}, "blocksize 64"),
        ({"scaleAlg": 2}, "scaleAlg 2"),
        ({"dstTypeMax": 7}, "dstTypeMax"),
        ({"maxLowBound": 0.5}, "maxLowBound"),
        ({"x": ("BF16", (4, 0)), "yOut": (E2M1, (4, 0)), "mxscaleOut": ("E8M0", (4, 0, 2))}, "emp"),
        ({"yOut": (E2M1, (4, 96), (1, 4))}, "yOut with the strides"),
        ({"x": ("BF16", (4, 96), None, 0, "FRACTAL_NZ", (6, 1, 16, 16))}, "x in FRACTAL_NZ"),
    ],
)
def test_what_is_not_modelled(change, words):
    plan, _ = plan_of(GOOD | change, DYNAMIC_MX_QUANT_V3)
    assert plan.status is None and words in plan.not_modelled


def test_calls_in_a_log_are_checked(tmp_path):
    names, thread = ("x", "yOut", "mxscaleOut"), Thread()
    x, *outputs = ({"dtype": GOOD[name][0], "shape": list(GOOD[name][1])} for name in names)
    lines = thread.generated("DynamicMxQuant", [x], [-1, "floor", 40, 32, 0], outputs)
    lines += thread.generated("DynamicMxQuant", [x], [-1, "rint", 40, 32, 1], outputs)
    (tmp_path / "run.log").write_text("".join(lines))
    results = davsim.check_file(tmp_path / "run.log")
    assert [(each.status, each.rule) for each in results] == [(0, None), (161002, "scale-alg")]


def test_the_function_raises():
    x = Device().tensor(np.ones((2, 32), np.float16))
    with pytest.raises(davsim.Refused, match="dstType is 2, and FLOAT8_E4M3FN is 36"):
        dynamic_mx_quant(x, "INT8")
    with pytest.raises(NotModelled, match="scaleAlg 2"):
        dynamic_mx_quant(x, E2M1, scale_alg=2)
    with pytest.raises(InputError, match=r"device\.tensor"):
        dynamic_mx_quant(np.ones(32))


def test_a_trace_replays_and_locates(tmp_path):
    x = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float16)
    with Device(trace=tmp_path / "t") as device:
        dynamic_mx_quant(device.tensor(x), E2M1, round_mode="floor")
    assert davsim.replay(tmp_path / "t")
    found = davsim.locate(tmp_path / "t", "yOut", index=(2, 5))
    assert (found.kernel, found.byte, found.nibble, found.core) == ("DynamicMxQuant", 66, 1, None)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("k", [128, 192])
def test_from_floats_through_the_mx_flow_into_its_matmul(k, on_device, tmp_path):
    rng = np.random.default_rng(k)
    x, w = (rng.standard_normal((rows, k)).astype(BF16) for rows in (5, 40))
    with Device(observers=[DumpWriter(tmp_path)]) as device:
        made = quantize(w, axes="nk", scale_dtype="E8M0", round_mode="round")
        if on_device:
            values, scales = dynamic_mx_quant(device.tensor(w), E2M1, round_mode="round")
            weight, scale = values.T, scales.view(made.scale)
        else:
            weight = device.upload(made.weight, made.weight_bytes)
            scale = device.upload(made.scale, made.scale_bytes)
        ready = preprocess(weight, scale, nd_mx_scale=True)
        x1, x1_scale = dynamic_mx_quant(device.tensor(x))
        out = quant_matmul(x1, ready.weight, ready.scale, x1_scale=x1_scale, out_dtype="BF16")
    left, right = dequantized(*plain_mx(x, E4M3), E4M3), plain_mx(w, E2M1, "round")
    product = left @ dequantized(*right, E2M1).T
    assert ready.flow == "MM_MX_A8W4"
    assert np.array_equal(out.numpy(), product.astype(np.float32).astype(BF16))
    verified = davsim.verify(tmp_path)
    assert len(verified.calls) == 3 + on_device
    assert verified and not any(call.links for call in verified.calls)


def test_a_weight_with_the_scale_of_another_is_named(tmp_path):
    rng = np.random.default_rng(0)
    with Device(observers=[DumpWriter(tmp_path)]) as device:
        x, first, second = (device.tensor(rng.standard_normal((40, 128), "f4")) for _ in range(3))
        (x1, x1_scale), (weight, _) = dynamic_mx_quant(x), dynamic_mx_quant(first, E2M1)
        quant_matmul(x1, weight.T, dynamic_mx_quant(second, E2M1)[1], x1_scale=x1_scale)
    matmul = davsim.verify(tmp_path).calls[-1]
    assert (matmul.verdict, matmul.links[0].rule) == ("mismatch", "parts-of-different-calls")


def test_a_weight_that_is_only_relabelled_as_nz_is_named(tmp_path):
    rng = np.random.default_rng(0)
    with Device(observers=[DumpWriter(tmp_path)]) as device:
        x, w = (device.tensor(rng.standard_normal((32, 128), "f4")) for _ in range(2))
        (x1, x1_scale), (weight, scale) = dynamic_mx_quant(x), dynamic_mx_quant(w, E2M1)
        tiled = weight.descriptor.T.as_nz(davsim.Format.FRACTAL_NZ_C0_32, -2)
        quant_matmul(x1, weight.view(tiled), scale, x1_scale=x1_scale)
    matmul = davsim.verify(tmp_path).calls[-1]
    assert (matmul.verdict, matmul.links[0].rule) == ("mismatch", "part-read-otherwise")


@pytest.mark.parametrize(("shape", "kind"), [((40, 96), "f2"), ((5, 75), "f4"), ((3, 7), "f8")])
def test_quantize_makes_mx(shape, kind):
    nk = np.random.default_rng(0).standard_normal(shape).astype(kind)
    codes, scales = plain_mx(nk, E2M1)
    for made in (quantize(w, axes=a, scale_dtype="E8M0") for w, a in ((nk, "nk"), (nk.T, "kn"))):
        weight = Device().upload(made.weight, made.weight_bytes)
        scale = Device().upload(made.scale, made.scale_bytes)
        assert np.array_equal(weight.codes(), codes.T)
        assert np.array_equal(scale.codes(), in_pairs(scales).transpose(1, 0, 2))


def test_preprocess_quantizes_a_file_to_mx(tmp_path):
    nk = np.random.default_rng(0).standard_normal((40, 128)).astype(np.float16)
    np.save(tmp_path / "w.npy", nk)
    np.save(tmp_path / "inf.npy", np.where(nk > 3, np.inf, nk))
    flags = ("--quantize", "--axes", "nk", "--scale-dtype", "E8M0")
    command = ("preprocess", tmp_path / "w.npy", *flags)
    result = cli.davsim(*command, "--round-mode", "floor", "--json").object
    expected = checkpoints.digests(checkpoints.mx_outputs(*plain_mx(nk, E2M1, "floor")))
    assert (result["flow"], result["sha256"]) == ("MM_MX_A8W4", expected)
    assert "no ND weight" in cli.error_of(*command, "--layout", "nd")
    assert "groups of 32" in cli.error_of(*command, "--group-size", "64")
    assert "takes no yScale" in cli.davsim(*command, "--y-scale", tmp_path / "y.npy").err
    assert "is for MX" in cli.error_of(*command[:-2], "--round-mode", "floor")
    assert "holds inf" in cli.error_of("preprocess", tmp_path / "inf.npy", *flags)
