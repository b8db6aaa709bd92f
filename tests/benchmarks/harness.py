"""Measures things side by side in one run, so that a figure is a ratio and not a time.

A benchmark is a script `bench_*.py` beside this file. `make bench` runs them all.
"""

import subprocess
import sys
import time

_PEAK = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
print(os.wait4(child.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def best_times(*works, repeat=7):
    """The best seconds of each. They take turns, so that a noisy moment hits all alike."""
    times = [[] for _ in works]
    for _ in range(repeat):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]


def report(name, value, unit, at_most=None, at_least=None, detail=""):
    target = f"<= {at_most:g}" if at_most else f">= {at_least:g}" if at_least else ""
    missed = (at_most and value > at_most) or (at_least and value < at_least)
    verdict = "MISSED" if missed else "met" if target else ""
    print(f"{name:58} {value:9.2f} {unit:8} {target:8} {verdict:6} {detail}".rstrip(), flush=True)


def report_ratio(name, ours, theirs, at_most=None):
    report(name, ours / theirs, "x", at_most, detail=f"{ours * 1e3:.1f} / {theirs * 1e3:.1f} ms")


def ratio(name, work, baseline, at_most=None, repeat=7):
    """Print and return how many times longer `work` takes than `baseline`."""
    ours, theirs = best_times(work, baseline, repeat=repeat)
    report_ratio(name, ours, theirs, at_most)
    return ours / theirs


def growth(name, work, count, at_most=15):
    """Print how many times longer `work(10 * count)` takes than `work(count)`.

    Linear work gives a little over 10, as it outgrows the caches. Quadratic work nears 100.
    """
    title = f"{name}: {10 * count:,} / {count:,}"
    ratio(title, lambda: work(10 * count), lambda: work(count), at_most, repeat=3)


def python(*args):
    subprocess.run([sys.executable, *map(str, args)], check=True, stdout=subprocess.DEVNULL)


def peak_bytes(*args):
    """The peak resident memory of `python *args`, started from a small process of its own."""
    command = [sys.executable, "-c", _PEAK, sys.executable, *map(str, args)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)
