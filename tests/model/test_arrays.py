"""One array, given to `device.tensor` and saved in a file."""

import ml_dtypes
import numpy as np
import pytest

from davsim import Descriptor, Device, InputError, open_tensor, storage_for

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def through_a_file(tmp_path):
    def read(array, dtype):
        np.save(tmp_path / "a.npy", array)
        tensor = Descriptor.of(dtype, array.shape)
        return storage_for(open_tensor(tmp_path / "a.npy"), tensor).tobytes()

    return read


def through_python(array, dtype):
    return Device().tensor(array, dtype).raw().tobytes()


@pytest.mark.parametrize(
    ("carrier", "dtype", "float_type"),
    [
        (np.int8, "FLOAT8_E4M3FN", ml_dtypes.float8_e4m3fn),
        (np.int8, "FLOAT8_E5M2", ml_dtypes.float8_e5m2),
        (np.int16, "BF16", ml_dtypes.bfloat16),
        (np.int16, "FLOAT16", np.float16),
    ],
)
def test_signed_integers_are_bits_in_a_file_and_values_with_a_warning_in_python(
    carrier, dtype, float_type, through_a_file
):
    array = np.array([1, 2, 3, 4], carrier)
    assert through_a_file(array, dtype) == array.tobytes()
    with pytest.warns(UserWarning, match="in a file it would be read as their bits") as caught:
        assert through_python(array, dtype) == array.astype(float_type).tobytes()
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("array", "dtype", "expected"),
    [
        (np.array([1, 2], np.uint8), "FLOAT8_E4M3FN", "0102"),
        (np.array([1, 2], np.uint16), "BF16", "01000200"),
        (np.array([1, 2], np.int32), "BF16", "803f0040"),
        (np.array([1, -2], np.int8), "BF16", "803f00c0"),
        (np.array([1, -2], np.int8), "INT4", "e1"),
        (np.array([0, 0], np.int8), "FLOAT8_E4M3FN", "0000"),
        (np.array([np.nan, 1]), "FLOAT8_E4M3FN", "7f38"),
        (np.array([1 + 0j]), "FLOAT16", "003c"),
    ],
)
def test_where_both_read_alike_nothing_warns(array, dtype, expected, through_a_file):
    assert through_python(array, dtype).hex() == through_a_file(array, dtype).hex() == expected


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 0.3], "FLOAT16"),
        ([1, 2**53 + 1], "DOUBLE"),
        ([1, 2**63 - 1], "FLOAT"),
        ([1, np.nan], "BOOL"),
        ([1, 0], "FLOAT8_E8M0"),
        ([1, 1 + 1j], "FLOAT"),
        ([1, 1000.0], "FLOAT8_E4M3FN"),
    ],
)
def test_neither_rounds(values, dtype, through_a_file):
    for read in (through_python, through_a_file):
        with pytest.raises(InputError, match=f"element 1 is .* which {dtype} cannot hold exactly"):
            read(np.array(values), dtype)
