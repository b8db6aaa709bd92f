"""The parts that the matmuls share, against index formulas and against casts."""

import ml_dtypes
import numpy as np
import pytest

from davsim import DType
from davsim_ops.quant.affine import round_in_place
from davsim_ops.quant.weights import PackedWeight

HALVES = {DType.FLOAT16: np.float16, DType.BF16: ml_dtypes.bfloat16}


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_is_that_of_a_cast(dtype):
    """Every sign and exponent, with each fraction that lies on or beside a tie."""
    tops = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([tops, tops + 1, tops - 1]).view(np.float32)
    values = np.append(values[~np.isnan(values)], np.float32("nan"))
    with np.errstate(all="ignore"):
        wanted = values.astype(HALVES[dtype]).astype(np.float32)
        round_in_place(values, dtype)
    assert np.array_equal(values, wanted, equal_nan=True)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("c0", [None, 16, 32])
def test_codes_lie_where_the_index_formula_says(bits, k_major, c0):
    k, n = (37, 70) if k_major else (38, 71)
    data = np.random.default_rng(0).integers(0, 256, 96 * 96, np.uint8)
    row, column = np.indices((k, n))[:: 1 if k_major else -1]
    rows, columns = (k, n) if k_major else (n, k)
    element = row * columns + column
    if c0:
        element = (column // c0 * -(-rows // 16) * 16 + row) * c0 + column % c0
    wanted = data[element] if bits == 8 else data[element // 2] >> element % 2 * 4 & 15
    weight = PackedWeight(data, k, n, k_major, c0, bits)
    for some in (slice(0, n), slice(32, 64), slice(64, n), np.array([0, 3, 33, n - 1])):
        assert np.array_equal(weight.codes(some), wanted[:, some])
