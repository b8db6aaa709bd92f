"""Verifying a 1 GiB dump tree against hashing it, its peak memory, and many small files."""

import hashlib
import sys
import tempfile
from pathlib import Path

from harness import best_times, peak_bytes, python, ratio, report

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.dump_files import tcg, write_call

MIB = 1 << 20


def write_tree(folder, k, n, size):
    """Non-transposed T-CG calls with their L0 files, on two devices. Returns one call's bytes."""
    inputs, outputs = tcg(k, n)
    kernels = [("TransData", inputs[:1], outputs[:1])]
    call_bytes = sum(len(each.data) for each in (*inputs, *outputs, inputs[0], outputs[0]))
    for call in range(-(-size // call_bytes)):
        write_call(folder / str(call % 2), inputs, outputs, kernels, n=call)
    return call_bytes


def hash_tree(folder):
    for path in folder.glob("*/*"):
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
    inspect_small_files()
