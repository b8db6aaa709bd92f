"""The C front door: building the shim, starting a program, one call, and a large copy."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import best_times, python, ratio, report

from davsim_ops.frontends.acl import acl_home

CALLS, COPIES, COPY_BYTES = 2000, 4, 256 << 20
EXAMPLES = Path(__file__).parents[2] / "docs/examples"
PROGRAM = f"""
#include <chrono>
#include "acl_helpers.h"
#include "aclnnop/aclnn_weight_quant_preprocess.h"

template <class Work> void time(int count, Work work) {{
    work();
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < count; ++round) work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    printf("%g\\n", taken.count() / count);
}}

int main(int argc, char **) {{
    const Card card;
    if (argc == 1) return 0;
    const Tensor weight(ACL_FLOAT4_E2M1, {{64, 128}}), scale(ACL_FLOAT16, {{2, 128}});
    const Tensor outWeight(ACL_FLOAT4_E2M1, {{64, 128}}, {{}}, ACL_FORMAT_FRACTAL_NZ_C0_32,
                           {{4, 4, 16, 32}});
    const Tensor outScale(ACL_FLOAT16, {{2, 128}}), large(ACL_UINT8, {{{COPY_BYTES}}});
    const std::vector<uint8_t> small = someBytes(4096, 1), bytes({COPY_BYTES}, 1);
    scale.write(someBytes(512, 2));
    std::vector<aclOpExecutor *> executors;
    uint64_t size;
    time({CALLS}, [&] {{ CHECK(aclrtSynchronizeStream(card.stream)); }});
    time({CALLS}, [&] {{ weight.write(small); }});
    time({CALLS}, [&] {{
        executors.emplace_back();
        CHECK(aclnnWeightQuantPreprocessGetWorkspaceSize(
            weight, scale, nullptr, nullptr, ACL_FLOAT8_E4M3FN, ACL_DT_UNDEFINED, 32, outWeight,
            outScale, nullptr, nullptr, &size, &executors.back()));
    }});
    time({CALLS}, [&] {{
        CHECK(aclnnWeightQuantPreprocess(nullptr, 0, executors.back(), card.stream));
        executors.pop_back();
    }});
    CHECK(aclrtSynchronizeStream(card.stream));
    time({COPIES}, [&] {{ large.write(bytes); }});
}}
"""

with tempfile.TemporaryDirectory() as folder:
    os.environ["DAVSIM_CACHE"] = folder
    report("building the shim", best_times(acl_home, repeat=1)[0], "s")
    home, source, program = acl_home(), Path(folder, "bench.cpp"), Path(folder, "bench")
    source.write_text(PROGRAM)
    flags = (f"-I{EXAMPLES}", f"-I{home}/include", f"-L{home}/lib64", "-lopapi", "-lascendcl")
    subprocess.run(["g++", "-O1", source, "-o", program, *flags], check=True)

    start = partial(subprocess.run, [program], check=True)
    report("a program that opens and closes the device", best_times(start)[0], "s", at_most=1)
    ratio("the same, against import numpy", start, partial(python, "-c", "import numpy"))

    *calls, copy = map(float, subprocess.check_output([program, "calls"]).split())
    names = ("aclrtSynchronizeStream", "aclrtMemcpy of 4 KiB", "T-CG phase one", "T-CG phase two")
    for name, seconds in zip(names, calls, strict=True):
        report(name, seconds * 1e3, "ms", at_most=1)
    (plain,) = best_times(partial(np.copyto, *np.ones((2, COPY_BYTES), np.uint8)), repeat=COPIES)
    detail = f"{copy * 1e3:.1f} / {plain * 1e3:.1f} ms"
    report("aclrtMemcpy of 256 MiB, against a NumPy copy", copy / plain, "x", detail=detail)
