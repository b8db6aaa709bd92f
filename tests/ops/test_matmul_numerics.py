"""The reference matmul against a plain formula in ml_dtypes."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import davsim
from davsim import Descriptor, DType
from davsim_ops.npu_format_cast import npu_format_cast
from davsim_ops.quant import product
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.quant_batch_matmul_v4.numerics import weight_table
from davsim_ops.trans_quant_param import trans_quant_param
from davsim_ops.weight_quant_preprocess import preprocess
from support.formulas import packed
from support.layer import FP4, HALVES, requantised
from support.matmul import NZ, V5, cd


def assert_nearest(out, exact):
    """No neighbour of an output is nearer to the exact value."""
    bits = out.numpy().view(np.uint16)
    error = np.abs(out.numpy().astype(np.float64) - exact)
    for step in (1, 0xFFFF):
        with np.errstate(invalid="ignore"):
            neighbour = (bits + np.uint16(step)).view(out.numpy().dtype).astype(np.float64)
        assert not (np.abs(neighbour - exact) < error).any()
    assert np.isfinite(error).all()


class Tcg:
    def __init__(self, m=3, k=96, n=40, dtype="BF16", device=None):
        rng = np.random.default_rng(k * n)
        self.device, self.half = device or davsim.Device(), HALVES[dtype]
        self.x = rng.normal(size=(m, k)).astype(float8_e4m3fn)
        self.codes = rng.integers(0, 16, (k, n), np.uint8)
        self.scales = rng.uniform(0.01, 3, (k // 32, n)).astype(self.half)
        self.factors = np.float32(rng.integers(1, 64, (1, n)) / 64)

    @property
    def exact(self):
        weights = requantised(FP4[self.codes], self.scales.repeat(32, 0), self.half)
        return self.x.astype(np.float64) @ weights * self.factors

    def arguments(self, layout="nz"):
        tensor = self.device.tensor
        if layout == "nz":
            inputs = tensor(packed(self.codes), "fp4", self.codes.shape), tensor(self.scales)
        else:
            weight = tensor(packed(self.codes.T), "fp4", self.codes.T.shape)
            inputs = weight.T, tensor(self.scales.T.copy()).T
        out = preprocess(*inputs)
        y_scale = trans_quant_param(tensor(self.factors))
        return {"x1": tensor(self.x), "x2": out.weight, "x2Scale": out.scale, "yScale": y_scale}

    def attempt(self, op=NZ, **changed):
        tensors = self.arguments("nz" if op == NZ else "nd") | {"out": "auto"} | changed
        return self.device.attempt(op, tensors, {"groupSize": 32})

    def warnings(self, **changed):
        return {each.rule: each.message for each in self.attempt(**changed).plan.warnings}


@pytest.mark.parametrize("dtype", HALVES)
def test_the_table_for_every_scale(dtype):
    codes = np.arange(1 << 16, dtype=np.uint16)
    wanted = requantised(FP4, codes.view(HALVES[dtype])[:, None], HALVES[dtype])
    np.testing.assert_array_equal(weight_table(codes, DType(dtype)).values, wanted)


@pytest.mark.parametrize(("dtype", "code"), [("BF16", 0x3F75), ("FLOAT16", 0x3C2B)])
def test_the_weight_is_rounded_twice(dtype, code):
    assert weight_table(np.array([code]), DType(dtype)).values[0, 3] == 1.5


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", [NZ, V5])
@pytest.mark.parametrize(("k", "n"), [(64, 8), (608, 552)])
def test_tcg(op, dtype, k, n):
    tcg = Tcg(5, k, n, dtype)
    assert_nearest(tcg.attempt(op).outputs["out"], tcg.exact)


def test_rows_in_blocks_are_counted_once(monkeypatch):
    monkeypatch.setattr(product, "_X_BLOCK_ELEMENTS", 200)
    tcg = Tcg(m=7)
    tcg.scales[0, 0] = 2.0**-14
    assert_nearest(tcg.attempt().outputs["out"], tcg.exact)
    flushed = np.count_nonzero(FP4[tcg.codes[:32, 0]])
    assert tcg.warnings()["weights-flushed"].startswith(f"{flushed} ")


@pytest.mark.parametrize("route", ["preprocess", "format cast", "carrier", "nd"])
@pytest.mark.parametrize(("k", "n"), [(72, 24), (328, 264)])
def test_mx(route, k, n):
    rng, m, pairs = np.random.default_rng(1), 3, cd(k, 64)
    x = rng.normal(size=(m, k)).astype(float8_e4m3fn)
    codes, bias = rng.integers(0, 16, (n, k), np.uint8), rng.normal(size=(1, n)).astype(np.float16)
    a, b = (rng.integers(124, 130, (rows, pairs * 2), np.uint8) for rows in (m, n))
    a[:, cd(k, 32) :] = b[:, cd(k, 32) :] = 255  # Never used.
    x_factors, w_factors = (2.0 ** (e.repeat(32, 1)[:, :k] - 127.0) for e in (a, b))
    exact = (x.astype(np.float64) * x_factors) @ (FP4[codes] * w_factors).T + bias

    tensor = davsim.Device().tensor
    weight = tensor(packed(codes), "fp4", (n, k)).T
    scale = tensor(b, "e8m0", (pairs, n, 2), strides=(2, 2 * pairs, 1))
    if route == "preprocess":
        out = preprocess(weight, scale, x_scale_dtype="e8m0", nd_mx_scale=True)
        weight, scale = out.weight, out.scale
    elif route != "nd":
        weight = npu_format_cast(weight.T, "NZ", "e4m3")
        if route == "carrier":
            storage = (*weight.storage_shape[:3], 4)
            weight = weight.view(Descriptor.of("FLOAT", (n, k // 8), None, 0, "C0_4", storage))
        weight = weight.T
    x1_scale = tensor(a, "e8m0", (m, pairs, 2))
    out = quant_matmul(tensor(x), weight, scale, x1_scale=x1_scale, bias=tensor(bias))
    assert out.dtype is DType.FLOAT16
    assert_nearest(out, exact)


def test_a_strided_input_is_gathered_and_a_strided_output_keeps_its_gaps():
    tcg = Tcg()
    wide = tcg.device.tensor(np.pad(tcg.x, ((0, 0), (5, 3))))
    x1 = wide.view(wide.descriptor.replace(shape=(3, 96), offset=5))
    whole = tcg.device.tensor(np.full((3, 50), 7, bfloat16))
    outcome = tcg.attempt(x1=x1, out=whole.view(whole.descriptor.replace(shape=(3, 40))))
    names = [each.name for each in outcome.plan.launches]
    assert names == ["Contiguous", "QuantBatchMatmulV4", "ViewCopy"]
    assert_nearest(outcome.outputs["out"], tcg.exact)
    assert (whole.numpy()[:, 40:] == 7).all()


def test_overflow_gives_nan_and_is_counted():
    tcg = Tcg()
    tcg.scales[1, 2] = 128
    overflowing = np.count_nonzero(np.abs(FP4[tcg.codes[32:64, 2]]) * 128 > 464)
    assert list(tcg.warnings()) == ["fp8-overflow"]
    assert tcg.warnings()["fp8-overflow"].startswith(f"{overflowing} ")
    is_nan = np.isnan(tcg.attempt().outputs["out"].numpy().astype(np.float32))
    assert is_nan[:, 2].all() and is_nan.sum() == 3


def test_y_scale_words_are_truncated_and_counted():
    tcg = Tcg()
    words = tcg.factors.view(np.uint32).astype(np.uint64)
    words[0, :3] |= 0x1FFF
    y_scale = tcg.device.tensor(words | np.uint64(0xFFFF << 40))
    assert tcg.warnings(yScale=y_scale)["yscale-truncated"].startswith("3 ")
    assert_nearest(tcg.attempt(yScale=y_scale).outputs["out"], tcg.exact)


def test_what_only_the_documents_forbid():
    tcg = Tcg()
    tcg.scales[0, :2], tcg.factors[0, 0] = np.nan, np.inf
    x2 = tcg.arguments()["x2"]
    dirty = x2.raw().copy()
    dirty[-2:] = 1
    warnings = tcg.warnings(x2=tcg.device.upload(x2.descriptor, dirty))
    assert warnings["scale-not-finite"].startswith("3 ")
    assert warnings["nz-padding-not-zero"].startswith("2 ")


def test_a_square_mx_weight_is_not_taken_for_tcg():
    tcg = Tcg(k=64, n=64)
    x2 = tcg.arguments()["x2"]
    along_k = replace(x2, descriptor=x2.descriptor.replace(c0_axis=-2))
    assert "C0 along K" in tcg.warnings(x2=along_k)["nz-block-order"]


def test_the_function_takes_an_output_dtype_and_raises_the_refusal():
    x1, x2, scale, y_scale = Tcg().arguments().values()
    with pytest.raises(davsim.Refused, match="make x2Scale FLOAT16, or make out BF16") as error:
        quant_matmul(x1, x2, scale, y_scale=y_scale, out_dtype="fp16")
    assert (error.value.status, error.value.rule) == (161002, "tcg-x2scale-matches-out")
