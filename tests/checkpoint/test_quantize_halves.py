"""16-bit weights are quantised by thresholds. That must give what dividing their values gives."""

import ml_dtypes
import numpy as np
import pytest

from davsim import DType, InputError
from davsim_ops.weight_quant_preprocess import quantize

TYPES = {DType.BF16: ml_dtypes.bfloat16, DType.FLOAT16: np.float16}
TIES = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])


def assert_as_by_values(codes, source, **choices):
    ours = quantize(codes, codes_of=source, **choices)
    plain = quantize(codes.view(TYPES[source]).astype(np.float64), **choices)
    assert (ours.weight, ours.scale) == (plain.weight, plain.scale)
    assert np.array_equal(ours.scale_bytes, plain.scale_bytes)
    assert np.array_equal(ours.weight_bytes, plain.weight_bytes)


@pytest.mark.parametrize("scale_dtype", TYPES)
@pytest.mark.parametrize("source", TYPES)
def test_both_sides_of_every_tie_under_every_scale(source, scale_dtype):
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.arange(1 << 15, dtype=np.uint16).view(TYPES[source]).astype(np.float64)
        scales = (values / 6).astype(TYPES[scale_dtype]).astype(np.float64)
    largest = np.flatnonzero(np.isfinite(scales))[:, None]
    ties = (scales[largest] * TIES).astype(TYPES[source]).view(np.uint16).astype(int)
    groups = np.hstack([largest, ties - 1, ties, ties + 1, 0 * largest, 0 * largest])
    codes = np.clip(groups, 0, largest).astype(np.uint16)
    rng = np.random.default_rng(0)
    codes = rng.permuted(codes, axis=1) | rng.integers(0, 2, codes.shape, np.uint16) << 15
    assert_as_by_values(codes, source, axes="nk", group_size=24, scale_dtype=scale_dtype)


@pytest.mark.parametrize("axes", ["nk", "kn"])
@pytest.mark.parametrize("group_size", [4, 6, 32, 128])
@pytest.mark.parametrize("shape", [(1, 4), (3, 33), (5, 70), (64, 96)])
def test_groups_that_do_not_fill_a_row(shape, group_size, axes):
    values = np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16)
    assert_as_by_values(values.view(np.uint16), DType.BF16, axes=axes, group_size=group_size)


@pytest.mark.parametrize("value", [np.inf, np.nan, 2.0**20])
def test_a_value_without_a_scale_is_named(value):
    codes = np.array([[1, -value, 2, 3]], ml_dtypes.bfloat16).view(np.uint16)
    with pytest.raises(InputError, match=f"holds {value}, for which there is no FLOAT16 scale"):
        quantize(codes, axes="nk", codes_of=DType.BF16, scale_dtype=DType.FLOAT16)
