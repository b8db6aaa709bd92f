"""`davsim check` of a large log, against the same calls in a case file.

Usage: bench_logs.py [MiB]. Times are CPU time of whole commands, with `--json`.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import peak_bytes, report

sys.path.append(str(Path(__file__).parents[1]))
from support.logs import LISTS, Thread, argument_list, mx_matmul, printed

SIZE = int(sys.argv[1] if len(sys.argv) > 1 else 1024) << 20
HALF = {"dtype": "FLOAT16", "shape": [32, 32]}
OTHER = {"op": "aclnnCast", "tensors": {"self": HALF, "out": HALF}}


def write(log_path, cases_path, size):
    """No two calls are alike, so no verdict is reused. One in 50 is refused.

    As in CANN's log, a matmul has an inner step for each tensor, and other ops lie between.
    """
    threads = [Thread(pid) for pid in range(100, 104)]
    count = 0
    with log_path.open("w") as log, cases_path.open("w") as cases:
        while log.tell() < size:
            count += 1
            refused = count % 50 == 0
            case = mx_matmul(count, bias={"dtype": "BF16", "shape": [64] if refused else [1, 64]})
            steps = [("Contiguous", f"x: {printed(t, 0x1200)}") for t in case["tensors"].values()]
            steps.append(("QuantBatchMatmulV4", argument_list(case, LISTS[case["op"]][0])))
            thread = threads[count % len(threads)]
            log.writelines(thread.call(case, "No.") if refused else thread.call(case, None, steps))
            log.writelines(thread.call(OTHER))
            cases.write(json.dumps(case) + "\n")
    return count


def cpu_seconds(path, calls):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "davsim", "check", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        refused = [b'"rule":"bias-rank"' in line for line in process.stdout]
    assert (len(refused), sum(refused)) == (calls, calls // 50)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


with tempfile.TemporaryDirectory() as folder:
    log, cases = Path(folder, "run.log"), Path(folder, "cases.jsonl")
    write(log, cases, SIZE // 4)
    quarter = peak_bytes("-m", "davsim", "check", log)
    calls = write(log, cases, SIZE)
    ours, theirs = cpu_seconds(log, calls), cpu_seconds(cases, calls)
    detail = f"{ours:.1f} / {theirs:.1f} s, {calls:,} calls"
    report(f"check of {SIZE >> 20} MiB of log / of its cases", ours / theirs, "x", 3, detail=detail)
    whole = peak_bytes("-m", "davsim", "check", log)
    detail = f"{whole / 1e6:.0f} / {quarter / 1e6:.0f} MB"
    report("its peak memory / that for a quarter of it", whole / quarter, "x", 1.2, detail=detail)
