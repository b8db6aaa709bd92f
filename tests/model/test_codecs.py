"""Every code and every rounding boundary, against independent libraries."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from davsim import DType, InputError, NotModelled, decode, encode, pack, unpack
from davsim.model import codes_at

FLOATS = [
    DType.FLOAT4_E2M1,
    DType.FLOAT4_E1M2,
    DType.FLOAT6_E3M2,
    DType.FLOAT6_E2M3,
    DType.FLOAT8_E4M3FN,
    DType.FLOAT8_E5M2,
    DType.FLOAT8_E8M0,
    DType.HIFLOAT8,
    DType.BF16,
]
GFLOAT = {
    "FLOAT4_E2M1": gfloat.formats.format_info_ocp_e2m1,
    "FLOAT8_E4M3FN": gfloat.formats.format_info_ocp_e4m3,
    "FLOAT8_E5M2": gfloat.formats.format_info_ocp_e5m2,
    "BF16": gfloat.formats.format_info_bfloat16,
    "FLOAT16": gfloat.formats.format_info_binary16,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def oracle(dtype):
    if dtype.numpy_name:
        return getattr(ml_dtypes, dtype.numpy_name)
    return getattr(pytest.importorskip("en_dtypes"), dtype.name.lower())


def every_code(dtype):
    return np.arange(1 << dtype.bits).astype(dtype.code_type)


def boundaries(dtype, float_type):
    """Each value, each tie between two, and the neighbours of all of those."""
    values = np.unique(decode(every_code(dtype), dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = values[-1] * np.linspace(1, 2, 65)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, -beyond, [0.0, -0.0]])
    points = points.astype(float_type)
    return np.concatenate(
        [points, *(np.nextafter(points, float_type(to)) for to in (-np.inf, np.inf))]
    )


def assert_same_numbers(ours, theirs):
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == ours]), np.signbit(theirs[ours == ours]))


@pytest.mark.parametrize("dtype", [*FLOATS, DType.INT4])
def test_every_code_decodes_as_the_library_says(dtype):
    codes = every_code(dtype)
    assert_same_numbers(decode(codes, dtype), codes.view(oracle(dtype)).astype(np.float64))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_boundary_encodes_as_the_library_says(dtype):
    values = boundaries(dtype, np.float32)
    if dtype is DType.FLOAT8_E8M0:  # ml_dtypes rounds float32 subnormals up, not to the nearest.
        values = values[~((values > 0) & (values < 2.0**-126))]
    theirs = values.astype(oracle(dtype)).view(dtype.code_type)
    np.testing.assert_array_equal(encode(values, dtype), theirs)


@pytest.mark.parametrize("name", GFLOAT)
def test_float64_is_rounded_once(name):
    dtype = DType(name)
    values = boundaries(dtype, np.float64)
    theirs = gfloat.round_ndarray(GFLOAT[name], values, sat=dtype.bits == 4)
    assert_same_numbers(decode(encode(values, dtype), dtype).astype(np.float64), theirs)


@pytest.mark.parametrize(
    ("value", "dtype", "code"),
    [
        (40960, "HIFLOAT8", 0x6F),
        (-(2.0**-24), "HIFLOAT8", 0x00),
        (np.nan, "HIFLOAT8", 0x80),
        (465, "FLOAT8_E4M3FN", 0x7F),
        (np.nan, "BF16", 0x7FC0),
        (2.0**-127, "FLOAT8_E8M0", 0),
        (-np.inf, "FLOAT4_E2M1", 15),
        (-8, "INT4", 8),
    ],
)
def test_special_values(value, dtype, code):
    assert encode(value, DType(dtype)) == code


def test_what_has_no_code_is_refused():
    with pytest.raises(InputError, match="FLOAT4_E2M1 has no NaN"):
        encode([np.nan], DType.FLOAT4_E2M1)
    with pytest.raises(InputError, match="INT4 holds -8 to 7, not 0 to 8"):
        encode([0, 8], DType.INT4)
    with pytest.raises(NotModelled, match="FLOAT6_E3M2 is packed"):
        pack(np.zeros(4, np.uint8), DType.FLOAT6_E3M2)


def test_the_even_element_is_the_low_nibble():
    every_byte = np.arange(256, dtype=np.uint8)
    codes = [nibble for byte in range(256) for nibble in (byte & 15, byte >> 4)]
    assert unpack(every_byte, DType.INT4).tolist() == codes
    assert codes_at(every_byte, np.arange(512), DType.INT4).tolist() == codes
    assert pack(np.array(codes), DType.INT4).tolist() == every_byte.tolist()
    assert pack(np.array([1, 2, 3]), DType.INT4).tobytes() == b"\x21\x03"
