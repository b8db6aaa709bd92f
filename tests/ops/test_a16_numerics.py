"""The A16 matmul's values against 16-bit NumPy arithmetic, and its warnings on data."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import davsim
from davsim import Descriptor
from davsim_ops.weight_quant_batch_matmul_v2 import weight_quant_matmul
from support.a16 import FORMS, FP4, SCALE, A16Layer, all_extras, filled, is_rounding_of


def result_of(layer, **changed):
    return layer.call(davsim.Device(), **changed).outputs["y"].numpy()


def warnings_of(layer):
    warnings = layer.call(davsim.Device()).plan.warnings
    return {e.rule: int(e.message.split()[0]) for e in warnings if e.message[0].isdigit()}


@pytest.mark.parametrize("half", ["FLOAT16", "BF16"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_weight_is_the_formulas(form, half):
    """With x the identity, y is the dequantised weight. K and N end inside a second tile."""
    k, n = (290, 271) if form[1].endswith("-t") else (291, 270)
    extras = all_extras(form[0])
    layer = A16Layer.random(*form, half, k=k, n=n, extras=extras)
    assert is_rounding_of(result_of(layer), layer.result())
    identity = layer.but(x=np.eye(k, dtype=layer.x.dtype), bias=None)
    assert np.array_equal(result_of(identity), layer.weights())


@pytest.mark.parametrize(("dtype", "words"), [("INT4", "INT32"), (FP4, "FLOAT")])
@pytest.mark.parametrize("layout", ["nd", "nd-t"])
def test_a_carrier_holds_the_bytes_of_the_4_bit_tensor(dtype, words, layout):
    layer, device = A16Layer.random(dtype, layout, "mx" if dtype == FP4 else 32), davsim.Device()
    view = ((160, 6), None) if layout == "nd" else ((20, 48), (1, 20))
    carrier = filled(device, Descriptor.of(words, *view), layer.tensors(device)["weight"].raw())
    assert is_rounding_of(layer.call(device, weight=carrier).outputs["y"].numpy(), layer.result())


@pytest.mark.filterwarnings("ignore::davsim.QuirkWarning")
@pytest.mark.parametrize(
    ("layout", "shape", "stride", "size", "read"),
    [
        ("nd", 48, 2, 96, slice(None, None, 2)),
        ("nd", 1, 1, 48, slice(1)),
        ("nd-t", 48, 0, 48, slice(None)),
        ("nd-t", 1, 1, 48, slice(None)),
    ],
)
def test_a_transposed_weight_makes_the_kernel_ignore_a_view(layout, shape, stride, size, read):
    layer, device = A16Layer.random("INT8", layout, "channel"), davsim.Device()
    storage = np.linspace(0.01, 0.1, size).astype(np.float16)
    view = Descriptor.of("FLOAT16", (shape,), (stride,), storage_shape=(size,))
    y = layer.call(device, **{SCALE: filled(device, view, storage)}).outputs["y"]
    assert is_rounding_of(y.numpy(), layer.but(scale=storage[read]).result())


@pytest.mark.parametrize(
    ("half", "code", "value"),
    [
        *(("FLOAT16", *pair) for pair in [(102, 0), (103, 2**-24), (142, 2**15), (143, np.inf)]),
        *(("BF16", *pair) for pair in [(0, 0), (1, 2**-126), (254, 2**127), (255, np.inf)]),
    ],
)
def test_an_mx_scale_is_converted_to_xs_dtype_first(half, code, value):
    layer = A16Layer.random(FP4, "nd", "mx", half, m=1, k=64, n=2)
    one = np.full((64, 2), 2, np.uint8)
    x = np.full((1, 64), 2**-6, layer.x.dtype)
    layer = layer.but(codes=one, x=x, scale=np.full((2, 2), code, np.uint8))
    assert result_of(layer).astype(float).tolist() == [[value, value]]
    assert warnings_of(layer).get("mx-scale-out-of-range") == (4 if value in (0, np.inf) else None)


def test_lost_weights_are_counted():
    layer = A16Layer.random("HIFLOAT8", "nd", "channel", k=300)
    assert warnings_of(layer.but(scale=np.ones(48, np.float16))) == {}
    layer.scale[:3] = 2**-24, 60000, np.nan
    with np.errstate(all="ignore"):
        weights = layer.weights()
    assert warnings_of(layer) == {
        "weights-flushed": np.count_nonzero((weights == 0) & (layer.values != 0)),
        "weights-overflow": np.count_nonzero(np.isinf(weights)),
        "scale-not-finite": 1,
    }


def test_a_float_bias_keeps_its_32_bits():
    layer = A16Layer.random("INT8", "nd", "tensor", "BF16", m=1, k=1, n=1)
    ones = {"x": np.ones((1, 1), bfloat16), "scale": np.ones(1, bfloat16)}
    layer = layer.but(codes=np.ones((1, 1), np.uint8), bias=np.float32([2**-20 - 1]), **ones)
    assert result_of(layer).item() == 2**-20


def test_the_function_picks_the_entry_and_names_a_refusal():
    device = davsim.Device()
    for layout in ("nd", "nz"):
        layer = A16Layer.random("INT4", layout, 32, extras="offset bias")
        tensors = layer.tensors(device).values()
        assert is_rounding_of(weight_quant_matmul(*tensors, group_size=32).numpy(), layer.result())
        with pytest.raises(davsim.Refused, match="set antiquantGroupSize to 32"):
            weight_quant_matmul(*tensors)
