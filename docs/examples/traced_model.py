"""Six layers, prepared and then run once, with a label on each call. It writes model.trace."""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import davsim
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.trans_quant_param import trans_quant_param
from davsim_ops.weight_quant_preprocess import preprocess

rng = np.random.default_rng(0)

with davsim.Device(trace="model.trace") as device:
    layers = []
    for number in range(6):
        device.label = f"load layer {number}"
        weight = device.tensor(rng.integers(0, 256, 64 * 32, np.uint8), "fp4", (64, 64))
        scale = device.tensor(rng.uniform(0.02, 0.06, (2, 64)).astype(bfloat16))
        prepared = preprocess(weight, scale)
        layers.append((prepared, trans_quant_param(device.tensor(np.ones((1, 64), np.float32)))))
    x = rng.normal(size=(4, 64))
    for number, (prepared, y_scale) in enumerate(layers):
        device.label = f"run layer {number}"
        x1 = device.tensor(x.astype(float8_e4m3fn))
        x = quant_matmul(x1, prepared.weight, prepared.scale, y_scale=y_scale).numpy()
