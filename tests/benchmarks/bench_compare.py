"""Comparison and diagnosis of an FP4 weight of [7168, 36864] in FRACTAL_NZ_C0_32."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import peak_bytes, ratio, report

import davsim
from davsim import History, compare_files
from davsim_ops.weight_quant_preprocess import preprocess

K, N = 7168, 36864
STORAGE = (N // 32, K // 16, 16, 32)
RAW = {"dtype": "fp4", "shape": (K, N), "format": "NZ_C0_32"}
FLAGS = ("--dtype", "fp4", "--shape", f"{K}x{N}", "--format", "NZ_C0_32")
rng = np.random.default_rng(0)


def nz(codes):
    """The storage of a matrix of unpacked codes."""
    packed = np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4)
    return packed.reshape(len(codes), -1, 16).swapaxes(0, 1).ravel()


def faulty(weight, good):
    """Each fault, and the dump that shows it."""
    swapped = good.reshape(N // 32, K // 16, 256).swapaxes(0, 1).ravel()
    codes = np.stack([weight & 15, weight >> 4], -1).reshape(K, N)
    halves = codes.reshape(-1, 2, 16).swapaxes(1, 2).reshape(K, N)
    yield "unexplained", rng.integers(0, 256, good.size, np.uint8)
    yield "isolated-bits", good ^ (np.arange(good.size) == 77_777_777)
    yield "blocks-swapped", swapped
    yield "nibbles-swapped blocks-swapped", swapped << 4 | swapped >> 4
    yield "nibbles-split", nz(halves)
    awq = codes.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(K, N) ^ 8
    yield "nibbles-interleaved sign-bit-flipped", nz(awq)
    yield "nibbles-interleaved", good.reshape(-1, 4)[:, ::-1].ravel()
    yield "source-transposed", nz(codes.T)
    yield "packed-axis-wrong", nz(codes.reshape(-1, 2, N).swapaxes(1, 2).reshape(K, N))
    yield "shifted", np.concatenate([np.zeros(512, np.uint8), good[:-512]])
    yield "blocks-permuted", rng.permutation(good.reshape(-1, 16)).ravel()
    yield "tail-unwritten", np.concatenate([good[:-99_999], np.zeros(99_999, np.uint8)])


def main(folder):
    weight = rng.integers(0, 256, K * N // 2, np.uint8)
    want, got, trace = folder / "want.bin", folder / "got.bin", folder / "trace"
    with davsim.Device(trace=trace) as device:
        scale = device.tensor(np.ones((K // 32, N), np.float16))
        good = preprocess(device.tensor(weight, "fp4", (K, N)), scale).weight.raw().copy()
    good.tofile(want)
    good.tofile(got)

    def passes():
        assert compare_files(want, got, **RAW).equal

    def mapped():
        return np.array_equal(np.memmap(want, mode="r"), np.memmap(got, mode="r"))

    ratio("compare, equal files / np.array_equal on them", passes, mapped, at_most=3)
    for faults, dump in faulty(weight, good):
        dump.tofile(got)

        def diagnoses(expected=want, raw=RAW, faults=faults):
            assert compare_files(expected, got, **raw).tensors[0].faults == tuple(faults.split())

        ratio(f"diagnose {faults} / copy", diagnoses, good.copy, at_most=100, repeat=2)
        peak = peak_bytes("-m", "davsim", "compare", want, got, *FLAGS)
        report("  peak memory of the command / the tensor", peak / good.size, "x", at_most=6)
        if faults == "unexplained":
            ratio("  against a trace / copy", lambda: diagnoses(trace, {}), good.copy, 100, 2)
    side = History(trace).expected(History(trace).find("outWeight"))
    cores = side.writers(np.arange(0, good.size, 16)).core
    (good.reshape(-1, 16) * (cores != 5)[:, None]).tofile(got)
    missing = partial(diagnoses, trace, {}, "core-share-missing")
    ratio("diagnose core-share-missing, against a trace / copy", missing, good.copy, 100, 2)


def one_wrong_expert(folder):
    want, got = folder / "want.bin", folder / "got.bin"
    experts = rng.integers(0, 256, (8, K * N // 16), np.uint8)
    experts.tofile(want)
    experts[2] = experts[5, ::-1]
    experts.tofile(got)
    raw = RAW | {"shape": (8, K, N // 8)}

    def diagnoses():
        assert compare_files(want, got, **raw).tensors[0].faults == ("batches-wrong",)

    ratio("diagnose one wrong expert of 8 / copy", diagnoses, experts.copy, at_most=100, repeat=2)


def padded_over_old_contents(folder):
    """The most that a diagnosis has to hold: also the prior contents and a mask of the padding."""
    k, n, got, trace = K - 8, N - 8, folder / "got.bin", folder / "padded"
    with davsim.Device(trace=trace) as device:
        source = device.tensor(rng.integers(0, 256, k * n // 2, np.uint8), "fp4", (k, n))
        old = rng.integers(0, 256, K * N // 2, np.uint8)
        target = device.tensor(old, "fp4", (k, n), format="NZ_C0_32", storage_shape=STORAGE)
        device.call("TransData", {"src": source, "dst": target})
        good = target.raw().copy()
    swapped = good.reshape(N // 32, K // 16, 256).swapaxes(0, 1).ravel()
    dumps = {
        "unexplained": old[::-1],
        "nibbles-swapped blocks-swapped": swapped << 4 | swapped >> 4,
        "tail-unwritten": np.concatenate([good[:-999_999], old[-999_999:]]),
        "padding-garbage": np.where(np.arange(good.size) % (K * 16) < k * 16, good, old),
        "blocks-permuted": rng.permutation(good.reshape(-1, 16)).ravel(),
    }
    for faults, dump in dumps.items():
        dump.tofile(got)
        peak = peak_bytes("-m", "davsim", "compare", trace, f"dst={got}") / good.size
        report(f"peak, padded trace, {faults}", peak, "x", at_most=6)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
        one_wrong_expert(Path(name))
        padded_over_old_contents(Path(name))
