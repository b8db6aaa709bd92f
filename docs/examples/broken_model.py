"""Stands in for a card that runs a six-layer T-CG model, and dumps every call.

Usage: python broken_model.py DUMP_DIR [--fixed]. The loader has one bug, in layer 3, unless it is
--fixed. The dump is synthetic.
"""

import sys

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import davsim
from davsim_ops.weight_quant_preprocess import preprocess

LAYERS, WIDTH, GROUP = 6, 128, 32
rng = np.random.default_rng(0)


def load_layer(device, has_bug):
    codes = rng.integers(0, 16, (WIDTH, WIDTH), np.uint8)
    scale = rng.uniform(0.02, 0.04, (WIDTH // GROUP, WIDTH)).astype(bfloat16)
    prepared = preprocess(device.tensor(codes, "fp4", codes.shape), device.tensor(scale))
    weight, scale = prepared.weight, prepared.scale
    if has_bug:
        # It is transposed after preprocessing. The shape still fits, so no call refuses it.
        scale = device.tensor(scale.numpy().T.reshape(scale.shape))
    ones = device.tensor(np.ones((1, WIDTH), np.float32))
    y_scale = device.call("aclnnTransQuantParamV2", {"scale": ones, "out": "auto"}).outputs["out"]
    return {"x2": weight, "x2Scale": scale, "yScale": y_scale}


with davsim.Device(observers=[davsim.DumpWriter(sys.argv[1])]) as device:
    layers = [load_layer(device, n == 3 and "--fixed" not in sys.argv) for n in range(LAYERS)]
    x = rng.normal(size=(4, WIDTH))
    for layer in layers:
        tensors = {
            "x1": device.tensor(x.astype(float8_e4m3fn)),
            "out": davsim.Descriptor.of("bf16", x.shape),
        }
        ran = device.call("aclnnQuantMatmulWeightNz", layer | tensors, {"groupSize": GROUP})
        x = ran.outputs["out"].numpy()
