"""Whole models: the header check, `checkpoint -o`, how it grows, and the nibble transpose."""

import hashlib
import shutil
import sys
from collections import ChainMap
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import best_times, peak_bytes, python, ratio, report

from davsim import DType, pack, transpose, unpack
from davsim_ops.checkpoint import checkpoint

sys.path.append(str(Path(__file__).parents[1]))
from support.checkpoints import compressed_tensors, deepseek, mx_weight, packed, save_sharded

FP4 = DType.FLOAT4_E2M1
DAVSIM = ("-m", "davsim", "checkpoint")


def headers(folder):
    """60 layers of 250 experts, each with three weights and their scales."""
    weight = mx_weight(64, 64)
    shards = [{} for _ in range(60)]
    for layer, tensors in enumerate(shards):
        for expert, matrix in np.ndindex(250, 3):
            tensors |= deepseek(f"layers.{layer}.ffn.experts.{expert}.w{matrix + 1}", *weight)
    save_sharded(folder, shards)
    for flags in (("--tp", 2, "--ep"), ("--tp", 2, "--ep", "--json")):
        (seconds,) = best_times(lambda flags=flags: python(*DAVSIM, folder, *flags), repeat=2)
        report(f"Header check of 90,000 tensors, {' '.join(map(str, flags))}", seconds, "s", 10)


def save_model(folder, weight):
    """About 1 GB of copies of one weight, eight to a file. `weight` gives a layer's tensors."""
    tensors = weight("").values()
    size = sum((each[1] if isinstance(each, tuple) else each).nbytes for each in tensors)
    layers = [weight(f"layers.{layer}.up_proj") for layer in range(round(1e9 / size))]
    files = [layers[at : at + 8] for at in range(0, len(layers), 8)]
    return save_sharded(folder, [dict(ChainMap(*each)) for each in files])


def whole_command(folder):
    """Weights of [7168, 4096]. The command's start-up counts; hashing is on one thread."""
    codes, scales = mx_weight(7168, 4096)
    data = packed(codes)
    normal = np.random.default_rng(0).standard_normal(codes.shape, np.float32) * np.float32(0.02)
    bf16 = (normal.view(np.uint32) >> 16).astype(np.uint16)
    to_nz = ("--flow", "tcg", "--layout", "nz")

    def mx(scales):
        return lambda name: {f"{name}.weight_packed": data, f"{name}.weight_scale": scales}

    for weight, rows in (
        (mx(scales), [("MX as stored", (), 1.7), ("MX to T-CG NZ", to_nz, 3.0)]),
        (mx(scales - 4), [("MX to T-CG NZ, where FP8 loses weights", to_nz, None)]),
        (lambda name: {f"{name}.weight": ("BF16", bf16)}, [("BF16 to T-CG NZ", to_nz, 3.0)]),
    ):
        files = save_model(folder / "model", weight)

        def hashing(files=files):
            for path in files:
                hashlib.sha256(np.memmap(path, mode="r")).digest()

        for name, flags, target in rows:
            command = partial(python, *DAVSIM, folder / "model", "-o", folder / "out", *flags)
            ratio(f"checkpoint -o, {name}, against hashing", command, hashing, target, repeat=3)
        shutil.rmtree(folder / "model")


def growth(folder):
    """Weights of [4096, 4096], eight to a file. Start-up is left out of the times."""
    (weight, data), (scale, scales) = compressed_tensors("", *mx_weight(4096, 4096)).items()
    models, out = [folder / "one", folder / "ten"], folder / "out"
    for model, files in zip(models, (1, 10), strict=True):
        names = [[f"layers.{file}.{i}" for i in range(8)] for file in range(files)]
        pairs = ((weight, data), (scale, scales))
        save_sharded(model, [{n + end: t for n in each for end, t in pairs} for each in names])

    def convert(model, **choices):
        checkpoint(model, out, **choices)
        shutil.rmtree(out)

    for name, choices in (("MX", {}), ("T-CG NZ", {"flow": "tcg", "layout": "nz"})):
        works = [lambda model=model, choices=choices: convert(model, **choices) for model in models]
        one, ten = best_times(*works, repeat=3)
        detail = f"{ten:.2f} / {one:.2f} s, {80 * (data.size + scales.size) / ten / 1e6:.0f} MB/s"
        report(f"Ten times the model, {name}: time", ten / one, "x", 11, detail=detail)
        flags = [f"--{key}={value}" for key, value in choices.items()]
        one, ten = (peak_bytes(*DAVSIM, m, "-o", out, "--save-tensors", *flags) for m in models)
        detail = f"{ten / 1e6:.0f} / {one / 1e6:.0f} MB"
        report(f"Ten times the model, {name}: peak memory", ten / one, "x", 1.1, detail=detail)
        shutil.rmtree(out)


def nibbles(shape=(18432, 7168)):
    data = np.random.default_rng(0).integers(0, 256, shape[0] * shape[1] // 2, np.uint8)

    def ours():
        return transpose(data, shape, FP4)

    def script():
        return pack(unpack(data, FP4).reshape(shape).T, FP4)

    ratio(f"Nibble transpose {list(shape)}, against a copy", ours, data.copy)
    fast, slow = best_times(ours, script, repeat=2)
    report("Nibble transpose, faster than unpack, transpose, pack", slow / fast, "x")


if __name__ == "__main__":
    for bench in (headers, whole_command, growth):
        with TemporaryDirectory() as scratch:
            bench(Path(scratch))
    nibbles()
