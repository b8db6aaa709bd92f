"""The A16 matmul in each mode against NumPy's, on one thread."""

import os

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "DAVSIM_THREADS"):
    os.environ[variable] = "1"

import tracemalloc  # noqa: E402
from functools import partial  # noqa: E402

import numpy as np  # noqa: E402
from harness import ratio, report  # noqa: E402

import davsim  # noqa: E402
from davsim import Descriptor, DType, Format, encode  # noqa: E402
from davsim_ops.weight_quant_batch_matmul_v2 import weight_quant_matmul  # noqa: E402

M, K, N = 128, 7168, 4096
# Each row: the mode, the weight's dtype, the scale's shape, and the layouts.
MODES = [
    ("A16S4_PERTENSOR", "INT4", (1,), "ND transposed"),
    ("A16S4_PERCHANNEL", "INT4", (N,), "transposed NZ"),
    ("A16S4_PERGROUP", "INT4", (K // 32, N), "transposed NZ"),
    ("A16F4_PERGROUP", "FLOAT4_E2M1", (K // 32, N), "NZ"),
    ("A16MXF4", "FLOAT4_E2M1", (K // 32, N), "transposed NZ"),
    ("A16INT8_PERTENSOR", "INT8", (1,), "ND transposed"),
    ("A16INT8_PERCHANNEL", "INT8", (N,), "transposed NZ"),
    ("A16INT8_PERGROUP", "INT8", (K // 32, N), "ND transposed"),
    ("A16FP8HIF8_PERCHANNEL", "HIFLOAT8", (N,), "ND transposed"),
]
rng = np.random.default_rng(0)


def tensor(device, values, dtype, transposed=False):
    stored = np.ascontiguousarray(values.T if transposed else values)
    made = device.tensor(encode(stored, dtype).view(np.uint8).ravel(), dtype, stored.shape)
    return made.T if transposed else made


def matmul(mode, dtype, scale_shape, layout, half):
    """With an offset wherever the mode takes one, since that is the slowest form."""
    device, transposed = davsim.Device(), layout == "transposed"
    view = Descriptor.of(dtype, (K, N), (1, K) if transposed else None)
    if layout == "NZ":
        view = view.as_nz(Format.FRACTAL_NZ if dtype == "INT8" else Format.FRACTAL_NZ_C0_16)
    weight = device.empty(view)
    weight.allocation.host_write(0, rng.integers(0, 0x60, view.nbytes, np.uint8))
    scale_dtype = DType.FLOAT8_E8M0 if mode == "A16MXF4" else half
    scale = tensor(device, rng.uniform(0.01, 0.1, scale_shape), scale_dtype, transposed)
    offset = None
    if dtype.startswith("INT"):
        offset = tensor(device, rng.uniform(-4, 4, scale_shape), half, transposed)
    x = tensor(device, rng.normal(size=(M, K)), half)
    group_size = 32 if len(scale_shape) == 2 else 0
    return partial(weight_quant_matmul, x, weight, scale, offset, group_size=group_size)


numpy = partial(np.matmul, rng.normal(size=(M, K)), rng.normal(size=(K, N)))
for mode, dtype, scale_shape, layouts in MODES:
    for layout in layouts.split():
        for half in (DType.FLOAT16, DType.BF16):
            work = matmul(mode, dtype, scale_shape, layout, half)
            ratio(f"{mode} {layout} {half} / NumPy float64", work, numpy, at_most=3, repeat=3)
tracemalloc.start()
work()
peak = tracemalloc.get_traced_memory()[1]
report("A16 matmul peak memory / the weight as float16", peak / (2 * K * N), "x", at_most=1)
