"""Verifying dump trees against hashing them, their peak memory, and many small files."""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import best_times, peak_bytes, python, ratio, report

sys.path.insert(0, str(Path(__file__).parents[1]))
import davsim
from campaign.programs import tcg_call
from support.dump_files import tcg, write_call
from support.layer import Layer, overwrite_outputs

MIB = 1 << 20
LARGEST_MEMCPY = 400_000


def write_tree(folder, k, n, size):
    """Non-transposed T-CG calls with their L0 files, on two devices. Returns one call's bytes."""
    inputs, outputs = tcg(k, n)
    kernels = [("TransData", inputs[:1], outputs[:1])]
    if len(inputs[1].data) > LARGEST_MEMCPY:
        kernels.append(("TensorMove", inputs[1:], outputs[1:]))
    at_l0 = [each for _, read, written in kernels for each in (*read, *written)]
    call_bytes = sum(len(each.data) for each in (*inputs, *outputs, *at_l0))
    calls = -(-size // call_bytes)
    for call in range(calls + calls % 2 if calls > 1 else 1):  # Replicas must have the same calls.
        write_call(folder / str(call % 2), inputs, outputs, kernels, n=call)
    return call_bytes


def hash_tree(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(MIB):
                digest.update(block)


def verify_against_hashing(k, n):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call_bytes = write_tree(folder / "tree", k, n, 1024 * MIB)
        write_tree(folder / "one", k, n, 1)
        ratio(
            f"verify 1 GiB of [{k}, {n}] calls / read and SHA-256",
            lambda: python("-m", "davsim", "verify", folder / "tree"),
            lambda: hash_tree(folder / "tree"),
            at_most=3,
            repeat=3,
        )
        whole, one = (peak_bytes("-m", "davsim", "verify", folder / x) for x in ("tree", "one"))
        detail = f"{whole / MIB:.0f} / {one / MIB:.0f} MiB; a call is {call_bytes / MIB:.0f} MiB"
        report("  peak memory, the tree / one of its calls", whole / one, "x", detail=detail)


def write_matmuls(folder, layer, calls):
    """Each call has L2 and L0 files."""
    writer = davsim.DumpWriter(folder)
    for _ in range(calls):
        layer.call(davsim.Device(observers=[writer]), flat=True)
    return folder


def verify_matmuls(form, dtype, calls=200):
    layer = Layer.random(form, m=4, k=4096, n=4096, dtype=dtype)
    with tempfile.TemporaryDirectory() as name:
        whole, tenth = (write_matmuls(Path(name, str(n)), layer, n) for n in (calls, calls // 10))

        def verify(folder=whole):
            python("-m", "davsim", "verify", folder)

        title = f"verify {calls} {form} {dtype} matmuls"
        ratio(f"{title} / read and SHA-256", verify, lambda: hash_tree(whole), 6, repeat=2)
        ratio("  the same / a tenth of them", verify, lambda: verify(tenth), 10, repeat=1)
        peak, less = (peak_bytes("-m", "davsim", "verify", each) for each in (whole, tenth))
        detail = f"{peak / MIB:.0f} / {less / MIB:.0f} MiB"
        report("  peak memory / that of a tenth", peak / less, "x", at_most=1.25, detail=detail)

        # K roundings that fall at random reach about the bound over the square root of K.
        values, slack = layer.expected.bound().estimate(np.arange(4096))
        noise = np.random.default_rng(0).uniform(-1, 1, values.shape) * slack / 64
        overwrite_outputs(whole, (values + noise).astype(layer.half))
        assert davsim.verify(sorted(whole.rglob("*_0_L2*"))).calls[0].verdict == "close"
        ratio("  with close outputs / read and SHA-256", verify, lambda: hash_tree(whole), 6, 2)


def write_repeats(folder, calls):
    """A trace and a dump of one call that is repeated, and the dump's outputs as lone kernels."""
    with davsim.Device(trace=folder / "trace") as device:
        for _ in range(calls):
            tcg_call(device, seed=0)
    davsim.export_dump(folder / "trace", folder / "calls")
    davsim.export_dump(folder / "trace", folder / "kernels", mode="output")
    for path in list((folder / "kernels").rglob("*_L[02].*")):
        if "_L0." in path.name:
            path.rename(path.with_name(path.name.partition("_L0.")[2]))
        else:
            path.unlink()
    return folder


def compare_repeats():
    with tempfile.TemporaryDirectory() as name:
        many, few = (write_repeats(Path(name, str(calls)), calls) for calls in (1000, 100))
        for dump in ("calls", "kernels"):
            ratio(
                f"compare one call, 1,000 / 100 times, as {dump}",
                lambda dump=dump: davsim.compare_files(many / "trace", many / dump),
                lambda dump=dump: davsim.compare_files(few / "trace", few / dump),
                at_most=13,
                repeat=2,
            )


def inspect_small_files():
    with tempfile.TemporaryDirectory() as folder:
        for call in range(5000):
            write_call(Path(folder), *tcg(), n=call)
        for flags in ((), ("--json",)):
            (seconds,) = best_times(
                lambda flags=flags: python("-m", "davsim", "inspect", folder, *flags), repeat=2
            )
            report(" ".join(["inspect 10,000 small files", *flags]), seconds, "s", at_most=10)


if __name__ == "__main__":
    verify_against_hashing(7168, 4096)
    verify_against_hashing(1024, 2048)
    verify_matmuls("tcg-nz", "BF16")
    verify_matmuls("mx-nd", "FLOAT16")
    compare_repeats()
    inspect_small_files()
