import numpy as np
import pytest

from davsim import DType, transpose


def packed(codes):
    flat = np.append(codes.reshape(-1), np.zeros(codes.size % 2, np.uint8))
    return flat[0::2] | flat[1::2] << 4


@pytest.mark.parametrize(
    "shape",
    [(2, 2), (16, 16), (34, 50), (5, 8), (8, 5), (3, 5, 7), (2, 3, 32, 48), (0, 4), (2082, 1042)],
)
def test_nibbles_move_as_unpacked_elements_do(shape):
    codes = np.random.default_rng(0).integers(0, 16, shape, np.uint8)
    storage = packed(codes)
    turned = transpose(storage, shape, DType.FLOAT4_E2M1)
    assert np.array_equal(turned, packed(codes.swapaxes(-1, -2)))
    assert np.array_equal(storage, packed(codes))


def test_a_matrix_large_enough_for_threads(monkeypatch):
    monkeypatch.setenv("DAVSIM_THREADS", "3")
    codes = np.random.default_rng(1).integers(0, 16, (4112, 2064), np.uint8)
    assert np.array_equal(transpose(packed(codes), codes.shape, DType.INT4), packed(codes.T))


@pytest.mark.parametrize("dtype", [DType.UINT8, DType.BF16, DType.DOUBLE])
def test_wider_elements_stay_whole(dtype):
    codes = np.arange(2 * 70 * 9).astype(dtype.code_type).reshape(2, 70, 9)
    turned = transpose(codes.reshape(-1).view(np.uint8), codes.shape, dtype)
    assert turned.tobytes() == codes.swapaxes(1, 2).tobytes()
