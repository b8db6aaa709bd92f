"""The grouped matmul against NumPy's float64 matmul, on one thread."""

import os

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "DAVSIM_THREADS"):
    os.environ[variable] = "1"

from functools import partial  # noqa: E402

import numpy as np  # noqa: E402
from harness import ratio  # noqa: E402

from davsim import Descriptor, Device, DType, Format, encode  # noqa: E402
from davsim_ops.grouped_matmul import grouped_matmul  # noqa: E402

M, K, N, P = 128, 7168, 4096, 7168 // 64
rng = np.random.default_rng(0)
device = Device()


def exponents(count):
    return rng.integers(119, 135, count, np.uint8)


x = device.tensor(encode(rng.normal(size=M * K), DType.FLOAT8_E4M3FN), "e4m3", (M, K))
x_scale = device.tensor(exponents(M * P * 2), "e8m0", (M, P, 2))


def layer(*counts):
    """A stack in which every expert is loaded, with the same bytes."""
    e = len(counts)
    weight = device.empty(Descriptor.of("fp4", (e, N, K)).as_nz(Format.FRACTAL_NZ_C0_32).T)
    scale = device.empty(Descriptor.of("e8m0", (e, P, N, 2), (2 * P * N, 2, 2 * P, 1)))
    codes = rng.integers(0, 256, K * N // 2, np.uint8)
    for expert in range(e):
        weight.allocation.host_write(expert * codes.size, codes)
        scale.allocation.host_write(expert * 2 * P * N, exponents(2 * P * N))
    group_list = device.tensor(np.array(counts, np.int64))
    return partial(grouped_matmul, x, weight, scale, x_scale=x_scale, group_list=group_list)


def numpy(groups):
    """One product for each group. The weight is far larger than the cache, so one serves all."""
    return [rows @ b for rows in np.split(a, groups)]


a, b = rng.normal(size=(M, K)), rng.normal(size=(K, N))
for experts in (1, 4):
    work, baseline = layer(*[M // experts] * experts), partial(numpy, experts)
    ratio(f"grouped M = {M}, {experts} experts / NumPy float64", work, baseline, 3, repeat=5)
ratio("grouped with 63 empty groups / without them", layer(*[0] * 63, M), layer(M), 1.1, repeat=5)
