"""DynamicMxQuant of [4096, 7168] against a copy of its input, on one thread."""

import os
from functools import partial

import numpy as np
from harness import ratio

import davsim
from davsim_ops.dynamic_mx_quant import dynamic_mx_quant

os.environ["DAVSIM_THREADS"] = "1"
RECIPES = [("e4m3", "rint", 0), ("e4m3", "rint", 1), ("e2m1", "rint", 0), ("e2m1", "floor", 0)]

values = np.random.default_rng(0).standard_normal((4096, 7168), np.float32)
for source in (davsim.DType.BF16, davsim.DType.FLOAT16, davsim.DType.FLOAT):
    codes = davsim.encode(values, source)
    x = davsim.Device().tensor(codes.view(np.uint8).ravel(), source, values.shape)
    for dtype, mode, alg in RECIPES:
        work = partial(dynamic_mx_quant, x, dtype, round_mode=mode, scale_alg=alg)
        name = f"{source} to {dtype}, {mode}, scaleAlg {alg} / the copy"
        ratio(name, work, codes.copy, at_most=25, repeat=5)
