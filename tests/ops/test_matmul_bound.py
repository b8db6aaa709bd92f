"""Which results of a matmul pass: any order of FP32 summation, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import davsim
from davsim import DType
from davsim.compare import compare_tensor
from davsim.report.tensors import outcome
from support.injected import stored
from support.layer import FORMS, FP4, HALVES, Layer, expected_of


def sequential(terms):
    return np.cumsum(terms, axis=0, dtype=np.float32)[-1]


def pairwise(terms):
    half = len(terms) // 2
    return pairwise(terms[:half]) + pairwise(terms[half:]) if half else terms[0]


def blocked(terms):
    return sequential([sequential(terms[at : at + 48]) for at in range(0, len(terms), 48)])


ORDERS = {
    "sequential": sequential,
    "pairwise": pairwise,
    "blocked": blocked,
    "reversed": lambda terms: sequential(terms[::-1]),
    "sorted": lambda terms: sequential(np.sort(terms, axis=0)),
}


def cancelling(form, dtype):
    """A layer in which large terms cancel, so that the order of summation shows in the result."""
    layer = Layer.random(form, k=512, dtype=dtype)
    layer.x[:, :64] = layer.x[:, -64:] = 384
    layer.codes[-64:] = layer.codes[:64] ^ 8
    layer.scales[-2:] = layer.scales[:2]
    layer.x[:, 64:-64] = (layer.x[:, 64:-64].astype(np.float32) / 16).astype(float8_e4m3fn)
    if layer.mx:
        layer.x_scales[:, :2] = layer.x_scales[:, -2:] = 131
    return layer


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", FORMS)
def test_every_order_of_summation_passes(form, dtype):
    layer = cancelling(form, dtype)
    x, w = (each.astype(np.float32) for each in layer.operands)
    terms = x.T[:, :, None] * w[:, None, :]
    results = {name: layer.compare(layer.finish(add(terms))) for name, add in ORDERS.items()}
    assert {result.verdict for result in results.values()} <= {"equal", "close"}
    assert results["sequential"].distance.max_ulp > 1


def plain_bound(layer):
    x, w = layer.operands
    sums = len(w) * 2.0**-24 * (np.abs(x) @ np.abs(w))
    if not layer.mx:
        return sums * layer.factors + 2.0**-24 * np.abs(layer.exact)
    bias = layer.bias.astype(np.float64)
    lost = np.abs((bias / 64).astype(layer.half).astype(np.float64) * 64 - bias)
    return sums + len(w) * 2.0**-24 * np.abs(bias) + lost


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", FORMS)
def test_the_bound_is_the_plain_formula(form, dtype):
    layer = Layer.random(form, k=320, n=296, dtype=dtype)
    if layer.mx:
        layer.bias[0, :8] = 1e-4
    columns = np.array([0, 1, 7, 34, 35, 290, 295])
    for some in (columns, np.arange(296)):
        values, slack = layer.expected.bound().estimate(some)
        np.testing.assert_allclose(values, layer.exact[:, some], rtol=1e-12)
        np.testing.assert_allclose(slack, plain_bound(layer)[:, some], rtol=1e-12)


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("make", [Layer.random, cancelling])
@pytest.mark.parametrize(("dtype", "fraction_bits"), [("FLOAT16", 10), ("BF16", 7)])
def test_the_last_value_that_passes_and_the_first_that_fails(dtype, fraction_bits, make, side):
    layer = make("tcg-nz", dtype=dtype)
    reference = layer.expected.load().view(layer.half).reshape(4, -1)
    centre = float(reference[2, 5])
    allowed = 2.0 ** (np.floor(np.log2(abs(centre))) - fraction_bits) + plain_bound(layer)[2, 5]
    with np.errstate(invalid="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(layer.half).astype(np.float64)
    beyond = np.sort(side * (every[np.isfinite(every)] - centre))
    edge = np.searchsorted(beyond, allowed, side="right")
    for distance, verdict in ((beyond[edge - 1], "close"), (beyond[edge], "different")):
        found = reference.copy()
        found[2, 5] = centre + side * distance
        assert layer.compare(found).verdict == verdict


def test_the_mx_kernel_may_lose_bits_of_a_small_float16_bias():
    layer = Layer.random("mx-nd", dtype="FLOAT16")
    layer = layer.but(codes=layer.codes * 0, bias=np.full((1, 72), 1e-4, np.float16))
    kernels = layer.bias / np.float16(64) * np.float16(64)
    result = layer.compare(kernels.repeat(4, 0))
    assert (result.verdict, result.distance.max_ulp > 1) == ("close", True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_one_wild_element_fails(value):
    layer = Layer.random(m=16, n=512)
    found = layer.exact
    found[3, 70] = value
    result = layer.compare(found)
    assert (result.verdict, result.distance.failing) == ("different", 1)
    assert result.distance.upstream_failing <= result.distance.upstream_allowed
    assert result.first.index == (3, 70)


@pytest.mark.parametrize("factor", [0, -1])
def test_small_values_are_held_as_tightly_as_large_ones(factor):
    layer = Layer.random().but(factors=np.full((1, 72), 2.0**-30, np.float32))
    assert layer.compare(layer.exact * factor).verdict == "different"


def test_rtol_and_atol_widen_the_bound():
    layer = Layer.random()
    scaled, moved = layer.exact * 1.1, layer.exact + 3
    assert layer.compare(scaled, rtol=0.11).verdict == "close"
    assert layer.compare(scaled, rtol=0.08).verdict == "different"
    assert layer.compare(moved, atol=3.1).verdict == "close"
    assert layer.compare(moved, atol=2.5).verdict == "different"
    assert layer.compare(moved * np.nan, atol=1e30).verdict == "different"


def test_the_report_gives_the_largest_errors():
    layer = Layer.random(dtype="FLOAT16")
    found = layer.exact.astype(np.float16)
    size = abs(float(found[1, 2]))
    found[1, 2] *= -1
    result = layer.compare(found)
    assert (result.distance.max_absolute, result.distance.max_relative) == (2 * size, 2)
    assert f"largest error {2 * size:.3g}; largest relative error 2;" in outcome(result)


def overflowing():
    layer = Layer.random()
    layer.scales[1, [2, 40]] = 128
    x, w = layer.operands
    scaled = FP4[layer.codes] * layer.scales.repeat(32, 0).astype(np.float64)
    return layer, layer.finish(x @ np.where(np.isnan(w), np.sign(scaled) * 448, w))


def test_each_behaviour_on_fp8_overflow_passes_and_is_named():
    layer, saturated = overflowing()
    result = layer.compare(saturated)
    assert (result.verdict, result.distance.behaviour) == ("close", "fp8-overflow-saturates")
    assert "saturate at 448" in result.notes[0]
    result = layer.compare(np.where(np.isnan(layer.exact), -np.nan, layer.exact * (1 + 2**-10)))
    assert (result.verdict, result.distance.behaviour) == ("close", "fp8-overflow-nan")


def test_another_behaviour_does_not_hide_a_wrong_expected_value():
    layer, saturated = overflowing()
    recorded = layer.expected.load().copy()
    recorded[1] ^= 0x80  # The sign of the first value, which does not overflow.
    assert layer.compare(saturated, load=recorded.view).verdict == "different"


def test_a_behaviour_passes_only_as_a_whole():
    layer, saturated = overflowing()
    for wrong in (np.nan, 0, np.inf):
        found = saturated.copy()
        found[:, 2] = wrong
        assert layer.compare(found).verdict == "different"


def test_at_the_edge_of_float16():
    layer = Layer.random(m=1, k=64, n=8, dtype="FLOAT16")
    layer.x[:], layer.codes[:], layer.scales[:] = 32, 2, 1  # Each sum is 2048.
    layer.factors[:] = [32 - 2**-6, 32, 33, -33, 1, 1, 1, 1]
    reference = layer.exact
    assert reference[0, :2].tolist() == [65504, 65536]
    for column, value, verdict in (
        (0, np.inf, "different"),
        (1, 65504, "close"),
        (1, 65000, "different"),
        (2, 65504, "different"),
        (2, np.nan, "different"),
        (3, np.inf, "different"),
    ):
        found = reference.copy()
        found[0, column] = value
        assert layer.compare(found).verdict == verdict, (column, value)


def test_a_bound_that_is_wider_than_every_value_passes_only_what_is_alike():
    layer = cancelling("tcg-nz", "BF16")
    layer.x[:, 64:-64] = 0
    layer.x[:, 64] = 2.0**-9
    assert (np.abs(layer.exact) < plain_bound(layer)).all()
    assert layer.compare(layer.exact * 0).verdict == "not_compared"
    assert layer.compare(-layer.exact).verdict == "not_compared"
    assert layer.compare(layer.exact * 1.03).verdict == "close"


def test_a_strided_output_has_the_bound_and_its_gaps_are_exact():
    layer, device = cancelling("tcg-nz", "BF16"), davsim.Device()
    whole = device.tensor(np.full((4, 80), 7, bfloat16))
    out = whole.view(whole.descriptor.replace(shape=(4, 72), offset=3))
    expected = expected_of(layer.call(device, out=out))
    found = whole.numpy().copy()
    found[:, 3:75] = layer.exact + plain_bound(layer) / 2
    assert compare_tensor(expected, stored(found)).verdict == "close"
    found[1, 78] = 7.03125
    result = compare_tensor(expected, stored(found))
    assert (result.verdict, result.counts.outside) == ("different", 1)


def test_values_saved_in_float32_are_held_to_the_outputs_precision():
    layer = Layer.random()
    for factor, verdict in ((1, "close"), (1.05, "different")):
        found = stored(layer.on_a_card * np.float32(factor), dtype=DType.FLOAT, shape=(4, 72))
        assert compare_tensor(layer.expected, found).verdict == verdict


def test_equal_bytes_need_no_bound():
    expected = replace(Layer.random().expected, bound=pytest.fail)
    assert compare_tensor(expected, stored(expected.load())).equal
