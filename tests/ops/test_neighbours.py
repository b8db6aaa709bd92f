"""aclnnTransQuantParam, aclnnNpuFormatCast and aclnnInplaceCopy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import davsim
from davsim import Descriptor, Format
from davsim_ops.inplace_copy import inplace_copy
from davsim_ops.npu_format_cast import calculate_size_and_format, npu_format_cast
from davsim_ops.trans_quant_param import quant_words, trans_quant_param
from support.formulas import packed, tcg_nz

of = Descriptor.of
V2, V3 = "aclnnTransQuantParamV2", "aclnnTransQuantParamV3"
CAST, COPY = "aclnnNpuFormatCast", "aclnnInplaceCopy"


@pytest.fixture
def device():
    return davsim.Device()


def plan_of(name, *tensors, **attrs):
    op = davsim.find_op(name)
    names = [each.name for each in op.parameters if each.name not in op.attributes]
    return op.prepare(op.bind(dict(zip(names, tensors, strict=True)), attrs), davsim.Soc.named())


def nz(dtype, shape, format, storage):
    return of(dtype, shape, format=format, storage_shape=storage)


def test_words():
    assert quant_words([1.0]).tolist() == [0x000040003F800000]
    offsets = [0.5, 1.5, -1, 300, -300]
    fields = quant_words(np.zeros(5), offsets) >> np.uint64(37)
    assert fields.tolist() == [512 + field for field in (0, 2, 0x1FF, 255, 256)]


def test_round_mode_1_rounds_like_float16_and_flushes_subnormals():
    values = np.float32(1 + np.arange(1 << 13) / 2**13)
    rounded = quant_words(values, round_mode=1).astype(np.uint32).view(np.float32)
    np.testing.assert_array_equal(rounded, values.astype(np.float16))
    assert quant_words([-1e-39], round_mode=1).astype(np.uint32).tolist() == [0x80000000]


def test_truncation_is_counted(device):
    scale = device.tensor(np.float32([[1, 0.1, 0.3, 0.5]]))
    outcome = device.call(V2, {"scale": scale, "out": of("INT64", (1, 4))})
    assert outcome.plan.warnings[0].message.startswith("2 of 4 ")
    assert outcome.plan.rewrites["out"].dtype == "UINT64"
    bits = scale.numpy().view(np.uint32).astype(np.int64)
    np.testing.assert_array_equal(outcome.outputs["out"].numpy(), bits & 0xFFFFE000 | 1 << 46)


def test_an_offset_sets_the_shape_and_a_strided_scale_is_gathered(device):
    scale = device.tensor(np.float32([2, 9, 4, 9]), shape=(2,), strides=(2,), storage_shape=(4,))
    words = trans_quant_param(scale, device.tensor(np.float32([[1, 3]]))).numpy()
    assert words.tolist() == [[0x402040000000, 0x406040800000]]


FLOATS, WORDS = of("FLOAT", (4,)), of("UINT64", (4,))
FP4 = of("fp4", (64, 40))
FP4_NZ = nz("fp4", (64, 40), "C0_32", (2, 4, 16, 32))


@pytest.mark.parametrize(
    ("op", "tensors", "status", "rule"),
    [
        (V2, (None, None, WORDS), 161001, "param-not-null"),
        (V2, (FLOATS, None, FLOATS), 161002, "param-dtype"),
        (V2, (FLOATS.replace(format=Format.NCL), None, WORDS), 161002, "param-format"),
        (V2, (of("FLOAT", (1, 1, 4)), None, WORDS), 161002, "param-shape"),
        (V2, (FLOATS, of("FLOAT", (3,)), WORDS), 161002, "param-shape"),
        (V2, (FLOATS, of("FLOAT", (2, 4)), WORDS), 161002, "param-shape"),
        (V2, (FLOATS, of("FLOAT", (1, 3)), WORDS), None, None),
        (V2, (FLOATS, None, of("UINT64", (5,))), None, None),
        (CAST, (FP4, None), 561103, "cast-not-null"),
        (CAST, (of("INT4", (64, 40)), FP4_NZ), 161002, "cast-dtype"),
        (CAST, (FP4, FP4.replace(format=Format.FRACTAL_NZ)), 161002, "cast-rank"),
        (
            CAST,
            (of("fp16", (1, 1, 8, 8), format="NCHW"), nz("fp16", (1, 1, 8, 8), "NZ", (1,) * 6)),
            161002,
            "cast-source-format",
        ),
        (CAST, (FP4_NZ.replace(storage_shape=(4096,)), FP4), 161002, "cast-nz-storage"),
        (CAST, (FP4_NZ, of("fp4", (40, 64))), 161002, "cast-shape"),
        (
            CAST,
            (nz("fp4", (64, 40), "C0_16", (3, 4, 16, 16)), FP4),
            161002,
            "cast-pair",
        ),
        (CAST, (FP4.T, FP4_NZ), 161002, "cast-contiguous"),
        (CAST, (FP4.replace(format=Format.NCL), FP4_NZ), 561103, "cast-format-rank"),
        (CAST, (FP4, FP4_NZ.replace(format=Format.FRACTAL_NZ_C0_4)), 561103, "cast-direction"),
        (CAST, (of("INT8", (64, 40)), FP4_NZ), 561103, "cast-same-dtype"),
        (CAST, (of("fp4", (64, 48)), FP4_NZ), 561103, "cast-same-shape"),
        (COPY, (FLOATS, None), 161001, "inplace-not-null"),
        (COPY, (FP4, FP4), 161002, "inplace-dtype"),
        (COPY, (FLOATS, of("FLOAT", (1, 4))), 161002, "inplace-shape"),
        (COPY, (FLOATS, FLOATS.replace(strides=(2,))), 561103, "view-in-bounds"),
        (COPY, (FLOATS, FLOATS.replace(format=Format.FRACTAL_NZ)), 561103, "inplace-format"),
    ],
)
def test_verdicts(op, tensors, status, rule):
    plan = plan_of(op, *tensors)
    assert (plan.status, plan.rule) == (status, rule)


def test_only_v3_has_a_round_mode():
    assert plan_of(V3, FLOATS, None, WORDS, roundMode=2).rule == "param-round-mode"
    assert "roundMode" not in davsim.find_op(V2).attributes


@pytest.mark.parametrize(
    ("dtype", "additional", "expected"),
    [
        ("fp4", -1, ((1, 4, 16, 64), "FRACTAL_NZ")),
        ("fp4", "e4m3", ((2, 4, 16, 32), "FRACTAL_NZ_C0_32")),
        ("INT32", "bf16", ((3, 4, 16, 16), "FRACTAL_NZ_C0_16")),
        ("FLOAT", "FLOAT", ((5, 4, 16, 8), "FRACTAL_NZ")),
        ("FLOAT", "HIFLOAT8", ((3, 4, 16, 16), None)),
    ],
)
def test_size_and_format(dtype, additional, expected):
    assert calculate_size_and_format(of(dtype, (64, 40)), 29, additional) == expected


@pytest.mark.parametrize(
    ("arguments", "status", "rule"),
    [
        ((of("INT4", (8, 8)), 29), 161002, "size-dtype"),
        ((FP4, 51), 361001, "size-direction"),
        ((of("fp4", (0, 8)), 29), 161002, "size-source"),
        ((of("fp4", (1, 1, 8, 8)), 29, "e4m3"), 161002, "size-rank"),
        ((of("INT32", (8, 8)), 29), 161002, "size-additional-dtype"),
        ((of("FLOAT", (8, 8)), 29, "INT8"), 161002, "size-additional-dtype"),
        ((of("fp16", (1, 8)), 29), 161002, "size-single-row"),
        ((FP4_NZ.replace(storage_shape=(1, 4, 16, 64)), 2), 161002, "size-nz-storage"),
    ],
)
def test_sizing_refusals(arguments, status, rule):
    with pytest.raises(davsim.Refused) as error:
        calculate_size_and_format(*arguments)
    assert (error.value.status, error.value.rule) == (status, rule)


def test_a_cast_gives_the_tcg_layout_and_comes_back(device):
    codes = np.random.default_rng(0).integers(0, 16, (70, 40), np.uint8)
    flat = device.tensor(packed(codes), "fp4", (70, 40), storage_shape=(2800,))
    tiled = npu_format_cast(flat, "NZ", "e4m3")
    np.testing.assert_array_equal(tiled.raw(), tcg_nz(codes))
    np.testing.assert_array_equal(npu_format_cast(tiled, "ND").raw(), packed(codes))
    assert plan_of(CAST, flat.descriptor, "auto").rewrites["srcTensor"].storage_shape == (70, 40)


def test_a_transposed_source_is_read_as_row_major(device):
    values = np.arange(32 * 16, dtype=np.float16).reshape(32, 16)
    with pytest.warns(davsim.QuirkWarning, match="strides-ignored"):
        tiled = npu_format_cast(device.tensor(values).T)
    np.testing.assert_array_equal(tiled.numpy(), values.reshape(16, 32))


def test_a_destination_that_is_too_small_faults():
    assert "writes bytes [0, 2048)" in plan_of(CAST, FP4, FP4_NZ.replace(storage_shape=(9,))).fault


@pytest.mark.parametrize(
    ("source", "target", "kernels"),
    [
        ("dense", "dense", "memcpy"),
        ("dense", "window", "ViewCopy"),
        ("dense", "turned", "Transpose"),
        ("window", "dense", "Contiguous"),
        ("window", "window", "Contiguous ViewCopy"),
        ("rows", "rows", "memcpy"),
        ("column", "dense", "Contiguous BroadcastTo"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_copy_is_numpys_assignment(device, source, target, kernels, dtype):
    views = {
        "dense": lambda a: a.reshape(-1)[:12].reshape(3, 4),
        "rows": lambda a: a.reshape(-1)[8:20].reshape(3, 4),
        "window": lambda a: a[1:4, 2:6],
        "turned": lambda a: a.reshape(-1)[:12].reshape(4, 3).T,
        "column": lambda a: a[:3, 1:2],
    }

    def place(array, view):
        offset = (view.ctypes.data - array.ctypes.data) // array.itemsize
        strides = [stride // array.itemsize for stride in view.strides]
        return device.tensor(
            array, None, view.shape, strides=strides, offset=offset, storage_shape=(35,)
        )

    src, dst = (np.arange(35).reshape(5, 7) * 1.5).astype(dtype), np.full((5, 7), -1, np.float32)
    arguments = {"selfRef": place(dst, views[target](dst)), "src": place(src, views[source](src))}
    outcome = device.call(COPY, arguments)
    views[target](dst)[...] = views[source](src)
    assert outcome.outputs["selfRef"].raw().tobytes() == dst.tobytes()
    names = [each.name for each in outcome.plan.launches]
    assert names == kernels.split() if dtype is np.float32 else "Cast" in names


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.int8, np.bool_, np.complex64])
def test_casts(device, dtype):
    values = np.float32([0, -1.7, 2.5, 100.01, 0.3])
    out = inplace_copy(device.tensor(np.zeros(5, dtype)), device.tensor(values))
    np.testing.assert_array_equal(out.numpy(), values.astype(dtype))


def test_a_cast_out_of_range_is_counted(device):
    src = device.tensor(np.float32([127.9, 128, np.nan]))
    (warning,) = device.call(COPY, {"selfRef": of("INT8", (3,)), "src": src}).plan.warnings
    assert warning.message.startswith("2 values")


def test_an_empty_copy_runs_nothing_and_an_nz_target_warns():
    assert plan_of(COPY, of("FLOAT", (0, 4)), FLOATS).launches == ()
    plan = plan_of(COPY, nz("fp16", (16, 32), "NZ", (2, 1, 16, 16)), of("fp16", (16, 32)))
    assert plan.runs and [each.rule for each in plan.defects] == ["nd-bytes-into-nz"]
