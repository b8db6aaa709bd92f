"""The copy kernels and GM through the Python API, against a plain copy or a golden script."""

import hashlib
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import best_times, growth, peak_bytes, python, ratio, report, report_ratio

from davsim import Descriptor, Device, Format, Tensor
from davsim_ops.weight_quant_preprocess import preprocess

K, N = 7168, 36864


def random_tensor(device, descriptor):
    """Filled in place, so that the only copy is the one in GM."""
    tensor, generator = device.empty(descriptor), np.random.default_rng(0)
    storage = tensor.allocation.host_view(0, descriptor.nbytes)
    for part in np.array_split(storage, 1 + storage.size // 2**24):
        part[:] = generator.bit_generator.random_raw(part.size // 8 + 1).view(np.uint8)[: part.size]
    return tensor


def tcg_inputs(device, k, n):
    shapes = (("fp4", (k, n)), ("bf16", (-(-k // 32), n)))
    return [random_tensor(device, Descriptor.of(*each)) for each in shapes]


def golden_script(packed, k, n):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(k, n)
    codes = np.pad(codes, ((0, -k % 16), (0, -n % 32)))
    tiled = codes.reshape(-1, 16, codes.shape[1] // 32, 32).transpose(2, 0, 1, 3).reshape(-1)
    return tiled[0::2] | tiled[1::2] << 4


def against_a_copy():
    device = Device()
    weight, scale = tcg_inputs(device, K, N)
    data = weight.raw()
    assert np.array_equal(preprocess(weight, scale).weight.raw(), golden_script(data, K, N))
    name = "T-CG ND to NZ [7168, 36864]"
    ratio(f"{name} / copy", lambda: preprocess(weight, scale), data.copy, 1.2, repeat=21)
    times = best_times(lambda: golden_script(data, K, N), lambda: preprocess(weight, scale))
    report(f"golden script / {name}", times[0] / times[1], "x", at_least=20)

    ragged = tcg_inputs(device, 7170, 36850)
    ratio("ragged [7170, 36850] / copy", lambda: preprocess(*ragged), ragged[0].raw().copy, 1.5, 21)
    tiled = {"src": preprocess(weight, scale).weight, "dst": "auto"}
    ratio("NZ to ND / copy", lambda: device.call("TransData", tiled), data.copy, 1.5, 21)
    ratio(
        "ND to C0_16 / copy", lambda: preprocess(weight, scale, x_dtype="bf16"), data.copy, 1.8, 21
    )

    small = tcg_inputs(device, 64, 128)
    (seconds,) = best_times(lambda: [preprocess(*small) for _ in range(200)])
    report("one [64, 128] call", seconds / 200 * 1e3, "ms", at_most=0.5)


def first_call():
    """A fresh device has no freed GM to reuse, so it pays for new pages as the copy does."""
    ours, theirs = [], []
    for _ in range(21):
        weight, scale = tcg_inputs(Device(), K, N)
        ours += best_times(partial(preprocess, weight, scale), repeat=1)
        theirs += best_times(weight.raw().copy, repeat=1)
    report_ratio("T-CG ND to NZ, first call on a fresh Device / copy", min(ours), min(theirs), 1.2)


def host_writes(count):
    pool, data = Device().allocate(64 * count), np.ones(32, np.uint8)
    for slot in np.random.default_rng(0).permutation(count).tolist():
        pool.host_write(64 * slot, data)


def traced_copies(count):
    """Each slot of a pool gets a host write, and then a kernel copies that further on."""
    row = Descriptor.of("int8", [32])
    with tempfile.TemporaryDirectory() as folder, Device(trace=Path(folder, "trace")) as device:
        pool = device.allocate(128 * count)
        starts = (128 * np.random.default_rng(0).permutation(count)).tolist()
        for start in starts:
            pool.host_write(start, np.ones(32, np.uint8))
        for start in starts:
            src, dst = (Tensor(device, pool, at, row) for at in (start, start + 64))
            device.call("TensorMove", {"src": src, "dst": dst})


def allocations(count):
    device, held = Device(), []
    for _ in range(count):
        held.append(device.allocate(32))
        assert device.memory.used == 32 * len(held)


def in_gm():
    growth("separate host writes into one pool", host_writes, 10_000)
    growth("traced launches into one pool", traced_copies, 1_000)
    growth("allocations, each with GM in use", allocations, 20_000)

    blank = Device().empty(Descriptor.of("fp4", (K, N)))
    ratio("never-written bytes, read again / copy", blank.raw, blank.raw().copy, 0.01)

    side = 5792  # The most that the limit on such views allows.
    src = Descriptor.of("int8", (side, side))
    dst = Descriptor.of("int8", src.shape, (side + 2, side), storage_shape=[2 * side * side])
    (seconds,) = best_times(
        lambda: Device().attempt("ViewCopy", {"src": src, "dst": dst}), repeat=3
    )
    report("overlap of an interleaved view [5792, 5792]", seconds, "s", at_most=2)


def with_a_trace():
    ours, theirs = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            device = Device(trace=Path(folder, "trace"))
            weight, scale = tcg_inputs(device, K, N)
            outputs = []

            def record(device=device, inputs=(weight, scale), outputs=outputs):
                outputs.append(preprocess(*inputs))
                device.close()

            ours += best_times(record, repeat=1)
            stored = (weight, scale, outputs[0].weight)

            def hash_and_write(stored=stored, folder=folder):
                for tensor in stored:
                    Path(folder, hashlib.sha256(tensor.raw()).hexdigest()).write_bytes(tensor.raw())

            theirs += best_times(hash_and_write, repeat=1)
    report_ratio("T-CG with a trace / SHA-256 and writing", min(ours), min(theirs), 1.2)


def large(kind):
    """The call, and the bytes of its inputs and outputs. It is checked at sampled positions."""
    device = Device()
    if kind == "gmm":
        weight = random_tensor(device, Descriptor.of("fp4", (256, 4096, K))).T
        scale = Descriptor.of("e8m0", (256, K // 64, 4096, 2), (4096 * K // 32, 2, K // 32, 1))
        inputs, options = (weight, random_tensor(device, scale)), {"x_scale_dtype": "e8m0"}
        batches, rows, row_bytes = 256, 4096, K // 2
    else:
        inputs, options = tcg_inputs(device, 65536, 65600), {}
        batches, rows, row_bytes = 1, 65536, 65600 // 2
    out = preprocess(*inputs, **options)
    assert out.weight.format is Format.FRACTAL_NZ_C0_32
    b, r, c = np.random.default_rng(1).integers(0, (batches, rows, row_bytes), (100_000, 3)).T
    tiled = ((b * (row_bytes // 16) + c // 16) * rows + r) * 16 + c % 16
    assert (out.weight.raw()[tiled] == inputs[0].raw()[(b * rows + r) * row_bytes + c]).all()
    return lambda: preprocess(*inputs, **options), 2 * sum(each.raw().size for each in inputs)


def at_scale():
    usual = tcg_inputs(Device(), K, N)
    usual_bytes = 2 * sum(each.raw().size for each in usual)
    for kind, name in (("gmm", "GMM MX [256, 7168, 4096]"), ("huge", "FP4 [65536, 65600]")):
        work, size = large(kind)
        ours, theirs = best_times(work, lambda: preprocess(*usual), repeat=3)
        del work
        report(f"{name}: time per byte / T-CG's", ours / size / (theirs / usual_bytes), "x", 1.5)
        extra = (peak_bytes(__file__, kind) - size) / 1e6
        report(f"{name}: peak memory - input - output", extra, "MB", at_most=300)


if __name__ == "__main__":
    if sys.argv[1:]:
        large(sys.argv[1])
    else:
        help_, numpy = ("-m", "davsim", "--help"), ("-c", "import numpy")
        ratio("davsim --help / import numpy", lambda: python(*help_), lambda: python(*numpy), 3)
        first_call()
        against_a_copy()
        in_gm()
        with_a_trace()
        at_scale()
