"""The reference matmul against NumPy's, on one thread, and the rate of `check`."""

import os

for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "DAVSIM_THREADS"):
    os.environ[variable] = "1"

import tracemalloc  # noqa: E402
from functools import partial  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
from harness import best_times, ratio, report  # noqa: E402

import davsim  # noqa: E402
from davsim import DType, encode  # noqa: E402
from davsim.report import to_json  # noqa: E402
from davsim_ops.quant_batch_matmul_v4 import quant_matmul  # noqa: E402
from davsim_ops.trans_quant_param import quant_words  # noqa: E402
from davsim_ops.weight_quant_preprocess import check_weight, preprocess  # noqa: E402

K, N = 7168, 4096
CONFORMANCE = Path(__file__).parents[1] / "conformance"
rng = np.random.default_rng(0)
device = davsim.Device()


def tensor(values, dtype, shape):
    return device.tensor(encode(values, dtype).view(np.uint8), dtype, shape)


def matmuls(m):
    x1 = tensor(rng.normal(size=m * K), DType.FLOAT8_E4M3FN, (m, K))
    packed = rng.integers(0, 256, K * N // 2, np.uint8)
    weight, stored_nk = (device.tensor(packed, "fp4", shape) for shape in ((K, N), (N, K)))
    y_scale = device.tensor(quant_words(np.ones((1, N))))
    for name, low in (("", 0.01), (", weights flushed", 0.001)):
        scales = rng.uniform(low, 2, K * N // 32)
        nz = preprocess(weight, tensor(scales, DType.BF16, (K // 32, N)))
        nd = preprocess(stored_nk.T, tensor(scales, DType.FLOAT16, (N, K // 32)).T)
        for form, out in (("T-CG NZ", nz), ("T-CG ND", nd)):
            yield form + name, partial(quant_matmul, x1, out.weight, out.scale, y_scale=y_scale)
    x1_scale, x2_scale = (
        tensor(2.0 ** rng.integers(-8, 8, rows * K // 32), DType.FLOAT8_E8M0, (rows, K // 64, 2))
        for rows in (m, N)
    )
    yield "MX ND", partial(quant_matmul, x1, stored_nk.T, x2_scale, x1_scale=x1_scale)


def same_width_matmuls(m):
    def noise(dtype, *shape):
        size = DType.parse(dtype).nbytes(np.prod(shape))
        codes = rng.integers(0, 256, size, np.uint8)
        return device.tensor(codes & 0xB7 if dtype == "e4m3" else codes, dtype, shape)

    def floats(dtype, *shape):
        return tensor(2.0 ** rng.integers(-8, 0, np.prod(shape)), DType.parse(dtype), shape)

    mx = floats("e8m0", N, K // 64, 2), {"x1_scale": floats("e8m0", m, K // 64, 2)}
    blocks = floats("fp32", N // 128, K // 128), {"x1_scale": floats("fp32", m, K // 128)}
    offsets = {"x1_scale": floats("fp32", m, 1), "x2_offset": floats("fp16", K // 256, N)}
    for mode, dtype, (scale, more) in (
        ("MX_A8W8", "e4m3", mx),
        ("MX_A4W4", "fp4", mx),
        ("INT8_TC", "int8", (floats("fp32", N), {})),
        ("INT8_KC", "int8", (floats("fp32", N), {"x1_scale": floats("fp32", m)})),
        ("INT8_GB", "int8", blocks),
        ("INT4_KG", "int4", (floats("fp32", K // 256, N), offsets)),
    ):
        x1, x2 = noise(dtype, m, K), noise(dtype, N, K)
        yield mode, partial(quant_matmul, x1, x2, scale, transpose_x2=True, **more)


def check_rate(path):
    def work():
        return [to_json(result) for result in davsim.check_file(path)]

    return len(work()) / best_times(work, repeat=3)[0]


b = rng.normal(size=(K, N))
for m, target in ((4, 2.5), (128, 3)):
    numpy = partial(np.matmul, rng.normal(size=(m, K)), b)
    for name, work in matmuls(m):
        ratio(f"matmul M = {m}, {name} / NumPy float64", work, numpy, at_most=target, repeat=5)
for name, other in same_width_matmuls(128):
    ratio(f"matmul M = 128, {name} / NumPy float64", other, numpy, at_most=3, repeat=5)
tracemalloc.start()
work()
peak = tracemalloc.get_traced_memory()[1]
tracemalloc.stop()
report("matmul peak memory / the weight as float16", peak / (2 * K * N), "x", at_most=1)

for name in ("quant_matmul", "weight_quant_preprocess"):
    rate = check_rate(CONFORMANCE / f"{name}.jsonl")
    report(f"check {name}.jsonl, file to JSON", rate, "cases/s", at_least=2000)
(seconds,) = best_times(lambda: [check_weight(K, n) for n in range(8, 4008, 8)], repeat=3)
report("check_weight, with its chain", 500 / seconds, "cases/s", at_least=2000)
