"""`verify` of a DynamicMxQuant, whose dump has no attributes, no views, and maybe no shapes."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import davsim
from support.checkpoints import packed
from support.dump_files import Entry, write_call
from support.mx import in_pairs, plain_mx

E4M3, E2M1 = "FLOAT8_E4M3FN", "FLOAT4_E2M1"
CASES = davsim.read_cases(Path(__file__).parents[1] / "conformance/dynamic_mx_quant.jsonl")


def floats(*shape):
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-2, 3, shape)).astype("bfloat16")


def entries(x, codes, scales, dtype, flat=False):
    """x, y and the scales as a dump has them. From PyTorch the shapes are flat."""
    y = packed(codes) if dtype == E2M1 else codes
    made = [
        Entry(x.tobytes(), "BF16", x.shape, address=0x10000),
        Entry(y.tobytes(), dtype, codes.shape, address=0x20000),
        Entry(scales.tobytes(), "FLOAT8_E8M0", scales.shape, address=0x30000),
    ]
    return [each.but(shape=(int(np.prod(each.shape)),)) if flat else each for each in made]


def honest(x, dtype, mode="rint", alg=0, flat=False):
    codes, scales = plain_mx(x, dtype, mode, alg)
    return entries(x, codes, in_pairs(scales), dtype, flat)


@pytest.fixture
def verify(tmp_path_factory):
    def run(x, y, scale, read=None, version="V3", **given):
        folder = tmp_path_factory.mktemp("dump")
        kernels = [("DynamicMxQuant", [read], [y, scale])] if read else []
        write_call(folder, [x], [y, scale], kernels, op=f"aclnnDynamicMxQuant{version}")
        (call,) = davsim.verify(folder, given=given).calls
        return call

    return run


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_the_export_of_a_conformance_case_matches(case, tmp_path):
    davsim.run_case(case, tmp_path / "trace")
    davsim.export_dump(tmp_path / "trace", tmp_path / "dump")
    assert [call.verdict for call in davsim.verify(tmp_path / "dump").calls] == ["match"]
    assert davsim.compare_files(tmp_path / "trace", tmp_path / "dump")


@pytest.mark.parametrize(
    ("recipe", "named", "k", "flat", "with_kernel"),
    [
        ((E4M3, "rint", 1), "scaleAlg is 1", 128, False, True),
        ((E4M3, "rint", 0), "x is [12, 62]", 62, True, False),
        ((E2M1, "round", 0), "roundModeOptional is round", 128, True, True),
        ((E2M1, "floor", 0), "roundModeOptional is floor", 40, False, False),
    ],
)
def test_the_reading_that_fits_is_named_and_a_flip_is_a_mismatch(
    verify, recipe, named, k, flat, with_kernel
):
    x, y, scale = honest(floats(12, k), *recipe, flat=flat)
    read = x if with_kernel else None
    call = verify(x, y, scale, read)
    assert call.verdict == "match" and named in " ".join(call.assumptions)
    wrong = verify(x, y.flipped(9), scale, read)
    assert (wrong.verdict, wrong.tensors[0].differing_bytes) == ("mismatch", 1)
    assert verify(x, y, scale.flipped(4), read).verdict == "mismatch"


def test_a_given_attribute_rules_the_others_out(verify):
    dumped = honest(floats(12, 128), E2M1, "floor")
    assert verify(*dumped, roundModeOptional="floor").verdict == "match"
    assert verify(*dumped, roundModeOptional="rint").verdict == "mismatch"
    assert "scaleAlg 2" in verify(*dumped, scaleAlg="2").reason


@pytest.mark.parametrize("damage", [np.zeros_like, lambda data: data + 1])
@pytest.mark.parametrize("place", [1, 2])
def test_no_doubt_covers_an_output_that_is_wrong_throughout(verify, place, damage):
    dumped = honest(floats(4, 64), E4M3, flat=True)
    data = damage(np.frombuffer(dumped[place].data, np.uint8))
    dumped[place] = dumped[place].but(data=data.tobytes())
    assert verify(*dumped).verdict == "mismatch"


def test_a_slice(verify):
    whole = floats(12, 256)
    x = Entry(whole.tobytes(), "BF16", whole.shape, address=0x40000)
    _, y, scale = honest(whole[:, :128], E4M3)
    assert verify(x, y, scale).verdict == "match"
    assert verify(x, y.flipped(), scale).verdict == "mismatch"
    assert verify(x, y, scale.flipped()).verdict == "mismatch"
    read, y, scale = honest(whole.reshape(-1)[: 12 * 200].reshape(12, 200)[:, :128], E4M3)
    call = verify(x, y, scale)
    assert call.verdict == "skipped" and "x.strides" in call.reason
    assert verify(x, y, scale, **{"x.strides": "200,1"}).verdict == "match"
    assert verify(x, y, scale, read).verdict == "skipped"
    assert verify(x, y.flipped(), scale, read).verdict == "mismatch"


def test_a_transposed_x_is_not_judged_without_its_strides(verify):
    stored = floats(64, 12)
    _, y, scale = honest(stored.T, E4M3)
    x = Entry(stored.tobytes(), "BF16", stored.shape, address=0x40000)
    assert verify(x, y, scale).verdict == "skipped"
    assert verify(x, y, scale, **{"x.strides": "1,12"}).verdict == "match"


@pytest.mark.parametrize("flat", [False, True])
def test_another_axis_is_not_judged(verify, flat):
    x = floats(128, 192)
    codes, scales = plain_mx(x.T, E4M3)
    dumped = entries(x, codes.T, in_pairs(scales).transpose(1, 0, 2), E4M3, flat)
    call = verify(*dumped)
    assert call.verdict == "skipped" and "axis" in call.reason


@pytest.mark.parametrize(("k", "flat"), [(64, False), (256, False), (256, True)])
def test_another_block_size_is_not_judged(verify, k, flat):
    x = floats(12, k)
    blocks = x.astype(np.float32).reshape(-1, 64)
    exponents = np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - 8
    codes = np.clip(blocks / 2**exponents, -448, 448).astype(ml_dtypes.float8_e4m3fn).view("u1")
    scales = in_pairs((exponents + 127).astype("u1").reshape(12, -1))
    call = verify(*entries(x, codes.reshape(x.shape), scales, E4M3, flat))
    assert call.verdict == "skipped" and "blocksize" in call.reason


def test_scales_by_another_algorithm_are_not_judged(verify):
    x = floats(12, 128)
    blocks = x.astype(np.float32).reshape(-1, 32)
    exponents = np.ceil(np.log2(np.abs(blocks).max(1, keepdims=True) / 6))
    codes = (blocks / 2**exponents).astype(ml_dtypes.float4_e2m1fn).view("u1").reshape(x.shape)
    dumped = entries(x, codes, (exponents + 127).astype("u1").reshape(12, 2, 2), E2M1)
    call = verify(*dumped, version="")
    assert call.verdict == "skipped" and "--given scaleAlg=0" in call.reason
    assert verify(*dumped, version="", scaleAlg="0").verdict == "mismatch"


def test_minus_zero_is_left_open_only_where_a_value_underflows(verify):
    x = floats(2, 64)
    x[0, :3] = 2.0**100, -(2.0**-100), -1
    codes, scales = plain_mx(x, E2M1, "floor")
    assert verify(*entries(x, codes, in_pairs(scales), E2M1)).verdict == "match"
    for place, verdict in ((1, "skipped"), (2, "mismatch")):
        codes[0, place] = 8
        assert verify(*entries(x, codes, in_pairs(scales), E2M1)).verdict == verdict
