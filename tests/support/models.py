"""A model of several layers, in each layout, with one loader bug in one of them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from davsim import Tensor
from davsim_ops.inplace_copy import inplace_copy
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.trans_quant_param import trans_quant_param
from davsim_ops.weight_quant_preprocess import preprocess

LAYOUTS = ("nz", "nd", "mx")


@dataclass
class Layer:
    weight: Tensor
    scale: Tensor
    y_scale: Tensor | None


def prepared(device, random, layout, k, n):
    codes = random.integers(0, 256, k * n // 2, dtype=np.uint8)
    if layout == "mx":
        exponents = random.integers(119, 124, n * k // 32, dtype=np.uint8)
        scale = device.tensor(exponents, "e8m0", (k // 64, n, 2), strides=(2, k // 32, 1))
        out = preprocess(device.tensor(codes, "fp4", (n, k)).T, scale, nd_mx_scale=True)
        return Layer(out.weight, out.scale, None)
    factors = random.uniform(0.02, 0.06, (k // 32, n)).astype(ml_dtypes.bfloat16)
    if layout == "nz":
        out = preprocess(device.tensor(codes, "fp4", (k, n)), device.tensor(factors))
    else:
        out = preprocess(device.tensor(codes, "fp4", (n, k)).T, device.tensor(factors.T.copy()).T)
    return Layer(out.weight, out.scale, trans_quant_param(device.tensor(np.ones((1, n), "f4"))))


def multiplied(layer, values):
    device = layer.weight.device
    x = device.tensor(np.clip(values, -400, 400).astype(ml_dtypes.float8_e4m3fn))
    x_scale = None
    if layer.y_scale is None:
        x_scale = device.tensor(np.full((x.shape[0], x.shape[1] // 64, 2), 127, np.uint8), "e8m0")
    out = quant_matmul(x, layer.weight, layer.scale, y_scale=layer.y_scale, x1_scale=x_scale)
    return out.numpy().astype(np.float32)


def with_bytes(tensor, data):
    """The same tensor in new memory, with other bytes."""
    return tensor.device.upload(tensor.descriptor, np.ascontiguousarray(data).view("u1").ravel())


def transpose_scale(layer, other, random):
    groups, n = layer.scale.shape[:2]
    stored = (groups, n) if layer.scale.descriptor.dense else (n, groups)
    layer.scale = with_bytes(layer.scale, layer.scale.raw().view("u2").reshape(stored).T)


def take_another_weight(layer, other, random):
    layer.weight = other.weight


def swap_nibbles(layer, other, random):
    layer.weight = with_bytes(layer.weight, layer.weight.raw() << 4 | layer.weight.raw() >> 4)


def overwrite_some_weights(layer, other, random):
    layer.weight.allocation.host_write(100, random.integers(0, 256, 200, dtype=np.uint8))


def pass_plain_ones(layer, other, random):
    layer.y_scale = with_bytes(layer.y_scale, np.ones(layer.y_scale.shape, np.uint64))


def pass_zeros(layer, other, random):
    layer.y_scale = trans_quant_param(
        layer.weight.device.tensor(np.zeros(layer.y_scale.shape, "f4"))
    )


def share_a_layer(layer, other, random):
    layer.weight, layer.scale = other.weight, other.scale


def load_an_unknown_weight(layer, other, random):
    layer.weight = with_bytes(layer.weight, random.permutation(layer.weight.raw()))


def replace_both_in_place(layer, other, random):
    for tensor in (layer.weight, layer.scale):
        width = max(1, tensor.dtype.bits // 8)
        shuffled = random.permutation(tensor.raw().view(f"u{width}"))
        tensor.allocation.host_write(0, shuffled.view(np.uint8))


def update_by_a_copy(layer, other, random):
    """Half of the weight, as bytes."""
    data = layer.weight.device.tensor(random.permutation(layer.weight.raw())[::2].copy())
    inplace_copy(layer.weight.view(data.descriptor), data)


def run_model(device, seed, layout, change=None, where=1, layers=3):
    random = np.random.default_rng(seed)
    width, rows = 64 * int(random.integers(2, 5)), int(random.integers(1, 6))
    model = [prepared(device, random, layout, width, width) for _ in range(layers)]
    if change:
        change(model[where], model[where - 1], random)
    values = random.normal(size=(rows, width))
    for layer in model:
        values = multiplied(layer, values)
